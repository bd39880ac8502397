"""TORCS as an environment. Only development tracks are driven."""

import contextlib
import json
import math
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import ROOT, run_expecting_error, run_script, wait_until
from hypothesis import given
from hypothesis import strategies as st

import steerclone as sc
from steerclone.algorithms.dagger.collector import CollectionJob, MixingConfig, run_collection_job
from steerclone.algorithms.dagger.config import DAggerConfig
from steerclone.core import geometry
from steerclone.core.vehicle import ActionDelay, Vehicle
from steerclone.evaluation.suites import SUITES
from steerclone.worlds import torcs_installation, torcs_tracks
from steerclone.worlds.expert import ExpertPolicy
from steerclone.worlds.maps.road import Road
from steerclone.worlds.scenario import Scenario
from steerclone.worlds.simulator import InitialState, compute_lane_gaps_m
from steerclone.worlds.torcs import circuit, compiler
from steerclone.worlds.torcs.drivetrain import Drivetrain
from steerclone.worlds.torcs.environment import TorcsEnv

TRACK = "torcs:e-track-1"  # it loads and renders fastest
needs_torcs = pytest.mark.skipif(not torcs_installation.is_installed(), reason="needs TORCS")


def open_env(track=TRACK, *, traffic=None, reverse=False, **options):
    scenario = Scenario.from_names(track, traffic=traffic, reverse=reverse)
    return TorcsEnv(scenario, **{"skip_rendering": True, **options})


class ConstantPolicy:
    def __init__(self, steering, throttle):
        self.action = sc.Action(steering, throttle)

    def reset(self):
        pass

    def select_action(self, observation):
        return self.action


@needs_torcs
@pytest.mark.parametrize("reverse", [False, True])
def test_the_expert_brakes_for_curves_and_opponents(reverse):
    with open_env(traffic="dense", reverse=reverse, distance_m=1200, cruise_speed_mph=60) as env:
        gaps_m = []
        episode = sc.run_episode(
            ExpertPolicy(env, 60), env, lambda *_: gaps_m.append(env.compute_affordances().car_ahead_m)
        )
    metrics = sc.compute_metrics(episode)
    assert (metrics.success, metrics.damage) == (True, 0)
    assert metrics.max_offset_m < 1.5
    speeds_mph = np.array([transition.speed_mph for transition in episode.transitions])
    assert speeds_mph.max() > 55
    assert speeds_mph[np.argmax(speeds_mph > 50) :].min() < 45
    assert 8 < min(gaps_m) < 40


@needs_torcs
def test_an_episode_repeats_exactly_whichever_frames_are_rendered():
    def record_episode(env, render_interval):
        frames = []

        def render_frame(_, transition):
            if round(transition.time_s * 30) % render_interval == 0:
                frames.append(env.render_frame())

        return sc.run_episode(ExpertPolicy(env, 40), env, render_frame).transitions, frames

    with open_env(traffic="dense", distance_m=80) as env:
        transitions, frames = record_episode(env, 10)
        repeated_transitions, repeated_frames = record_episode(env, 30)
    assert transitions == repeated_transitions
    np.testing.assert_array_equal(frames[2::3], repeated_frames)


@needs_torcs
def test_the_cameras_have_unitys_geometry():
    """The road's yellow edge line is where Unity's cameras would show it."""
    with open_env(initial_state=InitialState(20, lane_offset_m=5.0)) as env:
        env.reset()
        for _ in range(15):
            env.step(sc.Action())
        edge_right_m = env.road.get_point(env.station_m).half_width_m - env.offset_m
        frames = [env.render_frame(index).astype(int) for index in range(3)]

    def measure_line_m(frame, row):
        column_offset = np.argmax(frame[row, 160:, 0] - frame[row, 160:, 2] > 25)
        return column_offset * geometry.CAMERA_HEIGHT_M / (row - geometry.HORIZON_ROW)

    line_m = measure_line_m(frames[0], 110)
    assert edge_right_m - 0.8 < line_m < edge_right_m  # it is painted inside the edge
    assert measure_line_m(frames[0], 80) == pytest.approx(line_m, abs=0.2)  # true only for the right horizon
    for frame, camera_right_m in zip(frames, geometry.CAMERA_RIGHT_M, strict=True):  # and this for the right height
        assert frame.shape == geometry.FRAME_SHAPE
        assert measure_line_m(frame, 110) == pytest.approx(line_m - camera_right_m, abs=0.08)


@needs_torcs
def test_the_car_responds_as_unitys_does():
    vehicle = Vehicle()
    with open_env() as env:
        env.reset()
        for action, step_count in ((sc.Action(0, 0.4), 120), (sc.Action(0, -0.02), 20), (sc.Action(0.1, 0.1), 45)):
            heading_rad = env.car.heading_rad - vehicle.car.heading_rad
            for _ in range(step_count):
                observation, _ = env.step(action)
                vehicle.step(action)
            assert observation.speed_mph == pytest.approx(vehicle.speed_mph, abs=1.5)
        assert vehicle.car.heading_rad > 0.08
        assert env.car.heading_rad - heading_rad == pytest.approx(vehicle.car.heading_rad, rel=0.2)


@needs_torcs
def test_a_car_that_leaves_the_road_is_reset_and_drives_on():
    with open_env(distance_m=150) as env:
        episode = sc.run_episode(ConstantPolicy(0.15, 0.25), env)
        half_width_m = env.road.get_point(0).half_width_m
    infos = [transition.info for transition in episode.transitions]
    indices = [index for index, info in enumerate(infos[:-1]) if info.intervention]
    assert episode.termination_reason == "finished"
    assert len(indices) >= 3
    for index in indices:
        assert infos[index].intervention.startswith("left the road on the right")
        assert infos[index].offset_m == pytest.approx(half_width_m, abs=0.3)
        assert abs(infos[index + 1].offset_m) < 0.1
        assert episode.transitions[index + 1].speed_mph == pytest.approx(
            episode.transitions[index - 1].speed_mph, abs=1
        )


@needs_torcs
def test_hitting_an_opponent_is_a_collision_with_damage():
    class SteeringOnlyExpert(ExpertPolicy):
        def select_action(self, observation):
            return sc.Action(self.compute_steering(), 0.3)

    with open_env(traffic="dense", distance_m=400) as env:
        metrics = sc.compute_metrics(sc.run_episode(SteeringOnlyExpert(env, 20), env))
    assert metrics.collisions_by_kind["vehicle"] > 0
    assert metrics.damage > 0
    assert not metrics.success


@needs_torcs
def test_no_process_or_file_survives_a_kill(tmp_path):
    code = f"import steerclone; env = steerclone.make_env({TRACK!r}); print(flush=True); input()"
    with psutil.Popen(
        [sys.executable, "-c", code],
        cwd=ROOT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**psutil.Process().environ(), "TMPDIR": str(tmp_path)},
    ) as process:
        process.stdout.readline()
        children = process.children(recursive=True)
        assert {"Xvfb", "torcs-bin"} <= {child.name() for child in children}
        assert list(tmp_path.iterdir())
        process.send_signal(signal.SIGKILL)

    def has_exited(child):
        with contextlib.suppress(psutil.NoSuchProcess):
            return child.status() == psutil.STATUS_ZOMBIE
        return True

    wait_until(lambda: all(map(has_exited, children)))
    assert not list(tmp_path.iterdir())


@needs_torcs
def test_the_death_of_torcs_is_an_error():
    with open_env() as env:
        env.reset()
        for child in psutil.Process().children():
            if child.name() == "torcs-bin":
                child.kill()
                wait_until(lambda child=child: child.status() == psutil.STATUS_ZOMBIE)
        with pytest.raises(sc.UserError, match="TORCS stopped responding"):
            env.step(sc.Action())
        with pytest.raises(sc.UserError, match="has been closed"):
            env.step(sc.Action())
        env.reset()
        with pytest.raises(sc.UserError, match="not finite"):
            env.step(sc.Action(0, math.nan))
        assert env.step(sc.Action(0, 0.5))[1].damage == 0


@needs_torcs
def test_another_memory_layout_is_rejected(tmp_path, monkeypatch):
    source = compiler.BRIDGE_SOURCE_PATH.read_text()
    (tmp_path / "bridge.c").write_text(source.replace("CAR_CONTROLS = 1536", "CAR_CONTROLS = 1540"))
    monkeypatch.setattr(compiler, "BRIDGE_SOURCE_PATH", tmp_path / "bridge.c")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a cache: with spaces"))
    with pytest.raises(sc.UserError, match="memory layout"):
        sc.make_env(TRACK)


def test_a_missing_torcs_gives_the_install_command(monkeypatch):
    monkeypatch.setattr(torcs_installation, "EXECUTABLE_PATH", Path("missing"))
    with pytest.raises(sc.UserError, match=r"apt-get install .*torcs xvfb") as error:
        sc.evaluate_policy("expert", suite="torcs")
    assert "\n" not in str(error.value)


@needs_torcs
def test_another_version_is_rejected(monkeypatch):
    monkeypatch.setattr(torcs_installation, "VERSION", "1.3.1")
    with pytest.raises(sc.UserError, match=r"not version 1\.3\.1"):
        sc.make_env(TRACK)


@needs_torcs
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("evaluate.py", "expert", "--track", "torcs:"), "TORCS has a-speedway, aalborg"),
        (("evaluate.py", "expert", "--track", "torcs:Eroad"), "Did you mean torcs:eroad?"),
        (("evaluate.py", "expert", "--track", TRACK, "--weather", "fog"), "TORCS has no weather"),
        (("simulate.py", "record", "--track", TRACK, "--truth", "--out", "data"), "no segmentation"),
    ],
)
def test_unsupported_options_are_explained(arguments, message, tmp_path):
    assert message in run_expecting_error(*arguments, cwd=tmp_path)
    assert not list(tmp_path.iterdir())


@needs_torcs
def test_training_never_uses_a_test_track():
    suite_names = {spec.scenario.track.name for spec in SUITES["torcs"](0)}
    task = DAggerConfig(track="torcs").create_task()
    training_names = {spec.scenario.track.name for spec in task.sample_training_specs(0, 30_000)}
    assert training_names == {torcs_tracks.PREFIX + name for name in torcs_tracks.DEVELOPMENT_TRACKS}
    assert len(suite_names) == 11
    assert not suite_names & training_names
    assert {spec.scenario.track.name for spec in task.list_test_specs()["traffic"]} == suite_names


@needs_torcs
def test_the_generalist_drives_torcs_in_evaluate_and_drive(tmp_path):
    model = "pretrained"
    options = ("--laps", 0.03, "--speed", 40)
    (result,) = json.loads(
        run_script("evaluate.py", model, "--track", TRACK, *options, "--json", "-", cwd=tmp_path).stdout
    )
    assert (result["success_rate"], result["damage"]) == (1, 0)
    stdout = run_script("drive.py", model, "--sim", TRACK, *options, "--video", "lap.mp4", cwd=tmp_path).stdout
    assert "0 interventions" in stdout
    assert (tmp_path / "lap.mp4").stat().st_size > 10_000


@needs_torcs
def test_a_torcs_recording_has_three_cameras_and_can_be_replayed(tmp_path):
    directory = sc.record_demonstrations(tmp_path / "data", TRACK, laps=0.02, speed_mph=25)
    recording = sc.load_recording(directory)
    assert recording.get_image_mask().all()
    assert recording.camera.is_unity
    assert recording.trajectories[0].length_m == pytest.approx(65, abs=4)


@needs_torcs
def test_dagger_collects_labeled_frames_in_torcs(tmp_path):
    config = DAggerConfig(track=TRACK)
    task = config.create_task()
    (spec,) = task.sample_training_specs(0, 100)
    job = CollectionJob(spec, None, MixingConfig(expert_probability=1), task.speed_mph, (0, 0, 0), tmp_path)
    (tmp_path / "IMG").mkdir()
    result = run_collection_job(job)
    assert (result.success, result.damage) == (True, 0)
    assert len(result.records) == result.query_count == len(list(tmp_path.glob("IMG/*.jpg"))) > 30
    assert (config.train_config.net, config.train_config.pedals) == ("generalist", "race")


@given(st.floats(-1, 1), st.floats(-1, 1), st.floats(-3, 40))
def test_controls_are_in_range_and_keep_the_curvature(steering, throttle, speed_mps):
    lock_rad = math.radians(21)
    controls = Drivetrain(lock_rad, 2.64).compute_controls(sc.Action(steering, throttle), speed_mps)
    max_curvature_per_m = math.tan(lock_rad) / 2.64
    expected_per_m = np.clip(geometry.compute_curvature(steering), -max_curvature_per_m, max_curvature_per_m)
    assert math.tan(-controls.steering * lock_rad) / 2.64 == pytest.approx(expected_per_m)
    assert 0 <= controls.throttle <= 1
    assert 0 <= controls.brake <= 1
    assert controls.throttle * controls.brake == 0


@given(st.floats(20, 200), st.floats(1, 4), st.integers(0, 999))
def test_speed_limits_respect_the_curves_and_the_brakes(radius_m, aspect_ratio, shift):
    angles_rad = np.linspace(0, math.tau, 20_001)
    points_m = radius_m * np.array([aspect_ratio**2 * np.cos(angles_rad), aspect_ratio * np.sin(angles_rad)])
    stations_m = np.concatenate([[0], np.hypot(*np.diff(points_m)).cumsum()])
    samples_m = np.linspace(0, stations_m[-1], round(2 * stations_m[-1]), endpoint=False)
    x_m, z_m = (np.roll(np.interp(samples_m, stations_m, values), shift) for values in points_m)
    road = Road(x_m, z_m, 0 * x_m, 0 * x_m, 0 * x_m + 5, 0, 1, 9)
    limits_mps = circuit.compute_speed_limits_mps(road, np.ones(len(x_m)))
    # The ellipse's smallest radius of curvature is radius_m.
    assert limits_mps.min() ** 2 / radius_m == pytest.approx(circuit.MAX_LATERAL_ACCELERATION_MPS2, rel=0.06)
    decelerations_mps2 = (limits_mps**2 - np.roll(limits_mps, -1) ** 2) / (2 * road.sample_spacing_m)
    assert decelerations_mps2.max() <= circuit.MAX_DECELERATION_MPS2 + 1e-6


def test_lane_gaps_are_to_the_nearest_vehicle_ahead():
    vehicles = [(0.4, 30.0), (-0.4, 12.0), (0.0, -3.0), (-3.2, 8.0), (7.0, 5.0)]
    assert compute_lane_gaps_m(vehicles, lane_width_m=3.4) == (8.0, 12.0, 40.0)


@needs_torcs
def test_a_with_block_ends_torcs_after_an_error():
    with pytest.raises(KeyError), sc.make_env(TRACK) as env:
        (process,) = (child for child in psutil.Process().children() if child.name() == "torcs-bin")
        env.reset()
        raise KeyError
    assert not process.is_running()


def test_actions_are_delayed_and_clipped():
    delay = ActionDelay(2 * geometry.CONTROL_STEP_S)
    actions = [delay.push_action(sc.Action(value, -value)) for value in (3.0, 0.5, 0.0, 0.0)]
    assert actions == [(0, 0), (0, 0), (1, -1), (0.5, -0.5)]
