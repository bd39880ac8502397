"""What `drive.py` saves and reports during an episode, and who may control it."""

import base64
import copy
import logging
import pickle
import time
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import GRAY_JPEG, ROOT, START_MS, run_expecting_error, wait_until
from test_dashboard import get_status, post_controls
from test_drive import LegacyClient

from steerclone.core.images import encode_jpeg
from steerclone.core.types import Action, Command, NavigationInput
from steerclone.datasets import telemetry
from steerclone.datasets.timestamps import format_timestamp
from steerclone.policies.human import OperatorInput
from steerclone.reporting.frames_video import report_separate_episodes
from steerclone.scripts import video
from steerclone.server import protocol
from steerclone.server.dashboard import create_dashboard_app, publish_dashboard
from steerclone.server.frame_rate import DuplicateDetector, FrameRateMeter
from steerclone.server.recorder import SessionRecorder
from steerclone.server.status import ServerStatus
from steerclone.utils.errors import UserError
from steerclone.worlds.gym import CircuitEnv

LAKE_MODEL = ROOT / "saved_models" / "lake.h5"


def encode_frame(level):
    return encode_jpeg(np.full((160, 320, 3), level, np.uint8))


def save_episode(directory, frame_count, speed_mph=9.0):
    recorder = SessionRecorder(directory, None)
    for index in range(frame_count):
        recorder.add_frame(GRAY_JPEG, speed_mph, Action(), NavigationInput(), simulated_time_s=index / 30)
    recorder.close()


def read_speeds(directory):
    rows = telemetry.read_telemetry(directory)
    return [rows[path.name][0] for path in sorted(directory.glob("2*.jpg"))]


def test_each_frame_is_saved_once_and_its_row_survives_sigkill(serve, tmp_path):
    server = serve(LAKE_MODEL, "run1")
    client = LegacyClient(server.port)
    jpegs = [encode_frame(5 * index) for index in range(30)]
    for jpeg in jpegs:
        for _ in range(3):
            client.send_telemetry({"speed": "7.5", "image": base64.b64encode(jpeg).decode()})
        for _ in range(3):
            client.receive_action()
    assert get_status(server)["fps"] > 0
    assert "another drive.py" in run_expecting_error(
        "drive.py", LAKE_MODEL, tmp_path / "run1", "--port", 0, cwd=tmp_path
    )
    wait_until(lambda: [path.read_bytes() for path in sorted((tmp_path / "run1").iterdir())] == jpegs, 10)
    server.process.kill()
    server.process.wait()
    assert read_speeds(tmp_path / "run1") == [7.5] * 30
    save_episode(tmp_path / "run1", 2)  # the killed process left no lock behind
    assert read_speeds(tmp_path / "run1") == [9.0] * 2


@pytest.mark.parametrize(
    ("has_simulated_time", "disconnects", "is_saved"), [(False, True, False), (False, False, True), (True, True, True)]
)
def test_unity_disconnect_discards_the_run_up(
    serve, constant_model, tmp_path, has_simulated_time, disconnects, is_saved
):
    server = serve(constant_model, "--corrections", "out")
    client = LegacyClient(server.port)
    for index in range(5):
        post_controls(server, {"steering": 0.9})
        message = {"speed": "15", "image": base64.b64encode(encode_frame(20 * index)).decode()}
        if has_simulated_time:
            message["sim_time"] = str(index / 10)
        client.send_telemetry(message)
        client.receive_action()
        time.sleep(0.07)  # corrections are sampled at about 15 rows per second
    if disconnects:
        client.socket.close()
        wait_until(lambda: "disconnected" in server.stderr)
    server.interrupt()
    assert (tmp_path / "out" / "driving_log.csv").exists() == is_saved


def test_second_episode_moves_the_first_to_a_backup(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    directory = tmp_path / "run1"
    save_episode(directory, 5, speed_mph=5.0)
    user_paths = [directory / "cover.jpg", directory / f"best_{format_timestamp(START_MS)}.jpg"]
    for path in user_paths:
        path.write_bytes(GRAY_JPEG)
    save_episode(directory, 0)
    assert read_speeds(directory) == [5.0] * 5

    save_episode(directory, 3, speed_mph=7.0)
    (backup_directory,) = tmp_path.glob("run1.backup-*/")
    assert backup_directory.name in caplog.text
    assert read_speeds(directory) == [7.0] * 3
    assert read_speeds(backup_directory) == [5.0] * 5
    assert all(path.exists() for path in user_paths)


def test_unwritable_telemetry_is_reported(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    (tmp_path / "run1.telemetry.csv").mkdir()
    save_episode(tmp_path / "run1", 3)
    assert len(list((tmp_path / "run1").iterdir())) == 3
    assert "without their speeds" in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        "format,frame,speed_mph,steering,throttle,command,indicator\n1,a.jpg,7.50,0,0,left,-1\n1,b.jpg,7.5,0,0,le",
        '\ufeff"Indicator";"Frame";"Command";"Speed_MPH";"Format"\r\n-1,0;"A.JPG";"Left";7,5;1,0\r\n',
        "format\tframe\tspeed_mph\tcommand\tindicator\n1.0\ta.jpg\t7.5\tleft\t-1.0\n",
    ],
)
def test_resaved_or_truncated_telemetry_is_read(text, tmp_path):
    (tmp_path / "run1.telemetry.csv").write_text(text, encoding="utf-8")
    assert telemetry.read_telemetry(tmp_path / "run1") == {"a.jpg": (7.5, NavigationInput(Command.LEFT, -1))}


def test_video_reports_a_directory_with_several_episodes(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    paths = [tmp_path / f"{format_timestamp(START_MS + offset_ms)}.jpg" for offset_ms in (0, 33, 66, 2066, 2100)]
    report_separate_episodes(paths[:3])
    assert not caplog.text
    report_separate_episodes(paths)
    message = caplog.text
    assert "2 episodes" in message
    assert paths[3].name in message


@pytest.mark.parametrize("options", [[], ["--model", str(LAKE_MODEL)]])
def test_video_rejects_oversized_frames_in_one_line(options, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    for index in range(3):
        (tmp_path / f"{index}.jpg").write_bytes(encode_jpeg(np.zeros((100, 20000, 3), np.uint8)))
    monkeypatch.setattr("sys.argv", ["video.py", str(tmp_path), *options])
    with pytest.raises(UserError, match="20000x100"):
        video.main()
    assert not caplog.text


def test_stationary_car_keeps_real_time():
    detector = DuplicateDetector()
    times_s = [index / 64 for index in range(129)]
    kept_s = [time_s for time_s in times_s if not detector.detect_duplicate(GRAY_JPEG, time_s, is_simulated_time=False)]
    assert kept_s == [index / 4 for index in range(9)]


def test_frame_rate_excludes_pauses():
    meter = FrameRateMeter()
    assert meter.mean_fps is None
    for start_s in (0, 100):
        for index in range(50):
            meter.add_frame(start_s + index / 25)
    assert (meter.mean_fps, meter.recent_fps) == pytest.approx((25, 25))


def test_self_oracle_sim_time_is_not_the_clock():
    assert protocol.parse_simulated_time({"sim_time": "3"}) == 3
    assert protocol.parse_simulated_time({"sim_time": "3", "cte": "0.1", "lapNumber": "1"}) is None


@pytest.mark.parametrize(
    ("options", "expected_message", "is_slowed"),
    [((), "The speed is unchanged", False), (("--slow-on-novelty",), "Slowing down to 10 mph", True)],
)
def test_novelty_alarm_slows_only_on_request(serve, options, expected_message, is_slowed):
    server = serve(LAKE_MODEL, "--speed", 20, *options)
    client = LegacyClient(server.port)
    _, throttle = client.request_action("11", base64.b64encode(encode_frame(0)).decode())
    client.request_action("11", base64.b64encode(encode_frame(1)).decode())
    assert (throttle < 0) == is_slowed
    assert get_status(server)["alarms"] == ["novelty"]
    server.interrupt()
    assert expected_message in server.stderr
    assert "Mean frame rate" in server.stderr


def create_dashboard(host):
    operator = OperatorInput(20.0)
    app = create_dashboard_app(ServerStatus("model.h5"), operator, None, can_finish=False)
    url = publish_dashboard(app, SimpleNamespace(getsockname=lambda: (host, 4567)))
    return app.test_client(), operator, url


@pytest.mark.parametrize(
    ("host", "expected_origin"),
    [("0.0.0.0", "http://127.0.0.1:4567"), ("::", "http://[::1]:4567"), ("192.0.2.7", "http://192.0.2.7:4567")],
)
def test_dashboard_requires_token_beyond_loopback(host, expected_origin):
    client, operator, url = create_dashboard(host)
    origin, _, token = url.partition("/?token=")
    assert origin == expected_origin
    paths = ("/", "/status.json", "/view.json", "/static/dashboard.js")
    for query in ("", "?token=", f"?token={token[:-1]}", "?token=é"):
        assert {client.get(path + query).status_code for path in paths} == {403}
        assert client.post(f"/controls{query}", json={"steering": 1}).status_code == 403
    assert not operator.is_driving

    assert client.get(f"/?token={token}").headers["Referrer-Policy"] == "no-referrer"
    assert {client.get(path).status_code for path in paths} == {200}
    assert client.post("/controls", json={"steering": 1}).status_code == 204
    assert operator.is_driving


def test_static_mime_types_ignore_the_operating_system(monkeypatch):
    for name in ("guess_type", "guess_file_type"):
        monkeypatch.setattr(f"mimetypes.{name}", lambda *_, **__: ("text/plain", None))
    client, _, url = create_dashboard("127.0.0.1")
    assert url == "http://127.0.0.1:4567"
    assert client.get("/static/dashboard.js").mimetype == "text/javascript"
    assert client.get("/static/dashboard.css").mimetype == "text/css"


@pytest.mark.parametrize("track", [pytest.param("town-1", marks=pytest.mark.slow), "highway-1"])
def test_gym_environment_copies_continue_identically(track):
    env = pickle.loads(pickle.dumps(CircuitEnv(track, traffic="light", delay_s=0.1, truth=True)))
    _, info = env.reset(seed=1)
    for _ in range(5):
        *_, info = env.step(info["expert_action"])
    copies = [pickle.loads(pickle.dumps(env)), copy.deepcopy(env)]
    for _ in range(5):
        action = info["expert_action"]
        *_, info = expected = env.step(action)
        for env_copy in copies:
            np.testing.assert_equal(env_copy.step(action), expected)
