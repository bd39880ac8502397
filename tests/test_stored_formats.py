"""Files that steerclone 0.1.0 wrote load completely, and its models give the same outputs."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import draw_recording, run_script

from steerclone import TrainConfig
from steerclone.algorithms.autoencoder.inference import AutoencoderRunner
from steerclone.algorithms.dagger.store import RunStore
from steerclone.core.images import read_image
from steerclone.core.types import Command, Observation
from steerclone.core.warp import InputCrop
from steerclone.datasets.ground_truth import GroundTruthReader
from steerclone.datasets.recording import Recording
from steerclone.model_io.checkpoint import read_checkpoint
from steerclone.policies.neural import NeuralPolicy
from steerclone.policies.perception import PerceptionDecoder
from steerclone.scripts import preprocess

FIXTURES = Path(__file__).with_name("fixtures") / "format-1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())


def test_recording_loads_with_every_sidecar():
    recording = Recording.from_log(FIXTURES / "recording/driving_log.csv")
    assert recording.skipped_rows == []
    assert recording.notes == []
    assert recording.get_image_mask().sum() == 9
    assert not recording.table.isna().any(axis=None)
    for name in ("poses.csv", "surroundings.csv"):
        stored_table = np.genfromtxt(FIXTURES / "recording" / name, delimiter=",", skip_header=1)[:, 2:]
        for stored_column in stored_table.T:
            assert any(np.array_equal(stored_column, column) for _, column in recording.table.items())
    ground_truth = GroundTruthReader([recording]).read_batch(np.arange(3), [True] * 3, InputCrop())
    assert ground_truth[..., 0].min() == 0


def test_corrections_load_with_the_rows_between_interventions():
    dataset = preprocess.load_dataset(FIXTURES / "corrections", TrainConfig())
    assert [recording.is_corrections for recording in dataset.recordings] == [True, False]
    assert dataset.labels.logged.tolist() == [-0.4] * 4 + [0.1] * 5
    assert set(dataset.signals.command) == {Command.LEFT}
    assert dataset.signals.acceleration[:4] == pytest.approx(-0.5)


@pytest.mark.parametrize(
    ("name", "attachment_names"), [("safety", {"safety", "novelty"}), ("views", {"views"}), ("mixture", set())]
)
def test_model_gives_the_stored_actions(name, attachment_names):
    policy = NeuralPolicy.from_file(FIXTURES / f"models/{name}.h5")
    assert set(policy.checkpoint.attachments) == attachment_names
    policy.reset()
    frames = map(read_image, sorted(FIXTURES.glob("recording/IMG/center*")))
    steps = zip(frames, (0.0, 0.2, 0.4), (Command.FOLLOW, Command.RIGHT, Command.STRAIGHT), strict=True)
    actions = [policy.select_action(Observation(frame, 12.0, time_s, command, 1)) for frame, time_s, command in steps]
    assert np.array(actions) == pytest.approx(np.array(EXPECTED[name]), abs=1e-5)


def test_decoders_give_the_stored_outputs():
    runner = AutoencoderRunner(FIXTURES / "models/autoencoder.h5")
    samples = runner.generate_samples(np.random.default_rng(0), [0, 1, 2])
    assert np.mean(samples, axis=(1, 2, 3)) == pytest.approx(EXPECTED["autoencoder"], abs=0.01)
    checkpoint = read_checkpoint(FIXTURES / "models/views.h5")
    inputs = NeuralPolicy(checkpoint).encode_frame(np.zeros((160, 320, 3), np.uint8))
    assert PerceptionDecoder(checkpoint)(inputs).depth_m.shape == (64, 160)


def test_frames_load_with_their_telemetry(tmp_path):
    model_path = FIXTURES / "models/views.h5"
    result = run_script("video.py", FIXTURES / "frames", "--model", model_path, "--out", "video.mp4", cwd=tmp_path)
    assert "3 frames" in result.stdout
    assert result.stderr == ""


def test_dagger_run_keeps_its_name_whatever_the_learning_rate(tmp_path):
    shutil.copytree(FIXTURES / "saved_models", tmp_path, dirs_exist_ok=True)
    (manifest_path,) = tmp_path.glob("dagger-*/run.json")
    settings = json.loads(manifest_path.read_text()) | {"learning_rate": 6e-4, "safety": True}
    del settings["format"], settings["version"]
    assert RunStore(tmp_path, settings, "dagger", []).directory == manifest_path.parent


@pytest.mark.slow
def test_dagger_run_is_resumed(tmp_path):
    shutil.copytree(FIXTURES / "saved_models", tmp_path / "saved_models")
    draw_recording(tmp_path / "road", rows=720)
    options = ("--replay", "road", "--rounds", 1, "--km", 0.1, "-s", 1000, "--json", "-")
    result = run_script("dagger.py", *options, cwd=tmp_path)
    first_round, second_round = json.loads(result.stdout)["rounds"]
    (run_directory,) = tmp_path.glob("saved_models/dagger-*")
    stored_metrics = json.loads((run_directory / "round-0/test/result.json").read_text())
    assert "Round 0: training" not in result.stderr
    assert first_round.items() >= stored_metrics.items()
    assert second_round.keys() == first_round.keys() | {"successes"}  # which format 1 did not store
    assert second_round["queries"] > 0
