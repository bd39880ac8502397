"""Training through `model.py` and the Python API: what is trained, what is saved, and reproducibility."""

import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from helpers import (
    build_command,
    draw_recording,
    get_image_names,
    run_expecting_error,
    run_script,
    write_constant_model,
    write_recording,
)
from test_augment import BACKBONE_NAMES

import steerclone as sc
from steerclone.backend import keras
from steerclone.core.camera import UNITY_CAMERA
from steerclone.core.geometry import FRAME_SHAPE
from steerclone.core.images import read_image
from steerclone.core.warp import CameraPoses, ViewSynthesizer
from steerclone.datasets.sampler import Sampler
from steerclone.model_io.checkpoint import read_checkpoint
from steerclone.scripts import preprocess
from steerclone.training.loop import TrainSchedule, fit_model
from steerclone.training.pretrained import find_input_crop

FRAME_INDEX = 30


def read_weights(model_path):
    """Return all the weights of a model file as one vector."""
    layers = read_checkpoint(model_path).graph.layers
    return np.concatenate([np.ravel(weight) for layer in layers for weight in layer.weights])


def train_one_epoch(recording_directory, samples_per_epoch=256, **settings):
    config = sc.TrainConfig.from_preset(epochs=1, samples_per_epoch=samples_per_epoch, **settings)
    return sc.train_model(sc.load_dataset(recording_directory, config), config)


@pytest.fixture
def trained_model_path(trained):
    output_directory, _ = trained
    return output_directory / "model.h5"


@pytest.fixture
def center_frame(road):
    return read_image(road / "IMG" / get_image_names(FRAME_INDEX)[0])


def test_trained_model_drives_a_road_outside_its_training_set(trained_model_path, tmp_path):
    test_recording = draw_recording(tmp_path / "test", 200, phase=2.0)
    process = run_script("evaluate.py", trained_model_path, "--replay", test_recording, "--json", "-", cwd=tmp_path)
    (metrics,) = json.loads(process.stdout)
    assert metrics["interventions"] == 0
    assert metrics["mean_offset_m"] < 0.6


def test_run_is_saved_and_summarized_without_tensorflow_logs(trained):
    output_directory, process = trained
    (run_directory,) = (output_directory / "saved_models").iterdir()
    assert {path.name for path in run_directory.iterdir()} >= {"model.h5", "loss.csv", "loss.png", "report.html"}
    assert (run_directory / "model.h5").read_bytes() == (output_directory / "model.h5").read_bytes()
    assert "always predicting the mean" in process.stdout
    assert "0 interventions" in process.stdout
    for line in process.stderr.splitlines():
        assert line.startswith(("Training", "Epoch", "Warning: too little"))


def test_stock_keras_loads_the_model_and_matches_the_policy(trained_model_path, center_frame, tmp_path):
    shutil.copy(trained_model_path, tmp_path)
    np.save(tmp_path / "frame.npy", center_frame[None])
    code = "import keras, numpy; print(keras.models.load_model('model.h5')(numpy.load('frame.npy')).numpy().tolist())"
    process = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True)
    ((expected,),) = json.loads(process.stdout)
    assert sc.load_policy(tmp_path / "model.h5").predict_steering(center_frame) == pytest.approx(expected, abs=1e-4)


def test_metadata_has_the_config_and_data_summary_but_no_paths(trained_model_path, road):
    metadata = read_checkpoint(trained_model_path).metadata
    assert metadata["format"] == 1
    assert metadata["recipe"]["seed"] == 0
    assert metadata["data"]["median_speed_mph"] == 20
    assert str(road.parent) not in json.dumps(metadata)


@pytest.mark.parametrize("backbone_name", BACKBONE_NAMES)
def test_training_and_driving_get_the_same_pixels(road, center_frame, backbone_name):
    config = sc.TrainConfig(net=backbone_name)
    crop_layer, resize_layer = preprocess.build_crop_layers(config.crop, FRAME_SHAPE)
    (driving_image,) = resize_layer(crop_layer(center_frame[None].astype(np.float32))).numpy()

    cached_frame = sc.load_dataset(road, config, quiet=True).frames.get_frame(FRAME_INDEX, 0)
    recorded_pose = CameraPoses(np.zeros(1), np.zeros(1))
    training_image = ViewSynthesizer(recorded_pose, np.array([0]), config.crop, UNITY_CAMERA).warp_frame(
        0, cached_frame
    )
    assert np.abs(training_image - driving_image).mean() < 1


def test_pilotnet_2016_matches_the_paper(road, center_frame, tmp_path):
    result = train_one_epoch(road, net="pilotnet-2016")
    assert sum(np.prod(weight.shape) for weight in result.keras_model.trainable_weights) == 252_219
    assert result.keras_model.get_layer("yuv").output.shape == (None, 66, 200, 3)
    result.save_checkpoint(tmp_path / "model.h5")
    assert find_input_crop(read_checkpoint(tmp_path / "model.h5")) == preprocess.PILOTNET_2016_CROP
    expected = result.keras_model(center_frame[None].astype(np.float32)).numpy().item()
    assert sc.load_policy(tmp_path / "model.h5").predict_steering(center_frame) == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_seed_determines_the_weights_and_previous_models_are_kept(road, tmp_path):
    (tmp_path / "model.h5").write_text("existing file")
    weights = []
    for index, seed in enumerate((1, 1, 2)):
        # The first run has another hash seed than the forked ones.
        run_script("model.py", "-d", road, "--seed", seed, "-n", 1, "-s", 256, cwd=tmp_path, new_interpreter=index == 0)
        weights.append(read_weights(tmp_path / "model.h5"))
    assert np.array_equal(weights[0], weights[1])
    assert not np.array_equal(weights[0], weights[2])
    assert len(list(tmp_path.glob("saved_models/*/model.h5"))) == 3
    assert [path.read_text() for path in tmp_path.glob("saved_models/*/replaced-*")] == ["existing file"]


def test_epoch_has_the_requested_step_count_and_validates_each_row_once(road, monkeypatch):
    validated_rows = []
    iter_original_batches = Sampler.iter_validation_batches

    def iter_recorded_batches(sampler, batch_size):
        for batch in iter_original_batches(sampler, batch_size):
            validated_rows.extend(batch.rows)
            yield batch

    monkeypatch.setattr(Sampler, "iter_validation_batches", iter_recorded_batches)
    history = train_one_epoch(road, samples_per_epoch=200, batch_size=40, validation_fraction=0.026).history
    assert history.epochs[0].steps == 5
    assert len(validated_rows) == len(set(validated_rows)) == 13


def test_best_weights_are_restored_when_later_epochs_are_worse():
    """Training moves the weight toward 9, and validation is best at 1."""
    network = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")])
    ones = np.ones((4, 1), np.float32)

    def compute_loss(outputs, targets):
        errors = outputs - targets["steering"]
        return errors**2, errors

    history = fit_model(
        network,
        keras.optimizers.SGD(),
        compute_loss,
        lambda _step: ([ones], {"steering": 9 * ones}),
        TrainSchedule(epochs=3, steps_per_epoch=1, learning_rate=0.1),
        iter_validation_batches=lambda: [([ones], {"steering": ones})],
    )
    assert history.best_epoch == 1
    assert network.get_weights()[0].item() == pytest.approx(1.8)


def test_fine_tuning_starts_from_the_pretrained_weights(trained_model_path, road, tmp_path):
    train_one_epoch(road, pretrained=trained_model_path).save_checkpoint(tmp_path / "model.h5")
    weight_changes = read_weights(tmp_path / "model.h5") - read_weights(trained_model_path)
    assert 0 < np.abs(weight_changes).max() < 0.02


def test_third_party_model_can_be_fine_tuned(road, tmp_path):
    pretrained_path = write_constant_model(tmp_path / "third_party.h5", 0.5)
    run_script("model.py", road, "--from", pretrained_path, "-n", 1, "-s", 64, "-b", 8, cwd=tmp_path)
    assert not np.array_equal(read_weights(tmp_path / "model.h5"), read_weights(pretrained_path))


@pytest.mark.slow
def test_sigint_saves_a_loadable_model(road, tmp_path):
    command = build_command("model.py", road, "-n", 1000, "-s", 1000)
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("Epoch 2"))
        process.send_signal(signal.SIGINT)
        stdout, _ = process.communicate(timeout=60)
    assert "Kept the best model" in stdout
    assert process.returncode == 130
    assert sc.load_policy(tmp_path / "model.h5").checkpoint.metadata["history"]["interrupted"]


def test_small_center_only_recordings_in_the_default_directory_are_combined(tmp_path):
    data_directory = tmp_path / "data"
    for name, speed_mph in (("one", 8), ("two", 8.5)):
        directory = write_recording(data_directory / name, [(0.1, 1, 0, speed_mph)] * 4)
        for image_path in [*directory.glob("IMG/left*"), *directory.glob("IMG/right*")]:
            image_path.unlink()
    (data_directory / "three").mkdir()
    (data_directory / "three" / "driving_log.csv").touch()

    stderr = run_script("model.py", cwd=tmp_path).stderr
    assert "three/driving_log.csv has no usable rows" in stderr.replace("\\", "/")
    policy = sc.load_policy(tmp_path / "model.h5")
    assert [recording["name"] for recording in policy.checkpoint.metadata["data"]["recordings"]] == ["one", "two"]
    assert policy.speed_controller.target_mph == 8.25


def test_missing_data_error_gives_the_path_and_how_to_record(tmp_path):
    message = run_expecting_error("model.py", "no-such-directory", cwd=tmp_path)
    assert str(tmp_path / "no-such-directory") in message
    assert "Training Mode" in message
    assert not list(tmp_path.iterdir())
