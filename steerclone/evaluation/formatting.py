"""Distances and speeds of an episode as text, with enough decimals for a small car."""

import math

from steerclone.core.env_geometry import EnvGeometry

MAX_DECIMAL_SPEED_MPH = 10.0


def format_position(geometry: EnvGeometry, distance_m: float, width: int = 1) -> str:
    """Return a distance along the route, rounded to about a car width, with at least `width` columns for the number."""
    return geometry.format_distance(distance_m, f"{width}.{_count_decimals(geometry)}f")


def format_route(geometry: EnvGeometry, length_km: float, speed_mph: float) -> str:
    """Return text such as "1.25 km at 20 mph" or "12.4 m at 1.3 mph"."""
    length_text = geometry.format_route_length(length_km)
    if _count_decimals(geometry) and length_km < 1:
        length_text = format_position(geometry, 1000 * length_km)
    speed_text = geometry.format_speed(speed_mph)
    if speed_mph < MAX_DECIMAL_SPEED_MPH and not (geometry.camera.is_unity or geometry.camera.is_height_assumed):
        speed_text = f"{speed_mph:.1f} mph"
    return f"{length_text} at {speed_text}"


def _count_decimals(geometry: EnvGeometry) -> int:
    """Return 0 for at least half the scale of Unity's car, and 1 more for each factor of 10 below that."""
    if geometry.camera.is_height_assumed:  # the unit is then the camera's height, which scales with the car
        return 0
    return max(0, math.ceil(-math.log10(2 * geometry.scale)))
