"""Regularizers, presets, the data and settings of `--from`, and cache invalidation."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, write_constant_model, write_recording
from test_tubs import TUB_FRAME_SHAPE, write_tub

import steerclone as sc
from steerclone.algorithms.dagger.store import RunStore
from steerclone.backend import keras
from steerclone.cli.train_options import parse_train_arguments
from steerclone.core.geometry import FRAME_SHAPE
from steerclone.model_io.checkpoint import read_checkpoint, write_checkpoint
from steerclone.scripts import augment, model
from steerclone.training.config import FINE_TUNING_LEARNING_RATE
from steerclone.training.loop import TrainSchedule, fit_model
from steerclone.training.muon import Muon
from steerclone.training.resolution import resolve_config
from steerclone.training.selection import select_training_data
from steerclone.training.sources import find_sources, write_sources
from steerclone.utils import fingerprints

TOWN_MODEL_PATH = ROOT / "saved_models/town.h5"
LOG_VALUES = [(0.1, 1, 0, 20)] * 5


@pytest.fixture
def parse_arguments(monkeypatch, tmp_path):
    """Parses a command line of `model.py`, and leaves it in `sys.argv` for `model.main`."""
    monkeypatch.chdir(tmp_path)

    def parse_command_line(*arguments):
        monkeypatch.setattr(sys, "argv", ["model.py", *map(str, arguments)])
        return parse_train_arguments(
            augment=augment.AUGMENTATIONS, optimizer=model.OPTIMIZERS, loss=model.STEERING_LOSSES
        )

    return parse_command_line


@pytest.fixture
def fine_tuning_config(tmp_path, monkeypatch):
    """Its pretrained model has a run that lists the recordings `first` and `second`."""
    monkeypatch.chdir(tmp_path)
    directories = [write_recording(tmp_path / name, LOG_VALUES) for name in ("first", "second")]
    dataset = sc.load_dataset(directories, sc.TrainConfig(), quiet=True)
    run_directory = tmp_path / "saved_models/run"
    write_minimal_checkpoint(run_directory / "model.h5", {"data": dataset.to_metadata()})
    write_sources(run_directory, dataset.recordings)
    return sc.TrainConfig(pretrained=shutil.copy(run_directory / "model.h5", tmp_path))


def write_minimal_checkpoint(path, metadata):
    output_layer = keras.layers.Dense(1, kernel_initializer="zeros")
    layers = [keras.Input(FRAME_SHAPE), keras.layers.GlobalAveragePooling2D(), output_layer]
    write_checkpoint(path, keras.Sequential(layers), metadata)
    return path


def write_corrections(directory):
    write_recording(directory, [(-0.4, 1, 0, 20)] * 5, range(100, 105))
    (directory / "corrections.json").write_text('{"format": 1}')
    return directory


def train_linear_layer(**layer_options):
    """Fit y = the sum of 8 inputs, and return the kernel."""
    initializer = keras.initializers.Constant(0.5)
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer=initializer, **layer_options)
    inputs = np.random.default_rng(0).normal(size=(64, 8)).astype(np.float32)
    batch = ([inputs], {"steering": inputs.sum(axis=1)})

    def compute_loss(outputs, targets):
        errors = outputs[:, 0] - targets["steering"]
        return errors**2, errors

    fit_model(
        keras.Sequential([keras.Input((8,)), layer]),
        Muon(),
        compute_loss,
        lambda _step: batch,
        TrainSchedule(epochs=1, steps_per_epoch=200, learning_rate=0.05),
        iter_validation_batches=lambda: [batch],
        quiet=True,
    )
    return layer.get_weights()[0]


def test_layer_losses_and_constraints_are_applied():
    assert train_linear_layer() == pytest.approx(1, abs=0.02)
    assert train_linear_layer(kernel_regularizer=keras.regularizers.L2(1000)) == pytest.approx(0, abs=0.02)
    # The minimum of (y - target)^2 + y^2 is at half the target, however the batch is sharded.
    assert train_linear_layer(activity_regularizer=keras.regularizers.L2(1)) == pytest.approx(0.5, abs=0.02)
    constrained_kernel = train_linear_layer(kernel_constraint=keras.constraints.MaxNorm(0.3))
    assert np.linalg.norm(constrained_kernel) == pytest.approx(0.3, abs=1e-3)


@pytest.mark.slow
def test_layer_losses_and_constraints_are_applied_on_jax(tmp_path):
    # Installed in the virtual environment, JAX would slow every import of TensorFlow.
    pip_arguments = ["install", "--quiet", "--no-deps", "--no-compile", "--target", tmp_path, "jax", "jaxlib"]
    subprocess.run([sys.executable, "-m", "pip", *pip_arguments], check=True, capture_output=True)
    code = (
        "import steerclone; steerclone.configure_backend(); import test_fine_tuning as tests; "
        "assert tests.keras.backend.backend() == 'jax'; tests.test_layer_losses_and_constraints_are_applied()"
    )
    environment = {**os.environ, "STEERCLONE_BACKEND": "jax", "PYTHONPATH": os.pathsep.join([*sys.path, str(tmp_path)])}
    process = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize(
    ("options", "expects_conversion"),
    [
        ("", True),
        ("--novelty", True),
        ("data -n 0", True),
        ("data", False),
        ("--lessons town", False),
        ("-l 0.01", False),
        ("--augment none", False),
        ("--safety", False),
    ],
)
def test_from_converts_only_without_training_options(parse_arguments, constant_model, options, expects_conversion):
    for pretrained_path, output_name in ((constant_model, "model.h5"), (TOWN_MODEL_PATH, "model.tflite")):
        config = parse_arguments("--from", pretrained_path, "--out", output_name, *options.split()).config
        assert (config.epochs == 0) == expects_conversion


def test_fine_tuning_inherits_data_settings(parse_arguments):
    config = parse_arguments("--from", TOWN_MODEL_PATH).config
    assert config.augment == "town"
    assert config.balance == "situation"


def test_fine_tuning_defaults_to_a_lower_learning_rate(fine_tuning_config):
    dataset = sc.load_dataset("first", fine_tuning_config, quiet=True)
    assert resolve_config(fine_tuning_config, dataset).learning_rate == FINE_TUNING_LEARNING_RATE


def test_flags_override_inherited_settings_and_an_unknown_one_is_rejected(parse_arguments, tmp_path):
    stored_config = {"labels": "offset", "side_offset": 0.3, "augment": "custom"}
    pretrained_path = write_minimal_checkpoint(tmp_path / "pretrained.h5", {"recipe": stored_config})
    config = parse_arguments("--from", pretrained_path, "--augment", "none").config
    assert config.labels == "offset"
    assert config.side_offset == 0.3
    assert config.augment == "none"

    write_recording(tmp_path / "data", LOG_VALUES)
    with pytest.raises(sc.UserError, match=r"augment='custom'.*pretrained\.h5"):
        parse_arguments("--from", pretrained_path)


def test_lessons_option_keeps_the_wayve_preset(parse_arguments):
    args = parse_arguments("--net", "wayve", "--lessons", "town-truth", "pull-away", "obstacles")
    assert args == parse_arguments("--net", "wayve")
    assert args.config.augment == "wayve"
    assert args.config.desire is True
    assert args.config.samples_per_epoch == 140_000
    assert parse_arguments("--net", "wayve", "--sides").config.lessons == ("urban",)

    config = parse_arguments("--net", "wayve", "--lessons", "urban-small", "-b", 64).config
    assert config.augment == "wayve"
    assert config.desire is False
    assert config.batch_size == 64


def test_from_without_data_uses_the_sources_of_the_model(fine_tuning_config, tmp_path, constant_model):
    expected_logs = [tmp_path / name / "driving_log.csv" for name in ("first", "second")]
    assert select_training_data([], fine_tuning_config) == expected_logs
    assert find_sources(read_checkpoint(TOWN_MODEL_PATH)).demonstration_names == ["town", "obstacles"]
    assert find_sources(read_checkpoint(ROOT / "saved_models/simulator.h5")).demonstration_names == ["varied"]
    for pretrained_path in (ROOT / "saved_models/lake.h5", constant_model):
        with pytest.raises(sc.UserError, match="Name DATA"):
            select_training_data([], sc.TrainConfig(pretrained=pretrained_path))


def test_corrections_are_mixed_with_the_sources(fine_tuning_config, tmp_path):
    corrections_directory = write_corrections(tmp_path / "corrections")
    assert len(select_training_data([corrections_directory], fine_tuning_config)) == 3
    explicit_paths = [corrections_directory, tmp_path / "first"]
    assert select_training_data(explicit_paths, fine_tuning_config) == explicit_paths


@pytest.mark.parametrize("stored_format", [1, 2])
@pytest.mark.parametrize("change", ["moved", "replaced"])
def test_unavailable_source_is_reported_and_skipped(fine_tuning_config, tmp_path, caplog, change, stored_format):
    sources_path = tmp_path / "saved_models/run/sources.json"
    if stored_format == 1:
        logs = json.loads(sources_path.read_text())["logs"]
        sources_path.write_text(json.dumps({"format": 1, "logs": logs}))
    assert len(find_sources(fine_tuning_config.pretrained_checkpoint).logs) == 2

    (tmp_path / "second").rename(tmp_path / "moved")
    if change == "replaced":
        write_recording(tmp_path / "second", [(-0.2, 1, 0, 20)] * 5)
    paths = select_training_data([write_corrections(tmp_path / "corrections")], fine_tuning_config)
    assert tmp_path / "second/driving_log.csv" not in paths
    (warning,) = [message for message in caplog.messages if "may forget" in message]
    assert str(tmp_path / "second") in warning
    with pytest.raises(sc.UserError, match="second"):
        select_training_data([], fine_tuning_config)


def test_source_with_appended_rows_still_matches(fine_tuning_config, tmp_path):
    shutil.rmtree(tmp_path / "second")
    write_recording(tmp_path / "second", LOG_VALUES + [(0.3, 1, 0, 20)] * 3)
    sources = find_sources(fine_tuning_config.pretrained_checkpoint)
    assert sources.problems == []
    assert len(sc.load_recording(sources.logs[1]).table) == 8


@pytest.mark.parametrize("activation", ["linear", "tanh"])
def test_model_that_expects_scaled_pixels_is_rejected_with_a_suggested_recipe(parse_arguments, tmp_path, activation):
    output_layer = keras.layers.Dense(1, activation, kernel_initializer=keras.initializers.Constant(0.2))
    layers = [keras.Input(TUB_FRAME_SHAPE), keras.layers.GlobalAveragePooling2D(), output_layer]
    keras.Sequential(layers).save("third_party.h5")
    write_tub(tmp_path / "tub", 20)
    for epochs in (0, 1):
        parse_arguments("tub", "--from", "third_party.h5", "-n", epochs)
        with pytest.raises(sc.UserError, match="pass --recipe scale:255 "):
            model.main()
    assert not Path("model.h5").exists()


@pytest.mark.parametrize("data_arguments", [["tub"], []])
def test_conversion_keeps_the_frame_shape_of_a_small_camera(parse_arguments, tmp_path, data_arguments):
    write_constant_model(tmp_path / "third_party.h5", 0.1, shape=TUB_FRAME_SHAPE)
    write_tub(tmp_path / "tub", 20)
    parse_arguments(*data_arguments, "--from", "third_party.h5", "--recipe", "scale:255", "-n", 0)
    model.main()
    converted = read_checkpoint(tmp_path / "model.h5")
    assert converted.input_shape == converted.frame_shape == TUB_FRAME_SHAPE


def test_dagger_run_is_reused_after_an_upgrade_but_not_after_an_edit(tmp_path):
    script_path = tmp_path / "model.py"

    def open_run(source_code):
        script_path.write_text(source_code)
        return RunStore(tmp_path, {"seed": 0}, "safe", [script_path]).directory

    run_directory = open_run("released")
    legacy_directory = run_directory.rename(run_directory.with_name(run_directory.name[:-8]))
    (legacy_directory / "run.json").write_text(json.dumps({"format": 1, "version": "0.1.0", "seed": 0}))
    assert open_run("upgraded") == legacy_directory
    assert open_run("edited") != legacy_directory
    assert open_run("upgraded") == legacy_directory


def test_demonstration_cache_depends_on_every_module_that_the_expert_uses():
    package_directory = fingerprints.PACKAGE_DIRECTORY
    dependencies = set(fingerprints.find_dependencies(package_directory / "worlds/demonstrations.py"))
    for module_name in ("core/control.py", "core/geometry.py", "worlds/render/raster.py"):
        assert package_directory / module_name in dependencies
    unrelated_module = package_directory / "training/loop.py"
    assert unrelated_module.is_file()
    assert unrelated_module not in dependencies


def test_traffic_kernels_are_compiled_with_infinity_defined():
    from steerclone.worlds.traffic import kernels

    compiled_functions = [value for value in vars(kernels).values() if hasattr(value, "targetoptions")]
    assert kernels.compute_gaps_m in compiled_functions
    for function in compiled_functions:
        assert not {"ninf", "nnan", "fast"} & function.targetoptions["fastmath"]
