"""The forms in which evaluation accepts a policy."""

import os
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Any

from steerclone.core.arrays import Image
from steerclone.core.geometry import FRAME_SHAPE
from steerclone.core.types import Command, Observation, Policy
from steerclone.evaluation.config import EvalConfig
from steerclone.model_io.graph import Shape
from steerclone.model_io.shipped import resolve_model_alias
from steerclone.policies.base import NOMINAL_SPEED_MPH, DrivingPolicy
from steerclone.policies.loading import load_policy
from steerclone.policies.python import PythonPolicy, is_policy_function
from steerclone.utils.errors import UserError


class Baseline(StrEnum):
    """The built-in policies, which drive only in the simulator."""

    EXPERT = "expert"
    STRAIGHT = "straight"


#: A model file or `FILE.py:NAME`, a built-in policy, a policy, a function or class that returns one, or a function
#: from an observation to steering or to (steering, throttle)
type PolicySource = Path | Baseline | Policy | Callable[[], Policy] | Callable[[Observation], Any]


def parse_policy_name(name: str | os.PathLike[str]) -> Path | Baseline:
    """Return the baseline that `name` spells, unless a file has that name, and otherwise the path."""
    path = resolve_model_alias(Path(name))
    if str(path) in Baseline and not path.is_file():
        return Baseline(str(path))
    return path


def get_source_name(source: PolicySource) -> str:
    """Return the path, the baseline's name, or the name of the policy's class or factory."""
    if isinstance(source, Path | Baseline):
        return str(source)
    if isinstance(source, DrivingPolicy):
        return str(source.path)
    return getattr(source, "__name__", type(source).__name__)


def instantiate_policy(source: PolicySource, config: EvalConfig, frame_shape: Shape = FRAME_SHAPE) -> Policy:
    """Load a file for frames of `frame_shape`, call a factory, wrap a function, or return a policy as it is.

    Raises:
        UserError: `source` is a baseline, which only the simulator can create, or it gives no `Policy`.
    """
    if isinstance(source, Baseline):
        raise UserError(f"the {source} baseline drives only in the simulator.")
    if isinstance(source, Path):
        return load_policy(
            source, speed_mph=config.policy_speed_mph, recipe=config.preprocessing, frame_shape=frame_shape
        )
    policy: Any = source
    if callable(policy) and not _is_policy(policy) and not is_policy_function(policy):
        policy = policy()
    if not _is_policy(policy) and is_policy_function(policy):
        return PythonPolicy(Path(get_source_name(source)), config.policy_speed_mph, frame_shape, policy)
    if not _is_policy(policy):
        raise UserError(
            f"{get_source_name(source)} is neither a policy, with the methods reset and select_action, "
            "nor a function that returns one, nor a function of an observation."
        )
    return policy


def _is_policy(value: object) -> bool:
    return not isinstance(value, type) and hasattr(value, "reset") and hasattr(value, "select_action")


def predict_steering(policy: Policy, frame: Image, command: Command) -> float:
    """Return the steering for a single frame. Do not call it during an episode: it may reset `policy`."""
    if isinstance(policy, DrivingPolicy):
        return policy.predict_steering(frame, command)
    policy.reset()
    return policy.select_action(Observation(frame, NOMINAL_SPEED_MPH, 0.0, command)).steering
