"""What the commands say about a real car's recording, and which paths are equivalent."""

import json
import re
import sys
from dataclasses import replace

import numpy as np
import platformdirs
import pytest
from test_importers import write_lines, write_video
from test_tubs import write_tub

import steerclone as sc
from steerclone.core.camera import UNITY_CAMERA
from steerclone.core.env_geometry import UNITY_GEOMETRY, EnvGeometry
from steerclone.core.vehicle_profile import UNITY_VEHICLE
from steerclone.datasets.calibration.result import Calibration, CalibrationSource
from steerclone.datasets.discovery import find_log
from steerclone.datasets.editing import add_exclusion
from steerclone.datasets.statistics import compute_data_summary, format_data_summary, list_data_warnings
from steerclone.evaluation.formatting import format_position, format_route
from steerclone.scripts import preprocess, video
from steerclone.utils.errors import UserError


@pytest.fixture(autouse=True)
def skip_calibration(tmp_path_factory, monkeypatch):
    cache_directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda _: cache_directory)
    calibration = Calibration(source=CalibrationSource.MOTION, problem="it is skipped")
    monkeypatch.setattr("steerclone.datasets.recording.resolve_calibration", lambda *_: calibration)


def write_logged_video(directory, *option_lines):
    write_lines(directory / "drive.csv", "time,steering", *(f"{row / 10},{row / 20}" for row in range(11)))
    write_video(directory / "drive.mp4", range(0, 1050, 50))
    if option_lines:
        write_lines(directory / "recording.toml", "format = 1", 'video = "drive.mp4"', *option_lines)
    return directory


def run_main(script, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["script.py", *map(str, arguments)])
    script.main()


@pytest.mark.parametrize("gain_per_m", [0.1, -0.1])
def test_negative_steering_gain_is_a_separate_warning(gain_per_m, tmp_path):
    recording = sc.load_recording(write_logged_video(tmp_path, 'positive_steering = "left"'))
    vehicle = replace(UNITY_VEHICLE, steering_gain_per_m=gain_per_m)
    recording.calibration = Calibration(
        source=CalibrationSource.MOTION, camera=UNITY_CAMERA.resize(64, 32), vehicle=vehicle
    )
    text = format_data_summary(compute_data_summary([recording]))
    match = re.search(r'^Warning: .*positive_steering = "right" in .*recording\.toml.* flip', text, re.MULTILINE)
    assert bool(match) == (gain_per_m < 0)


@pytest.mark.parametrize(("full_lock", "expected_count"), [(4, 0), (10, 1)])
def test_steering_far_below_full_lock_is_a_warning(full_lock, expected_count, tmp_path):
    recording = sc.load_recording(write_logged_video(tmp_path, f"full_lock = {full_lock}"))
    text = "\n".join(list_data_warnings(compute_data_summary([recording])))
    assert text.count(f"is 0.5, only {0.5 / full_lock:.1%} of full_lock={full_lock}.") == expected_count


def test_every_file_of_a_tub_resolves_to_its_marker(tmp_path):
    write_tub(tmp_path)
    (tmp_path / "catalog_1.catalog_manifest").write_text("{}")
    add_exclusion(sc.load_recording(tmp_path), range(2, 5))
    for name in ("manifest.json", "catalog_0.catalog", "catalog_1.catalog", "catalog_1.catalog_manifest"):
        recording = sc.load_recording(tmp_path / name)
        assert (recording.log_path.name, recording.excluded_row_count) == ("manifest.json", 3)


def test_a_record_resolves_to_the_marker_of_a_version_1_tub(tmp_path):
    record_path = write_lines(tmp_path / "record_7.json", "{}")
    with pytest.raises(UserError, match="incomplete tub"):
        find_log(record_path)
    marker_path = write_lines(tmp_path / "meta.json", "{}")
    assert find_log(record_path) == marker_path


def test_excluded_rows_are_counted_and_are_not_driving_time(tmp_path, monkeypatch, capsys):
    tub = write_tub(tmp_path / "tub", 60)
    json_path = tmp_path / "summary.json"
    run_main(preprocess, monkeypatch, tub, "--json", json_path)
    assert "too little data: 3 s of driving." in capsys.readouterr().out
    assert "excluded_rows" not in json.loads(json_path.read_text())

    add_exclusion(sc.load_recording(tub), range(20))
    run_main(preprocess, monkeypatch, tub, "--json", json_path)
    output = capsys.readouterr().out
    assert "including 20 excluded rows" in output
    assert "too little data: 2 s of driving that is not excluded." in output
    assert json.loads(json_path.read_text())["excluded_rows"] == 20


def test_unusable_timestamps_have_a_note_with_the_assumed_rate(tmp_path):
    write_tub(tmp_path, 5)
    assert sc.load_recording(tmp_path).notes == []
    catalog_path = tmp_path / "catalog_0.catalog"
    records = [json.loads(line) for line in catalog_path.read_text().splitlines()]
    write_lines(catalog_path, *(json.dumps(record | {"_timestamp_ms": 2 * record["_index"]}) for record in records))
    recording = sc.load_recording(tmp_path)
    (note,) = recording.notes
    assert re.search("is 2 ms.*assume 15 Hz", note)
    assert np.allclose(recording.row_durations_s, 1 / 15)


def test_a_video_and_a_csv_with_different_names_are_named_in_the_error(tmp_path):
    video_path = (write_logged_video(tmp_path) / "drive.mp4").rename(tmp_path / "GOPR0001.MP4")
    with pytest.raises(UserError, match=r"'GOPR0001\.MP4' and 'drive\.csv'.* pass .*GOPR0001\.MP4"):
        find_log(tmp_path)
    assert len(sc.load_recording(video_path).table) > 10
    assert video.is_recording(video_path)


def test_a_small_car_has_decimals():
    camera = replace(UNITY_CAMERA.resize(160, 120), height_m=0.125, is_height_assumed=False)
    geometry = EnvGeometry(camera=camera, vehicle=replace(UNITY_VEHICLE, width_m=UNITY_VEHICLE.width_m / 10))
    assert format_route(geometry, 0.01234, 1.26) == "12.3 m at 1.3 mph"
    assert format_position(geometry, 8.26) == "8.3 m"
    assert format_route(UNITY_GEOMETRY, 0.01234, 1.26) == "0.01 km at 1 mph"
    assert format_position(UNITY_GEOMETRY, 8.26, 6) == "     8 m"


@pytest.mark.parametrize(
    ("create_recording", "entry_names", "expected_name"),
    [
        (write_tub, ["images", "catalog_1.catalog"], "car.mp4"),
        (lambda path: write_logged_video(path, "full_lock = 1"), ["drive.mp4", "drive.csv"], "car-steering.mp4"),
        (write_logged_video, ["drive.mp4"], "car-drive-steering.mp4"),
    ],
)
def test_equivalent_paths_give_the_same_video(
    create_recording, entry_names, expected_name, tmp_path, monkeypatch, capsys
):
    directory = create_recording(tmp_path / "car")
    original_paths = sorted(directory.rglob("*"))
    outputs = set()
    for source in (directory, *(directory / name for name in entry_names)):
        run_main(video, monkeypatch, source)
        outputs.add(capsys.readouterr().out)
    (output,) = outputs
    assert output.startswith(f"{tmp_path / expected_name}: ")
    assert sorted(directory.rglob("*")) == original_paths
