"""Exporting a model file as .keras, .onnx and .tflite."""

import json
import logging
import sys

import numpy as np
import onnxruntime
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from helpers import ROOT

from steerclone import UserError, backend, load_policy
from steerclone.backend import keras
from steerclone.core.images import read_image
from steerclone.core.types import Observation
from steerclone.model_io import litert
from steerclone.model_io.checkpoint import read_checkpoint, write_checkpoint
from steerclone.models.config import ModelConfig, read_model_config
from steerclone.models.recurrent import STATE_SIZE
from steerclone.training import export, export_check
from steerclone.training.export import export_checkpoint, validate_export_format

layers = keras.layers
TOWN_MODEL_PATH = ROOT / "saved_models" / "town.h5"
SMALL_FRAME_SHAPE = (12, 16, 3)


@pytest.fixture(scope="module")
def frames(road):
    return [read_image(path) for path in sorted((road / "IMG").glob("center*"))[:40:10]]


@pytest.fixture(scope="module")
def town_reference(frames):
    """A batch of inputs for the town model by name, and its outputs in Keras."""
    model = keras.models.load_model(TOWN_MODEL_PATH, compile=False)
    rng = np.random.default_rng(0)
    arrays = [np.stack(frames), *(rng.random((len(frames), *tensor.shape[1:])) for tensor in model.inputs[1:])]
    arrays = [array.astype(np.float32) for array in arrays]
    config = read_model_config(read_checkpoint(TOWN_MODEL_PATH))
    outputs = map(np.asarray, model(arrays))
    return dict(zip(config.input_names, arrays, strict=True)), dict(zip(config.output_names, outputs, strict=True))


def write_small_model(directory, *hidden_layers, metadata=None, input_shape=SMALL_FRAME_SHAPE):
    model_layers = [layers.Rescaling(1 / 255), *hidden_layers, layers.Flatten(), layers.Dense(1)]
    model = keras.Sequential([keras.Input(input_shape), *model_layers])
    write_checkpoint(directory / "model.h5", model, {"frame_shape": input_shape} | (metadata or {}))
    return directory / "model.h5"


def get_expected_metadata(path):
    return read_checkpoint(path).metadata | {"export_format": 1}


def test_onnx_export_has_named_tensors_and_a_dynamic_batch(frames, town_reference, tmp_path, caplog):
    inputs, expected_outputs = town_reference
    with caplog.at_level(logging.INFO, "steerclone"):
        export_checkpoint(TOWN_MODEL_PATH, tmp_path / "town.onnx", frames)
    assert "matches the Keras model on 4 frames" in caplog.text
    session = onnxruntime.InferenceSession(tmp_path / "town.onnx")
    assert [tensor.name for tensor in session.get_inputs()] == list(inputs)
    assert [tensor.name for tensor in session.get_outputs()] == list(expected_outputs)
    assert session.get_inputs()[0].shape == ["batch", 160, 320, 3]
    for actual, expected in zip(session.run(None, inputs), expected_outputs.values(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-3)
    metadata = json.loads(session.get_modelmeta().custom_metadata_map["steerclone"])
    assert metadata == get_expected_metadata(TOWN_MODEL_PATH)


def test_tflite_export_has_the_signature_and_metadata(frames, town_reference, tmp_path):
    inputs, expected_outputs = town_reference
    export_checkpoint(TOWN_MODEL_PATH, tmp_path / "town.TFLITE", frames)
    run_signature = Interpreter(str(tmp_path / "town.TFLITE")).get_signature_runner("serving_default")
    outputs = run_signature(**{name: array[:1] for name, array in inputs.items()})
    for name, expected in expected_outputs.items():
        np.testing.assert_allclose(outputs[name], expected[:1], atol=1e-3)
    model = schema.ModelT.InitFromPackedBuf((tmp_path / "town.TFLITE").read_bytes())
    buffers = {entry.name: bytes(model.buffers[entry.buffer].data) for entry in model.metadata}
    assert json.loads(buffers[b"steerclone"]) == get_expected_metadata(TOWN_MODEL_PATH)


def test_keras_export_keeps_metadata_and_attachments(frames, town_reference, tmp_path):
    inputs, expected_outputs = town_reference
    export_checkpoint(TOWN_MODEL_PATH, tmp_path / "town.keras", frames)
    steering = keras.models.load_model(tmp_path / "town.keras")(list(inputs.values()))[0]
    np.testing.assert_allclose(steering, expected_outputs["steering"], atol=1e-6)
    source = read_checkpoint(TOWN_MODEL_PATH)
    exported = read_checkpoint(tmp_path / "town.keras")
    assert exported.metadata == source.metadata
    assert source.attachments
    assert exported.attachments.keys() == source.attachments.keys()
    for name, attachment in source.attachments.items():
        assert exported.attachments[name].settings == attachment.settings


def test_onnx_export_holds_layers_that_tf2onnx_or_litert_lacks(frames, tmp_path):
    hidden_layers = [
        layers.Normalization(mean=[0.1, 0.2, 0.3], variance=[1, 2, 3]),
        layers.SeparableConv2D(4, 3, activation="gelu"),
        layers.Resizing(7, 14),
        layers.Conv2D(2, 1, groups=2),
        layers.Reshape((7, 14, 2, 1)),
        layers.AveragePooling3D(2),
    ]
    path = write_small_model(tmp_path, *hidden_layers)
    export_checkpoint(path, tmp_path / "model.onnx", frames)
    with pytest.raises(
        UserError, match=r"cannot hold this model \(AveragePooling3D\). The model is kept as .*model.h5"
    ):
        export_checkpoint(path, tmp_path / "model.tflite", frames)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.h5", "model.onnx"]


@pytest.fixture(scope="module")
def recurrent_model_path(tmp_path_factory):
    with backend.seed_keras(0):
        frame = keras.Input(SMALL_FRAME_SHAPE)
        state = keras.Input((STATE_SIZE,))
        sequence = layers.Reshape((1, -1))(layers.AveragePooling2D(4)(layers.Rescaling(1 / 255)(frame)))
        next_state = layers.GRU(STATE_SIZE)(sequence, initial_state=state)
        model = keras.Model([frame, state], [layers.Dense(1, activation="tanh")(next_state), next_state])
    path = tmp_path_factory.mktemp("recurrent") / "model.h5"
    metadata = {"frame_shape": SMALL_FRAME_SHAPE, "method": ModelConfig(recurrent=True).to_metadata()}
    write_checkpoint(path, model, metadata)
    return path


@pytest.mark.parametrize("suffix", [".keras", ".onnx", ".tflite"])
def test_recurrent_export_drives_as_its_source(recurrent_model_path, frames, tmp_path, suffix):
    def compute_steering(path):
        policy = load_policy(path)
        frame = np.full(SMALL_FRAME_SHAPE, 200, np.uint8)
        return [policy.select_action(Observation(frame, 10.0, time_s)).steering for time_s in range(4)]

    export_checkpoint(recurrent_model_path, tmp_path / f"model{suffix}", frames)
    expected = compute_steering(recurrent_model_path)
    assert np.ptp(expected) > 0.01  # the frame is constant, so only the state changes
    assert compute_steering(tmp_path / f"model{suffix}") == pytest.approx(expected, abs=1e-5)


def test_check_carries_the_recurrent_state(recurrent_model_path, frames):
    def increment_state(frame, state):
        return [np.zeros(1), state + 1]

    observations = export_check.make_observations(frames, SMALL_FRAME_SHAPE)
    _, states = export_check.predict_episode(increment_state, read_checkpoint(recurrent_model_path), observations)
    assert states[:, 0].tolist() == [1, 2, 3, 4]


@pytest.mark.slow
def test_onnx_is_converted_in_a_worker_when_there_is_a_gpu(frames, tmp_path, monkeypatch):
    monkeypatch.setattr(backend._load_backend(), "HAS_GPU", True)
    export_checkpoint(write_small_model(tmp_path), tmp_path / "model.onnx", frames)
    assert onnxruntime.InferenceSession(tmp_path / "model.onnx").get_outputs()[0].name == "steering"


@pytest.mark.parametrize(("offset", "expected_message"), [(0.002, "by 0.002 on 4 frames"), (np.nan, "is not finite")])
def test_inaccurate_export_is_not_written(frames, tmp_path, monkeypatch, offset, expected_message):
    def convert_with_offset(graph, *arguments):
        graph.layers[-1].weights[1][:] += offset
        return litert.to_litert(graph, *arguments)

    monkeypatch.setattr(export, "to_litert", convert_with_offset)
    path = write_small_model(tmp_path, layers.Rescaling(0.01))
    (tmp_path / "car.tflite").write_text("previous")
    with pytest.raises(UserError, match=f"'steering' .*{expected_message}.* kept as .*model.h5"):
        export_checkpoint(path, tmp_path / "car.tflite", frames)
    assert (tmp_path / "car.tflite").read_text() == "previous"
    assert len(list(tmp_path.iterdir())) == 2


def test_frames_are_rendered_at_the_input_size_when_none_are_given(tmp_path):
    path = write_small_model(tmp_path, input_shape=(12, 16, 1))
    result = export.create_export(read_checkpoint(path), ".tflite", [])
    assert result.frame_count == export_check.RENDERED_FRAME_COUNT
    assert result.differences["steering"] < 1e-5


def test_external_recipe_is_exported_only_as_keras(frames, tmp_path):
    metadata = {"preprocessing": "saturation,resize", "frame_shape": (160, 320, 3)}
    path = write_small_model(tmp_path, metadata=metadata, input_shape=(12, 16, 1))
    export_checkpoint(path, tmp_path / "model.keras", frames)
    assert read_checkpoint(tmp_path / "model.keras").preprocessing.text == "saturation,resize"
    with pytest.raises(UserError, match="its recipe, saturation,resize"):
        export_checkpoint(path, tmp_path / "model.onnx", frames)


@pytest.mark.parametrize(
    "container", [list, lambda outputs: dict(zip(("throttle_out", "angle"), outputs, strict=True))]
)
def test_third_party_throttle_is_not_named_steering(frames, tmp_path, container):
    frame = keras.Input(SMALL_FRAME_SHAPE)
    # Unscaled pixels give outputs above 100, whose float32 rounding alone can exceed the tolerance.
    features = layers.GlobalAveragePooling2D()(layers.Rescaling(1 / 255)(frame))
    model = keras.Model(
        frame, container(layers.Dense(1, name=name)(features) for name in ("throttle_out", "angle_out"))
    )
    write_checkpoint(tmp_path / "model.h5", model, {"frame_shape": SMALL_FRAME_SHAPE})
    result = export.create_export(read_checkpoint(tmp_path / "model.h5"), ".tflite", frames)
    assert list(result.differences) == ["throttle_out", "steering"]
    assert max(result.differences.values()) < 1e-5


@pytest.mark.parametrize("module_name", ["onnx", "onnxruntime", "tf2onnx"])
def test_missing_extra_is_reported_for_onnx_only(tmp_path, monkeypatch, module_name):
    monkeypatch.setitem(sys.modules, module_name, None)
    validate_export_format(tmp_path / "model.tflite")
    with pytest.raises(UserError, match=rf"{module_name} is not installed.*\[onnx\]"):
        validate_export_format(tmp_path / "model.onnx")


def test_unknown_suffix_is_rejected(tmp_path):
    with pytest.raises(UserError, match=r"must end in \.h5 or \.keras or \.onnx or \.tflite"):
        validate_export_format(tmp_path / "model.pt")
