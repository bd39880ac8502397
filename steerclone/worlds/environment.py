"""The built-in simulator as an environment: one car on a route, reset to its lane after each intervention."""

import math
from collections import deque
from typing import NamedTuple

from steerclone.core import geometry
from steerclone.core.arrays import FloatArray, Image
from steerclone.core.camera import UNITY_CAMERA
from steerclone.core.geometry import CENTER_AHEAD_M, CONTROL_STEP_S, HALF_WIDTH_M
from steerclone.core.types import Action, Command, Observation, StepInfo
from steerclone.core.vehicle import BicycleModel, Vehicle
from steerclone.datasets.commands import CommandRecord
from steerclone.datasets.poses import MAX_GAP_M, Affordances
from steerclone.worlds.maps.road import Road, RoadPoint
from steerclone.worlds.render.renderer import RenderOutput
from steerclone.worlds.scenario import Scenario
from steerclone.worlds.scenes.base import LANE_CHANGE_STREAM, Scene
from steerclone.worlds.simulator import (
    BLANK_FRAME,
    InitialState,
    LaneState,
    Simulator,
    compute_lane_gaps_m,
    format_side_and_station,
)
from steerclone.worlds.traffic.lane_changes import LaneChangeScheduler

RECOVERY_MARGIN_M = 2.5  # a car that starts off the road may go this much farther off while it turns back
RECOVERED_INSET_M = 0.3  # that margin ends when the outer wheels are this far inside the edge
CIRCLING_WINDOW_M = 100.0  # the car is circling if resets within this distance have undone a full turn
WRONG_TURN_OFFSET_M = 7.0  # from the route, in a town
MIN_MEAN_SPEED_MPS = 10 / 3.6  # sets the time limit of a route, as in CARLA
MAX_WAIT_ALLOWANCE_S = 300.0  # waiting that the traffic rules impose extends the time limit by up to this much
WAIT_ALLOWANCE_ROUTE_M = 300.0  # on a longer route, that maximum grows in proportion
WAITING_SPEED_MPS = 3.0  # the rules allow less than this within 2 m of where the car must stop


class _Reset(NamedTuple):
    station_m: float
    heading_error_rad: float  #: that the reset removed


class SimulatorEnv(Simulator):
    """Simulates one car in a scene.

    The car has left the road when its outer wheels pass the verge. A collision is reported, but does not stop it.

    Attributes:
        route_m: The distance that completes an episode.
        station_m: The car's distance along the road.
        offset_m: The car's distance right of the center of its target lane.
        traffic: The other actors, or None on an empty circuit.
        lane_change_scheduler: The source of lane-change requests on a highway, or None.
        render_output: The center camera's last render, with its ground truth. Not set if rendering is skipped.
    """

    has_solid_obstacles = False

    def __init__(
        self,
        scene: Scene,
        laps: float = 1.0,
        initial_state: InitialState | None = None,
        fixed_speed_mph: float | None = None,
        delay_s: float = 0.0,
        horizon_rows: float = 0.0,
        *,
        reset_on_intervention: bool = True,
        skip_rendering: bool = False,
    ) -> None:
        """Create the environment. Call `reset` before anything else.

        Args:
            scene: The map to drive in.
            laps: The length of the route, in laps of `scene.road`.
            initial_state: The car's initial state. None is at rest in its lane, at station 0.
            fixed_speed_mph: A constant speed that overrides the throttle, or None.
            delay_s: The latency between an action and its effect.
            horizon_rows: How many image rows the horizon is raised by pitching the cameras.
            reset_on_intervention: Whether an intervention resets the car to its lane.
            skip_rendering: Whether observations have a blank frame, which speeds up the expert's episodes.
                `render_camera` still works.
        """
        self.scene = scene
        self.route_m = laps * scene.road.length_m
        self._initial_state = initial_state or InitialState()
        self._fixed_speed_mph = fixed_speed_mph
        self._delay_s = delay_s
        self._resets_car = reset_on_intervention
        self._skips_rendering = skip_rendering
        self._mount_rotation = UNITY_CAMERA.make_rotation(horizon_rows / geometry.FOCAL_PX)

    @property
    def scenario(self) -> Scenario:
        return self.scene.scenario

    @property
    def road(self) -> Road:
        return self.scene.road

    @property
    def car(self) -> BicycleModel:
        return self._vehicle.car

    @property
    def lane_shift_m(self) -> float:
        """The distance from the center of a highway right to the center of the target lane, or 0 on other roads."""
        if self.traffic is None or self.lane_change_scheduler is None:
            return 0.0
        return (self.traffic.ego_lane - self.scene.road.lane_count // 2) * self.lane_width_m

    @property
    def lane_state(self) -> LaneState:
        position = (self.offset_m + self.lane_shift_m) / self.lane_width_m if self.lane_change_scheduler else 0.0
        return LaneState(self.lane_shift_m, position, self.scene.keeps_right)

    def reset(self) -> Observation:
        initial_state = self._initial_state
        road = self.scene.road
        self._vehicle = Vehicle(self._fixed_speed_mph, self._delay_s)
        self._vehicle.car.speed_mps = (self._fixed_speed_mph or initial_state.speed_mph) * geometry.MPS_PER_MPH
        self._step_count = 0
        self._wait_time_s = 0.0
        self._recent_resets: deque[_Reset] = deque()

        self.traffic = self.scene.create_traffic()
        self.lane_change_scheduler: LaneChangeScheduler | None = None
        self.lane_width_m = 0.0
        if self.traffic and road.lane_count > 2:
            rng = self.scene.make_rng(LANE_CHANGE_STREAM)
            self.lane_change_scheduler = LaneChangeScheduler(rng, road.lane_count, self.traffic, self.route_m)
            self.lane_width_m = 2 * road.get_point(initial_state.station_m).half_width_m / road.lane_count

        self._place_car(initial_state.station_m, initial_state.lane_offset_m, initial_state.yaw_rad)
        self._max_off_road_m = 0.0 if self._off_road_m < 0 else self._off_road_m + RECOVERY_MARGIN_M
        if self.traffic:  # a negligible step, which initializes the lights and the allowed speed
            self.traffic.step(self.car, self._get_lap_fraction(self.station_m), step_s=1e-6)
        return self._make_observation()

    def step(self, action: Action) -> tuple[Observation, StepInfo]:
        """Advance the simulation by `CONTROL_STEP_S`."""
        self._move_car(action)
        self._step_count += 1
        if self.lane_change_scheduler:  # before locating the car, so that its offset is from the new target lane
            self.lane_change_scheduler.step(self.station_m - self._initial_state.station_m)
        self._locate_car(self.station_m)

        offset_m = self.offset_m  # these two are reported as they were before any reset
        is_over_line = self._is_over_line
        route_infraction, intervention = self._detect_intervention()
        if intervention and self._resets_car:
            self._recent_resets.append(_Reset(self.station_m, self._heading_error_rad))
            self._place_car(self.station_m)
        if self._off_road_m < -RECOVERED_INSET_M:
            self._max_off_road_m = 0.0
        while self._recent_resets and self.station_m - self._recent_resets[0].station_m > CIRCLING_WINDOW_M:
            self._recent_resets.popleft()

        infractions = [route_infraction] if route_infraction else []
        is_waiting = False
        is_timed_out = False
        if self.traffic:
            events = self.traffic.step(self.car, self._get_lap_fraction(self.station_m))
            if events.collision:
                infractions.append(events.collision)
            if events.ran_red_light:
                infractions.append("red_light")
            is_waiting = self.traffic.allowed_speed_mps < WAITING_SPEED_MPS
            if is_waiting:
                self._wait_time_s += CONTROL_STEP_S
            is_timed_out = self._step_count * CONTROL_STEP_S > self._compute_time_limit_s()

        distance_m = self.station_m - self._initial_state.station_m
        return self._make_observation(), StepInfo(
            distance_m,
            offset_m,
            intervention,
            is_finished=distance_m >= self.route_m,
            is_over_line=is_over_line,
            is_circling=abs(sum(reset.heading_error_rad for reset in self._recent_resets)) > math.tau,
            x_m=self.car.x_m,
            z_m=self.car.z_m,
            infractions=tuple(infractions),
            is_waiting=is_waiting,
            is_timed_out=is_timed_out,
        )

    def close(self) -> None:
        """The built-in simulator starts no process."""

    def get_allowed_speed_mps(self) -> float | None:
        return self.compute_visible_speed_mps(self.car, self.station_m) if self.traffic else None

    def compute_visible_speed_mps(self, car: BicycleModel, station_m: float) -> float:
        """Return the speed that the rules allow `car` at `station_m`, from what its camera shows. It needs traffic.

        A label that depended on a vehicle out of view would teach a policy to stop for no visible reason.
        """
        assert self.traffic
        return self.traffic.compute_visible_speed_mps(car, self._get_lap_fraction(station_m))

    def locate_pose(self, car: BicycleModel) -> tuple[float, float]:
        """Return what `station_m` and `offset_m` would be for `car`, which is near the ego vehicle."""
        station_m, right_m, road_point = self._project_car(car, self.station_m)
        return station_m, self._compute_lane_offset_m(right_m, road_point)

    def get_lookahead_m(self, cruise_speed_mps: float) -> float:
        return self.road.lookahead_m

    def get_command_record(self) -> CommandRecord | None:
        return CommandRecord(self.traffic.command, self.traffic.light) if self.traffic else None

    def render_frame(self, camera_index: int = 0) -> Image:
        return self.render_camera(camera_index).frame

    def render_camera(self, camera_index: int = 0, car: BicycleModel | None = None) -> RenderOutput:
        """Render one of `geometry.CAMERAS` at the current time, on the ego vehicle or on a nearby `car`."""
        ground_plane = self.scene.compute_ground_plane(car, self.station_m) if car else self._ground_plane
        camera = self.scene.make_camera(car or self.car, ground_plane, camera_index, self._mount_rotation)
        instances = self.traffic.get_instances() if self.traffic else None
        return self.scene.renderer.render(camera, self._step_count * CONTROL_STEP_S, instances)

    def compute_affordances(self) -> Affordances:
        road = self.scene.road
        road_point = road.get_point(self.station_m)
        lane_width_m = 2 * road_point.half_width_m / road.lane_count
        lane_center_m = road.get_lane_center_m(road_point) + self.lane_shift_m
        positions_m = self.traffic.find_nearby_vehicles(MAX_GAP_M) if self.traffic else []
        projections = (road.project_point(x_m, z_m, self.station_m) for x_m, z_m in positions_m)
        vehicles = ((right_m - lane_center_m, station_m - self.station_m) for station_m, right_m, _ in projections)
        gaps_m = compute_lane_gaps_m(vehicles, lane_width_m)
        has_left_lane = abs(lane_center_m - lane_width_m) < road_point.half_width_m
        has_right_lane = abs(lane_center_m + lane_width_m) < road_point.half_width_m
        return Affordances(has_left_lane, has_right_lane, *gaps_m, self.offset_m, self._heading_error_rad)

    def get_outline_m(self) -> list[FloatArray]:
        return self.scene.get_outline_m()

    def _get_lap_fraction(self, station_m: float) -> float:
        return (station_m + CENTER_AHEAD_M) / self.scene.road.length_m

    def _move_car(self, action: Action) -> None:
        _, grade, _ = self._ground_plane
        self._vehicle.step(action, grade / math.hypot(1, grade))

    def _compute_time_limit_s(self) -> float:
        max_allowance_s = MAX_WAIT_ALLOWANCE_S * max(self.route_m / WAIT_ALLOWANCE_ROUTE_M, 1)
        return self.route_m / MIN_MEAN_SPEED_MPS + min(self._wait_time_s, max_allowance_s)

    def _detect_intervention(self) -> tuple[str | None, str | None]:
        """Return the infraction's name and a description of the intervention, or None for each that does not apply.

        Leaving the road is an intervention with no infraction name.
        """
        if self._off_road_m > self._max_off_road_m:
            return None, f"left the road on the {format_side_and_station(self)}"
        if self.lane_change_scheduler:
            # During a lane change, both lanes are allowed.
            direction = self.lane_change_scheduler.active_direction
            lateral_error_m = abs(self.offset_m + direction * self.lane_width_m / 2)
            if lateral_error_m > self.lane_width_m * (1 + abs(direction)) / 2:
                return "wrong_lane", f"was a lane too far {format_side_and_station(self)}"
        elif self.scene.scenario.track.type == "town" and abs(self.offset_m) > WRONG_TURN_OFFSET_M:
            return "wrong_turn", f"took a wrong turn to the {format_side_and_station(self)}"
        return None, None

    def _place_car(self, station_m: float, lane_offset_m: float = 0.0, yaw_rad: float = 0.0) -> None:
        """Move the car to a pose relative to its target lane, and keep its speed."""
        speed_mps = self.car.speed_mps
        self._vehicle.car = self.scene.place_car(station_m, self.lane_shift_m + lane_offset_m, yaw_rad)
        self.car.speed_mps = speed_mps
        self._locate_car(station_m)

    def _project_car(self, car: BicycleModel, station_hint_m: float) -> tuple[float, float, RoadPoint]:
        """Like `Road.project_point`, but the offset is that of the car's center."""
        station_m, right_m, road_point = self.road.project_point(car.x_m, car.z_m, station_hint_m)
        return station_m, right_m + CENTER_AHEAD_M * math.sin(car.heading_rad - road_point.heading_rad), road_point

    def _compute_lane_offset_m(self, right_m: float, road_point: RoadPoint) -> float:
        """Convert `right_m` of the road's centerline to the distance right of the center of the target lane."""
        return right_m - self.road.get_lane_center_m(road_point) - self.lane_shift_m

    def _locate_car(self, station_hint_m: float) -> None:
        """Update all state that derives from the car's pose."""
        car = self.car
        road = self.scene.road
        self.station_m, right_m, road_point = self._project_car(car, station_hint_m)
        self._heading_error_rad = geometry.wrap_angle(car.heading_rad - road_point.heading_rad)
        self.offset_m = self._compute_lane_offset_m(right_m, road_point)
        is_changing_lane = bool(self.lane_change_scheduler and self.lane_change_scheduler.active_direction)
        half_lane_width_m = road_point.half_width_m / road.lane_count
        self._is_over_line = not is_changing_lane and abs(self.offset_m) + HALF_WIDTH_M > half_lane_width_m
        self._off_road_m = self.scene.compute_edge_distance_m(car.get_center_m(), right_m, road_point) + HALF_WIDTH_M
        self._ground_plane = self.scene.compute_ground_plane(car, self.station_m)

    def _make_observation(self) -> Observation:
        frame = BLANK_FRAME
        if not self._skips_rendering:
            self.render_output = self.render_camera()
            frame = self.render_output.frame
        return Observation(
            frame,
            self._vehicle.speed_mph,
            self._step_count * CONTROL_STEP_S,
            command=self.traffic.command if self.traffic else Command.FOLLOW,
            turn_signal=self.lane_change_scheduler.turn_signal if self.lane_change_scheduler else 0,
            render_side_camera=self.render_frame,
        )
