"""The messages of Udacity's simulator. All values are strings, which Unity parses and formats in its own locale."""

import base64
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from steerclone.core.arrays import Image
from steerclone.core.geometry import CAMERAS, FRAME_SHAPE, MAX_STEERING_ANGLE_DEG
from steerclone.core.images import ImageDecodeError, decode_image
from steerclone.core.types import Action, NavigationInput, Observation, parse_command, parse_turn_signal
from steerclone.utils.errors import UserError
from steerclone.utils.numbers import parse_localized_number

DEFAULT_PORT = 4567
PATH = "/socket.io/?EIO=4&transport=websocket"
USER_AGENT = "websocket-sharp/1.0"
MAX_MESSAGE_BYTES = 1_000_000  # fifty times the size of a typical frame
MAX_SIMULATED_TIME_S = 1e9
#: Counters that increase at each reset: that of `RemotePolicy`, and the SelfOracle fork's departures and collisions
RESET_COUNT_KEYS = ("resets", "tot_obes", "tot_crashes")
# The SelfOracle fork stalls on a reply without these, and quits after `max_laps`. Udacity's simulator ignores them.
_SELF_ORACLE_REPLY_FIELDS = {"confidence": "1", "loss": "0", "uncertainty": "0", "max_laps": "1000000"}
_SELF_ORACLE_TELEMETRY_KEYS = ("cte", "lapNumber", "currentWayPoint", "tot_obes", "tot_crashes")
_SIDE_CAMERA_KEYS = frozenset(CAMERAS[1:])


@dataclass(slots=True)
class Telemetry:
    """One parsed "telemetry" message. The image is decoded separately, so that a worker thread can do it."""

    message: dict[str, Any]
    speed_mph: float | None  #: None if the message has no valid speed
    time_s: float  #: the simulated time if there is one, otherwise the monotonic clock
    simulated_time_s: float | None
    navigation: NavigationInput
    error: str | None = None  #: the reason that the model cannot control this frame
    jpeg: bytes | None = None  #: set by `decode_observation`, if the image is valid

    def decode_observation(self, frame_shape: tuple[int, ...] = FRAME_SHAPE) -> Observation:
        """Decode the center camera's image.

        Raises:
            UserError: The image is missing, is corrupted or does not have the shape `frame_shape`.
        """
        try:
            jpeg = base64.b64decode(self.message["image"])
            frame = decode_image(jpeg, frame_shape)
        except ImageDecodeError as error:
            raise UserError(f"its image {error}") from None
        except KeyError, TypeError, ValueError:
            raise UserError("it has no image in base64") from None
        self.jpeg = jpeg
        decode_side_camera = self._decode_side_camera if self.message.keys() >= _SIDE_CAMERA_KEYS else None
        return Observation(frame, abs(self.speed_mph or 0.0), self.time_s, *self.navigation, decode_side_camera)

    def _decode_side_camera(self, camera_index: int) -> Image:
        return decode_image(base64.b64decode(self.message[CAMERAS[camera_index]]), FRAME_SHAPE)


def parse_telemetry(payload: Any) -> Telemetry:
    """Parse any payload without raising. An invalid speed is reported in `Telemetry.error`."""
    message = payload if isinstance(payload, dict) else {}
    speed_mph = parse_number(message.get("speed"))
    simulated_time_s = parse_simulated_time(message)
    return Telemetry(
        message=message,
        speed_mph=speed_mph,
        time_s=time.monotonic() if simulated_time_s is None else simulated_time_s,
        simulated_time_s=simulated_time_s,
        navigation=NavigationInput(parse_command(message.get("command")), parse_turn_signal(message.get("indicator"))),
        error=f"its speed, {message.get('speed')!r:.30}, is not a number" if speed_mph is None else None,
    )


def make_steer_message(action: Action) -> dict[str, str]:
    return {
        "steering_angle": _format_for_any_locale(action.steering),
        "throttle": _format_for_any_locale(action.throttle),
        **_SELF_ORACLE_REPLY_FIELDS,
    }


def make_telemetry_message(
    jpeg: bytes, observation: Observation, previous_action: Action, reset_count: int = 0
) -> dict[str, str]:
    return {
        "steering_angle": f"{previous_action.steering * MAX_STEERING_ANGLE_DEG:.4f}",
        "throttle": f"{max(previous_action.throttle, 0):.4f}",
        "speed": f"{observation.speed_mph:.4f}",
        "image": base64.b64encode(jpeg).decode(),
        # Protocol extensions. Unity runs on the wall clock, and has no route.
        "sim_time": f"{observation.time_s:.4f}",
        "command": observation.command.stored_name,
        "indicator": str(observation.turn_signal),
        "resets": str(reset_count),
    }


def make_side_cameras_message(jpegs: Iterable[bytes]) -> dict[str, str]:
    """A protocol extension, sent only to a model that takes the side cameras as input."""
    return {name: base64.b64encode(jpeg).decode() for name, jpeg in zip(CAMERAS[1:], jpegs, strict=True)}


def parse_number(value: Any) -> float | None:
    """Return the finite number that `value` represents in any locale, or None."""
    return parse_localized_number(str(value))


def parse_simulated_time(message: dict[str, Any]) -> float | None:
    """Return the `sim_time` in seconds of a client that waits for each reply, or None if it uses the wall clock.

    The SelfOracle fork has a field of the same name, but it runs in real time, as Unity does.
    """
    if any(key in message for key in _SELF_ORACLE_TELEMETRY_KEYS):
        return None
    time_s = parse_number(message.get("sim_time"))
    return time_s if time_s is not None and 0 <= time_s < MAX_SIMULATED_TIME_S else None


def _format_for_any_locale(value: float) -> str:
    """Use no decimal mark: Unity parses "0.125" as 125 in a German locale, and stalls on it in a French one."""
    millionths = round(value * 1e6)
    return f"{millionths}e-6" if millionths else "0"
