"""The checks between the stages of calibration, and the confidence that they give."""

from collections.abc import Sequence

import numpy as np

from steerclone.core.camera import CameraModel
from steerclone.datasets.calibration.bundle_adjustment import CameraFit, fit_camera
from steerclone.datasets.calibration.camera_file import get_camera_values
from steerclone.datasets.calibration.footage import Footage
from steerclone.datasets.calibration.result import MIN_CONFIDENCE
from steerclone.datasets.calibration.steering_response import MIN_EXPLAINED_FRACTION
from steerclone.datasets.calibration.tracking import Window

MIN_FRAME_SIDE_PX = 40
MIN_WINDOW_COUNT = 30
MAX_CONTRACTING_FRACTION = 0.7  #: of the windows. The scene expands as a car drives toward it.
MIN_INLIER_FRACTION = 0.5
MIN_FOCAL_WIDTHS = 0.2  #: a fisheye of 180 degrees has 0.32
MAX_ASPECT_RATIO = 3.0  #: of a pixel's longer side to its shorter one
MAX_FOCAL_ERROR = 0.1  #: the relative standard error, at which the confidence is MIN_CONFIDENCE
MIN_GROUND_CORRELATION = 0.03

# Fractions of the frame's height
MAX_HORIZON_ERROR = 0.025  #: the standard error
MAX_HORIZON_CHANGE = 0.05  #: from the first third of the recording to the last, unless they are less certain
MIN_GROUND_FRACTION = 0.1  #: between the horizon and the hood

_MAX_THIRD_WINDOW_COUNT = 40
_HORIZON_CHANGE_ERROR_COUNT = 2.0  # standard errors


class FailedCheckError(Exception):
    """The message is a clause for `Calibration.problem`."""


class Checks:
    """Each `require_` method raises FailedCheckError if its check fails.

    Attributes:
        confidence: The score of the weakest check so far.
    """

    def __init__(self) -> None:
        self.confidence = 1.0

    def require_frame_size(self, frame_shape: tuple[int, ...]) -> None:
        height, width = frame_shape[:2]
        if min(height, width) < MIN_FRAME_SIDE_PX:
            self.fail_check(
                f"frames of {width}x{height} are too small to track (the minimum side is {MIN_FRAME_SIDE_PX})"
            )

    def require_windows(self, window_count: int) -> None:
        self._record_margin(
            window_count / MIN_WINDOW_COUNT,
            f"moving features could be tracked in only {window_count} parts of the recording, of the "
            f"{MIN_WINDOW_COUNT} that are needed (it may be too short, stationary, dark, blurred, fragmented or out "
            "of order)",
        )

    def require_forward_motion(self, windows: Sequence[Window]) -> None:
        first_stds_px, last_stds_px = np.transpose([window.points_px[..., 1].std(axis=1) for window in windows])
        contracting_fraction = np.mean(last_stds_px < first_stds_px)
        if contracting_fraction > MAX_CONTRACTING_FRACTION:
            self.fail_check(
                f"the scene recedes in {contracting_fraction:.0%} of the recording (does the camera face backward, "
                "or does the car drive in reverse?)"
            )

    def require_accurate_fit(self, fit: CameraFit) -> None:
        camera = fit.camera
        inlier_fraction = float(fit.inlier_fractions.mean())
        self._record_margin(
            (1 - MIN_INLIER_FRACTION) / (1.001 - inlier_fraction),
            f"only {inlier_fraction:.0%} of the tracked points fit a camera that is fixed to a moving car",
        )
        self._record_margin(
            MAX_HORIZON_ERROR * camera.height / max(fit.errors["horizon_row"], 1e-6),
            f"the horizon is uncertain by {fit.errors['horizon_row']:.0f} rows",
        )
        min_focal_px, max_focal_px = sorted([camera.focal_x_px, camera.focal_y_px])
        if camera.focal_x_px < MIN_FOCAL_WIDTHS * camera.width or max_focal_px > MAX_ASPECT_RATIO * min_focal_px:
            self.fail_check(
                f"the motion fits no real lens, with focal_x_px={camera.focal_x_px:.0f} and "
                f"focal_y_px={camera.focal_y_px:.0f} (are the frames rotated by 90 degrees?)"
            )

    def require_fixed_mounting(self, footage: Footage, windows: Sequence[Window], camera: CameraModel) -> None:
        """Fit only the vanishing point of `camera` to the first third of `windows`, and to the last."""
        lens_values = get_camera_values(camera)
        del lens_values["vanishing_column"], lens_values["horizon_row"]
        count = len(windows) // 3
        stride = count // _MAX_THIRD_WINDOW_COUNT + 1
        first_fit, last_fit = (
            fit_camera(footage, third[::stride], lens_values, camera) for third in (windows[:count], windows[-count:])
        )
        first_row = first_fit.camera.horizon_row
        last_row = last_fit.camera.horizon_row
        error_px = _HORIZON_CHANGE_ERROR_COUNT * float(
            np.hypot(first_fit.errors["horizon_row"], last_fit.errors["horizon_row"])
        )
        self._record_margin(
            max(MAX_HORIZON_CHANGE * camera.height, error_px) / max(abs(last_row - first_row), 1e-6),
            f"the horizon moves from pixel row {first_row:.0f} in the first third of the recording to {last_row:.0f} "
            "in the last (if the camera was remounted, exclude the shorter part with `preprocess.py DATA --edit`)",
        )

    def require_visible_ground(self, camera: CameraModel) -> None:
        if camera.hood_row - camera.horizon_row <= MIN_GROUND_FRACTION * camera.height:
            self.fail_check(
                f"the horizon, at row {camera.horizon_row:.0f}, leaves no ground in view above row {camera.hood_row}"
            )

    def require_moving_ground(self, correlation: float) -> None:
        self._record_margin(
            correlation / MIN_GROUND_CORRELATION,
            "no ground moves below the horizon (the floor may be featureless, or video compression may have removed "
            "its texture)",
        )

    def require_steering_response(self, explained_fraction: float, clock_offset_s: float | None = None) -> None:
        """`clock_offset_s` is a lag, beyond that of any car, at which the steering would explain the turning."""
        problem = f"the logged steering explains only {max(explained_fraction, 0):.0%} of the turning in the images"
        if clock_offset_s:
            direction = "earlier" if clock_offset_s > 0 else "later"
            problem += f" (the log's clock seems {abs(clock_offset_s):.1f} s {direction}; a video has video_offset_s)"
        self._record_margin(explained_fraction / MIN_EXPLAINED_FRACTION, problem)

    def record_focal_error(self, fit: CameraFit) -> None:
        """Lower the confidence, but never fail: the horizon and the sign of the steering are usable in any case."""
        relative_error = max(fit.errors["focal_x_px"] / fit.camera.focal_x_px, 1e-6)
        self.confidence = min(self.confidence, MIN_CONFIDENCE * max(MAX_FOCAL_ERROR / relative_error, 1.0))

    def fail_check(self, problem: str) -> None:
        self._record_margin(0.0, problem)

    def _record_margin(self, margin: float, problem: str) -> None:
        """Record a check whose measured value is `margin` times as good as its limit."""
        self.confidence = float(np.clip(MIN_CONFIDENCE * np.nan_to_num(margin), 0, self.confidence))
        if self.confidence < MIN_CONFIDENCE:
            raise FailedCheckError(problem)
