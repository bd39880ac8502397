"""TORCS as an environment: one car on a track, reset to the centerline after each intervention."""

import math

import cv2
import numpy as np

from steerclone.core import geometry
from steerclone.core.arrays import FloatArray, Image
from steerclone.core.control import DEFAULT_SPEED_MPH
from steerclone.core.geometry import CONTROL_STEP_S, HALF_WIDTH_M, MPS_PER_MPH
from steerclone.core.hood import draw_hood
from steerclone.core.types import Action, Observation, StepInfo
from steerclone.core.vehicle import ActionDelay, BicycleModel
from steerclone.datasets.poses import Affordances
from steerclone.utils.errors import UserError
from steerclone.worlds.maps.road import Road
from steerclone.worlds.scenario import Scenario
from steerclone.worlds.simulator import (
    BLANK_FRAME,
    InitialState,
    LaneState,
    Simulator,
    compute_lane_gaps_m,
    format_side_and_station,
)
from steerclone.worlds.torcs.bridge import PHYSICS_STEP_S, Bridge, Collision, Controls
from steerclone.worlds.torcs.car import RaceCar
from steerclone.worlds.torcs.circuit import CENTER_OF_MASS_AHEAD_M, TorcsCircuit
from steerclone.worlds.torcs.opponents import LANE_WIDTH_M, OPPONENT_COUNTS, Opponents, compute_following_speed_mps

CAMERA_AHEAD_M = geometry.CAMERA_AHEAD_M - CENTER_OF_MASS_AHEAD_M
CAMERA_UP_M = geometry.CAMERA_HEIGHT_M - 0.1  # TORCS measures from the underside of the body
STUCK_SPEED_MPS = 1.0
COLLISION_GAP_S = 2.0  # contacts within this time of each other are one collision
_INFRACTIONS = {Collision.CAR.value: "vehicle", Collision.BARRIER.value: "obstacle"}


class TorcsEnv(Simulator):
    """Simulates one car in TORCS, with Unity's cameras, hood and controls.

    The car has left the road when its center passes the edge, although TORCS may pave the ground beyond it.
    """

    lane_state = LaneState()
    can_reverse = False
    has_solid_obstacles = True

    def __init__(
        self,
        scenario: Scenario,
        laps: float = 1.0,
        initial_state: InitialState | None = None,
        *,
        distance_m: float | None = None,
        delay_s: float = 0.0,
        horizon_rows: float = 0.0,
        cruise_speed_mph: float = DEFAULT_SPEED_MPH,
        skip_rendering: bool = False,
    ) -> None:
        """Start TORCS. Call `reset` before anything else.

        Args:
            scenario: It has a TORCS track.
            laps: The length of the route.
            initial_state: None is at rest on the start line.
            distance_m: The length of the route, in place of `laps`.
            delay_s: The latency between an action and its effect.
            horizon_rows: How many image rows the horizon is raised.
            cruise_speed_mph: The speed that the ego vehicle is meant to reach. Opponents drive at a fraction of it.
            skip_rendering: Whether observations have a blank frame. `render_frame` still works.

        Raises:
            UserError: TORCS or the track is not installed, or TORCS did not start.
        """
        self._scenario = scenario
        self._initial_state = initial_state or InitialState()
        self._delay_s = delay_s
        self._horizon_rows = horizon_rows
        self._cruise_speed_mps = cruise_speed_mph * MPS_PER_MPH
        self._skips_rendering = skip_rendering
        self._car_count = 1 + OPPONENT_COUNTS[scenario.traffic]
        self._bridge = self._start_race()
        self._step_count = 0
        self._is_race_used = False
        self._circuit = TorcsCircuit(self._bridge.track_samples, is_reversed=scenario.reverse)
        self.route_m = distance_m or laps * self.road.length_m
        self.station_m = self._initial_state.station_m
        self.offset_m = self._initial_state.lane_offset_m

    @property
    def scenario(self) -> Scenario:
        return self._scenario

    @property
    def road(self) -> Road:
        return self._circuit.road

    @property
    def car(self) -> BicycleModel:
        return self._ego.pose

    def reset(self) -> Observation:
        if self._is_race_used or not self._bridge.is_open:  # only a new process repeats an episode exactly
            self._bridge.close()
            self._bridge = self._start_race()
        self._is_race_used = True
        self._step_count = 0
        self._delay = ActionDelay(self._delay_s)
        self._contact_times_s = dict.fromkeys(_INFRACTIONS, -math.inf)

        start = self._initial_state
        self._cars = [RaceCar(self._bridge, self._circuit, index) for index in range(self._car_count)]
        self._ego = self._cars[0]
        self._ego.set_pose(start.station_m, start.lane_offset_m, start.yaw_rad, start.speed_mph * MPS_PER_MPH)
        rng = np.random.default_rng([*self.scenario.track.entropy, self.scenario.reverse, round(start.station_m)])
        self._opponents = Opponents(self._circuit, self._cars, self._cruise_speed_mps, rng)
        self._controls = [Controls()] * self._car_count
        self._step_physics(1)
        return self._make_observation()

    def step(self, action: Action) -> tuple[Observation, StepInfo]:
        """Advance the simulation by `CONTROL_STEP_S`, to the nearest step of TORCS's physics."""
        if not self._is_race_used:
            raise UserError("call reset before step.")
        if not all(map(math.isfinite, action)):
            raise UserError(f"{action} is not finite.")
        ego = self._ego
        self._controls = [ego.compute_controls(self._delay.push_action(action)), *self._opponents.compute_controls()]
        start_index = round(self._time_s / PHYSICS_STEP_S)
        self._step_count += 1
        self._step_physics(round(self._time_s / PHYSICS_STEP_S) - start_index)

        offset_m = self.offset_m  # these are reported as they were before any reset
        state = ego.state
        intervention = self._detect_intervention()
        if intervention:
            self.move_car(self.station_m)
        else:
            self._opponents.respawn_opponents(is_ego_reset=False)

        distance_m = self.station_m - self._initial_state.station_m
        return self._make_observation(), StepInfo(
            distance_m,
            offset_m,
            intervention,
            is_finished=distance_m >= self.route_m,
            is_over_line=min(state.to_left_m, state.to_right_m) < HALF_WIDTH_M,
            x_m=ego.pose.x_m,
            z_m=ego.pose.z_m,
            infractions=self._list_new_collisions(state.collisions),
            damage=state.damage,
        )

    def move_car(self, station_m: float) -> None:
        """Put the car on the centerline, at its current speed. The clock does not advance."""
        self._ego.set_pose(station_m, speed_mps=self.car.speed_mps)
        self._opponents.respawn_opponents(is_ego_reset=True)
        self._step_physics(1)  # the renderer sees a move only after a step

    def close(self) -> None:
        self._bridge.close()

    def get_outline_m(self) -> list[FloatArray]:
        return [self.road.get_outline_m()]

    def get_allowed_speed_mps(self) -> float:
        following_speed_mps = compute_following_speed_mps(self._ego, 0.0, self._cars)
        return min(self._circuit.get_speed_limit_mps(self.station_m), following_speed_mps)

    def get_lookahead_m(self, cruise_speed_mps: float) -> float:
        return self._circuit.get_lookahead_m(self.station_m, cruise_speed_mps)

    def get_command_record(self) -> None:
        return None

    def compute_affordances(self) -> Affordances:
        vehicles = ((car.right_m, car.station_m - self.station_m) for car in self._cars[1:])
        gaps_m = compute_lane_gaps_m(vehicles, LANE_WIDTH_M)
        return Affordances(True, True, *gaps_m, self.offset_m, self._ego.heading_error_rad)

    def render_frame(self, camera_index: int = 0) -> Image:
        frame = self._bridge.render_frame((CAMERA_AHEAD_M, -geometry.CAMERA_RIGHT_M[camera_index], CAMERA_UP_M))
        if self._horizon_rows:
            shift = np.array([[1.0, 0.0, 0.0], [0.0, 1.0, -self._horizon_rows]])
            frame = cv2.warpAffine(frame, shift, frame.shape[1::-1], borderMode=cv2.BORDER_REPLICATE)
        draw_hood(frame, camera_index)
        return frame

    @property
    def _time_s(self) -> float:
        return self._step_count * CONTROL_STEP_S

    def _start_race(self) -> Bridge:
        return Bridge(self.scenario.track.torcs_name, self._car_count)

    def _step_physics(self, step_count: int) -> None:
        for car, state in zip(self._cars, self._bridge.step_physics(self._controls, step_count), strict=True):
            car.update_state(state)
        self.station_m = self._ego.station_m
        self.offset_m = self._ego.right_m

    def _detect_intervention(self) -> str | None:
        ego = self._ego
        if ego.is_off_road:
            event = "left the road"
        elif ego.has_spun:
            event = "turned around"
        elif ego.state.collisions & Collision.BARRIER and ego.pose.speed_mps < STUCK_SPEED_MPS:
            event = "stopped against a wall"  # the car has no reverse gear
        else:
            return None
        return f"{event} on the {format_side_and_station(self)}"

    def _list_new_collisions(self, collision_flags: int) -> tuple[str, ...]:
        infractions = []
        for flag, infraction in _INFRACTIONS.items():
            if collision_flags & flag:
                if self._time_s - self._contact_times_s[flag] > COLLISION_GAP_S:
                    infractions.append(infraction)
                self._contact_times_s[flag] = self._time_s
        return tuple(infractions)

    def _make_observation(self) -> Observation:
        frame = BLANK_FRAME if self._skips_rendering else self.render_frame()
        speed_mph = abs(self._ego.pose.speed_mps) / MPS_PER_MPH
        return Observation(frame, speed_mph, self._time_s, render_side_camera=self.render_frame)


def render_track_frames(scenario: Scenario, frame_count: int) -> list[Image]:
    """Return the center camera's view from `frame_count` evenly spaced points of the centerline."""
    frames = []
    with TorcsEnv(scenario, skip_rendering=True) as env:
        env.reset()
        for index in range(frame_count):
            env.move_car(env.road.length_m * index / frame_count)
            frames.append(env.render_frame())
    return frames
