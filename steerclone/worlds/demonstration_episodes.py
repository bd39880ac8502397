"""Expert episodes in many towns and highways, which train the methods that go beyond lane keeping."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from steerclone.core.geometry import CAMERAS, CONTROL_STEP_S, MPS_PER_MPH
from steerclone.core.rollout import run_episode
from steerclone.core.throttle import ThrottleMapper, compute_acceleration
from steerclone.core.types import Action, Command, Observation
from steerclone.core.vehicle import BicycleModel
from steerclone.datasets.ground_truth import save_ground_truth
from steerclone.datasets.writer import LogRecord, save_frames
from steerclone.worlds.environment import SimulatorEnv
from steerclone.worlds.expert import ExpertPolicy, NoiseInjectionPolicy
from steerclone.worlds.perturbations import PosePerturber
from steerclone.worlds.recorder import EPOCH_MS, get_pose
from steerclone.worlds.render.appearance import sample_appearance, sample_weather
from steerclone.worlds.render.renderer import RenderOutput
from steerclone.worlds.scenario import WEATHER_NAMES, Scenario, Track
from steerclone.worlds.scenes.base import Scene
from steerclone.worlds.scenes.factory import build_scene
from steerclone.worlds.scenes.town import Town
from steerclone.worlds.simulator import InitialState

STEPS_PER_ROW = 6  # 5 rows per second
EPISODE_INTERVAL_MS = 3_600_000  # between the first timestamps of successive episodes
EXPERT_SPEED_MPH = 30.0  # above every speed limit, so that the traffic rules set the speed
MAX_HIGHWAY_NOISE = 0.03  # a larger steering pulse would resemble the start of a lane change
OBSTACLE_APPROACH_M = 8.0  # before the lane starts to pass it
GROUND_TRUTH_STRIDE = 2  # half resolution is all that training uses
ROWS_PER_APPEARANCE = 5
PLAIN_ROWS_PER_APPEARANCE = 26  # with no perturbations, nothing marks the change, so few frame pairs may span one
ROWS_PER_WEATHER = 130
RANDOMIZATION_RATE = 0.15

# The remaining constants apply to perturbed demonstrations.
STANDSTILL_MPH = 0.3  # bounds the sum of the actual and target speeds
STANDSTILL_KEEP_PROBABILITY = 0.25  # rows at a standstill are near duplicates
STEPS_PER_SPEED_ERROR = round(1.5 / CONTROL_STEP_S)
SPEED_ERRORS_MPS = (0.0, 0.7, -1.2)
SPEED_ERROR_PROBABILITIES = (0.7, 0.12, 0.18)
STOP_DURATION_RANGE_S = (2.0, 3.5)  # including the braking
#: Of a pedestrian who waits near the car, at each speed error. Few would otherwise cross in front of it.
EARLY_CROSSING_PROBABILITY = 0.25
EARLY_CROSSING_RANGE_M = 35.0


@dataclass(frozen=True)
class DemonstrationConfig:
    """A named set of expert episodes.

    Attributes:
        conditions: (track type, traffic level) pairs, which the episodes cycle through.
        episode_count: The number of episodes, each on its own track.
        noise: The maximum amplitude of the steering noise.
        distance_m: The length of an episode. It is doubled on a highway.
        rows_per_perturbation: If it is not 0, frames are rendered from a perturbed pose that lasts for this many
            rows, and errors are added to the speed. Rows that share a perturbation show true motion.
        stop_probability: That the car stops for no reason, at each speed error. The labels then show how to pull away.
        keeps_only_junctions: Whether to skip the rows that have no navigation command.
        starts_before_obstacle: Whether to start just before a parked obstacle in the lane. A town whose route has none
            gives no rows.
        has_ground_truth: Whether to record per-pixel ground truth.
        has_side_cameras: Whether to record all three cameras.
        first_track_number: The track number of the first episode.
    """

    conditions: tuple[tuple[str, str], ...]
    episode_count: int
    noise: float = 0.2
    distance_m: float = 290.0
    rows_per_perturbation: int = 0
    stop_probability: float = 0.0
    keeps_only_junctions: bool = False
    starts_before_obstacle: bool = False
    has_ground_truth: bool = False
    has_side_cameras: bool = False
    first_track_number: int = 0

    def record_episode(self, directory: Path, episode_index: int) -> list[LogRecord]:
        """Save the images of one episode in `directory`, and return its log records."""
        track_number = self.first_track_number + episode_index
        rng = np.random.default_rng([track_number, 1])
        track_type, traffic = self.conditions[track_number % len(self.conditions)]
        scenario = Scenario(
            Track.from_name(track_type, track_number),
            reverse=bool(rng.integers(2)),
            weather=rng.choice(WEATHER_NAMES),
            traffic=traffic,
        )
        scene = build_scene(scenario)
        distance_m = 2 * self.distance_m if track_type == "highway" else self.distance_m
        start_m = 0.0
        if self.starts_before_obstacle:
            assert isinstance(scene, Town)
            obstacle_m = scene.find_obstacle_station_m()
            if obstacle_m is None:
                return []
            start_m = (obstacle_m - OBSTACLE_APPROACH_M) % scene.road.length_m
        env = SimulatorEnv(scene, distance_m / scene.road.length_m, InitialState(start_m), skip_rendering=True)
        policy = _DemonstrationPolicy(self, env, rng, directory, EPOCH_MS + EPISODE_INTERVAL_MS * track_number)
        run_episode(policy, env)
        return policy.records


_EMPTY_TOWN = ("town", "none")
_LIGHT_TOWN = ("town", "light")
_DENSE_TOWN = ("town", "dense")
_EMPTY_HIGHWAY = ("highway", "none")
_LIGHT_HIGHWAY = ("highway", "light")
_COMMON_CONDITIONS = (_DENSE_TOWN, _LIGHT_TOWN, _DENSE_TOWN, _EMPTY_HIGHWAY, _DENSE_TOWN)
_ALL_CONDITIONS = (*_COMMON_CONDITIONS, _EMPTY_TOWN, *_COMMON_CONDITIONS, _LIGHT_HIGHWAY, _LIGHT_TOWN)
_TOWN_CONFIG = DemonstrationConfig(
    _ALL_CONDITIONS, episode_count=390, noise=0.1, rows_per_perturbation=1, stop_probability=0.02
)
_TRUTH_CONFIG = replace(_TOWN_CONFIG, rows_per_perturbation=ROWS_PER_APPEARANCE, has_ground_truth=True)
_URBAN_CONFIG = replace(_TRUTH_CONFIG, has_side_cameras=True)
_TRAFFIC_CONFIG = DemonstrationConfig(
    (_DENSE_TOWN, _LIGHT_TOWN), episode_count=100, noise=0.1, rows_per_perturbation=ROWS_PER_APPEARANCE
)

DEMONSTRATIONS = {
    "junctions": DemonstrationConfig((_EMPTY_TOWN,), episode_count=100),
    "junctions-clean": DemonstrationConfig((_EMPTY_TOWN,), episode_count=100, noise=0.0),
    "highway": DemonstrationConfig((_EMPTY_HIGHWAY,), episode_count=30, noise=0.03),
    "traffic": _TRAFFIC_CONFIG,
    "crossings": replace(
        _TRAFFIC_CONFIG, episode_count=50, distance_m=110.0, keeps_only_junctions=True, first_track_number=1000
    ),
    "pull-away": replace(
        _TRAFFIC_CONFIG, episode_count=40, distance_m=110.0, stop_probability=0.35, first_track_number=2000
    ),
    "obstacles": replace(
        _TOWN_CONFIG,
        conditions=(_LIGHT_TOWN,),
        episode_count=300,
        distance_m=32.0,
        stop_probability=0.3,
        starts_before_obstacle=True,
        first_track_number=3000,
    ),
    "town": _TOWN_CONFIG,
    "town-truth": replace(_TRUTH_CONFIG, episode_count=195),
    "urban": _URBAN_CONFIG,
    "urban-small": replace(_URBAN_CONFIG, conditions=(_DENSE_TOWN, _LIGHT_TOWN), episode_count=64),
    "urban-quarter": replace(_URBAN_CONFIG, conditions=(_DENSE_TOWN, _LIGHT_TOWN), episode_count=16),
}


def randomize_weather(scene: Scene, rng: np.random.Generator) -> None:
    """Give `scene` a new weather and sun, from those of the training tracks."""
    scene.renderer.set_weather(sample_weather(rng, rng.choice(WEATHER_NAMES)))


def randomize_appearance(scene: Scene, rng: np.random.Generator) -> None:
    """Give `scene` new colors and textures, from those of the training tracks."""
    scene.renderer.set_appearance(
        sample_appearance(rng, is_unseen=False, randomization_rate=RANDOMIZATION_RATE, has_urban_materials=True)
    )


class _DemonstrationPolicy:
    """Drives as the expert with steering noise, and saves a labeled row every `STEPS_PER_ROW` steps."""

    def __init__(
        self, config: DemonstrationConfig, env: SimulatorEnv, rng: np.random.Generator, directory: Path, start_ms: int
    ) -> None:
        self._config = config
        self._env = env
        self._rng = rng
        self._directory = directory
        self._start_ms = start_ms
        self._expert = ExpertPolicy(env, EXPERT_SPEED_MPH)
        is_highway = env.scene.road.lane_count > 2
        noise = min(config.noise, MAX_HIGHWAY_NOISE) if is_highway else config.noise
        self._noisy_policy = NoiseInjectionPolicy(self._expert, noise, seed=start_ms)
        self.records: list[LogRecord] = []

    def reset(self) -> None:
        self._noisy_policy.reset()
        self._throttle_mapper = ThrottleMapper()
        self._speed_error_mps = 0.0
        self._stop_end_s = 0.0
        self._previous_render: RenderOutput | None = None
        self._perturber = PosePerturber(self._env, self._rng)

    def select_action(self, observation: Observation) -> Action:
        action = self._noisy_policy.select_action(observation)
        step_index = round(observation.time_s / CONTROL_STEP_S)
        self._perturber.record_pose()
        if step_index % STEPS_PER_ROW == 0 and self._should_keep_row(observation):
            self._record_row(observation)
        if not self._config.rows_per_perturbation:
            return action

        if step_index % STEPS_PER_SPEED_ERROR == 0:
            self._sample_disturbances(observation.time_s)
        target_mps = self._expert.target_mph * MPS_PER_MPH + self._speed_error_mps
        if observation.time_s < self._stop_end_s:
            target_mps = 0.0
        acceleration = compute_acceleration(target_mps, observation.speed_mph * MPS_PER_MPH)
        return Action(action.steering, self._throttle_mapper.compute_throttle(acceleration, observation.speed_mph))

    def _sample_disturbances(self, time_s: float) -> None:
        rng = self._rng
        self._speed_error_mps = rng.choice(SPEED_ERRORS_MPS, p=SPEED_ERROR_PROBABILITIES)
        # The pause between stops keeps them from adding up to a stall, which would end the episode.
        if rng.random() < self._config.stop_probability and time_s > self._stop_end_s + 1:
            self._stop_end_s = time_s + rng.uniform(*STOP_DURATION_RANGE_S)
        assert self._env.traffic
        self._env.traffic.start_crossings(rng, EARLY_CROSSING_RANGE_M, EARLY_CROSSING_PROBABILITY)

    def _should_keep_row(self, observation: Observation) -> bool:
        if self._config.keeps_only_junctions and observation.command == Command.FOLLOW:
            return False
        if self._config.rows_per_perturbation and self._expert.target_mph + observation.speed_mph < STANDSTILL_MPH:
            return self._rng.random() <= STANDSTILL_KEEP_PROBABILITY
        return True

    def _record_row(self, observation: Observation) -> None:
        env = self._env
        row_index = len(self.records)
        self._vary_scenery(row_index)
        camera_car = env.car
        perturbation_id = 0  # rows with the same nonzero ID share a perturbation
        if row_count := self._config.rows_per_perturbation:
            if row_index % row_count == 0:
                self._perturber.sample_perturbation()
                self._previous_render = None
            camera_car = self._perturber.perturb_pose()
            perturbation_id = 1 + row_index // row_count
        image_names = self._save_images(camera_car, self._start_ms + round(1000 * observation.time_s))

        # The labels are those of the frame's pose, except for the logged steering, which marks lane changes.
        station_m, offset_m = env.locate_pose(camera_car)
        target_mps = min(env.compute_visible_speed_mps(camera_car, station_m), EXPERT_SPEED_MPH * MPS_PER_MPH)
        acceleration = compute_acceleration(target_mps, observation.speed_mph * MPS_PER_MPH)
        label = Action(self._noisy_policy.clean_action.steering, acceleration)
        pose = get_pose(env, self._expert, camera_car)._replace(
            offset_m=offset_m, displaced=perturbation_id, target_mph=target_mps / MPS_PER_MPH
        )
        self.records.append(LogRecord(image_names, label, observation.speed_mph, pose, env.get_command_record()))

    def _save_images(self, camera_car: BicycleModel, time_ms: int) -> list[str]:
        """Save the frames from `camera_car` and any ground truth, and return the names of the frames."""
        camera_count = len(CAMERAS) if self._config.has_side_cameras else 1
        renders = [self._env.render_camera(camera_index, camera_car) for camera_index in range(camera_count)]
        image_names = save_frames(self._directory, time_ms, [render.frame for render in renders])
        if self._config.has_ground_truth:
            center_render = renders[0]
            ground_truth = center_render.get_ground_truth(self._previous_render or center_render, GROUND_TRUTH_STRIDE)
            save_ground_truth(self._directory, image_names[0], *ground_truth)
            self._previous_render = center_render
        return image_names

    def _vary_scenery(self, row_index: int) -> None:
        """Resample the weather and the appearance when due, or a policy would learn the colors of these towns."""
        rng = self._rng
        if row_index > 0 and row_index % ROWS_PER_WEATHER == 0:
            randomize_weather(self._env.scene, rng)
        if row_index % (ROWS_PER_APPEARANCE if self._config.rows_per_perturbation else PLAIN_ROWS_PER_APPEARANCE) == 0:
            randomize_appearance(self._env.scene, rng)
