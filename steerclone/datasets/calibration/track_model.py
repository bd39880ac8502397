"""How well a camera, and a motion in each window, explain the tracks.

A static point moves along its epipolar line whatever its depth, so walls, furniture and reflections in the floor all
count as evidence. The lines meet at the vanishing point, and their curvature is the distortion. They do not determine
the focal length, because a car's motion is a critical one (Sturm 1997). That comes from the parallax along the lines,
which is never negative and is zero for a distant point. Points that are known to be on the ground add their
whole motion, which determines the horizon best.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from steerclone.core import geometry
from steerclone.core.arrays import BoolArray, FloatArray
from steerclone.core.camera import CameraModel
from steerclone.datasets.calibration.tracking import Tracks

MIN_GROUND_ANGLE_RAD = 0.06  #: below the horizon
PARALLAX_SCALE = 2.0  #: of the loss on the parallax, relative to that on the epipolar distance
POSITIVE_PARALLAX_WEIGHT = 0.1  #: small, because a near point has positive parallax
TRACK_NOISE_PX = 0.5

# The columns of `motions`, which has a row for each window. In the car's axes, they are three angles of rotation, two
# of the direction of travel, and the logarithm of the distance relative to `Tracks.distances`.
_YAW, _PITCH, _ROLL, _AZIMUTH, _ELEVATION, _DISTANCE = range(6)
_MOTION_STDS = np.array([1.0, 0.02, 0.02, 0.02, 0.01, 0.5])
_SLIP_STD_PER_YAW = 0.7  # it is added to the azimuth's standard deviation
_LOGGED_YAW_STD_RAD = 0.003
_LOGGED_YAW_RELATIVE_STD = 0.1
_PARALLAX_STEP = 0.05  # the distance traveled, relative to a point's depth


class WindowMotions(NamedTuple):
    """Each array has the shape (window_count,)."""

    yaw_rad: FloatArray
    pitch_rad: FloatArray
    roll_rad: FloatArray
    azimuth_rad: FloatArray  #: the direction of travel, right of the window's first heading
    elevation_rad: FloatArray
    distance_ratios: FloatArray  #: relative to `Tracks.distances`


class Residuals(NamedTuple):
    """Pixels are those of the tracked frames."""

    epipolar_px: FloatArray  #: (window_count, point_count) distance from the epipolar line
    parallax_px: FloatArray  #: (window_count, point_count) distance along it, beyond the expected position
    yaw_errors: FloatArray  #: (window_count,) from the logged yaw, in standard deviations


@dataclass(frozen=True)
class TrackModel:
    """The measurements, and their residuals and weights for a given camera and motions.

    Attributes:
        tracks: The points.
        is_ground: (window_count, point_count) mask of the points that are expected to be on the ground.
        logged_yaw_rad: (window_count,) yaw from GPS, or NaN.
        downscale: The reduction of the frames that were tracked.
        default_focal_px: That of the camera for which the motions are stored (see `decode_motions`).
    """

    tracks: Tracks
    is_ground: BoolArray
    logged_yaw_rad: FloatArray
    downscale: int
    default_focal_px: float

    def make_initial_motions(self) -> FloatArray:
        """Return motions whose yaw explains the median horizontal shift of the points."""
        shifts_px = np.where(self.tracks.is_valid, (self.tracks.last_px - self.tracks.first_px)[..., 0], np.nan)
        motions = np.zeros((len(shifts_px), len(_MOTION_STDS)))
        motions[:, _YAW] = -np.nanmedian(shifts_px, axis=1) / self.default_focal_px
        return motions

    def decode_motions(self, camera: CameraModel, motions: FloatArray) -> WindowMotions:
        """Return the true angles of `motions`.

        They are stored as the angles that would move the default camera's image as far. Otherwise a longer focal
        length would loosen their priors, and so always fit better.
        """
        horizontal_scale = self.default_focal_px / camera.focal_x_px
        vertical_scale = self.default_focal_px / camera.focal_y_px
        return WindowMotions(
            yaw_rad=horizontal_scale * motions[:, _YAW],
            pitch_rad=vertical_scale * motions[:, _PITCH],
            roll_rad=motions[:, _ROLL],
            # The chord accounts for half of the yaw, and a camera that is ahead of the axle adds more.
            azimuth_rad=horizontal_scale * (motions[:, _YAW] + motions[:, _AZIMUTH]),
            elevation_rad=vertical_scale * (motions[:, _PITCH] / 2 + motions[:, _ELEVATION]),
            distance_ratios=np.exp(motions[:, _DISTANCE]),
        )

    def compute_residuals(self, camera: CameraModel, motions: FloatArray) -> Residuals:
        motion = self.decode_motions(camera, motions)
        mounting = camera.make_rotation()
        rotation = geometry.make_rotation(motion.yaw_rad, motion.pitch_rad, motion.roll_rad)
        last_to_first = mounting.T @ rotation @ mounting
        travel = (geometry.make_rotation(motion.azimuth_rad, motion.elevation_rad)[:, :, 2] @ mounting)[:, None]

        # Where a point would be in the last frame if it were on the ground or else infinitely distant, and if it were
        # a little nearer than that
        rays = camera.compute_rays(self.tracks.first_px)
        distances = np.nan_to_num(self.tracks.distances) * motion.distance_ratios
        rays = rays - (self.is_ground * distances[:, None] * (rays @ mounting[1]))[..., None] * travel
        expected_px = camera.project_rays(rays @ last_to_first)
        nearer_px = camera.project_rays((rays - _PARALLAX_STEP * travel) @ last_to_first)

        line_x, line_y = np.moveaxis(nearer_px - expected_px, -1, 0)
        error_x, error_y = np.moveaxis(self.tracks.last_px - expected_px, -1, 0) / self.downscale
        line_length = np.hypot(line_x, line_y) + 1e-9
        yaw_stds_rad = _LOGGED_YAW_STD_RAD + _LOGGED_YAW_RELATIVE_STD * abs(self.logged_yaw_rad)
        return Residuals(
            epipolar_px=(line_x * error_y - line_y * error_x) / line_length,
            parallax_px=(line_x * error_x + line_y * error_y) / line_length,
            yaw_errors=np.nan_to_num((motion.yaw_rad - self.logged_yaw_rad) / yaw_stds_rad),
        )

    def compute_weights(self, camera: CameraModel, residuals: Residuals, loss_scale_px: float) -> FloatArray:
        """Return the weights of `np.column_stack(residuals)` that turn least squares into the Cauchy loss."""
        epipolar_px, parallax_px, yaw_errors = residuals
        epipolar_weights = self.tracks.is_valid / (1 + (epipolar_px / loss_scale_px) ** 2) / TRACK_NOISE_PX**2
        parallax_weights = epipolar_weights / (1 + (parallax_px / (PARALLAX_SCALE * loss_scale_px)) ** 2)
        may_be_distant = self.tracks.first_px[..., 1] < camera.horizon_row + 2 * self.downscale
        distant_weights = may_be_distant * np.where(parallax_px > 0, POSITIVE_PARALLAX_WEIGHT, 1.0)
        parallax_weights *= np.where(self.is_ground, 1.0, distant_weights)
        return np.column_stack([epipolar_weights, parallax_weights, 1 / (1 + yaw_errors**2 / 4)])


def compute_motion_stds(motions: FloatArray) -> FloatArray:
    """Return the standard deviation of the prior on each element of `motions`."""
    stds = np.tile(_MOTION_STDS, (len(motions), 1))
    stds[:, _AZIMUTH] += _SLIP_STD_PER_YAW * np.abs(motions[:, _YAW])
    return stds


def find_ground_points(tracks: Tracks, camera: CameraModel) -> BoolArray:
    """Return a mask of the points below the horizon, in the windows whose distance is known."""
    rays = camera.compute_rays(tracks.first_px) @ camera.make_rotation().T
    is_low = rays[..., 1] > MIN_GROUND_ANGLE_RAD * np.linalg.norm(rays, axis=-1)
    return is_low & tracks.is_valid & ~np.isnan(tracks.distances[:, None])
