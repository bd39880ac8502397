"""The Python side of bridge.c. Its values use TORCS's axes: x east, y north, z up, and left positive."""

import math
import struct
from collections.abc import Sequence
from enum import IntEnum, IntFlag
from typing import NamedTuple

import cv2
import numpy as np

from steerclone.core.arrays import Image
from steerclone.core.geometry import FRAME_HEIGHT, FRAME_WIDTH
from steerclone.utils.errors import UserError
from steerclone.worlds.torcs.process import TorcsProcess

PHYSICS_STEP_S = 0.002

_REQUEST = struct.Struct("2i")
_HEADER = struct.Struct("i2f")
_CONTROLS = struct.Struct("4fi")
_CAR_STATE = struct.Struct("6f2i")
_CAMERA = struct.Struct("3f2i")
_PLACEMENT = struct.Struct("37f")
_TRACK_SAMPLE = np.dtype(
    [(name, np.float32) for name in ("x_m", "y_m", "left_height_m", "right_height_m", "width_m", "friction")]
)
_ZERO_VECTOR = (0.0,) * 6


class _Operation(IntEnum):
    STEP = 0
    RENDER = 1
    SET_POSE = 2


class Collision(IntFlag):
    BARRIER = 0x02
    CAR = 0x04


class Controls(NamedTuple):
    steering: float = 0.0  #: -1 to 1 of the steering lock, left positive
    throttle: float = 0.0  #: 0 to 1, as are the brake and the clutch
    brake: float = 0.0
    clutch: float = 0.0
    gear: int = 0  #: 0 is neutral


class CarState(NamedTuple):
    """The position is that of the center of mass."""

    x_m: float
    y_m: float
    yaw_rad: float  #: counterclockwise from east
    speed_mps: float  #: forward
    to_left_m: float  #: to the road's left edge, negative beyond it
    to_right_m: float
    damage: int  #: TORCS's own points, since the start of the race
    collisions: int  #: the `Collision` flags of the last step


class Placement(NamedTuple):
    station_m: float  #: in TORCS's direction of the track, from 0 to its length
    position_m: tuple[float, float, float]
    roll_rad: float  #: positive raises the left side
    pitch_rad: float  #: positive lowers the nose
    yaw_rad: float
    speed_mps: float


class Bridge:
    """One race, which advances and renders only on request. Car 0 has the camera.

    Every method raises UserError if TORCS has exited.

    Attributes:
        track_samples: A structured array of evenly spaced points on the centerline, with the fields of `TrackSample`.
    """

    def __init__(self, track_name: str, car_count: int) -> None:
        self._process = TorcsProcess(track_name, car_count)
        sample_count, self.steering_lock_rad, self.wheelbase_m = _HEADER.unpack(self._send_request(b"", _HEADER.size))
        self.track_samples = np.frombuffer(
            self._send_request(b"", sample_count * _TRACK_SAMPLE.itemsize), _TRACK_SAMPLE
        )

    @property
    def is_open(self) -> bool:
        return self._process.is_open

    def close(self) -> None:
        self._process.close()

    def step_physics(self, controls: Sequence[Controls], step_count: int) -> list[CarState]:
        """Hold each car's controls for `step_count` steps of PHYSICS_STEP_S, and return each car's state."""
        request = _REQUEST.pack(_Operation.STEP, step_count) + b"".join(_CONTROLS.pack(*item) for item in controls)
        reply = self._send_request(request, len(controls) * _CAR_STATE.size)
        return [CarState(*values) for values in _CAR_STATE.iter_unpack(reply)]

    def render_frame(self, camera_position_m: tuple[float, float, float]) -> Image:
        """Return the RGB frame of a level camera at (ahead, left, up) from the point under the center of mass."""
        request = _REQUEST.pack(_Operation.RENDER, 0) + _CAMERA.pack(*camera_position_m, FRAME_WIDTH, FRAME_HEIGHT)
        pixels = np.frombuffer(self._send_request(request, FRAME_HEIGHT * FRAME_WIDTH * 4), np.uint8)
        return cv2.flip(cv2.cvtColor(pixels.reshape(FRAME_HEIGHT, FRAME_WIDTH, 4), cv2.COLOR_BGRA2RGB), 0)

    def set_car_pose(self, car_index: int, placement: Placement) -> None:
        """Move a car. The renderer shows it there after the next step."""
        station_m, position_m, roll_rad, pitch_rad, yaw_rad, speed_mps = placement
        pose = (*position_m, roll_rad, pitch_rad, yaw_rad)
        climb_mps = -speed_mps * math.tan(pitch_rad)
        world_velocity = (speed_mps * math.cos(yaw_rad), speed_mps * math.sin(yaw_rad), climb_mps, 0, 0, 0)
        local_velocity = (speed_mps, 0, climb_mps, 0, 0, 0)
        motions = (*pose, *world_velocity, *_ZERO_VECTOR, *pose, *local_velocity, *_ZERO_VECTOR)
        self._send_request(_REQUEST.pack(_Operation.SET_POSE, car_index) + _PLACEMENT.pack(station_m, *motions), 0)

    def _send_request(self, request: bytes, reply_size: int) -> bytearray:
        if not self.is_open:
            raise UserError("TORCS has been closed. Call reset to start it again.")
        connection = self._process.connection
        reply = bytearray(reply_size)
        remainder = memoryview(reply)
        try:
            connection.sendall(request)
            while remainder:
                byte_count = connection.recv_into(remainder)
                if not byte_count:
                    raise ConnectionError
                remainder = remainder[byte_count:]
        except ConnectionError, TimeoutError:
            raise self._process.create_failure_error("TORCS stopped responding") from None
        return reply
