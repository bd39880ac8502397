import base64
import json
import logging
import queue
import re
import socket

import av
import numpy as np
import pytest
import socketio
import websocket
from helpers import GRAY_JPEG, run_expecting_error, run_script, wait_until, write_constant_model
from hypothesis import given
from hypothesis import strategies as st

from steerclone.backend import keras
from steerclone.core.images import encode_jpeg, read_image
from steerclone.policies.neural import NeuralPolicy
from steerclone.server import protocol, status, transport

GRAY_BASE64 = base64.b64encode(GRAY_JPEG).decode()


class LegacyClient:
    """Never joins the namespace, as Unity does not."""

    def __init__(self, port, user_agent=protocol.USER_AGENT):
        connection = socket.create_connection(("127.0.0.1", port), 20)
        url = f"ws://127.0.0.1:{port}{protocol.PATH}"
        self.socket = websocket.create_connection(url, 20, socket=connection, header={"User-Agent": user_agent})
        self.initial_reply = self.receive_event() if user_agent == protocol.USER_AGENT else None

    def receive_event(self):
        text = self.socket.recv()
        while not text.startswith("42"):
            text = self.socket.recv()
        return json.loads(text[2:])

    def send_telemetry(self, data):
        self.socket.send("42" + json.dumps(["telemetry", data]))

    def request_action(self, speed="5.0000", image=GRAY_BASE64):
        self.send_telemetry({"speed": speed, "image": image})
        return self.receive_action()

    def receive_action(self):
        name, reply = self.receive_event()
        assert name == "steer"
        assert all(re.fullmatch(r"0|-?\d+e-6", reply[key]) for key in ("steering_angle", "throttle"))
        return float(reply["steering_angle"]), float(reply["throttle"])


def test_unity_client_receives_initial_reply_action_and_pong(serve, constant_model):
    client = LegacyClient(serve(constant_model).port)
    self_oracle_fields = {"confidence": "1", "loss": "0", "uncertainty": "0", "max_laps": "1000000"}
    assert client.initial_reply == ["steer", {"steering_angle": "0", "throttle": "0", **self_oracle_fields}]
    assert client.request_action() == (-0.04, 1.0)
    client.socket.send("2")
    assert client.socket.recv() == "3"


def test_legacy_client_with_other_user_agent_is_answered(serve, constant_model):
    client = LegacyClient(serve(constant_model).port, "other")
    client.send_telemetry({"speed": "1", "image": GRAY_BASE64})
    assert [client.receive_action()[0], client.receive_action()[0]] == [0, -0.04]


@pytest.mark.parametrize("decimal_comma", [False, True])
def test_reference_client_drives_in_either_locale_and_reconnects(serve, constant_model, unity, decimal_comma):
    server = serve(constant_model, "--speed", 9)
    with unity.UnityClient(decimal_comma=decimal_comma) as unity_client:
        for _ in range(3):
            unity_client.connect("127.0.0.1", server.port)
            steering, throttle = unity_client.step(GRAY_JPEG, speed_mph=7.25)
            assert steering == pytest.approx(-0.04)
            assert 0.3 < throttle < 0.6
            unity_client.manual()
        assert not unity_client.ignored


@pytest.mark.parametrize("transports", [["websocket"], ["polling"], None])
def test_modern_client_is_answered(serve, constant_model, transports):
    replies = queue.Queue()
    client = socketio.Client()
    client.on("steer", replies.put)
    client.connect(f"http://127.0.0.1:{serve(constant_model).port}", transports=transports)
    replies.get(timeout=20)
    client.emit("telemetry", {"speed": 3.5, "image": GRAY_BASE64})
    assert float(replies.get(timeout=20)["steering_angle"]) == -0.04
    client.disconnect()


def test_malformed_messages_are_answered_and_logged_once(serve, constant_model):
    server = serve(constant_model)
    client = LegacyClient(server.port)
    assert client.request_action("0,0000") == (-0.04, 1.0)
    small_image = base64.b64encode(encode_jpeg(np.zeros((8, 8, 3), np.uint8))).decode()
    for _ in range(2):
        assert client.request_action("abc") == client.request_action(None) == client.request_action("nan") == (-0.04, 0)
        for image in (GRAY_BASE64[:400], small_image, "!", "", None, 7):
            assert client.request_action(image=image) == (-0.04, 0)
    for text in ('42["telemetry",[1]]', '42["telemetry","x"]', '42["telemetry",{"speed', "42[]"):
        client.socket.send(text)
        assert client.receive_action() == (-0.04, 0)
    for text in ('42["telemetry",null]', '42["telemetry",{}]', '42["telemetry"]'):
        client.socket.send(text)
        assert client.receive_event() == ["manual", {}]
    for text in (
        '42["disconnect"]',
        '42["connect"]',
        '42["connect",1,2,3]',
        '427["\\u0064isconnect","reason"]',
        '42["connect_error"]',
        '42["unknown",{}]',
    ):
        client.socket.send(text)
    assert client.request_action() == client.request_action("5/0000") == (-0.04, 1.0)
    assert server.stderr.count("connected") == 1
    assert server.stderr.count("its speed") == server.stderr.count("truncated") == 1
    assert "Traceback" not in server.stderr


def test_nan_output_does_not_stall_the_simulator(serve, tmp_path):
    server = serve(write_constant_model(tmp_path / "nan.h5", float("nan")))
    assert LegacyClient(server.port).request_action() == (0, 0)
    assert "output is nan" in server.stderr


def test_stall_is_reported_without_integral_windup(serve, constant_model):
    server = serve(constant_model, "--speed", 9)
    client = LegacyClient(server.port)
    assert {client.request_action("0.0000")[1] for _ in range(600)} == {1.0}
    assert client.request_action("12.0000")[1] <= 0
    assert server.stderr.count("not moving") == 1


def test_connect_timeout_is_logged_once(monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(status, "CONNECT_TIMEOUT_S", -1)
    server_status = status.ServerStatus("model.h5")
    server_status.port = 4567
    server_status.check_timeouts()
    server_status.check_timeouts()
    (message,) = caplog.messages
    assert "4567" in message
    assert "Autonomous Mode" in message


def test_start_up_imports_neither_tensorflow_nor_pandas(constant_model, serve, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    server = serve(constant_model)
    LegacyClient(server.port).request_action()
    imported_modules = {line.rpartition("|")[2].strip() for line in server.stderr.splitlines()}
    assert "numpy" in imported_modules
    assert not imported_modules & {"tensorflow", "keras", "pandas"}


def test_slow_model_skips_messages_during_inference(serve, tmp_path):
    slow_layers = [keras.layers.Conv2D(64, 5), keras.layers.Conv2D(64, 5)]
    client = LegacyClient(serve(write_constant_model(tmp_path / "slow.h5", 0.25, slow_layers)).port)
    message = websocket.ABNF.create_frame("42" + json.dumps(["telemetry", {"speed": "1", "image": GRAY_BASE64}]), 1)
    client.socket.sock.sendall(message.format() * 3)
    assert client.receive_action()[0] == 0.25
    client.send_telemetry(None)
    assert client.receive_event()[0] == "manual"


def test_socket_and_disk_images_give_the_same_prediction(serve, trained, tmp_path):
    frame = np.zeros((160, 320, 3), np.uint8)
    frame[:, :160, 0] = frame[:, 160:, 2] = 255
    jpeg = encode_jpeg(frame)
    (tmp_path / "frame.jpg").write_bytes(jpeg)
    policy = NeuralPolicy.from_file(trained[0] / "model.h5")
    disk_image = read_image(tmp_path / "frame.jpg")
    steering, _ = LegacyClient(serve(trained[0] / "model.h5").port).request_action(
        image=base64.b64encode(jpeg).decode()
    )
    assert disk_image[80, 20].argmax() == 0
    assert steering == pytest.approx(policy.predict_steering(disk_image), abs=1e-6)
    assert steering != pytest.approx(policy.predict_steering(disk_image[..., ::-1]), abs=1e-4)


def test_frames_and_video_are_saved_on_ctrl_c(serve, constant_model, tmp_path):
    (tmp_path / "run1").mkdir()
    (tmp_path / "run1" / "notes.txt").write_text("mine")
    server = serve(constant_model, "run1", "--video", "lap.mp4")
    client = LegacyClient(server.port)
    jpegs = [encode_jpeg(np.full((160, 320, 3), 5 * index, np.uint8)) for index in range(40)]
    for jpeg in jpegs:
        client.request_action(image=base64.b64encode(jpeg).decode())
    server.interrupt()
    frames = sorted((tmp_path / "run1").glob("*.jpg"))
    assert [frame.read_bytes() for frame in frames] == jpegs
    assert all(re.fullmatch(r"\d{4}(_\d\d){5}_\d{3}", frame.stem) for frame in frames)
    assert (tmp_path / "run1" / "notes.txt").read_text() == "mine"
    with av.open(tmp_path / "lap.mp4") as video:
        assert len(list(video.decode(video=0))) == 40


def test_driving_continues_when_frames_cannot_be_saved(serve, constant_model, tmp_path):
    server = serve(constant_model, "run1")
    (tmp_path / "run1").rmdir()
    client = LegacyClient(server.port)
    assert {client.request_action()[0] for _ in range(20)} == {-0.04}
    wait_until(lambda: "run1 is incomplete" in server.stderr)


def test_port_in_use_is_reported_and_preserves_previous_video(serve, constant_model, tmp_path):
    (tmp_path / "lap.mp4").write_text("an earlier lap")
    # A new interpreter, so that a warning from the import of eventlet would be a second line.
    assert "in use" in run_expecting_error(
        "drive.py",
        constant_model,
        "run1",
        "--video",
        "lap.mp4",
        "--port",
        serve(constant_model).port,
        cwd=tmp_path,
        new_interpreter=True,
    )
    assert (tmp_path / "lap.mp4").read_text() == "an earlier lap"


def test_replay_video_uses_simulated_time(trained, road, tmp_path):
    result = run_script(
        "drive.py", trained[0] / "model.h5", "run1", "--replay", road, "--video", "lap.mp4", cwd=tmp_path
    )
    assert " 0 interventions" in result.stdout
    run_script("video.py", "run1", cwd=tmp_path)
    frame_count = len(list((tmp_path / "run1").iterdir()))
    for name in ("lap.mp4", "run1.mp4"):
        with av.open(tmp_path / name) as video:
            assert video.streams.video[0].frames == frame_count > 1400
            assert video.duration / av.time_base == pytest.approx(frame_count / 30, abs=0.1)


@given(st.binary(max_size=40), st.binary(min_size=4, max_size=4), st.integers(0, 9))
def test_websocket_unmasking_matches_rfc_6455(data, mask, offset):
    expected = bytes(byte ^ mask[(offset + index) % 4] for index, byte in enumerate(data))
    assert transport._apply_websocket_mask(data, tuple(mask), len(data), offset) == expected
