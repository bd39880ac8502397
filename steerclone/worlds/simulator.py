"""The interface that the built-in simulator and TORCS share, so that one expert and one recorder serve both."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol, Self

import numpy as np

from steerclone.core.arrays import Image
from steerclone.core.geometry import FRAME_SHAPE
from steerclone.core.types import Environment
from steerclone.core.vehicle import BicycleModel
from steerclone.datasets.commands import CommandRecord
from steerclone.datasets.poses import MAX_GAP_M, Affordances
from steerclone.worlds.maps.road import Road
from steerclone.worlds.scenario import Scenario

BLANK_FRAME = np.zeros(FRAME_SHAPE, np.uint8)  #: the frame of an observation that is not rendered


class InitialState(NamedTuple):
    """The car's state at the start of an episode, relative to the center and direction of its lane."""

    station_m: float = 0.0
    lane_offset_m: float = 0.0  #: positive to the right
    yaw_rad: float = 0.0
    speed_mph: float = 0.0


class LaneState(NamedTuple):
    """What the road requires of the car. The defaults describe a road with one lane."""

    shift_m: float = 0.0  #: from the center of a highway right to the center of the target lane
    position: float = 0.0  #: on a highway, the car's lateral position in lanes right of the center lane
    keeps_right: bool = False  #: if true, a flipped frame would show driving on the wrong side


class Simulator(Environment, Protocol):
    """An environment whose true state can be read, after `reset`. As a context manager, it calls `close`."""

    has_solid_obstacles: bool  #: if false, the car passes through what it hits
    station_m: float  #: the car's distance along `road`
    offset_m: float  #: the car's distance right of the center of its target lane

    @property
    def scenario(self) -> Scenario: ...

    @property
    def road(self) -> Road: ...

    @property
    def car(self) -> BicycleModel: ...

    @property
    def lane_state(self) -> LaneState: ...

    def get_allowed_speed_mps(self) -> float | None:
        """Return the highest speed that the rules, the curves and the other vehicles allow, or None for no limit."""

    def get_lookahead_m(self, cruise_speed_mps: float) -> float:
        """Return the distance ahead at which an expert that cruises at that speed aims."""

    def get_command_record(self) -> CommandRecord | None:
        """Return the navigation command and the traffic light, or None if the scenario has neither."""

    def compute_affordances(self) -> Affordances:
        """Return which adjacent lanes exist, the gap to the next vehicle in each lane, and the car's pose errors."""

    def render_frame(self, camera_index: int = 0) -> Image:
        """Render one of `geometry.CAMERAS` at the current time."""

    def close(self) -> None:
        """End any process that the simulator has started."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def compute_lane_gaps_m(
    vehicle_offsets_m: Iterable[tuple[float, float]], lane_width_m: float
) -> tuple[float, float, float]:
    """Return the distance to the next vehicle in the left, target and right lanes, up to MAX_GAP_M.

    Each offset is (right_m, ahead_m): from the center of the target lane, and along the road from the car.
    """
    gaps_m = dict.fromkeys((-1, 0, 1), MAX_GAP_M)
    for right_m, ahead_m in vehicle_offsets_m:
        relative_lane = round(right_m / lane_width_m)
        if ahead_m > 0 and relative_lane in gaps_m:
            gaps_m[relative_lane] = min(gaps_m[relative_lane], ahead_m)
    return gaps_m[-1], gaps_m[0], gaps_m[1]


def format_side_and_station(simulator: Simulator) -> str:
    """Return the end of an intervention's description, such as "left, 120 m along the route"."""
    side = "right" if simulator.offset_m > 0 else "left"
    return f"{side}, {simulator.station_m % simulator.road.length_m:.0f} m along the route"
