"""Full disks, killed processes, and malformed input."""

import json
import operator
import os
import signal
import subprocess
import sys
import time

import h5py
import numpy as np
import pytest
from helpers import GRAY_JPEG, ROOT, ServerProcess, build_command, exit_on_first_call, run_script, wait_until
from hypothesis import given
from hypothesis import strategies as st
from test_drive import GRAY_BASE64, LegacyClient

from steerclone.core.geometry import FRAME_SHAPE
from steerclone.core.types import Observation
from steerclone.datasets.readers import read_rows
from steerclone.datasets.recording import Recording
from steerclone.model_io.checkpoint import read_checkpoint
from steerclone.policies.neural import NeuralPolicy
from steerclone.training import prefetch
from steerclone.utils import parallel
from steerclone.utils.errors import UserError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit and fork")
LAKE_MODEL = ROOT / "saved_models/lake.h5"
PREVIOUS_CONTENT = "previous"
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=5,
)


def run_with_size_limit(size_bytes, *arguments, cwd):
    """Run a script with a file size limit, which emulates a full disk, and return the stderr of its failure."""
    command = ["prlimit", f"--fsize={size_bytes}", *build_command(*arguments)]
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1"}
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, env=environment)
    assert result.returncode == 1, result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    return result.stderr


@pytest.mark.slow
def test_full_disk_preserves_the_previous_model_video_and_table(road, tmp_path):
    commands = {
        "model.h5": ("model.py", "--from", LAKE_MODEL, "-n0"),
        "video.mp4": ("video.py", road / "IMG", "--out", "video.mp4"),
        "rows.csv": ("preprocess.py", road, "--csv", "rows.csv"),
    }
    for name, arguments in commands.items():
        (tmp_path / name).write_text(PREVIOUS_CONTENT)
        assert "too large" in run_with_size_limit(20_000, *arguments, cwd=tmp_path)
        assert (tmp_path / name).read_text() == PREVIOUS_CONTENT
    assert [path.name for path in tmp_path.rglob("*.*") if path.stat().st_size > len(PREVIOUS_CONTENT)] == []


@pytest.mark.slow
def test_full_disk_leaves_no_truncated_csv_line(tmp_path):
    run_script("simulate.py", "record", "--laps", 0.01, "--out", "warmup", cwd=tmp_path)
    run_with_size_limit(40_000, "simulate.py", "record", "--out", "truncated", cwd=tmp_path)
    recording = Recording.from_log(tmp_path / "truncated/driving_log.csv")
    assert len(recording.table) > 100
    assert not recording.skipped_rows
    assert all(path.read_text().endswith("\n") for path in (tmp_path / "truncated").glob("*.csv"))


@pytest.mark.slow
def test_concurrent_training_runs_lose_no_model_when_one_is_killed(road, tmp_path):
    (tmp_path / "model.h5").write_bytes(LAKE_MODEL.read_bytes())
    processes = [
        subprocess.Popen(build_command("model.py", road, "-n1", "-s256", "--seed", seed), cwd=tmp_path)
        for seed in range(3)
    ]
    wait_until(lambda: any(tmp_path.glob("saved_models/*")), 200)
    processes[0].kill()
    assert [process.wait() for process in processes][1:] == [0, 0]
    saved_paths = [path for path in tmp_path.glob("saved_models/*/*.h5") if "partial" not in path.name]
    assert LAKE_MODEL.read_bytes() in [path.read_bytes() for path in saved_paths]
    assert {1, 2} <= {NeuralPolicy.from_file(path).checkpoint.metadata["recipe"]["seed"] for path in saved_paths}
    assert (tmp_path / "model.h5").read_bytes() in [path.read_bytes() for path in saved_paths]


def test_job_of_a_killed_worker_is_retried(tmp_path):
    marker_paths = [tmp_path / "a", tmp_path / "b"]
    assert list(parallel.map_in_parallel(exit_on_first_call, marker_paths, "")) == ["a", "b"]


@pytest.mark.parametrize("is_detected", [True, False])
def test_workers_that_are_killed_while_idle_are_replaced(is_detected):
    with parallel.WorkerPool(1, force_subprocess=True) as pool:
        (worker_pid,) = pool.map_jobs(operator.call, [os.getpid], "")
        os.kill(worker_pid, signal.SIGKILL)
        if is_detected:
            wait_until(lambda: not pool._pool.active)
        assert list(pool.map_jobs(len, [bytes(200_000)] * 20, "")) == [200_000] * 20


def test_batches_from_processes_arrive_intact_and_in_order():
    def make_batch(step):
        time.sleep(0.003 * (step % 3))
        return [np.full((50, 70), step)], {"steering": np.arange(5.0) * step}

    batches = list(prefetch.prefetch_in_processes(make_batch, step_count=40, worker_count=2))
    assert len(batches) == 40
    for step, (inputs, targets) in enumerate(batches):
        assert (inputs[0] == step).all()
        assert targets["steering"][1] == step


@pytest.fixture(scope="module")
def client(constant_model, tmp_path_factory):
    server = ServerProcess([constant_model], tmp_path_factory.mktemp("fuzzed"))
    yield LegacyClient(server.port)
    server.interrupt()


TELEMETRY_FIELDS = ("speed", "image", "sim_time", "command", "indicator", "left", "right")


@given(st.dictionaries(st.sampled_from(TELEMETRY_FIELDS), JSON_VALUES, max_size=3))
def test_malformed_telemetry_gets_a_reply_and_does_not_affect_the_next_frame(client, overrides):
    client.send_telemetry({"speed": "5", "image": GRAY_BASE64, **overrides})
    assert all(-1 <= value <= 1 for value in client.receive_action())
    assert client.request_action()[0] == -0.04


TUB_RECORD = {"_index": 0, "_timestamp_ms": 1000, "cam/image_array": "0.jpg", "user/angle": 0.5, "user/throttle": 0.1}


@given(
    st.dictionaries(st.sampled_from([*TUB_RECORD, "user/mode"]), JSON_VALUES, max_size=2),
    st.lists(JSON_VALUES, max_size=5),
)
def test_malformed_tub_is_read_or_rejected(tmp_path, overrides, manifest):
    (tmp_path / "images").mkdir(exist_ok=True)
    (tmp_path / "images/0.jpg").write_bytes(GRAY_JPEG)
    (tmp_path / "catalog_0.catalog").write_text(
        json.dumps(TUB_RECORD | overrides) + "\n" + json.dumps(TUB_RECORD | {"_index": 1})
    )
    for lines in (manifest, [[], [], {}, {}, {"paths": ["catalog_0.catalog"], "deleted_indexes": manifest}]):
        (tmp_path / "manifest.json").write_text("\n".join(map(json.dumps, lines)))
        try:
            rows = read_rows(tmp_path / "manifest.json").rows
        except UserError:
            continue
        assert all(-1.001 <= row.steering <= 1.001 for row in rows)


@given(st.sampled_from(("seen", "distance", "threshold", "smoothing_s")), JSON_VALUES)
def test_malformed_monitor_settings_are_usable_or_rejected(tmp_path, name, value):
    (tmp_path / "model.h5").write_bytes(LAKE_MODEL.read_bytes())
    with h5py.File(tmp_path / "model.h5", "r+") as file:
        attributes = file["steerclone_parts/novelty"].attrs
        description = json.loads(attributes["part"])
        attributes["part"] = json.dumps(description | {"settings": description["settings"] | {name: value}})
    try:
        policy = NeuralPolicy(read_checkpoint(tmp_path / "model.h5"))
    except UserError:
        return
    frame = np.zeros(FRAME_SHAPE, np.uint8)
    for time_s in (0.0, 0.0, 0.1):
        assert -1 <= policy.select_action(Observation(frame, 5.0, time_s)).steering <= 1


@pytest.mark.slow
def test_full_disk_leaves_no_truncated_frame_in_the_output_directory(tmp_path):
    run_script("simulate.py", "record", "--laps", 0.01, "--out", "warmup", cwd=tmp_path)
    run_with_size_limit(3000, "simulate.py", "record", "--out", "recording", cwd=tmp_path)
    run_with_size_limit(3000, "drive.py", LAKE_MODEL, "frames", "--sim", "lake", "--laps", 0.01, cwd=tmp_path)
    assert not [*tmp_path.glob("recording/**/*.*"), *tmp_path.glob("frames/*")]


def test_killed_encoder_preserves_the_previous_video(road, tmp_path):
    (tmp_path / "video.mp4").write_text(PREVIOUS_CONTENT)
    with subprocess.Popen(
        build_command("video.py", road / "IMG", "--model", LAKE_MODEL, "--out", "video.mp4"), cwd=tmp_path
    ) as process:
        wait_until(lambda: any(tmp_path.glob("video.partial-*")))
        process.kill()
    assert (tmp_path / "video.mp4").read_text() == PREVIOUS_CONTENT
