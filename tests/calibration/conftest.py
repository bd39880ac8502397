"""Fixtures for the calibration tests."""

import numpy as np
import platformdirs
import pytest
from calibration_helpers import CAMERA, VEHICLE, render_drive, write_footage

from steerclone.core import geometry
from steerclone.core.hood import draw_hood
from steerclone.datasets.calibration import estimation, ground_tracking, tracking
from steerclone.datasets.calibration.result import Calibration, CalibrationSource


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda name: tmp_path / "cache")
    return tmp_path / "cache"


@pytest.fixture(autouse=True)
def limit_window_counts(monkeypatch):
    """The time of a calibration is proportional to these."""
    monkeypatch.setattr(tracking, "MAX_WINDOW_COUNT", 33)
    monkeypatch.setattr(ground_tracking, "MAX_PAIR_COUNT", 26)


@pytest.fixture(scope="session")
def drive():
    return render_drive(CAMERA)


@pytest.fixture(scope="session")
def footage(drive, tmp_path_factory):
    return write_footage(tmp_path_factory.mktemp("drive"), *drive)


@pytest.fixture
def black_footage(tmp_path):
    return write_footage(tmp_path, np.zeros((12, *CAMERA.frame_shape), np.uint8))


@pytest.fixture
def unity_footage(tmp_path):
    frame = np.full(geometry.FRAME_SHAPE, 120, np.uint8)
    draw_hood(frame)
    return write_footage(tmp_path, [frame] * 3, has_unity_layout=True)


@pytest.fixture
def estimator_calls(monkeypatch):
    calls = []

    def estimate_calibration(footage, known):
        calls.append(known)
        speed_mps = footage.time_s / 3
        return Calibration(source=CalibrationSource.MOTION, camera=CAMERA, vehicle=VEHICLE, speed_mps=speed_mps)

    monkeypatch.setattr(estimation, "estimate_calibration", estimate_calibration)
    return calls
