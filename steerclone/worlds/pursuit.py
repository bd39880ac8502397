"""The point on a road that an expert steers for, by pure pursuit."""

import math

from steerclone.core import geometry
from steerclone.core.vehicle import BicycleModel
from steerclone.worlds.maps.road import Road

FULL_LOCK_OFFSET_M = 6.0  # a lookahead point this far directly to one side gives full steering lock
MAX_LATERAL_STEP_M = 1.9  # of the lookahead point on a highway, so that a lane change takes about 3 s
LARGE_LATERAL_ERROR_M = 3.0  # error beyond this lengthens the lookahead, for a shallower return to the lane


def compute_lookahead_point_m(
    road: Road,
    car: BicycleModel,
    station_hint_m: float | None = None,
    lane_offset_m: float = 0.0,
    lookahead_m: float | None = None,
) -> tuple[float, float]:
    """Return the pure-pursuit target as (right_m, ahead_m) in the vehicle frame.

    Args:
        road: The road to follow.
        car: The pose to steer from.
        station_hint_m: The car's approximate station. None searches the entire road.
        lane_offset_m: How far right of the lane center the car should drive.
        lookahead_m: The distance along the road to the target. None is the road's own.
    """
    station_m, car_right_m, nearest_point = road.project_point(car.x_m, car.z_m, station_hint_m)
    extra_lookahead_m = 0.0
    if road.lane_count > 2:
        lane_offset_m = min(max(lane_offset_m, car_right_m - MAX_LATERAL_STEP_M), car_right_m + MAX_LATERAL_STEP_M)
    else:
        lateral_error_m = abs(car_right_m - road.get_lane_center_m(nearest_point) - lane_offset_m)
        extra_lookahead_m = max(lateral_error_m - LARGE_LATERAL_ERROR_M, 0.0)
    target_point = road.get_point(station_m + (lookahead_m or road.lookahead_m) + extra_lookahead_m)
    x_m, z_m = target_point.get_offset_position_m(road.get_lane_center_m(target_point) + lane_offset_m)

    # Measure the error at the cameras, which move sideways as the car yaws. That damps the return to the lane.
    camera_shift_m = geometry.CAMERA_AHEAD_M * math.sin(car.heading_rad - nearest_point.heading_rad)
    east_m = x_m - car.x_m - camera_shift_m * math.cos(nearest_point.heading_rad)
    north_m = z_m - car.z_m + camera_shift_m * math.sin(nearest_point.heading_rad)
    right_m, ahead_m = geometry.transform_to_vehicle_frame(car.heading_rad, east_m, north_m)
    if ahead_m < 0:  # the target is behind the car
        return math.copysign(FULL_LOCK_OFFSET_M, right_m), 0.0
    return float(right_m), float(ahead_m)
