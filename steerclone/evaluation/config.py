"""The conditions of an evaluation episode."""

from dataclasses import dataclass

from steerclone.core.control import MAX_TORCS_SPEED_MPH


@dataclass(frozen=True)
class EvalConfig:
    """The settings that apply to an episode in any environment."""

    speed_mph: float | None = None  #: the speed to hold, or the limit for a model that controls the throttle
    delay_s: float = 0.0  #: between an observation and the effect of its action
    horizon_rows: float = 0.0  #: how far a tilt of the camera raises the horizon
    preprocessing: str | None = None  #: as in `--recipe`
    max_clips: int = 100  #: of failures, when diagnostics are recorded
    corruption: str | None = None  #: a key of `CORRUPTIONS`

    @property
    def policy_speed_mph(self) -> float | None:
        """The target of the policy's speed controller. Only a replay can be faster, and it ignores the throttle."""
        return self.speed_mph and min(self.speed_mph, MAX_TORCS_SPEED_MPH)
