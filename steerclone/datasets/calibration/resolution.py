"""Selects a recording's calibration: a camera file, Unity's preset, or a measurement."""

import logging
from dataclasses import replace
from pathlib import Path

from steerclone.core.camera import UNITY_CAMERA
from steerclone.datasets.calibration.camera_file import KnownValues, is_metric_key, read_camera_file
from steerclone.datasets.calibration.footage import Footage
from steerclone.datasets.calibration.result import Calibration
from steerclone.datasets.calibration.storage import load_or_estimate
from steerclone.datasets.calibration.unity_preset import override_preset, resembles_unity_rig, shows_unity_hood

logger = logging.getLogger(__name__)


def resolve_calibration(footage: Footage, camera_file: Path | None) -> Calibration:
    """Return the calibration of `footage`. Raises UserError if `camera_file` is invalid."""
    known = read_camera_file(camera_file, footage.frame_shape) if camera_file else KnownValues()
    calibration = _select_calibration(footage, known)
    if known.is_height_assumed and calibration.camera:
        return replace(calibration, camera=replace(calibration.camera, is_height_assumed=True))
    metric_keys = list(filter(is_metric_key, known.vehicle))
    if metric_keys and calibration.camera and calibration.camera.is_height_assumed:
        logger.warning(
            f"{camera_file} gives {', '.join(metric_keys)} but not height_m, so its meters are those of a camera that "
            f"is {calibration.camera.height_m} m high. Add the true height_m."
        )
    return calibration


def _select_calibration(footage: Footage, known: KnownValues) -> Calibration:
    if known.is_unity:
        return override_preset(known)
    if known.describes_camera or not footage.has_unity_layout or footage.frame_shape != UNITY_CAMERA.frame_shape:
        return load_or_estimate(footage, known)

    # Any footage can be resized to Unity's frames and given its kind of log, so those two are not sufficient.
    if footage.is_simulated or footage.has_unity_image_names or shows_unity_hood(footage):
        return override_preset(known)
    measured = load_or_estimate(footage, known)
    if not measured.camera:
        return replace(override_preset(known), confidence=measured.confidence, problem=measured.problem)
    if not known.camera and resembles_unity_rig(measured, known):
        return override_preset(known)
    return measured
