"""Reading model files: agreement with Keras, format versions and invalid input."""

import json
import shutil
from dataclasses import replace

import h5py
import numpy as np
import pytest
from helpers import run_expecting_error, write_constant_model
from hypothesis import given
from hypothesis import strategies as st

from steerclone.backend import keras
from steerclone.core.geometry import FRAME_SHAPE
from steerclone.model_io.attachments import Attachment, merge_attachments
from steerclone.model_io.checkpoint import read_checkpoint, write_checkpoint
from steerclone.model_io.keras_bridge import from_keras, to_keras
from steerclone.model_io.litert import UnsupportedLayerError, to_litert
from steerclone.model_io.runtime import compile_graph
from steerclone.models.config import ModelConfig
from steerclone.policies.neural import NeuralPolicy
from steerclone.utils.errors import UserError

layers = keras.layers


def build_sequential_model(*hidden_layers):
    return keras.Sequential([keras.Input((21, 30, 3)), *hidden_layers, layers.Flatten(), layers.Dense(2)])


def build_branching_model():
    image = keras.Input((21, 30, 3))
    speed = keras.Input((1,))
    block_input = keras.Input((21, 30, 4))
    block = keras.Model(block_input, layers.BatchNormalization()(layers.Conv2D(4, 3, padding="same")(block_input)))
    x = layers.Conv2D(4, 1)(image)
    x = layers.GlobalAveragePooling2D()(layers.Multiply()([x, layers.Add()([x, block(x)])]))
    shared_dense = layers.Dense(4, activation="tanh")
    x = layers.Concatenate()([shared_dense(shared_dense(x)), speed])
    return keras.Model([image, speed], [layers.Dense(1)(x), layers.Dense(3, activation="softmax")(x)])


LITERT_MODELS = {
    "strides": lambda: build_sequential_model(
        layers.Conv2D(4, (5, 3), (2, 3), activation="elu"), layers.Conv2D(4, 4, 2, "same")
    ),
    "dilation": lambda: build_sequential_model(
        layers.Conv2D(4, 3, dilation_rate=2, use_bias=False, activation="swish")
    ),
    "pools": lambda: build_sequential_model(
        layers.MaxPooling2D(3, 2, "same"), layers.AveragePooling2D((2, 4), padding="same")
    ),
    "preprocessing": lambda: build_sequential_model(
        layers.Cropping2D(((3, 2), (1, 0))), layers.Resizing(7, 19), layers.Rescaling(0.5, -1)
    ),
    "norms": lambda: build_sequential_model(
        layers.GroupNormalization(1, center=False, scale=False), layers.BatchNormalization()
    ),
    "activations": lambda: build_sequential_model(
        layers.LeakyReLU(0.2), layers.ELU(), layers.ReLU(), layers.Activation("sigmoid")
    ),
    "softsign": lambda: build_sequential_model(
        layers.Activation("softsign"), layers.ReLU(0.3), layers.Permute((3, 1, 2))
    ),
    "shapes": lambda: build_sequential_model(
        layers.ZeroPadding2D((1, 2)), layers.Reshape((-1, 3)), layers.Dense(2), layers.Dropout(0.5)
    ),
    "nested": lambda: build_sequential_model(
        keras.Sequential([layers.Conv2D(2, 3), layers.BatchNormalization(), layers.Conv2D(2, 3)])
    ),
    "branching": build_branching_model,
    "separable": lambda: build_sequential_model(layers.SeparableConv2D(4, 3), layers.PReLU()),
    "recurrent": lambda: build_sequential_model(layers.Reshape((21, 90)), layers.LSTM(4)),
    "normalization": lambda: build_sequential_model(layers.Normalization()),
}
KERAS_ONLY_MODELS = {
    "bicubic": lambda: build_sequential_model(layers.Resizing(7, 19, "bicubic")),
}


@pytest.mark.parametrize("name", [*LITERT_MODELS, *KERAS_ONLY_MODELS])
def test_parsed_graph_matches_keras(tmp_path, name):
    rng = np.random.default_rng(0)
    model = (LITERT_MODELS | KERAS_ONLY_MODELS)[name]()
    for weight in model.weights:
        weight.assign(
            rng.uniform(0.5, 1, weight.shape) if "variance" in weight.name else rng.normal(0, 0.2, weight.shape)
        )
    model.save(tmp_path / "model.h5")
    inputs = [rng.normal(size=(1, *tensor.shape[1:])).astype(np.float32) for tensor in model.inputs]
    batch = inputs if len(inputs) > 1 else inputs[0]
    expected_outputs = keras.tree.flatten(keras.models.load_model(tmp_path / "model.h5")(batch))

    graph = read_checkpoint(tmp_path / "model.h5").graph
    for outputs in (
        compile_graph(graph)(*(array[0] for array in inputs)),
        keras.tree.flatten(to_keras(graph)(batch)),
    ):
        for actual, expected_output in zip(outputs, expected_outputs, strict=True):
            assert np.ravel(actual) == pytest.approx(np.ravel(expected_output), abs=1e-3)
    if name in LITERT_MODELS:
        assert to_litert(graph)[4:8] == b"TFL3"
    else:
        with pytest.raises(UnsupportedLayerError):
            to_litert(graph)


def open_model_copy(source_path, directory):
    return h5py.File(shutil.copy(source_path, directory / "model.h5"), "r+")


def test_lambda_is_rejected_by_name_and_never_executed(tmp_path):
    marker_path = str(tmp_path / "ran")
    lambda_layer = layers.Lambda(
        lambda x, path=marker_path: (open(path, "w").close(), x)[1],  # noqa: PTH123
        name="side_effect",
    )
    write_constant_model(tmp_path / "model.h5", 0, [lambda_layer])
    (tmp_path / "ran").unlink(missing_ok=True)
    assert "'side_effect'" in run_expecting_error("drive.py", "model.h5", cwd=tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "change",
    [{"class_name": "TFSMLayer"}, {"config": {"name": "d", "activation": {"module": "os", "config": "system"}}}],
)
def test_config_that_names_code_is_rejected(constant_model, tmp_path, change):
    with open_model_copy(constant_model, tmp_path) as file:
        architecture = json.loads(file.attrs["model_config"])
        architecture["config"]["layers"][-1].update(change)
        file.attrs["model_config"] = json.dumps(architecture)
    with pytest.raises(UserError, match="would need code"):
        read_checkpoint(tmp_path / "model.h5")


@pytest.mark.parametrize("reference_type", ["link", "storage"])
def test_external_data_is_rejected(constant_model, tmp_path, reference_type):
    with open_model_copy(constant_model, tmp_path) as file:
        if reference_type == "link":
            file["model_weights/other"] = h5py.ExternalLink(str(constant_model), "/model_weights")
        else:
            file.create_dataset("model_weights/other", (4,), "f4", external=[(str(constant_model), 0, 16)])
    with pytest.raises(UserError, match="outside itself"):
        read_checkpoint(tmp_path / "model.h5")


@pytest.mark.parametrize(
    ("metadata", "expected_format"),
    [
        ({}, 1),
        ({"format": 2, "method": {"mixture": 3}}, 1),
        ({"method": {"heads": ["curvature"]}}, 2),
        ({"method": {"inputs": ["yaw_rate"]}}, 2),
    ],
)
def test_format_is_2_only_with_plugin_components(tmp_path, metadata, expected_format):
    path = str(tmp_path / "model.h5")
    write_checkpoint(path, build_sequential_model(), metadata)
    checkpoint = read_checkpoint(path)
    assert checkpoint.path == tmp_path / "model.h5"
    assert checkpoint.metadata["format"] == expected_format
    assert checkpoint.metadata.get("method") == metadata.get("method")


@pytest.mark.parametrize("file_format", [3, 99])
def test_newer_format_is_rejected(constant_model, tmp_path, file_format):
    with open_model_copy(constant_model, tmp_path) as file:
        file.attrs["steerclone"] = json.dumps({"format": file_format})
    with pytest.raises(UserError, match="newer steerclone"):
        read_checkpoint(tmp_path / "model.h5")


def test_invalid_file_gives_one_line_error(constant_model, tmp_path):
    (tmp_path / "text.h5").write_text("hello")
    (tmp_path / "truncated.h5").write_bytes(constant_model.read_bytes()[:3000])
    assert "not a Keras" in run_expecting_error("drive.py", "text.h5", cwd=tmp_path)
    assert "damaged" in run_expecting_error("drive.py", "truncated.h5", cwd=tmp_path)
    assert "no model file absent.h5" in run_expecting_error("drive.py", "absent.h5", cwd=tmp_path)


def test_input_shape_mismatch_is_rejected_with_both_shapes(tmp_path):
    message = run_expecting_error(
        "drive.py", write_constant_model(tmp_path / "small.h5", 0, shape=(66, 200, 3)), cwd=tmp_path
    )
    assert "(66, 200, 3)" in message
    assert "(160, 320, 3)" in message


@given(st.data())
def test_corrupted_architecture_predicts_or_is_rejected(constant_model, tmp_path, data):
    with open_model_copy(constant_model, tmp_path) as file:
        architecture = json.loads(file.attrs["model_config"])
        config = data.draw(st.sampled_from(architecture["config"]["layers"]))["config"]
        config[data.draw(st.sampled_from(sorted(config)))] = data.draw(st.sampled_from([None, -1, 10**12, "x", [], {}]))
        file.attrs["model_config"] = json.dumps(architecture)
    try:
        policy = NeuralPolicy.from_file(tmp_path / "model.h5")
    except UserError:
        return
    assert -1 <= policy.predict_steering(np.zeros(FRAME_SHAPE, np.uint8)) <= 1


def test_unknown_method_key_is_rejected_only_if_enabled(constant_model):
    checkpoint = read_checkpoint(constant_model)
    with_disabled_keys = replace(checkpoint, metadata={"method": {"unknown": False, "other": "none"}})
    assert NeuralPolicy(with_disabled_keys).config == ModelConfig()
    with pytest.raises(UserError, match="uses the method 'unknown'"):
        NeuralPolicy(replace(checkpoint, metadata={"method": {"unknown": True}}))


def test_shared_layer_of_an_attachment_stays_shared(tmp_path):
    features = keras.Input((2,), name="features")
    shared_dense = layers.Dense(2)
    head = keras.Model(features, shared_dense(shared_dense(features)))
    model = keras.Sequential([keras.Input((21, 30, 3)), layers.Flatten(), layers.Dense(2, name="features")])
    write_checkpoint(tmp_path / "model.h5", model, {}, {"head": Attachment(from_keras(head))})
    checkpoint = read_checkpoint(tmp_path / "model.h5")
    restored = to_keras(merge_attachments(checkpoint.graph, checkpoint.attachments))
    assert restored.count_params() == model.count_params() + head.count_params()
