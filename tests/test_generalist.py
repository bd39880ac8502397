"""The varied roads that the generalist is trained on, and starting from its weights."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT
from scipy.interpolate import LinearNDInterpolator

import steerclone as sc
from steerclone.model_io.checkpoint import read_checkpoint
from steerclone.models.generalist import build_generalist_backbone, load_backbone_weights
from steerclone.training.pretrained import validate_frame_size
from steerclone.training.resolution import resolve_config, select_learning_rate
from steerclone.worlds.maps import varied_markings
from steerclone.worlds.maps.varied_layout import RoadStyle
from steerclone.worlds.pose_sets import circuits, varied
from steerclone.worlds.scenario import Scenario
from steerclone.worlds.scenes.circuit import Circuit

GENERALIST = ROOT / "saved_models" / "simulator.h5"


@pytest.mark.parametrize("style", RoadStyle)
def test_varied_poses_are_labeled_toward_the_lane(style, tmp_path):
    (tmp_path / "IMG").mkdir()
    records = varied.record_varied_poses(tmp_path, varied.STYLE_CYCLE.index(style))
    assert len(records) == len(list(tmp_path.glob("IMG/*.jpg"))) == 160
    offsets_m, steering = np.array([(record.pose.offset_m, record.action.steering) for record in records]).T
    assert np.isfinite(steering).all()
    assert np.polyfit(offsets_m, steering, 1)[0] < -0.02


def test_varied_poses_are_repeatable(tmp_path):
    for name in "ab":
        (tmp_path / name / "IMG").mkdir(parents=True)
    assert varied.record_varied_poses(tmp_path / "a", 3) == varied.record_varied_poses(tmp_path / "b", 3)
    images = [[path.read_bytes() for path in sorted(tmp_path.glob(f"{name}/IMG/*"))] for name in "ab"]
    assert images[0] == images[1]


@pytest.mark.parametrize(("width_m", "expected"), [(6.0, {1, 2}), (10.0, {1, 2, 3}), (15.0, {1, 2, 3, 4, 5})])
def test_sampled_lane_counts_fit_the_road_width(width_m, expected):
    rng = np.random.default_rng(0)
    assert {varied_markings.sample_lane_count(rng, width_m) for _ in range(200)} == expected


def test_default_poses_cover_both_edges_of_the_road(tmp_path):
    (tmp_path / "IMG").mkdir()
    records = circuits.record_circuit_poses(tmp_path, circuits.TRACK_TYPE_CYCLE.index("gentle"))
    offsets_m, steering = np.array([(record.pose.offset_m, record.action.steering) for record in records]).T
    for side in (-1, 1):
        is_near_edge = side * offsets_m > 2
        assert is_near_edge.mean() > 0.1
        assert side * steering[is_near_edge].mean() < -0.1


def test_terrain_heights_interpolate_its_vertices():
    terrain = Circuit(Scenario.from_names("mountain"))._terrain
    interpolate = LinearNDInterpolator(terrain._vertices_m[:, ::2], terrain._vertices_m[:, 1], fill_value=0)
    points_m = np.random.default_rng(0).normal(0, 300, (200, 2))
    np.testing.assert_allclose(
        [terrain.get_height_m(*point_m) for point_m in points_m], interpolate(points_m), atol=1e-6
    )


def test_pretrained_names_the_generalist_unless_a_file_has_that_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = sc.TrainConfig.from_preset(pretrained="pretrained")
    assert (config.pretrained, config.net) == (GENERALIST, "generalist")
    shutil.copy(ROOT / "saved_models" / "lake.h5", "pretrained")
    assert sc.TrainConfig(pretrained="pretrained").pretrained == Path("pretrained")


def test_a_backbone_takes_the_generalists_weights():
    from steerclone.backend import keras

    layers = build_generalist_backbone(0.1)
    keras.Sequential([keras.Input((48, 160, 3)), *layers])
    load_backbone_weights(layers, "pretrained")
    actual = [weight for layer in layers for weight in layer.get_weights()]
    stored = [weight for layer in read_checkpoint(GENERALIST).graph.layers for weight in layer.weights]
    for actual_weight, stored_weight in zip(actual, stored[: len(actual)], strict=True):
        np.testing.assert_array_equal(actual_weight, stored_weight)
    with pytest.raises(sc.UserError, match="not trained with this --net"):
        load_backbone_weights(layers, str(ROOT / "saved_models" / "lake.h5"))


def test_fine_tuning_accepts_a_short_recording_of_the_same_frame_size(road, caplog):
    config = sc.TrainConfig.from_preset(pretrained="pretrained")
    dataset = sc.load_dataset(road, config)
    assert "too little data" not in caplog.text
    resolved = resolve_config(config, dataset)
    assert resolved.epochs * resolved.samples_per_epoch == 30 * len(dataset.training_rows)
    with pytest.raises(sc.UserError, match="takes 320x160 frames, and the data's are 160x120"):
        validate_frame_size(config.pretrained_checkpoint, (120, 160, 3))


def train_with_kept_steering(data, **overrides):
    settings = {"net": "generalist", "weights": "pretrained", "command": "none", "pedals": "speed", "novelty": False}
    budget = {"epochs": 1, "samples_per_epoch": 32, "batch_size": 32}
    config = sc.TrainConfig(keep_steering=True, **settings | budget | overrides)
    return sc.train_model(sc.load_dataset(data, config, quiet=True), config)


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [({"pedals": "combined"}, "differ in their inputs"), ({"weights": "none"}, "a model that drives")],
)
def test_steering_that_cannot_be_kept_is_rejected(town, overrides, expected_message):
    with pytest.raises(sc.UserError, match=expected_message):
        train_with_kept_steering(town, **overrides)


def test_steering_head_is_kept_and_fine_tuning_keeps_its_rate(town, tmp_path):
    result = train_with_kept_steering(town, learning_rate=1e-9)
    result.save_checkpoint(tmp_path / "model.h5")
    assert select_learning_rate(sc.TrainConfig.from_preset(pretrained=tmp_path / "model.h5")) == 6e-4
    trained = result.keras_model
    expected = read_checkpoint(GENERALIST).graph.layers[-1].weights[0]
    candidates = [weights for weights in trained.get_weights() if weights.shape == expected.shape]
    assert any(np.allclose(weights, expected, atol=1e-6) for weights in candidates)


def test_speed_head_learns_at_the_rate_that_keeps_the_steering(town):
    trained = train_with_kept_steering(town, samples_per_epoch=1280).keras_model
    _, logits = trained(np.full((1, 160, 320, 3), 128, np.float32))
    assert np.ptp(logits) > 0.2  # about 0.03 without KEPT_STEERING_LOGIT_SCALE
