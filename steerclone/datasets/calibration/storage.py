"""Caches measured calibrations in the user's cache directory."""

import hashlib
import json
import logging
import shutil
import zipfile
from pathlib import Path

import numpy as np

from steerclone.datasets.cache import get_cache_entry
from steerclone.datasets.calibration import estimation
from steerclone.datasets.calibration.camera_file import KnownValues
from steerclone.datasets.calibration.footage import Footage
from steerclone.datasets.calibration.result import Calibration
from steerclone.utils.fingerprints import compute_fingerprint, find_dependencies

logger = logging.getLogger(__name__)

CACHE_NAME = "calibrations-2"
ARCHIVE_NAME = "calibration.npz"  #: a zip file, whose checksums detect corruption
_KEY_FRAME_COUNT = 16


def load_or_estimate(footage: Footage, known: KnownValues) -> Calibration:
    """Return the result of `estimate_calibration`. A corrupt entry is rebuilt, and an unwritable cache is bypassed."""

    def build_entry(directory: Path) -> None:
        _write_entry(directory, estimation.estimate_calibration(footage, known))

    key = _compute_cache_key(footage, known)
    try:
        entry = get_cache_entry(CACHE_NAME, key, build_entry)
        calibration = _read_entry(entry)
        if not calibration:
            shutil.rmtree(entry)
            calibration = _read_entry(get_cache_entry(CACHE_NAME, key, build_entry))
    except OSError as error:
        logger.info(f"The calibration is not cached: {error.filename}: {error.strerror}.")
        calibration = None
    return calibration or estimation.estimate_calibration(footage, known)


def _write_entry(directory: Path, calibration: Calibration) -> None:
    speed_mps = np.zeros(0) if calibration.speed_mps is None else calibration.speed_mps
    np.savez(directory / ARCHIVE_NAME, json=json.dumps(calibration.to_json()), speed_mps=speed_mps)


def _read_entry(directory: Path) -> Calibration | None:
    """Return None if the entry is corrupt."""
    try:
        with (directory / ARCHIVE_NAME).open("rb") as file, np.load(file) as archive:
            speed_mps = archive["speed_mps"]
            return Calibration.from_json(json.loads(archive["json"].item()), speed_mps if len(speed_mps) else None)
    except OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile:
        return None


def _compute_cache_key(footage: Footage, known: KnownValues) -> tuple[object, ...]:
    """Cover the code, the signals, which rows have an image, and _KEY_FRAME_COUNT evenly spaced frames.

    The key survives a move of the recording. An edit of any other frame does not change it.
    """
    arrays = (
        footage.time_s,
        footage.episodes,
        np.array([bool(path) for path in footage.image_paths]),
        footage.steering,
        footage.speed_mps,
        np.zeros(0) if footage.heading_rad is None else footage.heading_rad,
        footage.read_sample_frames(_KEY_FRAME_COUNT),
    )
    digest = hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()
    return compute_fingerprint(find_dependencies(Path(estimation.__file__))), digest, footage.frame_shape, known
