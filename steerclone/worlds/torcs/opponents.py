"""Slower opponents as traffic. They move between three lanes, and the ego vehicle's is the center one."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from steerclone.core import geometry
from steerclone.core.geometry import CONTROL_STEP_S, MPS_PER_MPH
from steerclone.core.throttle import ThrottleMapper, compute_acceleration
from steerclone.core.types import Action
from steerclone.worlds.pursuit import compute_lookahead_point_m
from steerclone.worlds.torcs.bridge import Controls
from steerclone.worlds.torcs.car import RaceCar
from steerclone.worlds.torcs.circuit import TorcsCircuit

OPPONENT_COUNTS = {"none": 0, "light": 2, "dense": 5}
SPEED_FACTOR_RANGE = (0.55, 0.8)  # of the speed that the ego vehicle's expert would have
LANE_WIDTH_M = 3.4
BLOCKING_OFFSET_M = 2.6  # a car within this lateral distance of a line blocks it; the cars are 1.9 m wide
STANDSTILL_GAP_M = 7.0  # between the rear axles of two cars, which are 4.5 m long
TIME_GAP_S = 1.1
LANE_DURATION_RANGE_S = (3.0, 9.0)
LANE_CHANGE_GAP_S = 2.0  # an opponent enters a lane only if no car there is this near, at the cruise speed
LANE_CHANGE_SPEED_MPS = 1.5  # lateral
#: A few opponents give constant traffic: each one that falls this far behind is moved ahead of the ego vehicle.
MAX_DISTANCE_BEHIND_M = 25.0
SPAWN_HEADWAY_RANGE_S = (5.0, 12.0)  # at the cruise speed
MIN_SPAWN_GAP_M = 20.0


def compute_following_speed_mps(car: RaceCar, target_offset_m: float, others: Iterable[RaceCar]) -> float:
    """Return the speed that keeps a time gap to the nearest car ahead at `target_offset_m` or at the car's offset.

    It does not depend on the other car's speed, which one frame does not show.
    """
    gaps_m = [
        other.station_m - car.station_m
        for other in others
        if other.station_m > car.station_m
        and min(abs(other.right_m - target_offset_m), abs(other.right_m - car.right_m)) < BLOCKING_OFFSET_M
    ]
    return max(min(gaps_m, default=math.inf) - STANDSTILL_GAP_M, 0.0) / TIME_GAP_S


@dataclass
class _Opponent:
    car: RaceCar
    throttle_mapper: ThrottleMapper
    speed_factor: float = 0.0
    lane: int = 0  #: -1 is left, 0 is the center and 1 is right
    target_offset_m: float = 0.0  #: the offset that it steers for, which approaches that of `lane`
    remaining_lane_time_s: float = 0.0


class Opponents:
    """Drives each car of `cars` but the first, which is the ego vehicle and must have been placed."""

    def __init__(
        self, circuit: TorcsCircuit, cars: Sequence[RaceCar], cruise_speed_mps: float, rng: np.random.Generator
    ) -> None:
        self._circuit = circuit
        self._cruise_speed_mps = cruise_speed_mps
        self._rng = rng
        self._ego = cars[0]
        self._cars = [self._ego]
        self._opponents = [_Opponent(car, ThrottleMapper()) for car in cars[1:]]
        for opponent in self._opponents:
            self._spawn_opponent(opponent)
            self._cars.append(opponent.car)

    def compute_controls(self) -> list[Controls]:
        """Return each opponent's controls for the next step."""
        return [opponent.car.compute_controls(self._select_action(opponent)) for opponent in self._opponents]

    def respawn_opponents(self, *, is_ego_reset: bool) -> None:
        """Move ahead each opponent that has been left behind, has crashed, or is where the ego vehicle was reset."""
        for opponent in self._opponents:
            car = opponent.car
            ahead_m = car.station_m - self._ego.station_m
            overlaps_ego = is_ego_reset and abs(ahead_m) < MIN_SPAWN_GAP_M
            # On a short track, an opponent could otherwise lap a slow ego vehicle and hit it from behind.
            is_far_ahead = ahead_m > self._circuit.road.length_m - 2 * MAX_DISTANCE_BEHIND_M
            if ahead_m < -MAX_DISTANCE_BEHIND_M or is_far_ahead or overlaps_ego or car.is_off_road or car.has_spun:
                self._spawn_opponent(opponent)

    def _spawn_opponent(self, opponent: _Opponent) -> None:
        rng = self._rng
        station_m = self._ego.station_m + rng.uniform(*SPAWN_HEADWAY_RANGE_S) * self._cruise_speed_mps
        others = [car for car in self._cars if car is not opponent.car]
        while any(abs(car.station_m - station_m) < MIN_SPAWN_GAP_M for car in others):
            station_m += MIN_SPAWN_GAP_M
        opponent.speed_factor = rng.uniform(*SPEED_FACTOR_RANGE)
        opponent.lane = int(rng.integers(-1, 2))
        opponent.target_offset_m = opponent.lane * LANE_WIDTH_M
        opponent.remaining_lane_time_s = rng.uniform(*LANE_DURATION_RANGE_S)
        opponent.car.set_pose(
            station_m, opponent.target_offset_m, speed_mps=self._get_free_speed_mps(opponent, station_m)
        )

    def _select_action(self, opponent: _Opponent) -> Action:
        self._update_lane(opponent)
        car = opponent.car
        speed_mps = car.pose.speed_mps
        lookahead_m = self._circuit.get_lookahead_m(car.station_m, speed_mps)
        point_m = compute_lookahead_point_m(
            self._circuit.road, car.pose, car.station_m, opponent.target_offset_m, lookahead_m
        )
        following_speed_mps = compute_following_speed_mps(car, opponent.lane * LANE_WIDTH_M, self._cars)
        target_mps = min(self._get_free_speed_mps(opponent, car.station_m), following_speed_mps)
        acceleration = compute_acceleration(target_mps, speed_mps)
        throttle = opponent.throttle_mapper.compute_throttle(acceleration, abs(speed_mps) / MPS_PER_MPH)
        return Action(float(geometry.compute_pursuit_steering(*point_m)), throttle)

    def _update_lane(self, opponent: _Opponent) -> None:
        opponent.remaining_lane_time_s -= CONTROL_STEP_S
        if opponent.remaining_lane_time_s < 0:
            next_lane = 0 if opponent.lane else int(self._rng.choice((-1, 1)))
            if self._is_lane_free(opponent.car, next_lane):
                opponent.lane = next_lane
                opponent.remaining_lane_time_s = self._rng.uniform(*LANE_DURATION_RANGE_S)
        max_shift_m = LANE_CHANGE_SPEED_MPS * CONTROL_STEP_S
        opponent.target_offset_m += min(
            max(opponent.lane * LANE_WIDTH_M - opponent.target_offset_m, -max_shift_m), max_shift_m
        )

    def _is_lane_free(self, car: RaceCar, lane: int) -> bool:
        target_offsets_m = [(self._ego, 0.0), *((other.car, other.lane * LANE_WIDTH_M) for other in self._opponents)]
        min_gap_m = STANDSTILL_GAP_M + LANE_CHANGE_GAP_S * self._cruise_speed_mps
        return not any(
            other is not car
            and abs(other.station_m - car.station_m) < min_gap_m
            and min(abs(target_offset_m - lane * LANE_WIDTH_M), abs(other.right_m - lane * LANE_WIDTH_M))
            < BLOCKING_OFFSET_M
            for other, target_offset_m in target_offsets_m
        )

    def _get_free_speed_mps(self, opponent: _Opponent, station_m: float) -> float:
        return opponent.speed_factor * min(self._cruise_speed_mps, self._circuit.get_speed_limit_mps(station_m))
