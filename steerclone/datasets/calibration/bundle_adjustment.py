"""Fits one camera, and the motion in each window, to the tracks. `track_model` defines the error that is minimized."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from steerclone.core import geometry
from steerclone.core.arrays import FloatArray
from steerclone.core.camera import CameraModel
from steerclone.datasets.calibration.camera_parameters import (
    ASPECT_RATIO_INDEX,
    PARAMETER_NAMES,
    CameraParameterization,
)
from steerclone.datasets.calibration.footage import Footage
from steerclone.datasets.calibration.steering_response import YawSamples
from steerclone.datasets.calibration.track_model import TrackModel, compute_motion_stds, find_ground_points
from steerclone.datasets.calibration.tracking import Tracks, Window

#: The Cauchy loss's scale at each iteration, in pixels of the tracked frames. It starts wide, to converge from afar.
LOSS_SCALES_PX = (4, 4, 3, 2, 2, 1.5, 1, 1, 0.7, 0.7, 0.5, 0.5, 0.4, 0.4, 0.3, 0.3, 0.3, 0.3)
REFINING_LOSS_SCALES_PX = (4, 3, 2, 1.5, 1, 0.7, 0.5, 0.4, 0.3, 0.3, 0.3)
#: In standard errors. Only pitching and rolling show the pixels' shape, so on a flat track they count as square.
MIN_ASPECT_RATIO_SIGNIFICANCE = 2.5
INLIER_ERROR_PX = 0.6
MIN_GROUND_POINT_COUNT = 8
DESIGN_EFFECT = 10.0  #: the errors of different windows are correlated, so this many count as one against the priors

_DERIVATIVE_STEP = 1e-5


@dataclass(frozen=True)
class CameraFit:
    camera: CameraModel  #: without a hood or margins
    samples: YawSamples
    azimuth_rad: FloatArray  #: (window_count,) the direction of travel, right of the window's first heading
    inlier_fractions: FloatArray  #: (window_count,)
    distance_ratios: FloatArray  #: (window_count,) relative to `Tracks.distances`; NaN unless the ground confirms it
    errors: dict[str, float]  #: the standard error of each of PARAMETER_NAMES


def fit_camera(
    footage: Footage,
    windows: Sequence[Window],
    fixed_values: Mapping[str, float],
    initial_camera: CameraModel | None = None,
) -> CameraFit:
    """Return the camera and the motions that explain the tracks best.

    Args:
        footage: The footage that was tracked. Its logged heading, if it has one, constrains the yaw.
        windows: With none, the result is the default camera with `fixed_values`.
        fixed_values: Parameters that are known, by name.
        initial_camera: The camera to refine, for which the windows' distances were measured. Its pixels' aspect ratio
            is kept, because ground that curves as the car pitches would bias it.
    """
    tracks = Tracks.from_windows(footage, windows)
    if initial_camera:
        aspect_ratio = initial_camera.focal_y_px / initial_camera.focal_x_px
        parameterization = CameraParameterization(footage.frame_shape, fixed_values, aspect_ratio)
        parameters = parameterization.encode_camera(initial_camera)
        is_ground = find_ground_points(tracks, initial_camera)
    else:
        parameterization = CameraParameterization(footage.frame_shape, fixed_values)
        parameters = np.zeros(len(PARAMETER_NAMES))
        is_ground = np.zeros_like(tracks.is_valid)
    logged_yaw_rad = _compute_logged_yaw(footage, tracks)
    model = TrackModel(tracks, is_ground, logged_yaw_rad, footage.downscale, parameterization.default_focal_px)

    solver = _Solver(model, parameterization, parameters, model.make_initial_motions())
    for loss_scale_px in REFINING_LOSS_SCALES_PX if initial_camera else LOSS_SCALES_PX:
        errors = solver.run_iteration(loss_scale_px)
    parameters = solver.parameters
    if abs(parameters[ASPECT_RATIO_INDEX]) < MIN_ASPECT_RATIO_SIGNIFICANCE * errors[ASPECT_RATIO_INDEX]:
        parameters[ASPECT_RATIO_INDEX] = 0
    values = parameterization.decode_values(parameters)
    upper_values = parameterization.decode_values(parameters + errors)
    value_errors = {name: upper_values[name] - values[name] for name in PARAMETER_NAMES}
    return _summarize_fit(model, parameterization.decode_camera(parameters), solver.motions, value_errors)


def _compute_logged_yaw(footage: Footage, tracks: Tracks) -> FloatArray:
    if footage.heading_rad is None:
        return np.full(len(tracks.first_rows), np.nan)
    return geometry.wrap_angle(footage.heading_rad[tracks.last_rows] - footage.heading_rad[tracks.first_rows])


def _summarize_fit(model: TrackModel, camera: CameraModel, motions: FloatArray, errors: dict[str, float]) -> CameraFit:
    tracks = model.tracks
    motion = model.decode_motions(camera, motions)
    epipolar_px, parallax_px, _ = model.compute_residuals(camera, motions)
    is_inlier = (np.abs(epipolar_px) < INLIER_ERROR_PX) & (parallax_px > -INLIER_ERROR_PX) & tracks.is_valid
    ground_counts = (is_inlier & model.is_ground & (parallax_px < INLIER_ERROR_PX)).sum(axis=1)
    return CameraFit(
        camera,
        YawSamples(tracks.first_rows, tracks.last_rows, motion.yaw_rad),
        motion.azimuth_rad,
        inlier_fractions=is_inlier.sum(axis=1) / tracks.is_valid.sum(axis=1),
        distance_ratios=np.where(ground_counts >= MIN_GROUND_POINT_COUNT, motion.distance_ratios, np.nan),
        errors=errors,
    )


@dataclass
class _Solver:
    """Gauss-Newton, with Gaussian priors at zero on the camera's parameters and on each window's motion."""

    model: TrackModel
    parameterization: CameraParameterization
    parameters: FloatArray
    motions: FloatArray

    def run_iteration(self, loss_scale_px: float) -> FloatArray:
        """Update the parameters and the motions, and return the standard errors of the parameters."""
        hessians, gradients = self._build_normal_equations(loss_scale_px)
        camera = slice(len(self.parameters))
        motion = slice(len(self.parameters), None)

        # A motion affects only its own window, so it is eliminated there (the Schur complement).
        stds = compute_motion_stds(self.motions)
        motion_inverses = np.linalg.inv(hessians[:, motion, motion] + np.eye(stds.shape[1]) / stds[:, None] ** 2)
        motion_gradients = gradients[:, motion] + (self.motions / stds**2)[..., None]
        couplings = hessians[:, camera, motion] @ motion_inverses
        window_hessians = (hessians[:, camera, camera] - couplings @ hessians[:, motion, camera]) / DESIGN_EFFECT
        window_gradients = (gradients[:, camera] - couplings @ motion_gradients)[..., 0] / DESIGN_EFFECT

        inverse = np.linalg.inv(window_hessians.sum(axis=0) + np.eye(len(self.parameters)))
        step = -inverse @ (window_gradients.sum(axis=0) + self.parameters)
        step /= max(1.0, np.abs(step).max())  # the linearization holds only nearby
        self.parameters += step
        self.motions -= (motion_inverses @ (motion_gradients + hessians[:, motion, camera] @ step[:, None]))[..., 0]

        # Windows that disagree with each other widen the covariance (a cluster-robust estimate).
        covariance = inverse + inverse @ window_gradients.T @ window_gradients @ inverse
        return np.sqrt(covariance.diagonal())

    def _build_normal_equations(self, loss_scale_px: float) -> tuple[FloatArray, FloatArray]:
        """Return each window's JᵀWJ and JᵀWr. The columns of J are the camera's parameters and then the motion's."""
        model = self.model
        camera = self.parameterization.decode_camera(self.parameters)
        residuals = model.compute_residuals(camera, self.motions)
        weights = model.compute_weights(camera, residuals, loss_scale_px)

        residual_vectors = np.column_stack(residuals)

        def compute_derivative(parameters: FloatArray, motions: FloatArray) -> FloatArray:
            shifted_residuals = model.compute_residuals(self.parameterization.decode_camera(parameters), motions)
            return (np.column_stack(shifted_residuals) - residual_vectors) / _DERIVATIVE_STEP

        camera_steps = _DERIVATIVE_STEP * np.eye(len(self.parameters))
        motion_steps = _DERIVATIVE_STEP * np.eye(self.motions.shape[1])
        derivatives = [
            np.zeros_like(residual_vectors) if is_fixed else compute_derivative(self.parameters + step, self.motions)
            for step, is_fixed in zip(camera_steps, self.parameterization.is_fixed, strict=True)
        ]
        derivatives += [compute_derivative(self.parameters, self.motions + step) for step in motion_steps]
        transposed_jacobians = np.stack(derivatives, axis=1)
        weighted_jacobians = transposed_jacobians * weights[:, None]
        return weighted_jacobians @ transposed_jacobians.mT, weighted_jacobians @ residual_vectors[..., None]
