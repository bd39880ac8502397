"""One car of a race, located on the circuit."""

import math

from steerclone.core import geometry
from steerclone.core.types import Action
from steerclone.core.vehicle import BicycleModel
from steerclone.worlds.torcs.bridge import Bridge, CarState, Controls
from steerclone.worlds.torcs.circuit import CENTER_OF_MASS_AHEAD_M, TorcsCircuit, convert_car_state
from steerclone.worlds.torcs.drivetrain import Drivetrain

MAX_HEADING_ERROR_RAD = math.pi / 2  # beyond this, the car has spun


class RaceCar:
    """Call `set_pose` before anything else. After each physics step, call `update_state`.

    Attributes:
        pose: The rear axle's pose, and the speed.
        station_m: Of the rear axle. It keeps increasing from lap to lap.
        right_m: The distance from the centerline right to the center of mass.
        state: The last state that TORCS reported.
    """

    state: CarState

    def __init__(self, bridge: Bridge, circuit: TorcsCircuit, index: int) -> None:
        self._bridge = bridge
        self._circuit = circuit
        self._index = index
        self._drivetrain = Drivetrain(bridge.steering_lock_rad, bridge.wheelbase_m)

    @property
    def is_off_road(self) -> bool:
        """Whether the center of mass is beyond an edge of the road, by TORCS's own measurement."""
        return min(self.state.to_left_m, self.state.to_right_m) < 0

    @property
    def has_spun(self) -> bool:
        return abs(self.heading_error_rad) > MAX_HEADING_ERROR_RAD

    def set_pose(self, station_m: float, right_m: float = 0.0, yaw_rad: float = 0.0, speed_mps: float = 0.0) -> None:
        """Move the car. Its speed is limited to what the curves ahead allow."""
        speed_mps = min(max(speed_mps, 0.0), self._circuit.get_speed_limit_mps(station_m))
        placement = self._circuit.make_placement(station_m, right_m, yaw_rad, speed_mps)
        self._bridge.set_car_pose(self._index, placement)
        self._drivetrain.reset(speed_mps)
        point = self._circuit.road.get_point(station_m)
        self.pose = BicycleModel(*point.get_offset_position_m(right_m), point.heading_rad + yaw_rad, speed_mps)
        self.station_m = station_m
        self.right_m = right_m
        self.heading_error_rad = yaw_rad

    def compute_controls(self, action: Action) -> Controls:
        return self._drivetrain.compute_controls(action, self.pose.speed_mps)

    def update_state(self, state: CarState) -> None:
        self.state = state
        self.pose = convert_car_state(state)
        self.station_m, axle_right_m, point = self._circuit.road.project_point(
            self.pose.x_m, self.pose.z_m, self.station_m
        )
        self.heading_error_rad = geometry.wrap_angle(self.pose.heading_rad - point.heading_rad)
        self.right_m = axle_right_m + CENTER_OF_MASS_AHEAD_M * math.sin(self.heading_error_rad)
