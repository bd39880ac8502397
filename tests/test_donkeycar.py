"""`--pedals throttle` and `--target donkeycar`, including Donkeycar's own loader."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from test_tubs import TUB_FRAME_SHAPE, render_frame, write_tub

import steerclone as sc
from steerclone.backend import keras
from steerclone.cli import train_stages
from steerclone.cli.train_options import TrainArguments
from steerclone.model_io import donkeycar
from steerclone.model_io.checkpoint import METADATA_NAME, read_checkpoint
from steerclone.model_io.graph import LayerSpec, ModelGraph
from steerclone.model_io.litert import to_litert
from steerclone.model_io.runtime import compile_graph
from steerclone.models.config import ModelConfig
from steerclone.models.longitudinal import LoggedThrottleHead
from steerclone.training import export
from steerclone.training.donkeycar_export import DonkeycarControls, validate_donkeycar_config
from steerclone.training.result import TrainedModel
from steerclone.utils.errors import UserError

#: quickstart.py installs the package here, off `sys.path`, because it does not declare support for our Python.
DONKEYCAR_DIRECTORY = Path(os.environ.get("DONKEYCAR_DIRECTORY") or Path(sys.prefix, "donkeycar"))
#: Importing donkeycar changes the logging and the recursion limit, so this runs in a subprocess.
DONKEYCAR_PROGRAM = """
import json, sys, types
sys.modules["tensorflow"] = None  # a Raspberry Pi has only LiteRT
import numpy as np
from donkeycar.utils import get_model_by_type

frames = np.load(sys.argv[2])
height, width, depth = frames.shape[1:]
pilot = get_model_by_type("tflite_linear", types.SimpleNamespace(IMAGE_H=height, IMAGE_W=width, IMAGE_DEPTH=depth))
pilot.load(sys.argv[1])
controls = [[float(value) for value in pilot.run(frame)] for frame in frames]
print(json.dumps({"shape": pilot.get_input_shape("img_in").tolist(), "controls": controls}))
"""
FRAMES = [render_frame(steering) for steering in (-0.8, 0.0, 0.8)]
LOGGED_THROTTLE = -0.4  # of a car whose forward direction is negative


def load_tub(directory, config, throttle=LOGGED_THROTTLE):
    for catalog_path in write_tub(directory, 40).glob("*.catalog"):
        records = [json.loads(line) | {"user/throttle": throttle} for line in catalog_path.read_text().splitlines()]
        catalog_path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return sc.load_dataset(directory, config, quiet=True)


def create_linear_model(biases, method=None, *, has_scaling=True):
    """Return a model with a constant output for each name in `biases`."""
    frame = keras.Input(TUB_FRAME_SHAPE)
    features = keras.layers.GlobalAveragePooling2D()(frame)
    if has_scaling:
        features = keras.layers.Rescaling(1 / 255)(features)
    outputs = []
    for name, bias in biases.items():
        layer = keras.layers.Dense(len(bias), kernel_initializer="zeros", name=name)
        outputs.append(layer(features))
        layer.bias.assign(np.float32(bias))
    metadata = {"frame_shape": TUB_FRAME_SHAPE, "method": (method or ModelConfig()).to_metadata()}
    return TrainedModel(keras.Model(frame, outputs), metadata, {}, FRAMES)


def run_export(path):
    predict = donkeycar.compile_donkeycar(path.read_bytes())
    return np.array([np.concatenate(predict(frame)) for frame in FRAMES])


@pytest.fixture(scope="module")
def car(tmp_path_factory):
    """A directory with a trained model.h5, its car.tflite, and the Keras model's outputs for FRAMES."""
    directory = tmp_path_factory.mktemp("car")
    config = sc.TrainConfig(pedals="throttle", epochs=1, samples_per_epoch=1024, batch_size=16, novelty=False)
    result = sc.train_model(load_tub(directory / "tub", config), config)
    result.save_checkpoint(directory / "model.h5")
    result.save_checkpoint(directory / "car.tflite", target="donkeycar")
    np.save(directory / "expected.npy", np.hstack(result.keras_model(np.float32(FRAMES))).clip(-1, 1))
    return directory


def test_throttle_is_learned_in_the_units_of_the_log(car):
    assert run_export(car / "car.tflite")[:, 1] == pytest.approx(LOGGED_THROTTLE, abs=0.1)


@pytest.mark.skipif(not DONKEYCAR_DIRECTORY.is_dir(), reason="`quickstart.py test` has not installed donkeycar")
def test_donkeycar_drives_the_export(car):
    np.save(car / "frames.npy", FRAMES)
    command = [sys.executable, "-c", DONKEYCAR_PROGRAM, car / "car.tflite", car / "frames.npy"]
    environment = os.environ | {"PYTHONPATH": str(DONKEYCAR_DIRECTORY)}
    process = subprocess.run(command, cwd=car, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    result = json.loads(process.stdout.splitlines()[-1])
    expected = np.load(car / "expected.npy")
    assert np.ptp(expected[:, 0]) > 0.01
    assert result["shape"] == [1, *TUB_FRAME_SHAPE]
    np.testing.assert_allclose(result["controls"], expected, atol=1e-4)


def test_export_drives_like_its_source(car):
    policy = sc.load_policy(car / "car.tflite")
    observations = [sc.Observation(frame, 5.0, 0.0) for frame in FRAMES]
    predictions = [policy.compute_prediction(observation, policy.create_state()) for observation in observations]
    controls = [(prediction.steering, prediction.acceleration) for prediction in predictions]
    np.testing.assert_allclose(controls, np.load(car / "expected.npy"), atol=1e-4)
    assert policy.frame_shape == TUB_FRAME_SHAPE
    assert policy.checkpoint.camera == read_checkpoint(car / "model.h5").camera


def test_export_loads_without_notes_about_its_own_conventions(car, tmp_path, caplog):
    caplog.set_level("INFO")
    checkpoint = read_checkpoint(car / "model.h5")
    controls = DonkeycarControls(donkeycar.OutputValue(0), None)
    metadata = checkpoint.metadata | controls.describe_export(checkpoint)
    path = tmp_path / "steering.tflite"
    path.write_bytes(
        donkeycar.to_donkeycar(checkpoint.graph, controls.steering, None, {METADATA_NAME: json.dumps(metadata)})
    )
    policy = sc.load_policy(path, recipe=donkeycar.SCALING_RECIPE)  # as evaluation reloads it
    assert policy.predict_steering(FRAMES[0]) == pytest.approx(np.load(car / "expected.npy")[0, 0], abs=1e-4)
    assert not caplog.messages
    sc.load_policy(path, recipe="bgr")
    assert "The recipe is not applied" in caplog.text


@pytest.mark.parametrize("gain_per_m", [0.5, -0.5])
def test_instructions_warn_of_a_negative_steering_gain(gain_per_m, caplog):
    metadata = {"frame_shape": TUB_FRAME_SHAPE, "vehicle": {"steering_gain_per_m": gain_per_m}}
    train_stages._print_donkeycar_steps(Path("car.tflite"), metadata)
    assert ("must use the log's sign" in caplog.text) == (gain_per_m < 0)


def test_conversion_prints_the_settings_of_the_car(car, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(export, "render_frames", lambda: FRAMES)
    config = sc.TrainConfig.from_preset("default", pretrained=car / "model.h5", epochs=0)
    Path("car.tflite").write_bytes(b"previous")
    train_stages.run_conversion(TrainArguments(config, [], Path("car.tflite"), None, target="donkeycar"), None)
    assert "IMAGE_W = 101, IMAGE_H = 75" in capsys.readouterr().out
    np.testing.assert_allclose(run_export(Path("car.tflite")), np.load(car / "expected.npy"), atol=1e-4)
    assert [path.read_bytes() for path in tmp_path.glob("saved_models/*/replaced-*")] == [b"previous"]


def test_run_validates_the_target_and_keeps_it_for_resuming(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = sc.TrainConfig(pedals="throttle")
    dataset = load_tub(tmp_path / "tub", config)
    args = TrainArguments(config, [tmp_path / "tub"], Path("car.tflite"), None, target="donkeycar")
    with (
        pytest.raises(UserError, match="also takes earlier"),
        train_stages.open_run(replace(args, config=replace(config, history=True)), dataset),
    ):
        pass
    assert not Path("saved_models").exists()
    with train_stages.open_run(args, dataset) as run:
        resume_args = replace(args, resumed_run=run.directory, target=None)
    with train_stages.open_run(resume_args, dataset) as resumed_run:
        assert resumed_run.target == "donkeycar"

    with pytest.raises(UserError, match="use --pedals throttle"):
        ModelConfig(pedals="speed").create_heads()[1].validate_dataset(dataset)


@pytest.mark.parametrize("throttle", [None, 35.0])
def test_missing_or_out_of_range_throttle_is_rejected(tmp_path, throttle):
    dataset = load_tub(tmp_path / "tub", sc.TrainConfig(), throttle)
    with pytest.raises(UserError, match="needs a logged throttle from -1 to 1"):
        LoggedThrottleHead().validate_dataset(dataset)


@pytest.mark.parametrize(
    ("biases", "method", "expected"),
    [
        ({"first": [3.0], "second": [-2.0]}, ModelConfig(pedals="throttle"), [1, -1]),
        ({"first": [0.3]}, None, [0.3, 0]),
        ({"first": [0.3], "second": [1.0] * 9}, ModelConfig(pedals="speed"), [0.3, 0]),
        ({"n_outputs0": [0.3], "n_outputs1": [0.6]}, None, [0.3, 0.6]),
        ({"throttle_steering": [0.6, -0.2]}, None, [-0.2, 0]),
    ],
)
def test_outputs_are_selected_and_clipped(tmp_path, caplog, biases, method, expected):
    path = tmp_path / "car.tflite"
    create_linear_model(biases, method).save_checkpoint(path, target="donkeycar")
    assert run_export(path)[0] == pytest.approx(expected)
    assert ("always 0" in caplog.text) == (expected[1] == 0)
    assert sc.load_policy(path).predict_steering(FRAMES[0]) == pytest.approx(expected[0])


@pytest.mark.parametrize("settings", [{"mixture": True}, {"recurrent": True}, {"pedals": "combined"}, {"sides": True}])
def test_model_that_needs_code_on_the_car_is_rejected(settings):
    with pytest.raises(UserError, match="--target donkeycar"):
        validate_donkeycar_config(ModelConfig(**settings))


def test_invalid_export_writes_nothing(tmp_path, monkeypatch):
    model = create_linear_model({"first": [0.3]})
    for name, target, message in (("car.h5", "donkeycar", "ends in .tflite"), ("car.tflite", "jet", "not one of")):
        with pytest.raises(UserError, match=message):
            model.save_checkpoint(tmp_path / name, target=target)
    unscaled_model = create_linear_model({"n_outputs0": [0.3], "n_outputs1": [0.6]}, has_scaling=False)
    with pytest.raises(UserError, match="--recipe scale:255"):
        unscaled_model.save_checkpoint(tmp_path / "car.tflite", target="donkeycar")
    monkeypatch.setattr(export, "compile_donkeycar", lambda data: lambda frame: [np.float32([0.4]), np.float32([0])])
    with pytest.raises(UserError, match="'steering' differs"):
        model.save_checkpoint(tmp_path / "car.tflite", target="donkeycar")
    assert not list(tmp_path.iterdir())


def create_brightness_graph(first_layer_class, first_layer_config, weight, output_count=1):
    """Return a graph whose outputs are `weight` times the sum of the mean channels after the first layer."""
    layers = [
        LayerSpec("first", first_layer_class, first_layer_config, ("frame",)),
        LayerSpec("mean", "GlobalAveragePooling2D", {}, ("first",)),
    ]
    names = [f"output_{index}" for index in range(output_count)]
    layers += [LayerSpec(name, "Dense", {"use_bias": False}, ("mean",), [np.full((3, 1), weight)]) for name in names]
    return ModelGraph({"frame": TUB_FRAME_SHAPE}, layers, names)


@pytest.mark.parametrize(
    ("class_name", "config"),
    [("Cropping2D", {"cropping": [[30, 0], [3, 5]]}), ("Rescaling", {"scale": 0.5, "offset": -9}), ("ReLU", {})],
)
def test_input_scaling_preserves_the_output(class_name, config):
    graph = create_brightness_graph(class_name, config, 0.002)
    data = donkeycar.to_donkeycar(graph, donkeycar.OutputValue(0), None, {})
    expected = compile_graph(graph)(FRAMES[0])[0]
    assert 0.1 < expected < 1
    assert donkeycar.compile_donkeycar(data)(FRAMES[0])[0] == pytest.approx(expected, abs=1e-4)


def test_other_exports_keep_their_signature(tmp_path):
    create_linear_model({"first": [0.3]}).save_checkpoint(tmp_path / "model.tflite")
    signatures = Interpreter(str(tmp_path / "model.tflite")).get_signature_list()
    assert signatures == {"serving_default": {"inputs": ["frame"], "outputs": ["steering"]}}


def test_donkeycar_pilot_needs_no_recipe(tmp_path):
    path = tmp_path / "pilot.tflite"
    graph = create_brightness_graph("ReLU", {}, 1 / 3, output_count=2)
    path.write_bytes(to_litert(graph, (["img_in"], graph.outputs)))
    frame = np.full(TUB_FRAME_SHAPE, 51, np.uint8)
    policy = sc.load_policy(path)
    assert policy.frame_shape == TUB_FRAME_SHAPE
    assert policy.predict_steering(frame) == pytest.approx(0.2, abs=1e-4)
    overridden_policy = sc.load_policy(path, recipe="scale:510", frame_shape=TUB_FRAME_SHAPE)
    assert overridden_policy.predict_steering(frame) == pytest.approx(0.1, abs=1e-4)
