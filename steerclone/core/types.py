"""The `Policy` and `Environment` interfaces, and the values that pass between them."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum, StrEnum
from typing import NamedTuple, Protocol

from steerclone.core.arrays import FloatArray, Image
from steerclone.utils.numbers import parse_localized_number

#: The factor by which each type of infraction multiplies the CARLA driving score
INFRACTION_PENALTIES = {
    "person": 0.5,
    "vehicle": 0.6,
    "obstacle": 0.65,
    "red_light": 0.7,
    "wrong_turn": 0.7,
    "wrong_lane": 0.7,
}
COLLISION_TYPES = ("person", "vehicle", "obstacle")  #: the infractions that are collisions
HISTORY_DELAY_S = 0.2  #: the age of the previous frame, for a model that takes one as input
_COMMAND_NAMES = ("follow", "left", "right", "straight")


class Command(IntEnum):
    """The navigation command for the next junction."""

    FOLLOW = 0
    LEFT = 1
    RIGHT = 2
    STRAIGHT = 3

    @classmethod
    def from_name(cls, name: str) -> Command | None:
        """Return the command called `name`, or None. Numbers are rejected, because tools disagree on them."""
        name = name.strip().lower()
        return cls(_COMMAND_NAMES.index(name)) if name in _COMMAND_NAMES else None

    @property
    def stored_name(self) -> str:
        """The name in files and messages."""
        return _COMMAND_NAMES[self]


@dataclass(frozen=True, slots=True)
class Observation:
    """The input of a policy at one step.

    Attributes:
        frame: (height, width, 3) uint8 RGB image from the center camera, uncropped. The simulators' is 160x320.
        speed_mph: Never negative, even in reverse.
        time_s: The environment's clock.
        command: The navigation command for the next junction.
        turn_signal: A lane change request: -1 for left, 1 for right, 0 for none.
        render_side_camera: Given an index into `geometry.CAMERAS` (1 is left, 2 is right), renders that camera's frame.
            It is valid until the environment's next `step`, and None if the environment has no side cameras.
    """

    frame: Image
    speed_mph: float
    time_s: float
    command: Command = Command.FOLLOW
    turn_signal: int = 0
    render_side_camera: Callable[[int], Image] | None = None


class NavigationInput(NamedTuple):
    """The instructions that the route or an operator gives to a policy, as in `Observation`."""

    command: Command = Command.FOLLOW
    turn_signal: int = 0  #: a lane change request: -1 for left, 1 for right, 0 for none

    def __str__(self) -> str:
        return {-1: "next lane left", 1: "next lane right"}.get(self.turn_signal, self.command.stored_name)


class Action(NamedTuple):
    """The output of a policy at one step. Environments clip both values to their range."""

    steering: float = 0.0  #: -1 to 1, right positive; 1 turns the front wheels by 25 degrees
    throttle: float = 0.0  #: Unity's throttle, -1 to 1; negative brakes, or reverses below 5 mph


@dataclass(slots=True)
class Prediction:
    """The output of a model, before speed control converts it to an `Action`."""

    steering: float = 0.0  #: -1 to 1, right positive
    #: Normalized: -1 is the tires' braking limit and 1 is full throttle. None leaves the speed to the speed controller.
    acceleration: float | None = None
    alarms: tuple[str, ...] = ()  #: the names of the monitors that are active


@dataclass(frozen=True, slots=True)
class StepInfo:
    """Ground truth about one step. It is used for scoring, and is never given to the policy.

    Attributes:
        distance_m: Progress along the route since the reset.
        offset_m: Lateral error from the reference path, right positive.
        intervention: If the car had to be reset onto that path in this step, a description of the location.
        is_finished: The car has reached the end of the route.
        is_over_line: A wheel is outside the lane.
        is_circling: The car is driving in circles instead of following the route.
        x_m: The car's position on the environment's map, east positive.
        z_m: The car's position on that map, north positive.
        infractions: The keys of `INFRACTION_PENALTIES` for the infractions that began in this step.
        is_waiting: Traffic rules require the car to stand still, so this step does not count toward a stall.
        is_timed_out: The route's time limit has passed.
        damage: TORCS's damage points since the reset. Other environments have none.
    """

    distance_m: float
    offset_m: float
    intervention: str | None = None
    is_finished: bool = False
    is_over_line: bool = False
    is_circling: bool = False
    x_m: float = 0.0
    z_m: float = 0.0
    infractions: tuple[str, ...] = ()
    is_waiting: bool = False
    is_timed_out: bool = False
    damage: int | None = None

    @property
    def has_collision(self) -> bool:
        """Whether a collision began in this step."""
        return any(infraction in COLLISION_TYPES for infraction in self.infractions)


class TerminationReason(StrEnum):
    """Why an episode ended. The values are stored under the JSON key `ending`."""

    FINISHED = "finished"  #: the car reached the end of the route
    STALLED = "stalled"  #: the car stopped making progress; see `rollout.StallDetector`
    CIRCLED = "circled"  #: see `StepInfo.is_circling`
    TIMED_OUT = "ran out of time"  #: see `StepInfo.is_timed_out`
    STOPPED = "stopped"  #: the step callback requested it


class Policy(Protocol):
    """A mapping from observations to actions, which may keep state between steps.

    Any object with these two methods is a policy; it need not inherit from this class::

        class ConstantPolicy:
            def reset(self):
                pass

            def select_action(self, observation):
                return Action(steering=0.0, throttle=0.2)

    If it also has an attribute `active_alarms`, a tuple of monitor names, `run_episode` records it at every step.
    """

    def reset(self) -> None:
        """Clear any state from the previous episode. Called before the first step of each episode."""

    def select_action(self, observation: Observation) -> Action:
        """Return the action for this step. `run_episode` also accepts a plain (steering, throttle) tuple."""


class Environment(Protocol):
    """A car on a route. Each step advances it by `geometry.CONTROL_STEP_S`, independently of the wall clock.

    Attributes:
        route_m: The length of the route. It is read after `reset`.
    """

    route_m: float

    def get_outline_m(self) -> list[FloatArray]:
        """Return the roads for a report's map, as (point_count, 2) polylines in the (x_m, z_m) of `StepInfo`."""

    def reset(self) -> Observation:
        """Move the car to the start of the route, and return the first observation."""

    def step(self, action: Action, /) -> tuple[Observation, StepInfo]:
        """Apply `action` for one step, and return the next observation and the ground truth.

        Leaving the road does not end an episode: the environment resets the car onto the route, and reports an
        intervention. The episode ends when `StepInfo.is_finished` is true.
        """


def parse_command(value: object) -> Command:
    """Return the command that `value` names, or FOLLOW."""
    return Command.from_name(str(value)) or Command.FOLLOW


def parse_turn_signal(value: object) -> int:
    """Return -1 or 1 if `value` is that number in any locale, and otherwise 0."""
    number = parse_localized_number(str(value))
    return int(number) if number in (-1, 1) else 0
