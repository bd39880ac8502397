"""A closed road, and conversion between world positions and (station, lateral offset).

A station is a distance along the centerline. Offsets are positive to the right.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from steerclone.core.arrays import FloatArray

_MAX_PROJECTION_ITERATIONS = 8
_PROJECTION_TOLERANCE_M = 0.02


class RoadPoint(NamedTuple):
    """The centerline at one station."""

    x_m: float
    z_m: float
    heading_rad: float
    height_m: float
    bank: float  #: rise for each meter to the right
    half_width_m: float  #: to the edge lines

    def get_offset_position_m(self, right_m: float) -> tuple[float, float]:
        """Return the (x, z) position `right_m` to the right of this point."""
        return self.x_m + right_m * math.cos(self.heading_rad), self.z_m - right_m * math.sin(self.heading_rad)


@dataclass(frozen=True)
class Road:
    """Evenly spaced samples of a closed centerline, in the direction of travel."""

    x_m: FloatArray
    z_m: FloatArray
    height_m: FloatArray
    bank: FloatArray
    half_width_m: FloatArray
    verge_m: float  #: drivable width beyond each edge line
    lane_count: int  #: two lanes run in opposite directions; three or more run in the same direction
    lookahead_m: float  #: for the expert

    @property
    def has_two_lanes(self) -> bool:
        return self.lane_count == 2

    @cached_property
    def sample_spacing_m(self) -> float:
        """The spacing of the samples."""
        return float(np.hypot(np.diff(self.x_m), np.diff(self.z_m)).mean())

    @cached_property
    def length_m(self) -> float:
        return self.sample_spacing_m * len(self.x_m)

    @cached_property
    def heading_rad(self) -> FloatArray:
        dx_m = np.roll(self.x_m, -1) - np.roll(self.x_m, 1)
        dz_m = np.roll(self.z_m, -1) - np.roll(self.z_m, 1)
        return np.arctan2(dx_m, dz_m)

    def reverse_direction(self) -> Road:
        """Return this road in the opposite direction, with the same starting point."""
        order = -np.arange(len(self.x_m))
        return replace(
            self,
            x_m=self.x_m[order],
            z_m=self.z_m[order],
            height_m=self.height_m[order],
            bank=-self.bank[order],
            half_width_m=self.half_width_m[order],
        )

    def get_outline_m(self) -> FloatArray:
        """Return every fourth sample of the centerline as (point_count, 2) x and z, for a map."""
        return np.column_stack([self.x_m, self.z_m])[np.arange(0, len(self.x_m) + 1, 4) % len(self.x_m)]

    def get_point(self, station_m: float) -> RoadPoint:
        """Interpolate the centerline at `station_m`, which wraps around."""
        index, fraction = divmod(station_m / self.sample_spacing_m, 1.0)
        values, deltas = self._samples[int(index) % len(self._samples)]
        return RoadPoint(*[value + fraction * delta for value, delta in zip(values, deltas, strict=True)])

    def get_lane_center_m(self, point: RoadPoint) -> float:
        """Return the offset of the driving lane's center from the centerline."""
        return point.half_width_m / 2 if self.has_two_lanes else 0.0

    def project_point(
        self, x_m: float, z_m: float, station_hint_m: float | None = None
    ) -> tuple[float, float, RoadPoint]:
        """Project a position onto the centerline. Return its station, its offset and the centerline point.

        The search starts from `station_hint_m` if that is given, so the station keeps increasing from lap to lap.
        """
        if station_hint_m is None:
            station_m = self.sample_spacing_m * int(np.hypot(self.x_m - x_m, self.z_m - z_m).argmin())
        else:
            station_m = station_hint_m
        for _ in range(_MAX_PROJECTION_ITERATIONS):
            point = self.get_point(station_m)
            sin = math.sin(point.heading_rad)
            cos = math.cos(point.heading_rad)
            forward_m = (x_m - point.x_m) * sin + (z_m - point.z_m) * cos
            station_m += forward_m
            if abs(forward_m) < _PROJECTION_TOLERANCE_M:
                break
        return station_m, (x_m - point.x_m) * cos - (z_m - point.z_m) * sin, point

    @cached_property
    def _samples(self) -> list[tuple[list[float], list[float]]]:
        """Each sample's `RoadPoint` fields and their differences to the next sample.

        They are Python floats, which are several times faster than NumPy scalars for one point at a time.
        """
        values = np.column_stack([self.x_m, self.z_m, self.heading_rad, self.height_m, self.bank, self.half_width_m])
        deltas = np.roll(values, -1, axis=0) - values
        deltas[:, 2] = (deltas[:, 2] + math.pi) % math.tau - math.pi
        return list(zip(values.tolist(), deltas.tolist(), strict=True))
