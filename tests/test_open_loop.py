"""Open-loop evaluation, and the fallback to it from a replay."""

import csv
import json
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from helpers import ROOT, ScriptedPolicy, get_image_names, write_constant_model, write_recording

from steerclone.core.images import encode_jpeg, read_image
from steerclone.core.types import Action, Command
from steerclone.datasets.recording import load_recording
from steerclone.datasets.statistics import compute_data_summary
from steerclone.evaluation import open_loop_runner
from steerclone.evaluation.evaluate import evaluate_policy, evaluate_policy_open_loop
from steerclone.evaluation.predictions import find_error_peaks
from steerclone.evaluation.tables import CSV_HEADER
from steerclone.evaluation.training_overlap import detect_training_overlap
from steerclone.policies.loading import load_policy
from steerclone.scripts import evaluate
from steerclone.utils import parallel
from steerclone.utils.errors import UserError
from steerclone.utils.schema import to_stored

LAKE_MODEL = ROOT / "saved_models" / "lake.h5"
STEERING = [0.0, 0.0, 0.0, 0.4] * 5  # its mean is 0.1


class ObservationLog:
    """A policy that keeps its observations, in a list for each episode."""

    def __init__(self):
        self.episodes = []

    def reset(self):
        self.episodes.append([])

    def select_action(self, observation):
        self.episodes[-1].append(observation)
        return Action()


@pytest.fixture
def recording(tmp_path):
    return write_recording(tmp_path / "data", [(steering, 1, 0, 20) for steering in STEERING])


@pytest.fixture
def tub(tmp_path):
    directory = tmp_path / "tub"
    (directory / "images").mkdir(parents=True)
    records = []
    for index, steering in enumerate(STEERING):
        (directory / "images" / f"{index}.jpg").write_bytes(encode_jpeg(np.full((120, 160, 3), 10 * index, np.uint8)))
        records.append({"cam/image_array": f"{index}.jpg", "user/angle": steering, "_timestamp_ms": 50 * index})
    (directory / "catalog_0.catalog").write_text("\n".join(map(json.dumps, records)))
    return directory


@pytest.fixture
def run_evaluate(tmp_path, monkeypatch):
    """Runs evaluate.py and, unless `worker_count` is given, its jobs in this process. Returns the JSON rows."""
    monkeypatch.chdir(tmp_path)

    def run_main(*arguments, worker_count=0):
        monkeypatch.setattr(parallel, "MAX_WORKERS", worker_count)
        monkeypatch.setattr("sys.argv", ["evaluate.py", *map(str, arguments), "--json", "scores.json"])
        evaluate.main()
        return json.loads(Path("scores.json").read_text())

    return run_main


def read_csv(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def test_errors_and_baselines_match_their_definitions(run_evaluate, constant_model, recording, capsys):
    (row,) = run_evaluate(constant_model, "--open-loop", recording, "--csv", "marks.csv")
    expected = {
        "rows": 20,
        "rmse": np.sqrt(0.75 * 0.04**2 + 0.25 * 0.44**2),
        "mae": 0.14,
        "bias": -0.14,
        "baseline_rmse": np.sqrt(0.03),
        "baseline_mae": 0.15,
        "zero_rmse": 0.2,
        "zero_mae": 0.1,
    }
    (csv_row,) = read_csv("marks.csv")
    assert {key: row[key] for key in expected} == pytest.approx(expected)
    assert {key: float(csv_row[key]) for key in expected} == pytest.approx(expected, abs=1e-6)
    assert (row["evaluation"], row["correlation"], row["fallback_reason"]) == ("open_loop", None, None)
    stdout = capsys.readouterr().out
    assert "0.1732  0.1500            -  constant baseline" in stdout
    assert "its steering is the same for every row" in stdout


def test_predictions_are_those_of_the_model_on_each_frame(run_evaluate, road):
    (row,) = run_evaluate(LAKE_MODEL, "--open-loop", road, "--predictions", "rows.csv")
    predictions = read_csv("rows.csv")
    assert [int(item["line"]) for item in predictions] == list(range(1, 501))
    policy = load_policy(LAKE_MODEL)
    for item in predictions[::37]:
        expected = policy.predict_steering(read_image(road / "IMG" / item["image"]))
        assert float(item["predicted"]) == pytest.approx(expected, abs=1e-6)
    predicted, logged = np.array([(item["predicted"], item["steering"]) for item in predictions], float).T
    assert row["correlation"] == pytest.approx(np.corrcoef(predicted, logged)[0, 1], abs=1e-4)
    assert row["worst_frames"][0]["line"] == 1 + np.abs(predicted - logged).argmax()
    assert row["trained_on_recording"] is False


def test_policy_gets_logged_inputs_in_order_and_is_reset_for_each_episode(tmp_path):
    rows = [0, 1, 2, 100, 101]
    directory = write_recording(tmp_path, [(0, 1, 0, 20 + index) for index in range(5)], rows)
    names = ["follow", "left", "left", "right", "straight"]
    lines = [f"1,{get_image_names(row)[0]},{name},none" for row, name in zip(rows, names, strict=True)]
    (directory / "commands.csv").write_text("\n".join(["format,center,command,light", *lines]))
    (directory / "IMG" / get_image_names(0)[1]).write_bytes(encode_jpeg(np.zeros((160, 320, 3), np.uint8)))
    policy = ObservationLog()
    evaluate_policy_open_loop(policy, directory)
    first, second = policy.episodes
    assert [item.speed_mph for item in first + second] == [20, 21, 22, 23, 24]
    assert [item.time_s for item in first + second] == pytest.approx([0, 0.1, 0.2, 0, 0.1], abs=1e-4)
    assert [item.command for item in first + second] == list(map(Command.from_name, names))
    assert first[0].render_side_camera(1).max() == 0


def test_policy_is_reset_after_a_long_gap_but_not_after_one_missing_image(tmp_path):
    directory = write_recording(tmp_path, [(0, 1, 0, 20)] * 40)
    for row in (3, *range(10, 30)):
        (directory / "IMG" / get_image_names(row)[0]).unlink()
    policy = ObservationLog()
    evaluate_policy_open_loop(policy, directory)
    assert list(map(len, policy.episodes)) == [9, 10]


def test_turn_signal_is_on_during_a_recorded_lane_change(recording):
    loaded = load_recording(recording)
    loaded.table = loaded.table.assign(x_m=0.0, offset_m=0.0, displaced=0, target_mph=20.0, lane=[0] * 6 + [1] * 14)
    policy = ObservationLog()
    evaluate_policy_open_loop(policy, loaded)
    assert [policy.episodes[0][row].turn_signal for row in (0, 6, 19)] == [0, 1, 0]


def test_skipped_rows_are_counted_and_logged(recording, caplog):
    (recording / "IMG" / get_image_names(1)[0]).unlink()
    (recording / "IMG" / get_image_names(2)[0]).write_bytes(b"not a JPEG")
    (recording / "IMG" / get_image_names(3)[1]).unlink()  # a side image, which is not needed
    with (recording / "driving_log.csv").open("a") as log:
        log.write(",".join(get_image_names(20)) + ",7,1,0,20\n")
    with caplog.at_level("INFO", "steerclone"):
        result = evaluate_policy_open_loop(ScriptedPolicy(lambda _: 5.0), recording)
    assert (result.metrics.row_count, result.metrics.skipped_row_count) == (18, 3)
    assert [line for line in range(1, 22) if f"line {line}: skipped" in caplog.text] == [2, 3, 21]
    assert set(result.to_dataframe()["predicted"]) == {1.0}


def test_recording_with_only_corrupt_images_is_rejected(recording):
    for path in (recording / "IMG").iterdir():
        path.write_bytes(b"")
    with pytest.raises(UserError, match=r"has a usable center image \(line 1: .* is empty"):
        evaluate_policy_open_loop(ObservationLog(), recording)


def test_non_finite_steering_is_an_error(recording):
    with pytest.raises(UserError, match="steering is nan"):
        evaluate_policy_open_loop(ScriptedPolicy(lambda _: np.nan), recording)


def test_zipped_tub_falls_back_and_leaves_closed_loop_columns_empty(run_evaluate, tub, tmp_path, caplog):
    archive = shutil.make_archive(tmp_path / "car", "zip", tub)
    pilot = write_constant_model(tmp_path / "pilot.h5", 0.1, shape=(120, 160, 3))
    native, resized = run_evaluate(pilot, LAKE_MODEL, "--replay", archive, "--delay", 100, "--csv", "marks.csv")
    assert f"cannot be replayed: {load_recording(archive).calibration.problem} (--camera" in caplog.text
    assert "not used in open loop: --delay" in caplog.text
    assert native["rmse"] == pytest.approx(native["baseline_rmse"])
    assert (native["settings"]["resized_shape"], resized["settings"]["resized_shape"]) == (None, [160, 320, 3])
    assert (native["km"], native["interventions"], native["autonomy"]) == (None, None, None)
    row = read_csv("marks.csv")[0]
    assert tuple(row)[: len(CSV_HEADER)] == CSV_HEADER
    assert {key: row[key] for key in CSV_HEADER if row[key]} == {"model": str(pilot), "evaluation": "open_loop"}
    assert row["fallback_reason"] == native["fallback_reason"]


def test_short_log_and_uncalibrated_camera_fall_back(run_evaluate, constant_model, recording, tmp_path):
    short = write_recording(tmp_path / "short", [(0.1, 1, 0, 20)] * 4)
    assert "too short" in run_evaluate(constant_model, "--replay", short)[0]["fallback_reason"]
    for path in (recording / "IMG").iterdir():
        path.write_bytes(encode_jpeg(np.zeros((48, 64, 3), np.uint8)))
    (row,) = run_evaluate(constant_model, "--replay", recording)
    assert row["rows"] == 20
    assert row["fallback_reason"].startswith(load_recording(recording).calibration.problem)


def test_robustness_suite_and_closed_loop_api_do_not_fall_back(run_evaluate, constant_model, tub):
    with pytest.raises(UserError, match="cannot be replayed"):
        run_evaluate(constant_model, "--replay", tub, "--suite", "robustness")
    with pytest.raises(UserError, match="supports only open-loop"):
        evaluate_policy(constant_model, replay=tub)


def test_possible_replay_stays_closed_loop_and_also_writes_predictions(run_evaluate, constant_model, recording):
    (row,) = run_evaluate(constant_model, "--replay", recording, "--predictions", "rows.csv", "--csv", "marks.csv")
    assert row["evaluation"] == read_csv("marks.csv")[0]["evaluation"] == "closed_loop"
    assert "rmse" not in row
    assert len(read_csv("rows.csv")) == 20


def test_bad_and_hanging_submissions_affect_no_other(run_evaluate, constant_model, recording, tmp_path, monkeypatch):
    monkeypatch.setattr(open_loop_runner, "WORKER_STARTUP_S", 4)
    (tmp_path / "class").mkdir()
    shutil.copy(constant_model, tmp_path / "class" / "ada.h5")
    (tmp_path / "class" / "bob.h5").write_text("corrupt")
    (tmp_path / "hang.py").write_text("import time\ndef steer(observation):\n    time.sleep(1000)\n")
    arguments = ("hang.py:steer", "class", "--open-loop", recording, "--timeout", 4)
    hanging, valid, corrupt = run_evaluate(*arguments, worker_count=2)
    assert "timed out after 4 s" in hanging["error"]
    assert (valid["error"], valid["mae"]) == (None, pytest.approx(0.14))
    assert "bob.h5" in corrupt["error"]
    assert (hanging["rmse"], corrupt["rmse"]) == (None, None)


def test_python_policy_takes_frames_of_any_size_and_is_never_a_wildcard(run_evaluate, tub, tmp_path):
    (tmp_path / "policy.py").write_text("def steer(observation):\n    return observation.frame.shape[0] / 1200\n")
    (row,) = run_evaluate("policy.py:steer", "--open-loop", tub)
    assert row["bias"] == pytest.approx(0)
    with pytest.raises(UserError, match=r"there is no model file or directory \*\.py"):
        run_evaluate("*.py:steer", "--open-loop", tub)


def test_worst_frames_are_distinct_events():
    time_s = np.arange(600) / 10
    errors = 0.9 * np.exp(-(((time_s - 20) / 6) ** 2))  # one wide event, whose slopes exceed the other peaks
    errors[[500, 501]] = -0.2
    errors[502] = 0.1  # in the next episode
    episodes = (np.arange(600) >= 502).astype(int)
    assert find_error_peaks(errors, time_s, episodes, max_count=3) == [200, 500, 502]
    assert find_error_peaks(np.zeros(600), time_s, episodes) == []


def test_training_overlap_is_detected_from_metadata(recording):
    loaded = load_recording(recording)
    summary = to_stored(compute_data_summary([loaded]))

    def detect(*entries, **overrides):
        recordings = [{"name": name, "rows": row_count} for name, row_count in entries]
        return detect_training_overlap({"data": {**summary, **overrides, "recordings": recordings}}, loaded)

    assert detect(("renamed", 20)) is True
    assert detect(("data", 20), mean_steering=0.0) is False
    assert detect(("other", 7), ("data", 20)) is True
    assert detect(("other", 20), ("data", 7)) is False
    assert detect_training_overlap({}, loaded) is None
    assert detect_training_overlap({"data": "text"}, loaded) is None


def test_report_and_images_keep_user_text_as_text(run_evaluate, constant_model, road, tmp_path, page):
    name = "=<b id=injected>$x^$.h5"
    shutil.copy(constant_model, tmp_path / name)
    outputs = ("--report", "report.html", "--plot", "plot.png", "--worst-frames", "worst", "--predictions", "rows.csv")
    rows = run_evaluate(name, LAKE_MODEL, tmp_path / "absent.h5", "--open-loop", road, *outputs, "--csv", "marks.csv")
    assert read_csv("rows.csv")[0]["model"] == read_csv("marks.csv")[0]["model"] == f"'{name}"
    with PIL.Image.open("plot.png") as plot:
        assert plot.format == "PNG"
    frame_count = sum(len(row["worst_frames"]) for row in rows)
    assert len(list(Path("worst").glob("*/*.jpg"))) == frame_count > 2

    html = Path("report.html").read_text()
    assert str(tmp_path) not in html
    assert str(ROOT) not in html
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto((tmp_path / "report.html").as_uri())
    assert name in page.inner_text("#errors")
    assert page.locator("#injected").count() == 0
    assert page.locator(".worst-frames img").count() == frame_count
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_report_is_written_when_no_model_is_scored(run_evaluate, recording, tmp_path):
    (tmp_path / "bad.h5").write_text("corrupt")
    with pytest.raises(SystemExit, match="1"):
        run_evaluate("bad.h5", "--open-loop", recording, "--report", "report.html", "--plot", "plot.png")
    assert "No model was scored" in Path("report.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (("--predictions", "data/driving_log.csv"), "part of a recording"),
        (("--plot", "data/IMG/plot.png"), "part of a recording"),
        (("--worst-frames", "data/IMG/worst"), "part of a recording"),
        (("--worst-frames", "data"), "already exists"),
        (("--predictions", "same.csv", "--csv", "same.csv"), "two outputs"),
    ],
)
def test_outputs_replace_no_input_and_no_other_output(run_evaluate, recording, arguments, expected_message):
    with pytest.raises(UserError, match=expected_message):
        run_evaluate(LAKE_MODEL, "--open-loop", recording, *arguments)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (("--open-loop", "data", "--laps", 2), "--open-loop does not drive, so --laps does not apply"),
        (("--predictions", "rows.csv"), "add --open-loop DATA"),
    ],
)
def test_conflicting_options_are_rejected(run_evaluate, capsys, arguments, expected_message):
    with pytest.raises(SystemExit):
        run_evaluate(LAKE_MODEL, *arguments)
    assert expected_message in capsys.readouterr().err


def test_frames_are_streamed(road):
    tracemalloc.start()
    try:
        evaluate_policy_open_loop(ScriptedPolicy(lambda _: 0.0), road)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 200 * 160 * 320 * 3  # of its 500 frames


def test_command_imports_no_heavy_library(recording):
    command = [sys.executable, "-X", "importtime", ROOT / "evaluate.py", LAKE_MODEL, "--open-loop", recording]
    stderr = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    modules = {line.rpartition("|")[2].strip() for line in stderr.splitlines()}
    assert "pandas" in modules
    assert not modules & {"tensorflow", "keras", "numba", "matplotlib", "scipy"}
