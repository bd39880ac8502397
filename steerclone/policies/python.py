"""A user's Python function or object as a policy, whatever framework it uses."""

import contextlib
import functools
import inspect
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from steerclone.core.control import DEFAULT_SPEED_MPH, MAX_SPEED_MPH, SpeedController
from steerclone.core.geometry import FRAME_SHAPE
from steerclone.core.types import Observation, Prediction
from steerclone.model_io.attachments import Attachment
from steerclone.model_io.graph import Shape
from steerclone.models.interfaces import PolicyState
from steerclone.policies.base import NOMINAL_SPEED_MPH, DrivingPolicy, NonFiniteOutputError, measure_call_time_s
from steerclone.policies.python_files import ModuleScope, parse_python_reference
from steerclone.utils.errors import UserError, format_error_with_location

MAX_LISTED_NAME_COUNT = 8
TOP_SPEED_TOLERANCE_MPH = 1.0  # downhill, Unity's car briefly exceeds its top speed


class PolicyCodeError(UserError):
    """The user's code raised an exception, or returned something that is not an action."""


@dataclass(slots=True)
class ThrottlePrediction(Prediction):
    """A prediction with Unity's throttle, which bypasses the speed controller.

    Its `acceleration` has the same value, which is only approximate under braking and is not used for control.
    """

    throttle: float = 0.0

    def limit_throttle(self, speed_mph: float, limit_mph: float) -> float:
        """Return the throttle, or at most 0 above `limit_mph`. Unity's car holds its top speed by itself."""
        is_at_top_speed = limit_mph == MAX_SPEED_MPH and speed_mph < MAX_SPEED_MPH + TOP_SPEED_TOLERANCE_MPH
        return min(self.throttle, 0.0) if speed_mph > limit_mph and not is_at_top_speed else self.throttle


class PythonPolicy(DrivingPolicy):
    """Calls the user's code on each observation. Steering alone gets the speed controller; a throttle is used as is.

    The code has one state, so it is reset whenever it is called for a different episode. `controls_throttle` is
    known after the first call, which `measure_inference_time_s` makes.
    """

    def __init__(
        self,
        path: Path,
        speed_mph: float | None = None,
        frame_shape: Shape = FRAME_SHAPE,
        function: Callable[[Observation], Any] | None = None,
    ) -> None:
        """Run the file, and create the policy that it names.

        Args:
            path: `FILE.py:NAME`, or only a name for messages if `function` is given.
            speed_mph: The speed to hold (default: 20), or the limit for a policy with a throttle (default: none).
            frame_shape: That of the camera's frames.
            function: From an observation to steering or to (steering, throttle), in place of a file.

        Raises:
            UserError: The file is missing or fails, or NAME is not a policy.
        """
        self.path = path
        self.frame_shape = frame_shape
        self._arguments = (path, speed_mph, frame_shape, function)
        self._requested_speed_mph = speed_mph
        self._scope: ModuleScope | None = None
        self._target = function or self._load_target()
        self._select_action = getattr(self._target, "select_action", self._target)
        self.cruise_speed_mph = speed_mph or DEFAULT_SPEED_MPH
        self.speed_controller = SpeedController(self.cruise_speed_mph)
        self.controls_throttle = False
        self.needs_side_cameras = bool(getattr(self._target, "needs_side_cameras", False))
        self.accepts_commands = True
        self.accepts_turn_signals = True
        self.monitor_attachments = {}
        self._state = self.create_state()
        self._active_state: PolicyState | None = None

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        """A copy in a worker process runs the file itself, so the user's objects need not be picklable."""
        return type(self), self._arguments

    def create_state(self, monitors: Mapping[str, Attachment] | None = None) -> PolicyState:
        return PolicyState()

    def compute_prediction(self, observation: Observation, state: PolicyState) -> Prediction:
        """Raises PolicyCodeError or NonFiniteOutputError."""
        with self._run_user_code():
            if state is not self._active_state and hasattr(self._target, "reset"):
                self._target.reset()
            self._active_state = state
            # The copy is writable, and changes to it do not reach the recorder.
            output = self._select_action(replace(observation, frame=observation.frame.copy()))
        values = _flatten_numbers(output)
        if values is None or len(values) not in (1, 2):
            output_text = " ".join(repr(output).split())
            raise PolicyCodeError(f"{self.path} must return steering or (steering, throttle), not {output_text:.80}")
        if not all(map(math.isfinite, values)):
            raise NonFiniteOutputError(f"the policy's output is {sum(values)}")
        steering, *throttle = (min(max(value, -1.0), 1.0) for value in values)
        self.controls_throttle = bool(throttle)
        self.speed_controller.target_mph = self._requested_speed_mph or (
            MAX_SPEED_MPH if throttle else self.cruise_speed_mph
        )
        return (
            ThrottlePrediction(steering, acceleration=throttle[0], throttle=throttle[0])
            if throttle
            else Prediction(steering)
        )

    def measure_inference_time_s(self) -> float:
        """A failure is ignored, because code that finds lane lines may work on every frame but this synthetic one."""
        frame = np.random.default_rng(0).integers(256, size=self.frame_shape, dtype=np.uint8)
        observation = Observation(frame, NOMINAL_SPEED_MPH, 0.0, render_side_camera=lambda _: frame.copy())

        def run_prediction() -> None:
            with contextlib.suppress(PolicyCodeError, NonFiniteOutputError):
                self.compute_prediction(observation, self.create_state())

        return measure_call_time_s(run_prediction)

    def _compute_throttle(self, prediction: Prediction, observation: Observation) -> float:
        if isinstance(prediction, ThrottlePrediction):
            return prediction.limit_throttle(observation.speed_mph, self.speed_controller.target_mph)
        return super()._compute_throttle(prediction, observation)

    def _load_target(self) -> Any:
        reference = parse_python_reference(self.path)
        if reference is None:
            raise UserError(f"{self.path} does not have the form FILE.py:NAME.")
        self._scope = ModuleScope(reference.file)
        with self._run_user_code():
            variables = self._scope.run_file()
        name, *attribute_names = reference.name.split(".")
        if name not in variables:
            raise UserError(f"{reference.file} does not define {name}. It defines: {_list_policy_names(variables)}.")
        with self._run_user_code():
            target = functools.reduce(getattr, attribute_names, variables[name])
            if is_policy_factory(target):
                target = target()
        if isinstance(target, type) or not (hasattr(target, "select_action") or is_policy_function(target)):
            raise UserError(
                f"{self.path} gives {type(target).__name__!r}, which is neither an object with a select_action method "
                "nor a function of one observation."
            )
        return target

    @contextlib.contextmanager
    def _run_user_code(self) -> Iterator[None]:
        with self._scope.activate() if self._scope else contextlib.nullcontext(), _redirect_stdout_to_stderr():
            try:
                yield
            except (Exception, SystemExit) as error:
                raise PolicyCodeError(f"{self.path} failed: {format_error_with_location(error):.400}") from error


def is_policy_factory(value: Any) -> bool:
    """Whether `value` is a class, or a function that needs no argument."""
    if isinstance(value, type):
        return True
    if hasattr(value, "select_action") or not _accepts_arguments(value, 0):
        return False
    # The `__call__` of a PyTorch module takes *args, and so accepts any number.
    return all(item.kind != item.VAR_POSITIONAL for item in inspect.signature(value).parameters.values())


def is_policy_function(value: Any) -> bool:
    """Whether `value` is called with an observation."""
    return not is_policy_factory(value) and _accepts_arguments(value, 1)


def _accepts_arguments(function: Any, count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError, ValueError:
        return False
    return True


def _list_policy_names(variables: Mapping[str, Any]) -> str:
    names = [
        name
        for name, value in variables.items()
        if not name.startswith("_") and getattr(value, "__module__", None) == variables["__name__"]
    ]
    return ", ".join(names[:MAX_LISTED_NAME_COUNT]) or "no function or class"


def _flatten_numbers(value: Any) -> list[float] | None:
    """Return the numbers in nested sequences, arrays and tensors of any framework, or None if it has anything else."""
    if isinstance(value, tuple | list):
        numbers = []
        for item in value:
            item_numbers = _flatten_numbers(item)
            if item_numbers is None:
                return None
            numbers += item_numbers
        return numbers
    # NumPy cannot convert a PyTorch tensor that has a gradient or is on a GPU.
    array = np.asarray(value.tolist() if hasattr(value, "tolist") else value)
    return array.astype(float).ravel().tolist() if array.dtype.kind in "fiu" else None


@contextlib.contextmanager
def _redirect_stdout_to_stderr() -> Iterator[None]:
    """Stdout may carry JSON. The descriptor is redirected too, for native libraries and subprocesses."""
    sys.stdout.flush()
    saved_descriptor = os.dup(1)
    try:
        os.dup2(2, 1)
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved_descriptor, 1)
        os.close(saved_descriptor)
