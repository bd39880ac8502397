"""Replay, overlays and saliency with other cameras and vehicles than Unity's."""

import json
import logging
import math
import shutil
from dataclasses import replace
from pathlib import Path

import cv2
import h5py
import numpy as np
import pytest
from camera_variants import VARIANTS, write_tub
from helpers import ROOT, ScriptedPolicy

from steerclone.algorithms.dagger.collector import MixingConfig
from steerclone.algorithms.dagger.config import DAggerConfig
from steerclone.algorithms.dagger.store import RunStore
from steerclone.algorithms.dagger.trainer import DAggerTrainer
from steerclone.core import geometry
from steerclone.core.camera import UNITY_CAMERA
from steerclone.core.env_geometry import UNITY_GEOMETRY
from steerclone.core.images import encode_jpeg, read_image
from steerclone.core.rollout import run_episode
from steerclone.core.vehicle_profile import UNITY_VEHICLE
from steerclone.core.warp import CameraPoses, InputCrop, ViewSynthesizer
from steerclone.datasets.calibration.result import Calibration, CalibrationSource
from steerclone.datasets.recording import load_recording
from steerclone.datasets.trajectory import Trajectory
from steerclone.evaluation.centering import estimate_center_offset_m
from steerclone.evaluation.config import EvalConfig
from steerclone.evaluation.evaluate import evaluate_policy, evaluate_policy_open_loop
from steerclone.evaluation.metrics import EpisodeMetrics, compute_metrics, format_metrics
from steerclone.evaluation.replay import evaluate_replay
from steerclone.model_io.checkpoint import read_checkpoint
from steerclone.policies.geometry_check import describe_geometry_mismatch
from steerclone.policies.loading import load_policy
from steerclone.scripts import model as model_script
from steerclone.scripts import preprocess
from steerclone.utils.errors import UserError
from steerclone.utils.parallel import WorkerPool
from steerclone.utils.schema import to_stored
from steerclone.visualization.overlay import PATH_COLOR, annotate_frame, project_steering_arc
from steerclone.worlds.corruptions import CORRUPTIONS
from steerclone.worlds.replay import build_route, make_replay_env

ROW_COUNT = 120
SPEED_MPS = 20 * geometry.MPS_PER_MPH
CAMERA = UNITY_CAMERA.resize(160, 120)
LAKE_MODEL = ROOT / "saved_models/lake.h5"


@pytest.fixture(scope="module")
def tub(road, tmp_path_factory):
    directory = tmp_path_factory.mktemp("data") / "tub"
    return write_tub(directory, load_recording(road), VARIANTS["squeezed"], range(ROW_COUNT))


def make_calibration(scale=1.0, speed_mps=SPEED_MPS, **vehicle_fields):
    """The true geometry of `tub`, in a world that is `scale` times as large."""
    vehicle = replace(
        UNITY_VEHICLE,
        steering_gain_per_m=UNITY_VEHICLE.steering_gain_per_m / scale,
        response_s_per_mps=UNITY_VEHICLE.response_s_per_mps / scale,
        width_m=UNITY_VEHICLE.width_m * scale,
        camera_ahead_m=UNITY_VEHICLE.camera_ahead_m * scale,
    )
    return Calibration(
        source=CalibrationSource.MOTION,
        camera=replace(CAMERA, height_m=CAMERA.height_m * scale, is_height_assumed=True),
        vehicle=replace(vehicle, **vehicle_fields),
        speed_mps=np.full(ROW_COUNT, scale) * speed_mps,
        confidence=0.8,
    )


def load_tub(tub, *args, **kwargs):
    recording = load_recording(tub)
    recording.calibration = make_calibration(*args, **kwargs)
    return recording


def stub_calibration(monkeypatch, calibration):
    monkeypatch.setattr("steerclone.datasets.recording.Recording.calibration", property(lambda _: calibration))


def steer_to_road(observation):
    pixels = observation.frame[61].astype(int)
    road_columns = np.flatnonzero(np.abs(pixels[:, 1] - pixels[:, 2]) < 25)
    center_m = (road_columns.mean() - 80) / CAMERA.focal_x_px * 8.0
    return float(geometry.compute_pursuit_steering(center_m, 10.0))


def write_model_with_metadata(path, **metadata):
    shutil.copy(LAKE_MODEL, path)
    with h5py.File(path, "r+") as file:
        file.attrs["steerclone"] = json.dumps(json.loads(file.attrs["steerclone"]) | metadata)
    return path


@pytest.mark.parametrize("scale", [1.0, 0.1])
def test_loop_is_closed_through_the_images_of_a_tub(tub, scale):
    env = make_replay_env(load_tub(tub, scale))
    observation = env.reset()
    assert (observation.frame.shape, observation.render_side_camera) == ((120, 160, 3), None)
    metrics = compute_metrics(run_episode(ScriptedPolicy(steer_to_road), env))
    assert (metrics.interventions, metrics.termination_reason) == (0, "finished")
    assert metrics.km == pytest.approx(scale * SPEED_MPS * 0.1 * (ROW_COUNT - 1) / 1000, rel=0.01)
    assert metrics.mean_offset_m < 0.6 * scale


def test_scores_do_not_depend_on_the_scale(tub):
    full, small = (
        evaluate_replay(ScriptedPolicy(lambda _: 0.0), build_route(load_tub(tub, scale)), EvalConfig()).metrics
        for scale in (1.0, 0.1)
    )
    assert small.interventions == full.interventions > 0
    assert small.max_offset_m == pytest.approx(0.1 * full.max_offset_m, rel=0.01)
    assert small.effective_km == pytest.approx(0.1 * full.effective_km, rel=0.01)


@pytest.mark.parametrize(
    "vehicle_fields",
    [{}, {"steering_lag_s": 0.2, "steering_trim": 0.1, "steering_gain_per_m": -0.12, "understeer_s2_per_m2": 0.01}],
)
def test_recorded_steering_follows_the_path(tub, vehicle_fields):
    recording = load_tub(tub, speed_mps=np.linspace(5, 11, ROW_COUNT), **vehicle_fields)
    time_s = 0.1 * np.arange(ROW_COUNT)

    def replay_steering(observation):
        return np.interp(observation.time_s + geometry.CONTROL_STEP_S / 2, time_s, recording.get_column("steering"))

    metrics = compute_metrics(run_episode(ScriptedPolicy(replay_steering), make_replay_env(recording)))
    assert metrics.max_offset_m < 1.0
    assert metrics.seconds == pytest.approx(time_s[-1], abs=0.2)


def test_recorded_speed_has_a_floor_and_can_be_overridden(tub):
    speed_mps = np.where(np.abs(np.arange(ROW_COUNT) - 20) < 10, 0.0, SPEED_MPS)
    recording = load_tub(tub, speed_mps=speed_mps)
    episode = run_episode(ScriptedPolicy(lambda _: 0.0), make_replay_env(recording, laps=0.3))
    speeds_mph = [transition.speed_mph for transition in episode.transitions]
    assert episode.termination_reason == "finished"
    assert 6 <= min(speeds_mph) < 15
    assert max(speeds_mph) == pytest.approx(20)
    assert make_replay_env(recording, speed_mph=9).reset().speed_mph == pytest.approx(9)


def test_lap_of_a_small_vehicle_is_detected():
    stations_m = np.arange(0, 100, 0.1)
    headings_rad = math.tau * stations_m / 25 + 0.8 * np.sin(math.tau * stations_m / 25)
    trajectory = Trajectory(np.arange(len(stations_m)), stations_m, stations_m, stations_m, headings_rad)
    assert trajectory.estimate_lap_length_m(scale=0.1) == pytest.approx(25, abs=0.3)


def test_open_loop_skips_excluded_rows(tub):
    recording = load_recording(tub)
    recording.table["excluded"] = np.arange(ROW_COUNT) >= 10
    assert evaluate_policy_open_loop(lambda observation: 0.0, recording).predictions.rows.tolist() == list(range(10))


def test_dagger_labels_a_tub_and_gives_its_calibration_to_the_collected_rows(tub, tmp_path, monkeypatch):
    calibration = make_calibration(0.1)

    def resolve_calibration(footage, camera_file):
        assert not footage.is_simulated
        return calibration

    monkeypatch.setattr("steerclone.datasets.recording.resolve_calibration", resolve_calibration)
    monkeypatch.setattr("steerclone.algorithms.dagger.replay_task.split_rows", lambda *_: np.ones((2, ROW_COUNT), bool))
    config = DAggerConfig(replay=tub, km=0.1)
    task = config.create_task()
    store = RunStore(tmp_path, config.to_run_settings(task), "dagger", [])
    with WorkerPool(1) as workers, store.lock_round(1):
        trainer = DAggerTrainer(config, task, store, workers, preprocess.load_dataset, model_script.train_model)
        trainer.collect_data(1, MixingConfig(expert_probability=1.0))
    dataset = trainer._load_aggregated_dataset(1, config.train_config)

    _, collected = dataset.recordings
    assert (collected.camera, collected.vehicle) == (calibration.camera, calibration.vehicle)
    assert collected.get_column("offset_m").max() < 0.1
    labels = dataset.labels.compute_steering(ROW_COUNT + np.arange(len(collected.table)))
    assert labels == pytest.approx(collected.get_column("steering"), abs=1e-3)
    assert labels.std() > 0.02
    assert dataset.labels.feedforward[ROW_COUNT:].std() > 0.001  # as in the original rows, it is not pure pursuit


def test_centering_probe_cancels_trim_and_follows_scale_and_sign(tub, tmp_path):
    recording = load_tub(tub, 0.1, steering_gain_per_m=-10 * UNITY_VEHICLE.steering_gain_per_m, steering_trim=0.2)
    recording.table["steering"] = 0.2 - recording.table["steering"]
    # The demonstrator now appears to have driven 1 m left of the center, at Unity's scale.
    warp = ViewSynthesizer(
        CameraPoses(np.array([-1.0]), np.zeros(1)), np.zeros(1, int), InputCrop.from_frame_shape((120, 160)), CAMERA
    )
    for row, (path, _, _) in enumerate(recording.image_paths):
        shifted_path = tmp_path / f"{row}.jpg"
        shifted_path.write_bytes(encode_jpeg(warp.warp_frame(0, read_image(path))))
        recording.image_paths[row] = [str(shifted_path), None, None]
    policy = ScriptedPolicy(lambda observation: 0.2 - steer_to_road(observation))
    assert estimate_center_offset_m(policy, build_route(recording)) == pytest.approx(0.1, abs=0.04)


def test_results_state_the_geometry_and_show_no_nominal_units(tub, monkeypatch, tmp_path):
    from steerclone.reporting.report import write_report

    stub_calibration(monkeypatch, make_calibration())
    result = evaluate_policy(lambda observation: 0.0, replay=tub, laps=0.4, with_diagnostics=True)
    stored = json.loads(json.dumps(result.to_json()))
    assert {"source": "motion", "confidence": 0.8, "scale": 1, "height_assumed": True}.items() <= stored[
        "geometry"
    ].items()
    assert stored["settings"]["speed_mph"] is None
    assert EpisodeMetrics.from_json(stored).geometry == result.metrics.geometry

    text = format_metrics(result.metrics)
    assert "camera heights: drifted" in text
    assert "mph" not in text
    assert " km" not in text
    write_report(tmp_path / "report.html", result)
    page = (tmp_path / "report.html").read_text()
    assert "distances are relative to the camera" in page
    assert " km" not in page.replace("\N{NO-BREAK SPACE}", " ")


def test_replay_without_calibration_is_rejected_and_open_loop_needs_none(tub, monkeypatch):
    stub_calibration(monkeypatch, Calibration(source=CalibrationSource.MOTION, problem="the images are blank"))
    with pytest.raises(UserError, match=r"the images are blank.*--camera"):
        evaluate_policy(lambda observation: 0.0, replay=tub)
    monkeypatch.setattr("steerclone.datasets.recording.Recording.calibration", property(lambda _: pytest.fail()))
    assert len(evaluate_policy_open_loop(lambda observation: 0.0, tub).predictions.rows) == ROW_COUNT


def test_other_frame_size_is_an_error_that_names_both(tub, monkeypatch):
    stub_calibration(monkeypatch, make_calibration())
    for policy in (LAKE_MODEL, load_policy(LAKE_MODEL)):
        with pytest.raises(UserError, match=r"\(160, 320, 3\).*\(120, 160, 3\)"):
            evaluate_policy(policy, replay=tub)


def test_model_of_another_geometry_gets_a_warning(road, tmp_path, caplog):
    assert describe_geometry_mismatch(load_policy(LAKE_MODEL), UNITY_GEOMETRY) is None
    camera = replace(UNITY_CAMERA, is_height_assumed=True).aim_at_vanishing_point(160, 30)
    vehicle = replace(UNITY_VEHICLE, steering_gain_per_m=-0.15)
    model = write_model_with_metadata(
        tmp_path / "car.h5", camera=to_stored(camera), vehicle=to_stored(vehicle), data={"median_speed_mph": 3}
    )
    policy = load_policy(model)
    assert (policy.checkpoint.camera, policy.checkpoint.vehicle) == (camera, vehicle)
    assert policy.cruise_speed_mph == 20
    with caplog.at_level(logging.WARNING):
        result = evaluate_policy(model, replay=road, laps=0.02)
    assert "not 30; the sign of the steering is opposite" in result.to_json()["geometry_warning"]
    assert result.geometry_warning in caplog.text


@pytest.mark.parametrize(
    "camera",
    [
        "wide",
        {},
        to_stored(CAMERA),
        *(to_stored(UNITY_CAMERA) | {key: value} for key, value in (("focal_x_px", 0), ("hood_row", 1.5))),
        to_stored(UNITY_CAMERA) | {"pitch_rad": float("nan")},
    ],
)
def test_invalid_stored_camera_is_rejected(tmp_path, camera):
    with pytest.raises(UserError, match=r"car\.h5 stores"):
        load_policy(write_model_with_metadata(tmp_path / "car.h5", camera=camera))


def test_model_without_stored_geometry_has_unitys_unless_its_camera_was_unknown(tmp_path):
    checkpoint = replace(read_checkpoint(LAKE_MODEL), path=Path("old.h5"), metadata={"format": 1})
    assert (checkpoint.camera, checkpoint.vehicle) == (UNITY_CAMERA, UNITY_VEHICLE)
    unknown = replace(checkpoint, metadata={"data": {"known_camera": False}})
    assert (unknown.camera, unknown.vehicle) == (None, None)


def test_arc_follows_the_trim_sign_and_scale_of_the_vehicle():
    expected = project_steering_arc(0.3, camera=CAMERA, vehicle=UNITY_VEHICLE)
    small = make_calibration(0.1, steering_gain_per_m=-10 * UNITY_VEHICLE.steering_gain_per_m, steering_trim=0.1)
    assert project_steering_arc(-0.2, camera=small.camera, vehicle=small.vehicle) == pytest.approx(expected)
    frame = np.zeros(CAMERA.frame_shape, np.uint8)
    assert (annotate_frame(frame, 0.3, camera=CAMERA, vehicle=UNITY_VEHICLE)[20:] == PATH_COLOR).all(axis=2).any()
    assert not annotate_frame(frame, 0.3, camera=CAMERA, vehicle=None)[20:].any()


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_corruptions_scale_with_the_frame(road, name):
    frame = cv2.imread(str(next((road / "IMG").iterdir())))
    expected = cv2.resize(CORRUPTIONS[name](frame, 0.7, 1.0), (160, 120))
    corrupted = CORRUPTIONS[name](cv2.resize(frame, (160, 120)), 0.7, 1.0, CAMERA)
    assert cv2.absdiff(corrupted, expected).mean() < 4


def test_saliency_is_zero_in_the_margins_and_follows_pooling(tmp_path):
    from steerclone.backend import keras
    from steerclone.model_io.checkpoint import write_checkpoint
    from steerclone.policies.saliency import VisualBackProp

    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((120, 400, 3)),
            layers.Cropping2D(((30, 10), (100, 20))),
            layers.AveragePooling2D(4),
            layers.Resizing(10, 35),
            layers.Conv2D(2, 3, activation="relu", kernel_initializer="ones"),
            layers.Flatten(),
            layers.Dense(1),
        ]
    )
    write_checkpoint(tmp_path / "model.h5", model, {"frame_shape": (120, 400, 3)})
    saliency = VisualBackProp.from_policy(load_policy(tmp_path / "model.h5"))
    frame = np.zeros((120, 400, 3), np.uint8)
    frame[62:78, 292:308] = 255
    mask = saliency.compute_mask(frame)
    assert np.average(np.indices(mask.shape).reshape(2, -1), 1, mask.ravel()) == pytest.approx((69.5, 299.5), abs=2)
    expected_support = np.zeros(mask.shape, bool)
    expected_support[30:110, 100:380] = True
    assert np.array_equal(saliency.compute_mask(np.full_like(frame, 255)) > 0, expected_support)
