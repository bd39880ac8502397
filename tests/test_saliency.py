from dataclasses import replace

import av
import numpy as np
import pytest
from helpers import ROOT, run_script

from steerclone.backend import keras
from steerclone.core.geometry import FRAME_SHAPE
from steerclone.model_io.preprocessing_layers import embed_preprocessing
from steerclone.policies.neural import NeuralPolicy
from steerclone.policies.saliency import VisualBackProp
from steerclone.worlds.environment import SimulatorEnv
from steerclone.worlds.scenario import Scenario, Track
from steerclone.worlds.scenes.circuit import Circuit
from steerclone.worlds.simulator import InitialState

layers = keras.layers


def write_brightness_model(path, shape, *input_layers, padding="valid"):
    convolutions = [layers.Conv2D(2, size, 2, padding, activation="relu", kernel_initializer="ones") for size in (5, 3)]
    keras.Sequential([keras.Input(shape), *input_layers, *convolutions, layers.Flatten(), layers.Dense(1)]).save(path)
    return path


@pytest.mark.parametrize("preprocessing_mode", ["inside", "padded", "recipe", "converted"])
def test_mask_aligns_with_the_input_crop(tmp_path, preprocessing_mode):
    if preprocessing_mode in ("inside", "padded"):
        input_layers = layers.Cropping2D(((60, 25), (30, 0))), layers.Resizing(66, 200)
        policy = NeuralPolicy.from_file(
            write_brightness_model(
                tmp_path / "m.h5",
                FRAME_SHAPE,
                *input_layers,
                padding="same" if preprocessing_mode == "padded" else "valid",
            )
        )
    else:
        policy = NeuralPolicy.from_file(
            write_brightness_model(tmp_path / "m.h5", (66, 200, 3)), recipe="crop:60:135,resize:area,bgr"
        )
    if preprocessing_mode == "converted":
        graph, _ = embed_preprocessing(policy.checkpoint.graph, policy.checkpoint.preprocessing, FRAME_SHAPE)
        policy = NeuralPolicy(replace(policy.checkpoint, graph=graph, preprocessing=None))
    frame = np.zeros(FRAME_SHAPE, np.uint8)
    frame[98:105, 227:234] = frame[20:27, 50:57] = 255
    mask = VisualBackProp(policy).compute_mask(frame)
    assert [np.average(indices, weights=mask) for indices in np.indices(mask.shape)] == pytest.approx([101, 230], abs=1)
    white_mask = VisualBackProp(policy).compute_mask(np.full(FRAME_SHAPE, 255, np.uint8))
    assert np.flatnonzero(white_mask.any(axis=1))[[0, -1]] == pytest.approx([60, 134], abs=3)
    assert not white_mask[:60].any()
    assert not white_mask[135:].any()


def test_salient_pixels_dominate_the_shift_test():
    circuit = Circuit(Scenario(Track.from_name("lake")))
    frames = [
        SimulatorEnv(circuit, initial_state=InitialState(station_m)).reset().frame for station_m in range(0, 900, 30)
    ]
    changes = VisualBackProp(NeuralPolicy.from_file(ROOT / "saved_models" / "simulator.h5")).run_shift_test(frames)
    assert changes["salient"] > 0.7 * changes["all"] > 0
    assert abs(changes["rest"]) < 0.3 * changes["all"]
    assert changes["salient_share"] < 0.5


def test_network_without_convolutions_has_no_saliency(constant_model):
    assert VisualBackProp.from_policy(NeuralPolicy.from_file(constant_model)) is None


def test_video_overlays_saliency_and_logged_speed(trained, road, tmp_path):
    model = trained[0] / "model.h5"
    run_script("drive.py", model, "run1", "--replay", road, "--laps", 0.05, cwd=tmp_path)
    assert len((tmp_path / "run1.telemetry.csv").read_text().splitlines()) == 1 + len(
        list((tmp_path / "run1").iterdir())
    )
    assert "no speed" not in run_script("video.py", "run1", "--model", model, cwd=tmp_path).stderr
    with av.open(tmp_path / "run1-saliency.mp4") as video:
        image = next(video.decode(video=0)).to_ndarray(format="rgb24").astype(int)
    is_overlay = np.minimum(image[..., 0], image[..., 2]) - image[..., 1] > 40
    assert image.shape == (320, 640, 3)
    assert is_overlay[80:272].any()
    assert not is_overlay[:76].any()
    assert image[:34, 530:].max() > 200
