"""The stages of self-calibration: occlusion, tracks, camera, speed and steering, with a check after each."""

from dataclasses import replace

import numpy as np

from steerclone.core import geometry
from steerclone.core.arrays import FloatArray
from steerclone.core.camera import CameraModel
from steerclone.core.vehicle_profile import VehicleProfile
from steerclone.datasets.calibration.bundle_adjustment import CameraFit, fit_camera
from steerclone.datasets.calibration.camera_file import KnownValues
from steerclone.datasets.calibration.checks import MIN_GROUND_CORRELATION, MIN_WINDOW_COUNT, Checks, FailedCheckError
from steerclone.datasets.calibration.footage import Footage
from steerclone.datasets.calibration.ground_speed import GroundSpeed, is_upside_down, measure_ground_speed
from steerclone.datasets.calibration.ground_tracking import track_ground
from steerclone.datasets.calibration.occlusion import Occlusion, detect_occlusion
from steerclone.datasets.calibration.result import Calibration, CalibrationSource
from steerclone.datasets.calibration.steering_response import (
    SteeringFit,
    fit_steering_response,
    integrate_windows,
    predict_yaw_rates,
)
from steerclone.datasets.calibration.tracking import Window, make_tracking_mask, track_features
from steerclone.datasets.calibration.vehicle_size import estimate_camera_ahead_m, estimate_width_m

OCCLUSION_FRAME_COUNT = 120
MIN_GROUND_WINDOW_COUNT = 5  #: for the ground to refine the camera
MAX_REFINEMENT_COUNT = 4
CLOCK_OFFSETS_S = np.arange(-100, 101) / 10
CONVERGED_HORIZON_SHIFT = 0.01  #: of the frame's height


def estimate_calibration(footage: Footage, known: KnownValues) -> Calibration:
    """Measure whatever `known` does not give. A failed check is reported in the result, and is not an error."""
    estimator = _Estimator(footage, known)
    problem = None
    try:
        estimator.run_stages()
    except FailedCheckError as error:
        problem = str(error)
    return Calibration(
        source=CalibrationSource.FILE if known.camera or known.vehicle else CalibrationSource.MOTION,
        camera=estimator.camera,
        vehicle=estimator.vehicle,
        speed_mps=estimator.measured_speed_mps,
        confidence=estimator.checks.confidence,
        problem=problem,
    )


class _Estimator:
    """Sets each public attribute as soon as it is known, so that a later check that fails does not lose it."""

    def __init__(self, footage: Footage, known: KnownValues) -> None:
        self._footage = footage
        self._known = known
        self._rough_speed = footage.filled_speed_mps if footage.has_speed else np.ones(len(footage.time_s))
        self.checks = Checks()
        self.camera: CameraModel | None = None
        self.vehicle: VehicleProfile | None = None
        self.measured_speed_mps: FloatArray | None = None

    def run_stages(self) -> None:
        """Raises FailedCheckError."""
        footage = self._footage
        occlusion = self._find_occlusion()
        windows = track_features(footage, occlusion)
        fit = self._fit_camera(windows)
        camera = self._complete_camera(fit.camera, occlusion)
        if self._known.describes_camera:
            self.camera = camera
            self.vehicle = self._build_known_vehicle(camera.height_m)

        if footage.has_speed and not camera.is_height_assumed:
            ground = GroundSpeed(footage.filled_speed_mps / camera.height_m, correlation=1.0, height_m=camera.height_m)
        else:
            rough_fit = fit_steering_response(footage, fit.samples, self._rough_speed, {})
            ground = self._measure_ground_speed(camera, rough_fit)
            self._confirm_camera(camera, rough_fit)  # before the next check, which a featureless floor fails
            ground = self._resolve_ground_speed(ground, camera, rough_fit)

        has_visible_ground = ground.correlation >= MIN_GROUND_CORRELATION
        for _ in range(MAX_REFINEMENT_COUNT if has_visible_ground else 0):
            horizon_row = fit.camera.horizon_row
            fit, ground = self._refine_on_ground(fit, ground, windows, occlusion)
            if abs(fit.camera.horizon_row - horizon_row) < CONVERGED_HORIZON_SHIFT * fit.camera.height:
                break
        self.checks.record_focal_error(fit)
        self.camera = self._complete_camera(fit.camera, occlusion, ground.height_m)

        height_m = self.camera.height_m
        speed_mps = footage.filled_speed_mps if footage.has_speed else ground.speed_per_s * height_m
        self.vehicle = self._fit_vehicle(fit, speed_mps, height_m)
        self.measured_speed_mps = None if footage.has_speed else speed_mps

    def _find_occlusion(self) -> Occlusion:
        """Return the occlusion in pixels of the tracked frames."""
        self.checks.require_frame_size(self._footage.frame_shape)
        frames = self._footage.read_sample_frames(OCCLUSION_FRAME_COUNT)
        if not len(frames):
            self.checks.fail_check("no image could be read")
        known = self._known.camera
        given = {name: round(known[name] / self._footage.downscale) for name in Occlusion._fields if name in known}
        return detect_occlusion(frames)._replace(**given)

    def _fit_camera(self, windows: list[Window]) -> CameraFit:
        if self._known.describes_camera:  # it is trusted even if the images cannot be tracked
            return fit_camera(self._footage, windows, self._known.camera)
        self.checks.require_windows(len(windows))
        self.checks.require_forward_motion(windows)
        fit = fit_camera(self._footage, windows, self._known.camera)
        self.checks.require_accurate_fit(fit)
        self.checks.require_fixed_mounting(self._footage, windows, fit.camera)
        return fit

    def _complete_camera(
        self, camera: CameraModel, occlusion: Occlusion, measured_height_m: float | None = None
    ) -> CameraModel:
        """Add the hood, the margins and the height, which the tracks do not give."""
        known = self._known.camera
        width, height = self._footage.working_size
        height_m = known.get("height_m", measured_height_m)
        camera = replace(
            camera,
            hood_row=round(known.get("hood_row", occlusion.hood_row * camera.height / height)),
            left_margin_px=round(known.get("left_margin_px", occlusion.left_margin_px * camera.width / width)),
            right_margin_px=round(known.get("right_margin_px", occlusion.right_margin_px * camera.width / width)),
            height_m=height_m or geometry.CAMERA_HEIGHT_M,
            is_height_assumed=not height_m,
        )
        self.checks.require_visible_ground(camera)
        return camera

    def _measure_ground_speed(self, camera: CameraModel, rough_fit: SteeringFit) -> GroundSpeed:
        footage = self._footage
        yaw_rates = predict_yaw_rates(footage, rough_fit.vehicle, self._rough_speed)
        ground = measure_ground_speed(footage, camera, yaw_rates)
        if not self._known.describes_camera and is_upside_down(footage, camera, yaw_rates, ground):
            self.checks.fail_check("the ground moves above the horizon, so the frames are upside down")
        return ground

    def _confirm_camera(self, camera: CameraModel, rough_fit: SteeringFit) -> None:
        """Accept `camera` if the steering explains its yaw. A camera that is upside down inverts the gain."""
        if rough_fit.explains_yaw and rough_fit.vehicle.steering_gain_per_m > 0:
            self.camera = camera

    def _resolve_ground_speed(self, ground: GroundSpeed, camera: CameraModel, rough_fit: SteeringFit) -> GroundSpeed:
        """Return `ground` if its correlation is sufficient, or else the speed that a known steering gain implies."""
        known_gain_per_m = self._known.vehicle.get("steering_gain_per_m")
        needs_speed = ground.correlation < MIN_GROUND_CORRELATION and not self._footage.has_speed
        if needs_speed and known_gain_per_m and rough_fit.explains_yaw:
            # The yaw rate is the speed times the curvature, so a known gain gives the mean speed with no ground.
            speed_per_s = rough_fit.vehicle.steering_gain_per_m / known_gain_per_m / camera.height_m
            return GroundSpeed(speed_per_s * self._rough_speed, correlation=0.0)
        self.checks.require_moving_ground(ground.correlation)
        return ground

    def _refine_on_ground(
        self, fit: CameraFit, ground: GroundSpeed, windows: list[Window], occlusion: Occlusion
    ) -> tuple[CameraFit, GroundSpeed]:
        """Fit the camera again with tracks of the ground. If too few are confirmed, `fit` and `ground` are returned."""
        footage = self._footage
        camera = self._complete_camera(fit.camera, occlusion)
        rough_vehicle = fit_steering_response(footage, fit.samples, ground.speed_per_s, {}).vehicle
        yaw_rates = predict_yaw_rates(footage, rough_vehicle, ground.speed_per_s)
        mask = make_tracking_mask(footage, occlusion)
        ground_windows = track_ground(footage, camera, mask, ground.speed_per_s, yaw_rates)
        refined_fit = fit_camera(footage, [*windows, *ground_windows], self._known.camera, camera)
        if np.isfinite(refined_fit.distance_ratios).sum() < MIN_GROUND_WINDOW_COUNT:
            return fit, ground
        return refined_fit, ground.rescale_speed(float(np.nanmedian(refined_fit.distance_ratios)))

    def _fit_vehicle(self, fit: CameraFit, speed_mps: FloatArray, height_m: float) -> VehicleProfile:
        known = self._known.vehicle
        window_count = len(fit.samples.yaw_rad)
        response = fit_steering_response(self._footage, fit.samples, speed_mps, known)
        vehicle = self._build_known_vehicle(height_m)
        if not vehicle:
            self.checks.require_windows(window_count)
            clock_offset_s = None if response.explains_yaw else self._find_clock_offset_s(fit, speed_mps)
            self.checks.require_steering_response(response.explained_fraction, clock_offset_s)
        if not vehicle or (window_count >= MIN_WINDOW_COUNT and response.explains_yaw):
            vehicle = response.vehicle
        distances_m = integrate_windows(self._footage, fit.samples, speed_mps)
        size = {
            "width_m": estimate_width_m(height_m),
            "camera_ahead_m": estimate_camera_ahead_m(fit, distances_m, height_m),
        }
        return replace(vehicle, **size | known)

    def _find_clock_offset_s(self, fit: CameraFit, speed_mps: FloatArray) -> float | None:
        fits = [
            fit_steering_response(
                self._footage, fit.samples, speed_mps, {"steering_lag_s": lag_s, "understeer_s2_per_m2": 0.0}
            )
            for lag_s in CLOCK_OFFSETS_S.tolist()
        ]
        best = max(fits, key=lambda response: response.explained_fraction)
        return best.vehicle.steering_lag_s if best.explains_yaw else None

    def _build_known_vehicle(self, height_m: float) -> VehicleProfile | None:
        """Return the vehicle that the camera file alone describes, or None if it has no gain."""
        if "steering_gain_per_m" not in self._known.vehicle:
            return None
        return VehicleProfile(**{"width_m": estimate_width_m(height_m), "camera_ahead_m": 0.0} | self._known.vehicle)
