"""Driving with ONNX and TFLite files, and decoding the outputs of third-party models."""

import json
import pickle
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import ROOT
from onnx import helper, numpy_helper
from test_methods import build_random_model

import steerclone as sc
from steerclone.evaluation.evaluate import evaluate_paths
from steerclone.evaluation.options import EvalOptions
from steerclone.model_io.checkpoint import read_checkpoint, write_checkpoint
from steerclone.model_io.graph import InvalidModelError
from steerclone.model_io.litert import to_litert
from steerclone.models.config import ModelConfig, read_model_config
from steerclone.models.third_party import find_steering_output
from steerclone.policies.exported.tensors import TensorSpec
from steerclone.policies.neural import MissingPreprocessingError

FRAME = np.full((160, 320, 3), (200, 100, 50), np.uint8)
WEIGHTS = np.float32([[0.001], [0.002], [-0.003]])
STEERING = 0.25  # of WEIGHTS for FRAME


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_onnx(path, shape=(1, 160, 320, 3), dtype=np.float32, axes=(1, 2), metadata=None, location=None):
    """The output is a weighted sum of the channels' means. `location` names a file for the weights."""
    nodes = [
        helper.make_node("Cast", ["image"], ["pixels"], to=onnx.TensorProto.FLOAT),
        helper.make_node("ReduceMean", ["pixels"], ["means"], axes=axes, keepdims=0),
        helper.make_node("MatMul", ["means", "weights"], ["output"]),
    ]
    image = helper.make_tensor_value_info("image", helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
    output = helper.make_tensor_value_info("output", onnx.TensorProto.FLOAT, None)
    weights = numpy_helper.from_array(WEIGHTS, "weights")
    if location:
        onnx.external_data_helper.set_external_data(weights, location)
        weights.ClearField("raw_data")
    graph = helper.make_graph(nodes, "policy", [image], [output], [weights])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
    if metadata:
        helper.set_model_props(model, {"steerclone": json.dumps(metadata)})
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_bytes(model.SerializeToString())
    return path


def write_tflite_without_metadata(source, path):
    """As steerclone 0.1.0 wrote it."""
    checkpoint = read_checkpoint(source)
    config = read_model_config(checkpoint)
    Path(path).write_bytes(to_litert(checkpoint.graph, (config.input_names, config.output_names)))
    return path


@pytest.mark.parametrize(
    ("shape", "dtype", "axes"),
    [
        ((1, 160, 320, 3), np.float32, (1, 2)),
        (("batch", 3, 160, 320), np.float32, (2, 3)),
        ((4, 3, 160, 320), np.float16, (2, 3)),
        ((None, 3, "height", "width"), np.float32, (2, 3)),
        ((160, 320, 3), np.uint8, (0, 1)),
        ((3, 160, 320), np.float64, (1, 2)),
    ],
)
def test_onnx_input_layouts(shape, dtype, axes):
    policy = pickle.loads(pickle.dumps(sc.load_policy(write_onnx("model.onnx", shape, dtype, axes))))
    assert policy.predict_steering(FRAME) == pytest.approx(STEERING, abs=1e-4)
    assert bool(policy.notes) == (shape[-1] != 3)


def test_recipe_is_required_and_read_as_for_keras_files():
    write_onnx("model.onnx", (1, 3, 66, 200), axes=(2, 3))
    with pytest.raises(MissingPreprocessingError, match=r"shape \(66, 200, 3\).*model\.recipe"):
        sc.load_policy("model.onnx")
    Path("model.recipe").write_text("resize,scale:2")
    assert sc.load_policy("model.onnx").predict_steering(FRAME) == pytest.approx(STEERING / 2, abs=1e-4)
    assert sc.load_policy("model.onnx", recipe="resize,bgr").predict_steering(FRAME) == pytest.approx(-0.35, abs=1e-4)

    write_onnx("dynamic.onnx", (None, None, None, 3), np.uint8)
    assert sc.load_policy("dynamic.onnx", recipe="crop:60:135").predict_steering(FRAME) == pytest.approx(STEERING)
    with pytest.raises(sc.UserError, match="must not scale"):
        sc.load_policy("dynamic.onnx", recipe="scale:255")


def test_metadata_sets_the_speed_and_disables_the_recipe():
    policy = sc.load_policy(write_onnx("model.onnx", metadata={"data": {"median_speed_mph": 9}}), recipe="bgr")
    assert policy.cruise_speed_mph == 9
    assert policy.predict_steering(FRAME) == pytest.approx(STEERING, abs=1e-4)


@pytest.mark.parametrize(
    ("dtype", "scale", "zero_point", "values", "expected"),
    [
        (np.int8, 1 / 255, -128, np.uint8([0, 51, 255]), [-128, -77, 127]),
        (np.int8, 1 / 255, -128, np.float32([0, 0.2, 2]), [-128, -77, 127]),
        (np.uint8, 2.0, 10, np.uint8([0, 52, 254]), [10, 36, 137]),
    ],
)
def test_quantized_input(dtype, scale, zero_point, values, expected):
    assert TensorSpec("image", (3,), np.dtype(dtype), scale, zero_point).encode_values(values).tolist() == expected


@pytest.mark.parametrize("name", ["lake", "desire"])
def test_tflite_with_only_signature_names_drives_as_its_source(name):
    source = ROOT / "saved_models/lake.h5"
    if name == "desire":  # the methods of the town model of release 0.1.0, which made such files
        config = ModelConfig(command="branched", desire=True, pedals="speed")
        source = Path("desire.h5")
        write_checkpoint(source, build_random_model(config), {"method": config.to_metadata()})
    policies = [
        sc.load_policy(path, speed_mph=12) for path in (source, write_tflite_without_metadata(source, "a.tflite"))
    ]
    for command in sc.Command:
        expected, actual = (policy.select_action(sc.Observation(FRAME, 8.0, 0.0, command)) for policy in policies)
        assert actual == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("suffix", [".onnx", ".tflite"])
def test_exported_town_model_drives_as_its_source(suffix):
    from steerclone.training.export import export_checkpoint

    source = ROOT / "saved_models/town.h5"
    export_checkpoint(source, Path(f"town{suffix}"), [FRAME])
    policies = [sc.load_policy(path) for path in (source, f"town{suffix}")]
    for command in sc.Command:
        expected, actual = (policy.select_action(sc.Observation(FRAME, 8.0, 0.0, command)) for policy in policies)
        assert actual == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("suffix", [".onnx", ".tflite"])
@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "is empty"), (b"version https://git-lfs", "Git LFS"), (b"\x08\x08\x12\x7fTFL3" + b"\xff" * 50, "damaged")],
)
def test_invalid_file_is_described(suffix, content, message):
    Path(f"model{suffix}").write_bytes(content)
    with pytest.raises(sc.UserError, match=message):
        sc.load_policy(f"model{suffix}")


def test_external_data_must_belong_to_the_submission(tmp_path):
    for owner in ("class/ada", "class/cy/model"):
        Path(owner).parent.mkdir(exist_ok=True)
        write_onnx(f"{owner}.onnx", location=f"{Path(owner).name}.onnx.data")
        Path(f"{owner}.onnx.data").write_bytes(WEIGHTS.tobytes())
        assert sc.load_policy(f"{owner}.onnx").predict_steering(FRAME) == pytest.approx(STEERING, abs=1e-4)
    Path("class/marks.csv").write_bytes(WEIGHTS.tobytes())
    for location in (
        "marks.csv",
        "ada.onnx.data",
        "cy/model.onnx.data",
        "../class/ada.onnx.data",
        f"{tmp_path}/class/ada.onnx.data",
    ):
        with pytest.raises(sc.UserError, match=r"another (model|directory)"):
            sc.load_policy(write_onnx("class/bob.onnx", location=location))


def test_exported_files_in_a_directory_are_scored(road):
    write_onnx("class/ada.onnx", location="ada.onnx.data")
    Path("class/ada.onnx.data").write_bytes(WEIGHTS.tobytes())
    write_onnx("class/bob/model.onnx", (1, 3, 66, 200), axes=(2, 3))
    Path("class/bob/model.recipe").write_text("resize,scale:255")
    write_tflite_without_metadata(ROOT / "saved_models/lake.h5", "class/cy.tflite")
    results = evaluate_paths([Path("class")], EvalOptions(replay=road, laps=0.02, with_diagnostics=True))
    assert [(result.model.name, result.error, result.preprocessing) for result in results] == [
        ("ada.onnx", None, None),
        ("model.onnx", None, "resize,scale:255"),
        ("cy.tflite", None, None),
    ]


@pytest.mark.parametrize(
    ("outputs", "expected", "is_assumed"),
    [
        ({"n_outputs0": [0.3], "n_outputs1": [0.6]}, 0.3, True),
        ({"throttle_out": [0.6], "angle_out": [0.3]}, 0.3, False),
        ({"brake": [0.0], "dense": [0.3], "gas": [0.6]}, 0.3, False),
        ({"dense": [0.3, 0.7]}, 0.3, True),
        ({"dense": [[0.3, 0.6, 0.0]]}, 0.3, True),
        ({"throttle_steering_angle": [0.6, 0.3]}, 0.3, False),
        ({"dense": np.eye(20)[3], "dense_1": np.eye(15)[14]}, 1.0, False),
        ({"dense": 9 * np.eye(15)[0] - 4, "dense_1": np.ones(20)}, -1.0, False),
    ],
)
def test_steering_is_found_among_the_outputs(outputs, expected, is_assumed):
    arrays = [np.float32(values) for values in outputs.values()]
    steering = find_steering_output(list(outputs), arrays, has_softmax=False)
    prediction = sc.Prediction()
    steering.head.update_prediction(arrays[steering.index], prediction, sc.PolicyState())
    assert (prediction.steering, prediction.acceleration) == (pytest.approx(expected), None)
    assert ("assumed" in steering.description) == is_assumed


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        ({"dense": [0.25, 0.25, 0.5]}, "3 class probabilities"),
        ({"dense": np.ones(15)}, "15 numbers"),
        ({"throttle": [0.5], "brake": [0.0]}, "no steering output"),
    ],
)
def test_unknown_encoding_is_rejected(outputs, message):
    with pytest.raises(InvalidModelError, match=message):
        find_steering_output(list(outputs), [np.float32(values) for values in outputs.values()], has_softmax=True)


@pytest.mark.parametrize("suffix", [".h5", ".keras"])
def test_dictionary_keys_identify_the_steering(suffix):
    from steerclone.backend import keras

    frame = keras.Input(FRAME.shape)
    features = keras.layers.GlobalAveragePooling2D()(frame)
    outputs = {
        name: keras.layers.Dense(1, kernel_initializer="zeros", bias_initializer=keras.initializers.Constant(value))(
            features
        )
        for name, value in (("brake", 0.1), ("throttle", 0.6), ("steering", -0.3))
    }
    keras.Model(frame, outputs).save(f"model{suffix}")
    assert sc.load_policy(f"model{suffix}").predict_steering(FRAME) == pytest.approx(-0.3)


def test_categorical_pilot_drives_and_has_a_training_loss(shared):
    from steerclone.backend import ops
    from steerclone.model_io.keras_bridge import to_keras

    policy = sc.load_policy(shared / "data/cases/categorical_pilot.h5", recipe="resize,scale:255")
    bins, _ = to_keras(policy.checkpoint.graph)(policy.preprocess_frame(FRAME)[None])
    probabilities = ops.convert_to_numpy(bins)[0]
    expected = probabilities.argmax() * 2 / 14 - 1
    assert policy.predict_steering(FRAME) == pytest.approx(expected, abs=1e-6)
    assert float(policy.compute_steering_tensor(bins)[0]) == pytest.approx(expected, abs=1e-6)
    loss = policy.steering_head.compute_loss(bins, {"steering": np.float32([0.13])})
    assert float(loss[0]) == pytest.approx(-np.log(probabilities[8]), rel=1e-4)
