"""Units and signs, and the constants of Udacity's simulator, which the built-in one shares.

Code that handles a recording takes that recording's `CameraModel` and `VehicleProfile` instead of these constants.

Right is positive everywhere: steering, curvature, yaw and lateral offsets. On the ground, x points east and
z north, and a heading turns clockwise from north. The axes of a car or a camera are right, down and forward.
"""

import math

import numpy as np

from steerclone.core.arrays import FloatArray

MPS_PER_MPH = 0.44704
CONTROL_STEP_S = 1 / 30  # the duration of one environment step

# The car. Steering of -1 to 1 turns the front wheels by up to 25 degrees.
MAX_STEERING_ANGLE_DEG = 25.0
WHEELBASE_M = 2.8
HALF_WIDTH_M = 1.0
HALF_LENGTH_M = 2.2
CENTER_AHEAD_M = 1.0  # from the reference point of `BicycleModel`, which has no lateral slip
TURN_LAG_S_PER_MPS = 0.011  # the time constant of the steering response grows with speed
TOP_SPEED_MPS = 30 * MPS_PER_MPH
FULL_THROTTLE_MPS2 = 5.7
DRAG_PER_S = 0.11
FULL_BRAKE_MPS2 = 160.0  # nominal; the tires limit deceleration to GRIP_MPS2
GRIP_MPS2 = 8.0
REVERSE_MPS2 = 1.7
REVERSE_THRESHOLD_MPS = 5 * MPS_PER_MPH  # at or below this speed, negative throttle reverses

# The cameras: three, parallel, in a row across the car.
FRAME_HEIGHT = 160
FRAME_WIDTH = 320
FRAME_SHAPE = (FRAME_HEIGHT, FRAME_WIDTH, 3)
FOCAL_PX = 138.6
HORIZON_ROW = 61
HOOD_ROW = 136  # the first row that shows the car's hood
CAMERAS = ("center", "left", "right")
CAMERA_RIGHT_M = np.array([0.0, -0.806, 0.825])
CAMERA_HEIGHT_M = 1.25
CAMERA_AHEAD_M = 2.0  # from the reference point, so the cameras move toward the inside of a curve

# Axis indices
_RIGHT = 0
_DOWN = 1
_FORWARD = 2


def compute_curvature[Scalars: (float, FloatArray)](steering: Scalars) -> Scalars:
    """Return the steady-state path curvature, in 1/m, for `steering` from -1 to 1."""
    return np.tan(steering * math.radians(MAX_STEERING_ANGLE_DEG)) / WHEELBASE_M


def compute_steering[Scalars: (float, FloatArray)](curvature_per_m: Scalars) -> Scalars:
    """The inverse of `compute_curvature`, clipped to the range -1 to 1."""
    return np.clip(np.arctan(curvature_per_m * WHEELBASE_M) / math.radians(MAX_STEERING_ANGLE_DEG), -1.0, 1.0)


def compute_pursuit_curvature[Scalars: (float, FloatArray)](right_m: Scalars, ahead_m: Scalars) -> Scalars:
    """Return the curvature, in 1/m, of the arc that passes through a point in the vehicle frame (pure pursuit)."""
    return 2 * right_m / np.maximum(right_m**2 + ahead_m**2, 1e-6)


def compute_pursuit_steering[Scalars: (float, FloatArray)](right_m: Scalars, ahead_m: Scalars) -> Scalars:
    """Return the steering whose arc passes through a point in the vehicle frame (pure pursuit)."""
    return compute_steering(compute_pursuit_curvature(right_m, ahead_m))


def transform_to_vehicle_frame[Scalars: (float, FloatArray)](
    heading_rad: Scalars, east_m: Scalars, north_m: Scalars
) -> tuple[Scalars, Scalars]:
    """Return a displacement on the ground as (right_m, ahead_m) for a car with `heading_rad`."""
    sin = np.sin(heading_rad)
    cos = np.cos(heading_rad)
    return east_m * cos - north_m * sin, east_m * sin + north_m * cos


def wrap_angle[Scalars: (float, FloatArray)](angle_rad: Scalars) -> Scalars:
    """Return the equivalent angle in [-pi, pi)."""
    return (angle_rad + math.pi) % math.tau - math.pi


def make_rotation(
    yaw_rad: float | FloatArray, pitch_rad: float | FloatArray = 0.0, roll_rad: float | FloatArray = 0.0
) -> FloatArray:
    """Return (..., 3, 3) rotations from a body's axes to its parent's. Positive is right, down and clockwise."""
    return (
        _make_plane_rotation(yaw_rad, _FORWARD, _RIGHT)
        @ _make_plane_rotation(pitch_rad, _FORWARD, _DOWN)
        @ _make_plane_rotation(roll_rad, _RIGHT, _DOWN)
    )


def _make_plane_rotation(angle_rad: float | FloatArray, from_axis: int, to_axis: int) -> FloatArray:
    """Return (..., 3, 3) matrices that rotate `from_axis` toward `to_axis`."""
    sin = np.sin(angle_rad)
    cos = np.cos(angle_rad)
    fixed_axis = 3 - from_axis - to_axis
    matrix = np.zeros((*np.shape(sin), 3, 3))
    matrix[..., fixed_axis, fixed_axis] = 1
    matrix[..., from_axis, from_axis] = cos
    matrix[..., to_axis, to_axis] = cos
    matrix[..., to_axis, from_axis] = sin
    matrix[..., from_axis, to_axis] = -sin
    return matrix
