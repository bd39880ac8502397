"""The built-in simulator on circuits: track generation, the vehicle, the expert, the suites and Gymnasium."""

import itertools
import math
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from helpers import ROOT, ScriptedPolicy
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial import cKDTree

from steerclone.core import geometry
from steerclone.core.rollout import run_episode
from steerclone.core.semantics import SemanticClass
from steerclone.core.types import Action
from steerclone.core.vehicle import Vehicle
from steerclone.evaluation import intervals, suites
from steerclone.evaluation.aggregate import aggregate_metrics
from steerclone.evaluation.config import EvalConfig
from steerclone.evaluation.metrics import compute_metrics
from steerclone.evaluation.sources import parse_policy_name
from steerclone.utils.errors import UserError
from steerclone.worlds.environment import SimulatorEnv
from steerclone.worlds.expert import ExpertPolicy
from steerclone.worlds.maps.circuit_layout import CIRCUIT_CONFIGS
from steerclone.worlds.pose_sets.appearance import ATLAS_SEEDS
from steerclone.worlds.pursuit import compute_lookahead_point_m
from steerclone.worlds.render.appearance import TRAINING_LANDSCAPES, UNSEEN_LANDSCAPES
from steerclone.worlds.render.textures import generate_atlas
from steerclone.worlds.scenario import WEATHER_NAMES, Scenario, Track
from steerclone.worlds.scenes.circuit import Circuit
from steerclone.worlds.simulator import InitialState

GYM_ID = "steerclone.worlds.gym:steerclone/Circuit-v0"


def build_circuit(track_name, *, reverse=False, weather="noon"):
    return Circuit(Scenario(Track.from_name(track_name), reverse=reverse, weather=weather))


def render_first_frame(track_name):
    return SimulatorEnv(build_circuit(track_name)).reset().frame


@pytest.fixture(scope="module")
def lake_circuit():
    return build_circuit("lake")


@pytest.mark.parametrize("weather", WEATHER_NAMES)
def test_frames_have_contrast_and_change_as_the_car_moves(weather):
    env = SimulatorEnv(build_circuit("mountain", weather=weather), fixed_speed_mph=20)
    first_frame = env.reset().frame
    observation, _ = env.step(Action())
    assert (first_frame.shape, first_frame.dtype) == (geometry.FRAME_SHAPE, np.uint8)
    assert first_frame[:130].std() > 8
    assert np.mean(first_frame != observation.frame) > 0.2
    assert (env.render_output.get_classes()[110:130, 150:170] == SemanticClass.ROAD).all()


def test_side_cameras_are_offset_laterally():
    env = SimulatorEnv(build_circuit("mountain"))
    env.reset()
    center_camera = env.render_output.camera
    offsets_m = []
    for mount in (1, 2):
        displacement_m = env.render_camera(mount).camera.position_m - center_camera.position_m
        offsets_m.append((displacement_m * (1, -1, 1)) @ center_camera.axes[:, 0])
    assert offsets_m == pytest.approx([-0.806, 0.825], abs=0.002)


@settings(max_examples=12)
@given(st.integers(0, 10**9), st.sampled_from(["gentle", "hard"]))
def test_every_circuit_is_drivable_and_has_no_holes(track_number, track_type):
    circuit = build_circuit(f"{track_type}-{track_number}")
    road = circuit.road
    config = CIRCUIT_CONFIGS[track_type]
    curvatures = np.abs(geometry.wrap_angle(np.roll(road.heading_rad, 4) - road.heading_rad)) / (
        4 * road.sample_spacing_m
    )
    assert curvatures.max() < 1.05 / config.min_radius_m
    assert np.abs(np.diff(road.height_m)).max() / road.sample_spacing_m < 1.05 * config.max_grade
    close_pairs = cKDTree(np.column_stack([road.x_m, road.z_m])).query_pairs(12, output_type="ndarray")
    index_gaps = close_pairs[:, 1] - close_pairs[:, 0]
    assert np.minimum(index_gaps, len(road.x_m) - index_gaps).max() * road.sample_spacing_m < 20
    for station_m in np.linspace(0, road.length_m, 40):
        car = circuit.place_car(station_m)
        classes = circuit.renderer.render(
            circuit.make_camera(car, circuit.compute_ground_plane(car, station_m))
        ).get_classes()
        assert np.isin(classes[122:134, 130:190], (SemanticClass.ROAD, SemanticClass.MARKING)).all()


def test_track_name_determines_the_circuit():
    frame = render_first_frame("hard-3")
    assert np.array_equal(frame, render_first_frame("hard-3"))
    assert not np.array_equal(frame, render_first_frame("unseen-hard-3"))


def test_training_and_unseen_tracks_are_disjoint():
    assert len({tuple(Track.from_name(name).entropy) for name in ("lake", "gentle-0", "unseen-gentle-0")}) == 3
    assert set(itertools.chain(*TRAINING_LANDSCAPES)).isdisjoint(itertools.chain(*UNSEEN_LANDSCAPES))
    training_textures = {texture.tobytes() for texture in generate_atlas(seed=0).texels}
    unseen_textures = {texture.tobytes() for texture in generate_atlas(seed=1).texels}
    assert training_textures.isdisjoint(unseen_textures)


@pytest.mark.parametrize("seed", ATLAS_SEEDS)
def test_the_generalists_textures_differ_from_unseen_ones_except_for_posts(seed):
    """A post has only 35 possible textures, so some recur."""
    atlas = generate_atlas(seed)
    unseen_textures = {texture.tobytes() for texture in generate_atlas(seed=1).texels}
    shared_indices = {index for index, texture in enumerate(atlas.texels) if texture.tobytes() in unseen_textures}
    assert shared_indices <= set(range(atlas.first_indices["post"], atlas.first_indices["facade"]))


def test_unknown_track_error_lists_the_valid_names():
    with pytest.raises(UserError, match="lake, mountain"):
        Track.from_name("lkae")


def test_vehicle_dynamics_match_unity():
    vehicle = Vehicle()
    for _ in range(300):
        vehicle.step(Action(1.0, 1.0))
    assert (vehicle.speed_mph, 1 / vehicle.car.curvature_per_m) == pytest.approx((30, 6.0), abs=0.05)
    for _ in range(120):
        vehicle.step(Action(0.0, -1.0))
    assert vehicle.car.speed_mps < 0 < vehicle.speed_mph


def test_actions_take_effect_after_the_delay():
    vehicle = Vehicle(20, delay_s=0.1)
    is_turning = []
    for _ in range(4):
        vehicle.step(Action(1.0))
        is_turning.append(vehicle.car.curvature_per_m > 0)
    assert is_turning == [False, False, False, True]


@pytest.mark.parametrize(("track_name", "reverse"), [("lake", False), ("mountain", False), ("mountain", True)])
def test_expert_completes_a_lap_in_its_lane(track_name, reverse):
    env = SimulatorEnv(build_circuit(track_name, reverse=reverse))
    metrics = compute_metrics(run_episode(ExpertPolicy(env, 20), env))
    assert (metrics.success, metrics.lane_invasions) == (True, 0)
    assert metrics.mean_offset_m < 0.25
    _, right_m, road_point = env.scene.road.project_point(env.car.x_m, env.car.z_m)
    expected_right_m = road_point.half_width_m / 2 if track_name == "mountain" else 0
    assert right_m == pytest.approx(expected_right_m, abs=0.4)


@given(st.floats(0, 900), st.floats(-12, 12), st.floats(-math.pi, math.pi))
def test_expert_recovers_from_any_pose(lake_circuit, station_m, lane_offset_m, yaw_rad):
    car = lake_circuit.place_car(station_m, lane_offset_m, yaw_rad)
    car.speed_mps = 5.0
    for _ in range(200):
        lookahead_point_m = compute_lookahead_point_m(lake_circuit.road, car)
        car.integrate_pose(float(geometry.compute_pursuit_steering(*lookahead_point_m)), 0.1)
    _, right_m, road_point = lake_circuit.road.project_point(car.x_m, car.z_m)
    assert abs(right_m) < 1
    assert abs(geometry.wrap_angle(car.heading_rad - road_point.heading_rad)) < 0.2


@pytest.mark.parametrize(
    ("steering", "throttle", "expected_reason"),
    [(0, 0, "stalled"), (0, -1, "stalled"), (1, 0.3, "circled"), (0, 0.3, "finished")],
)
def test_failed_episode_terminates_with_a_reason(lake_circuit, steering, throttle, expected_reason):
    policy = ScriptedPolicy(lambda _: steering, throttle)
    metrics = compute_metrics(run_episode(policy, SimulatorEnv(lake_circuit, laps=0.4)))
    assert (metrics.termination_reason, metrics.success) == (expected_reason, False)
    assert metrics.autonomy < 50


def test_reset_clears_all_episode_state():
    env = SimulatorEnv(
        build_circuit("mountain", weather="rain"), initial_state=InitialState(30, 0.5, 0.1, 10), delay_s=0.2
    )

    def record_frames():
        frames = [env.reset().frame]
        for _ in range(60):
            observation, _ = env.step(Action(0.8, 1))
            frames.append(observation.frame)
        return np.stack(frames)

    assert np.array_equal(record_frames(), record_frames())


def test_circuits_suite_is_large_balanced_unseen_and_seeded():
    specs = suites.SUITES["circuits"](0)
    scenarios = [spec.scenario for spec in specs]
    conditions = {(scenario.track.type, scenario.reverse, scenario.weather) for scenario in scenarios}
    assert len({scenario.track for scenario in scenarios}) >= 50
    assert len(conditions) == 2 * 2 * len(WEATHER_NAMES)
    assert all(scenario.track.is_unseen for scenario in scenarios)
    assert set(specs).isdisjoint(suites.SUITES["circuits"](1))


def test_expert_passes_the_recovery_suite_and_zero_steering_fails():
    specs = suites.SUITES["recovery"](0)[4::9]
    assert {spec.perturbation for spec in specs} == set(suites.PERTURBATIONS)

    def evaluate_baseline(name):
        results = [suites.run_simulator_episode(parse_policy_name(name), EvalConfig(), spec) for spec in specs]
        return aggregate_metrics([result.metrics for result in results])

    expert_metrics = evaluate_baseline("expert")
    assert expert_metrics.success_rate == 1
    assert evaluate_baseline("straight").success_rate == 0
    lower_m, upper_m = expert_metrics.intervals["mean_offset_m"]
    assert lower_m < expert_metrics.mean_offset_m < upper_m


def test_confidence_intervals_match_reference_values():
    assert intervals.compute_poisson_interval(10) == pytest.approx([4.795, 18.39], abs=0.02)
    assert intervals.compute_poisson_interval(0) == pytest.approx([0, 3.69], abs=0.03)
    assert intervals.compute_wilson_interval(50, 50) == pytest.approx([0.9287, 1], abs=1e-4)
    assert intervals.compute_wilson_interval(5, 10) == pytest.approx([0.2366, 0.7634], abs=1e-4)


@pytest.mark.parametrize("track_name", ["lake", "hard"])
def test_gym_env_passes_the_gymnasium_checker(track_name):
    check_env(gymnasium.make(GYM_ID, track=track_name, truth=True).unwrapped)


def test_gym_env_rewards_progress_and_terminates_off_road():
    env = gymnasium.make(GYM_ID, laps=0.2)
    for follows_expert in (True, False):
        _, info = env.reset(seed=0)
        total_reward = 0.0
        terminated = False
        while not terminated:
            action = info["expert_action"] if follows_expert else np.float32([0.3, 1])
            _, reward, terminated, truncated, info = env.step(action)
            total_reward += reward
            assert not truncated
        assert (total_reward > 150, info["off_road"]) == (follows_expert, not follows_expert)


def test_gym_env_does_not_import_tensorflow():
    code = f"import gymnasium, sys; gymnasium.make({GYM_ID!r}).reset(); print('tensorflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True).stdout == "False\n"
