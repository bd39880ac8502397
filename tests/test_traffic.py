"""Towns, highways and their traffic."""

import itertools
import math

import cv2
import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from helpers import ScriptedPolicy
from hypothesis import given, settings
from hypothesis import strategies as st

from steerclone.core import geometry
from steerclone.core.rollout import StallDetector, run_episode
from steerclone.core.semantics import SemanticClass
from steerclone.core.throttle import ThrottleMapper
from steerclone.core.types import Action, Command, StepInfo
from steerclone.core.vehicle import Vehicle
from steerclone.evaluation import suites
from steerclone.evaluation.config import EvalConfig
from steerclone.evaluation.metrics import compute_metrics
from steerclone.evaluation.sources import Baseline
from steerclone.worlds.environment import SimulatorEnv
from steerclone.worlds.expert import ExpertPolicy
from steerclone.worlds.maps.street_graph import StreetGraph
from steerclone.worlds.maps.town_mesh import CurbDistanceField, build_town_mesh
from steerclone.worlds.perturbations import PosePerturber
from steerclone.worlds.pursuit import compute_lookahead_point_m
from steerclone.worlds.render.materials import FACADE_COUNT, Material
from steerclone.worlds.scenario import WEATHER_NAMES, Scenario, Track
from steerclone.worlds.scenes.factory import build_scene
from steerclone.worlds.scenes.town import Town
from steerclone.worlds.simulator import InitialState
from steerclone.worlds.traffic.kernels import DESPAWNED, OBSTACLE, VEHICLE, detect_contacts
from steerclone.worlds.traffic.lanes import LaneColumn, build_town_lane
from steerclone.worlds.traffic.manager import TrafficManager


class BlockedTown(Town):
    """An empty town with an obstacle in the ego vehicle's lane, 30 m ahead."""

    def __init__(self):
        super().__init__(Scenario(Track.from_name("town-4")))

    def create_traffic(self):
        traffic = super().create_traffic()
        road_point = self.road.get_point(30)
        traffic.add_obstacle(np.random.default_rng(0), road_point.x_m, road_point.z_m, road_point.heading_rad)
        return traffic


def make_headless_env(track_name, traffic="none", distance_m=290, fixed_speed_mph=None):
    scene = build_scene(Scenario(Track.from_name(track_name), traffic=traffic))
    return SimulatorEnv(scene, distance_m / scene.road.length_m, fixed_speed_mph=fixed_speed_mph, skip_rendering=True)


def make_lane_keeping_policy(env, throttle=0.15, lane_shift_fraction=0.0):
    """Return a policy that steers like the expert, never brakes, and makes this fraction of each lane change."""

    def compute_steering(_):
        lane_offset_m = lane_shift_fraction * env.lane_shift_m
        lookahead_point_m = compute_lookahead_point_m(env.scene.road, env.car, env.station_m, lane_offset_m)
        return float(geometry.compute_pursuit_steering(*lookahead_point_m))

    return ScriptedPolicy(compute_steering, throttle)


def evaluate_baseline(baseline, episode_spec):
    return suites.run_simulator_episode(baseline, EvalConfig(), episode_spec).metrics


@settings(max_examples=15)
@given(st.integers(0, 10**9))
def test_any_tour_of_any_town_is_drivable(seed):
    rng = np.random.default_rng(seed)
    street_graph = StreetGraph(rng, has_traffic_lights=True, obstacle_probability=0.3)
    first_street = street_graph.streets[rng.integers(len(street_graph.streets))]
    lane = build_town_lane(street_graph, street_graph.sample_route(rng, first_street))
    steps_m = np.roll(lane[:, :2], -1, axis=0) - lane[:, :2]
    assert np.hypot(*steps_m.T) == pytest.approx(1, abs=0.02)
    heading_rad = np.arctan2(*steps_m.T)
    curvature_per_m = np.abs(geometry.wrap_angle(np.roll(heading_rad, 3) - heading_rad)) / 3
    assert curvature_per_m.max() < geometry.compute_curvature(1.0)
    assert {len(junction.arm_directions) for junction in street_graph.junctions} == {2, 3, 4}


@pytest.mark.parametrize("track_number", [790263164, 1, 2])
def test_no_building_overlaps_a_street(track_number):
    layout_rng, scenery_rng, _ = np.random.default_rng(Track.from_name("unseen-town", track_number).entropy).spawn(3)
    street_graph = StreetGraph(layout_rng, has_traffic_lights=False, obstacle_probability=0)
    curb_distances = CurbDistanceField(street_graph)
    mesh, _ = build_town_mesh(scenery_rng, street_graph, curb_distances)
    walls_m = mesh.corners_m[np.isin(mesh.materials, Material.FACADE_0 + np.arange(FACADE_COUNT))][..., ::2]
    points_m = np.linspace(walls_m[:, 0], walls_m[:, 2], 7).reshape(-1, 2)
    assert min(curb_distances.get_distance_m(*point_m) for point_m in points_m.tolist()) > 0


def test_each_command_precedes_its_turn():
    env = make_headless_env("town-4")
    samples = []
    run_episode(
        ExpertPolicy(env, 20), env, lambda observation, _: samples.append((observation.command, env.car.heading_rad))
    )
    segments = []
    for command, group in itertools.groupby(samples, lambda sample: sample[0]):
        headings_rad = [heading_rad for _, heading_rad in group]
        segments.append((command, headings_rad[-1] - headings_rad[0]))
    assert sum(command != Command.FOLLOW for command, _ in segments) >= 3
    for command, heading_change_rad in segments[:-1]:
        if command == Command.LEFT:
            assert heading_change_rad < -0.4
        elif command == Command.RIGHT:
            assert heading_change_rad > 0.4


@pytest.mark.parametrize("suite", ["junctions", "lane-change", "traffic", "dense"])
def test_the_expert_passes_each_suite_and_zero_steering_fails(suite):
    specs = suites.SUITES[suite](3)
    assert len({spec.scenario.track for spec in specs if spec.scenario.track.is_unseen}) >= 50
    assert {spec.scenario.weather for spec in specs}.isdisjoint(WEATHER_NAMES)  # the training weathers
    for spec in specs[:2]:
        expert_metrics = evaluate_baseline(Baseline.EXPERT, spec)
        straight_metrics = evaluate_baseline(Baseline.STRAIGHT, spec)
        assert expert_metrics.success
        assert expert_metrics.incidents == []
        assert not straight_metrics.success
        assert expert_metrics.driving_score > 0.9 > straight_metrics.driving_score


@pytest.mark.parametrize("speed_mph", [8, 30])
def test_one_contact_counts_as_one_collision(speed_mph):
    scene = BlockedTown()
    env = SimulatorEnv(scene, 50 / scene.road.length_m, fixed_speed_mph=speed_mph, skip_rendering=True)
    metrics = compute_metrics(run_episode(make_lane_keeping_policy(env), env))
    assert metrics.collisions_by_kind["obstacle"] == 1
    assert metrics.collisions == 1
    assert not metrics.success
    assert metrics.driving_score == pytest.approx(0.65)


def test_the_expert_stops_at_an_obstacle_and_resumes_when_it_is_removed():
    env = SimulatorEnv(BlockedTown(), skip_rendering=True)
    expert = ExpertPolicy(env, 20)
    observation = env.reset()
    for step_index in range(690):
        if step_index == 600:
            assert observation.speed_mph == pytest.approx(0, abs=0.05)
            assert 20 < env.station_m < 25
            env.traffic.actors[-1]["type"] = DESPAWNED
        observation, info = env.step(expert.select_action(observation))
        assert not info.infractions
    assert env.car.speed_mps > 3


def measure_passing_gaps_m(env):
    """Run the expert, and return the lateral distance at each step that has a parked obstacle on its right."""
    gaps_m = []

    def record_gaps(*_):
        car = env.car
        obstacles = env.traffic.actors[env.traffic.actors["type"] == OBSTACLE]
        right_m, ahead_m = geometry.transform_to_vehicle_frame(
            car.heading_rad, obstacles["x_m"] - car.x_m, obstacles["z_m"] - car.z_m
        )
        gaps_m.extend(right_m[(np.abs(ahead_m) < 1) & (right_m > 0) & (right_m < 5)].tolist())

    assert compute_metrics(run_episode(ExpertPolicy(env, 20), env, record_gaps)).success
    return gaps_m


def test_the_expert_steers_around_parked_obstacles():
    for track_number in itertools.count():
        gaps_m = measure_passing_gaps_m(make_headless_env(f"town-{track_number}", "light"))
        if gaps_m:
            break
    assert min(gaps_m) > 2.5


def test_contact_detection_matches_opencv_rectangle_intersection():
    traffic = TrafficManager([np.zeros((9, len(LaneColumn)))])
    traffic.add_obstacle(np.random.default_rng(0), 0, 0, math.pi / 4)
    ego, obstacle = traffic.actors
    obstacle["half_length_m"] = 2.0
    obstacle["half_width_m"] = 1.0
    for x_m, z_m in np.random.default_rng(0).uniform(-5, 5, (200, 2)):
        ego["x_m"] = x_m
        ego["z_m"] = z_m
        intersection_type, _ = cv2.rotatedRectangleIntersection(((x_m, z_m), (2.0, 4.4), 0), ((0, 0), (2.0, 4.0), -45))
        assert detect_contacts(traffic.actors)[1] == (intersection_type != cv2.INTERSECT_NONE)


def test_running_a_red_light_is_penalized():
    red_light_count = 0
    for track_number in range(4):
        env = make_headless_env(f"town-{track_number}", "light", fixed_speed_mph=12)
        red_light_count += compute_metrics(run_episode(make_lane_keeping_policy(env), env)).red_lights
    assert red_light_count >= 1


def test_a_wrong_turn_is_penalized():
    specs = suites.SUITES["junctions"](0)[:6]
    assert sum(evaluate_baseline(Baseline.STRAIGHT, spec).wrong_turns for spec in specs) >= 1


def test_a_slow_episode_times_out():
    env = make_headless_env("town-4", distance_m=40, fixed_speed_mph=3)
    assert run_episode(make_lane_keeping_policy(env), env).termination_reason == "ran out of time"


@pytest.mark.parametrize(("lane_shift_fraction", "distance_m"), [(0.0, 450), (0.35, 250)], ids=["ignored", "partial"])
def test_an_incomplete_lane_change_is_penalized(lane_shift_fraction, distance_m):
    env = make_headless_env("highway-1", distance_m=distance_m, fixed_speed_mph=20)
    policy = make_lane_keeping_policy(env, throttle=0.0, lane_shift_fraction=lane_shift_fraction)
    incidents = compute_metrics(run_episode(policy, env)).incidents
    assert "wrong_lane" in [incident.type for incident in incidents]


def test_ignoring_short_green_lights_is_a_stall_and_waiting_at_a_long_red_is_not():
    def is_stall_detected(is_waiting_at):
        detector = StallDetector()
        return any(
            detector.detect_stall(time_s, StepInfo(0.0, 0.0, is_waiting=is_waiting_at(time_s))) for time_s in range(60)
        )

    assert is_stall_detected(lambda time_s: time_s % 20 > 4)
    assert not is_stall_detected(lambda time_s: time_s < 55)


def test_a_despawned_vehicle_respawns_far_from_the_ego_vehicle():
    env = make_headless_env("town-4", "dense")
    env.reset()
    actors = env.traffic.actors
    indices = np.flatnonzero(actors["type"] == VEHICLE)[1:20]
    actors["type"][indices] = DESPAWNED
    for _ in range(30):
        env.step(Action())
    assert (actors["type"][indices] == VEHICLE).all()
    assert np.hypot(actors["x_m"][indices] - env.car.x_m, actors["z_m"][indices] - env.car.z_m).min() > 70


def test_releasing_the_brake_at_5_mph_unlocks_it():
    throttle_mapper = ThrottleMapper()
    throttles = [
        throttle_mapper.compute_throttle(acceleration, speed_mph)
        for acceleration, speed_mph in ((-0.5, 5.1), (0.2, 4.9), (0.2, 4.9))
    ]
    assert np.sign(throttles).tolist() == [-1, -1, 1]


@given(st.floats(0.1, 1), st.floats(0, 13), st.sampled_from([0.0, 0.1]))
def test_braking_stops_the_car_and_does_not_reverse_it(brake, speed_mps, delay_s):
    vehicle = Vehicle(delay_s=delay_s)
    vehicle.car.speed_mps = speed_mps
    throttle_mapper = ThrottleMapper()
    min_speed_mps = 0.0
    for _ in range(900):
        vehicle.step(Action(0.0, throttle_mapper.compute_throttle(-brake, vehicle.speed_mph)))
        min_speed_mps = min(min_speed_mps, vehicle.car.speed_mps)
    assert vehicle.speed_mph < 0.1
    assert min_speed_mps > -0.2


def test_vehicles_are_rendered_with_their_class_and_their_own_flow():
    env = SimulatorEnv(BlockedTown(), skip_rendering=True)
    env.reset()
    obstacle = env.traffic.actors[-1]
    obstacle["x_m"], obstacle["z_m"] = env.scene.road.get_point(10)[:2]
    previous_render = env.render_camera()
    shift_m = 0.3  # to the right
    obstacle["x_m"] += shift_m * math.cos(env.car.heading_rad)
    obstacle["z_m"] -= shift_m * math.sin(env.car.heading_rad)
    render = env.render_camera()
    is_vehicle = render.get_classes() == SemanticClass.VEHICLE
    flow_px = render.compute_flow_px(previous_render)
    assert is_vehicle.sum() > 200
    expected_flow_px = shift_m * geometry.FOCAL_PX / render.get_depth_m()[is_vehicle]
    assert flow_px[is_vehicle, 0] == pytest.approx(expected_flow_px, rel=0.05)
    assert np.abs(flow_px[~is_vehicle]).max() < 0.01


def test_a_town_passes_the_gymnasium_checker():
    env = gymnasium.make("steerclone.worlds.gym:steerclone/Circuit-v0", track="town", traffic="light", truth=True)
    check_env(env.unwrapped)


def test_a_degenerate_highway_layout_is_resampled():
    assert build_scene(Scenario(Track.from_name("highway-269"))).road.length_m > 750


def test_the_expert_yields_only_to_what_the_camera_shows():
    env = SimulatorEnv(BlockedTown(), initial_state=InitialState(23.0), skip_rendering=True)
    env.reset()
    assert env.get_allowed_speed_mps() == env.traffic.allowed_speed_mps < 1.5
    turned_car = env.car.offset_about_camera(yaw_rad=math.pi / 2)
    assert env.compute_visible_speed_mps(turned_car, env.station_m) > 5
    assert env.traffic.actors[-1]["type"] == OBSTACLE  # the query changes no actor


def test_perturbed_poses_come_closer_than_the_expert_but_never_touch_an_obstacle():
    env = SimulatorEnv(BlockedTown(), initial_state=InitialState(21.5), skip_rendering=True)
    env.reset()
    perturber = PosePerturber(env, np.random.default_rng(0))
    advances_m = []
    for _ in range(300):
        perturber.sample_perturbation()
        advances_m.append(env.locate_pose(perturber.perturb_pose())[0] - env.station_m)
    assert max(advances_m) == pytest.approx(env.traffic.compute_ego_clearance_m() - 0.3, abs=0.25)
    assert min(advances_m) < -1


def test_no_perturbed_pose_at_a_red_light_is_labeled_to_drive_on():
    env = make_headless_env("town-1", "light")
    run_episode(ExpertPolicy(env, 20), env, lambda _, step: env.traffic.light == "red" and step.speed_mph < 0.3)
    assert env.traffic.light == "red"
    perturber = PosePerturber(env, np.random.default_rng(0))
    for _ in range(300):
        perturber.sample_perturbation()
        car = perturber.perturb_pose()
        station_m, _ = env.locate_pose(car)
        assert station_m < env.station_m + 1 or env.compute_visible_speed_mps(car, station_m) < 1


@pytest.mark.slow
def test_a_dense_town_does_not_gridlock():
    """Without the check for room after a junction, vehicles beside a parked obstacle block each other here."""
    scenario = Scenario(Track.from_name("unseen-town-408517851"), reverse=True, traffic="dense")
    metrics = evaluate_baseline(Baseline.EXPERT, suites.EpisodeSpec(scenario, distance_m=suites.TOWN_ROUTE_LENGTH_M))
    assert metrics.success
