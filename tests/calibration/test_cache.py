"""The cache of calibration results."""

from dataclasses import replace

import numpy as np
import pytest
from calibration_helpers import CAMERA, VEHICLE, remove_side_images, write_camera_file
from helpers import write_recording

from steerclone.core.images import encode_jpeg, read_image
from steerclone.datasets.calibration import storage
from steerclone.datasets.calibration.resolution import resolve_calibration
from steerclone.datasets.recording import load_recording

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def test_the_cache_hits_until_the_steering_a_frame_or_the_camera_file_changes(black_footage, estimator_calls, tmp_path):
    for _ in range(2):
        calibration = resolve_calibration(black_footage, None)
        assert (calibration.camera, calibration.vehicle, len(estimator_calls)) == (CAMERA, VEHICLE, 1)
        assert np.array_equal(calibration.speed_mps, black_footage.time_s / 3)
    resolve_calibration(replace(black_footage, steering=black_footage.steering + 0.1), None)
    resolve_calibration(black_footage, write_camera_file(tmp_path, "height_m = 0.2"))
    (tmp_path / "0.jpg").write_bytes(encode_jpeg(read_image(tmp_path / "0.jpg") + 50))
    resolve_calibration(black_footage, None)
    assert len(estimator_calls) == 4


@pytest.mark.parametrize(
    "corrupt", [lambda data: b"", lambda data: data[:-50], lambda data: data[:900] + b"garbage" + data[907:], None]
)
def test_a_corrupt_cache_entry_is_rebuilt_once(black_footage, estimator_calls, cache_directory, corrupt):
    expected = resolve_calibration(black_footage, None)
    (path,) = cache_directory.rglob(storage.ARCHIVE_NAME)
    if corrupt:
        path.write_bytes(corrupt(path.read_bytes()))
    else:
        path.unlink()
    assert [resolve_calibration(black_footage, None) for _ in range(2)] == [expected, expected]
    assert len(estimator_calls) == 2


def test_an_unwritable_cache_is_bypassed(black_footage, estimator_calls, cache_directory):
    cache_directory.touch()
    assert resolve_calibration(black_footage, None).camera == CAMERA


def test_calibration_is_the_same_after_corrupt_images_are_skipped(tmp_path, estimator_calls):
    directory = remove_side_images(write_recording(tmp_path / "data", [(0, 0.2, 0, 20)] * 8))
    max(directory.glob("IMG/*")).write_bytes(b"not an image")
    expected = load_recording(directory).calibration
    recording = load_recording(directory)
    recording.skip_image(7, 0, "it is corrupt")
    assert (recording.calibration, len(estimator_calls)) == (expected, 1)
