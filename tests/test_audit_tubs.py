"""The audit and the repaired copy, for cameras and vehicles other than Unity's."""

import io
import json
import re
from base64 import b64decode
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import pytest
from helpers import write_recording

from steerclone import load_recording
from steerclone.core.camera import CameraModel
from steerclone.core.geometry import make_rotation
from steerclone.core.images import encode_jpeg
from steerclone.core.vehicle_profile import VehicleProfile
from steerclone.datasets.audit.horizon import HorizonStrip
from steerclone.datasets.audit.issues import AuditIssue, IssueType, is_visible
from steerclone.datasets.audit.repair import write_repaired_copy
from steerclone.datasets.audit.result import AuditResult, audit_recording
from steerclone.datasets.calibration.result import Calibration, CalibrationSource
from steerclone.reporting.audit_report import write_audit_report
from steerclone.utils.errors import UserError

STEP_S = 0.05
CAMERA = CameraModel(
    width=96,
    height=72,
    focal_x_px=55,
    focal_y_px=60,
    principal_column=47.5,
    principal_row=35.5,
    distortion=-0.2,
    pitch_rad=0.2,
    height_m=0.12,
    hood_row=72,
)
VEHICLE = VehicleProfile(
    steering_gain_per_m=-0.9, steering_trim=0.1, steering_lag_s=0.2, width_m=0.2, camera_ahead_m=0.1
)
NO_CALIBRATION = Calibration(source=CalibrationSource.MOTION, problem="the images have too few features")


def make_texture(seed, shape):
    noise = np.random.default_rng(seed).integers(0, 256, (shape[0] // 8, shape[1] // 8, 3), np.uint8)
    return cv2.resize(noise, shape[::-1], interpolation=cv2.INTER_CUBIC)


def write_tub(directory, frames, *, steering=0.25, throttle=0.5, version=2):
    image_directory = directory / "images" if version == 2 else directory
    image_directory.mkdir(parents=True)
    records = []
    for index, frame in enumerate(frames):
        (image_directory / f"{index}_cam.jpg").write_bytes(encode_jpeg(frame))
        record = {
            "_index": index,
            "_timestamp_ms": round(1000 * STEP_S * index),
            "cam/image_array": f"{index}_cam.jpg",
            "imu/gyro": [index, 0.5],
            "user/angle": float(np.broadcast_to(steering, len(frames))[index]),
            "user/throttle": float(np.broadcast_to(throttle, len(frames))[index]),
        }
        records.append(json.dumps(record) + "\n")
    if version == 2:
        (directory / "catalog_0.catalog").write_text("".join(records))
    else:
        for index, text in enumerate(records):
            (directory / f"record_{index}.json").write_text(text)
    return directory


def load_tub(directory, calibration=NO_CALIBRATION):
    recording = load_recording(directory)
    recording.calibration = calibration
    return recording


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def render_forward_motion(row_count, seed=0):
    """The lower half of the frame moves down by one pixel in each row."""
    sky = make_texture(seed, (32, 80)) // 4 + 150
    ground = make_texture(seed + 1, (row_count + 64, 80)) // 2
    return [np.vstack([sky[:30], ground[row_count - row :][:30]]) for row in range(row_count)]


def render_panorama(heading_rad):
    panorama = make_texture(0, (96, 400))
    rays = CAMERA.compute_rays(np.dstack(np.meshgrid(np.arange(CAMERA.width), np.arange(CAMERA.height))))
    frames = []
    for heading in heading_rad:
        x, y, z = np.moveaxis(rays @ (make_rotation(heading) @ CAMERA.make_rotation()).T, -1, 0)
        points_px = np.dstack([np.arctan2(x, z), y / np.hypot(x, z)]) * 400 / (2 * np.pi) + (200, 48)
        frames.append(cv2.remap(panorama, points_px.astype(np.float32), None, cv2.INTER_LINEAR, None, cv2.BORDER_WRAP))
    return frames


@pytest.fixture(scope="module")
def steering_tub(tmp_path_factory):
    """A small car with a lag, a trim and a negative gain, which drives at 1 m/s."""
    time_s = STEP_S * np.arange(500)
    steering = 0.5 * np.sin(2.3 * time_s) + 0.3 * np.sin(5.1 * time_s)
    applied_steering = np.interp(time_s + STEP_S / 2 - VEHICLE.steering_lag_s, time_s, steering)
    yaw_rad = STEP_S * VEHICLE.compute_curvature(applied_steering)
    frames = render_panorama(np.cumsum(yaw_rad) - yaw_rad)
    return write_tub(tmp_path_factory.mktemp("audit") / "tub", frames, steering=steering)


def load_calibrated_tub(directory, speed_mps=None):
    speed_mps = np.ones(500) if speed_mps is None else speed_mps
    calibration = Calibration(source=CalibrationSource.MOTION, camera=CAMERA, vehicle=VEHICLE, speed_mps=speed_mps)
    return load_tub(directory, calibration)


@pytest.fixture
def small_tub(tmp_path, request):
    frames = [make_texture(seed, (24, 32)) for seed in range(8)]
    return write_tub(tmp_path / "tub", frames, version=getattr(request, "param", 2))


def make_repair_result(recording):
    issues = [AuditIssue(IssueType.INVERTED_STEERING, np.array([0])), AuditIssue(IssueType.STUCK, np.array([1]))]
    return AuditResult(recording, issues, [])


def test_lag_trim_and_negative_gain_of_the_vehicle_are_not_flagged(steering_tub):
    result = audit_recording(load_calibrated_tub(steering_tub))
    assert result.issues == []
    assert not any("steering" in message for message in result.skipped_checks)


@pytest.mark.parametrize(("issue_type", "lag_rows"), [(IssueType.INVERTED_STEERING, 0), (IssueType.STEERING_LAG, 6)])
def test_steering_fault_is_found_through_a_distorted_lens(steering_tub, issue_type, lag_rows):
    recording = load_calibrated_tub(steering_tub)
    steering = recording.get_column("steering")
    recording.table.loc[200:319, "steering"] = (np.roll(steering, lag_rows) if lag_rows else -steering)[200:320]
    (issue,) = audit_recording(recording).issues
    assert (issue.type, issue.lag_rows) == (issue_type, lag_rows)
    assert issue.rows[[0, -1]] == pytest.approx([200, 319], abs=lag_rows + 3)


def test_excluded_rows_are_not_flagged(steering_tub):
    recording = load_calibrated_tub(steering_tub)
    recording.table.loc[200:319, "steering"] *= -1
    recording.table.loc[190:329, "excluded"] = True
    assert audit_recording(recording).issues == []


def test_measured_reversing_is_not_reported_as_inverted_steering(steering_tub):
    speed_mps = np.ones(500)
    speed_mps[200:320] = -1
    recording = load_calibrated_tub(steering_tub, speed_mps)
    recording.table.loc[196:315, "steering"] = 2 * VEHICLE.steering_trim - recording.table["steering"]
    (issue,) = audit_recording(recording).issues
    assert (issue.type, issue.rows.tolist()) == (IssueType.REVERSING, list(range(200, 320)))


def test_horizon_strip_is_inside_the_margins():
    camera = replace(CAMERA, left_margin_px=25, right_margin_px=10)
    assert is_visible(camera, HorizonStrip.from_camera(camera).points_px)
    assert HorizonStrip.from_camera(replace(CAMERA, pitch_rad=0.9)) is None


def test_ceiling_is_flagged_even_as_the_majority_and_a_second_track_is_not(tmp_path):
    rng = np.random.default_rng(0)
    ceiling = make_texture(9, (80, 80)) // 8 + np.uint8([200, 60, 60])
    carried_frames = [ceiling[top : top + 60] for top in rng.integers(0, 20, 500)]
    second_track = [255 - frame for frame in render_forward_motion(100, seed=5)]
    result = audit_recording(load_tub(write_tub(tmp_path, render_forward_motion(330) + carried_frames + second_track)))
    (issue,) = [issue for issue in result.issues if issue.type == IssueType.NO_TRACK]
    assert issue.rows[[0, -1]] == pytest.approx([330, 829], abs=10)
    assert "The steering was not checked, because the images have too few features." in result.skipped_checks


@pytest.mark.parametrize(("throttle", "expected_types"), [(0.5, ["stuck"]), (-0.5, ["stuck"]), (0.0, [])])
def test_stationary_car_is_stuck_only_with_throttle(tmp_path, throttle, expected_types):
    frames = render_forward_motion(160)
    noise = np.random.default_rng(0).integers(0, 3, (60, *frames[0].shape), np.uint8)
    frames[80:80] = list(frames[80] + noise)
    result = audit_recording(load_tub(write_tub(tmp_path, frames, throttle=throttle)))
    assert [issue.type for issue in result.issues] == expected_types
    for issue in result.issues:
        assert issue.rows[[0, -1]] == pytest.approx([80, 139], abs=5)


def test_briefly_held_frame_is_not_a_duplicate_but_a_frozen_camera_is(tmp_path):
    frames = render_forward_motion(60)
    frames[11] = frames[10]
    frames[30:40] = [frames[29]] * 10
    (issue,) = audit_recording(load_tub(write_tub(tmp_path, frames))).issues
    assert (issue.type, issue.rows.tolist()) == (IssueType.DUPLICATE_FRAMES, list(range(30, 40)))


@pytest.mark.parametrize("small_tub", [1, 2], indirect=True)
def test_repaired_tub_has_the_repairs_and_the_camera_file(small_tub, tmp_path):
    (small_tub / "camera.toml").write_text("# measured\n")
    source_files = read_files(small_tub)
    recording = load_tub(small_tub)
    recording.table.loc[5, "excluded"] = True
    assert write_repaired_copy(make_repair_result(recording), tmp_path / "clean") == 6
    copy = load_recording(tmp_path / "clean")
    assert copy.get_column("line").tolist() == [0, 2, 3, 4, 6, 7]
    assert copy.get_column("steering").tolist() == [-0.25, *[0.25] * 5]
    assert not copy.skipped_rows
    assert (tmp_path / "clean" / "camera.toml").read_text() == "# measured\n"
    assert any((tmp_path / "clean").glob("*.catalog")) == any(small_tub.glob("*.catalog"))
    assert read_files(small_tub) == source_files


def test_repaired_tub_keeps_other_fields_and_has_a_consistent_manifest(small_tub, tmp_path):
    records = read_json_lines(small_tub / "catalog_0.catalog")
    records[3] |= {"user/mode": "local", "note": "café"}
    records[4]["cam/depth"] = "4_depth.png"
    (small_tub / "images" / "4_depth.png").write_bytes(b"depth")
    lines = [json.dumps(record, ensure_ascii=False) for record in records]
    lines[6] = '{"truncated'
    (small_tub / "catalog_0.catalog").write_text("\r\n".join(lines), encoding="utf-8")
    header = [["cam/image_array"], ["image_array"], {"driver": "A"}, {"created_at": 1.5}]
    catalogs = {"paths": ["catalog_0.catalog"], "current_index": 8, "max_len": 5, "deleted_indexes": [7]}
    (small_tub / "manifest.json").write_text("\n".join(map(json.dumps, [*header, catalogs])))

    output_directory = tmp_path / "clean"
    write_repaired_copy(make_repair_result(load_tub(small_tub)), output_directory)
    names = ["catalog_0.catalog", "catalog_1.catalog"]
    expected_catalogs = catalogs | {"paths": names, "deleted_indexes": [1, 6, 7]}
    assert read_json_lines(output_directory / "manifest.json") == [*header, expected_catalogs]
    records[0]["user/angle"] = -0.25
    records[6] = {"__empty__": True, "_index": 6}
    assert [record for name in names for record in read_json_lines(output_directory / name)] == records
    for name in names:
        (line_index,) = read_json_lines(output_directory / f"{name}_manifest")
        assert line_index["line_lengths"] == list(map(len, (output_directory / name).read_bytes().splitlines(True)))
    assert (output_directory / "images" / "4_depth.png").read_bytes() == b"depth"


@pytest.mark.parametrize(
    ("source_indices", "expected_indices", "expected_deleted"),
    [([0, 3, 4, 5], [0, 4, 5], [1, 2, 3]), ([0, 1, 2, 2, 3], [0, 2, 3, 4], [1])],
)
def test_repaired_tub_has_each_index_at_its_position(
    small_tub, tmp_path, source_indices, expected_indices, expected_deleted
):
    lines = (small_tub / "catalog_0.catalog").read_text().splitlines(True)
    (small_tub / "catalog_0.catalog").write_text("".join(lines[index] for index in source_indices))
    write_repaired_copy(make_repair_result(load_tub(small_tub)), tmp_path / "clean")
    records = read_json_lines(tmp_path / "clean" / "catalog_0.catalog")
    assert [record["_index"] for record in records] == list(range(len(records)))
    assert read_json_lines(tmp_path / "clean" / "manifest.json")[-1]["deleted_indexes"] == expected_deleted
    assert load_recording(tmp_path / "clean").get_column("line").tolist() == expected_indices


def test_repaired_log_omits_excluded_rows(tmp_path):
    recording = load_recording(write_recording(tmp_path / "log", [(row / 10, 0.2, 0, 20) for row in range(4)]))
    recording.table.loc[1:2, "excluded"] = True
    write_repaired_copy(AuditResult(recording, [], []), tmp_path / "clean")
    assert load_recording(tmp_path / "clean").get_column("steering").tolist() == [0, 0.3]


def test_no_copy_is_written_if_no_row_remains(small_tub, tmp_path):
    result = AuditResult(load_tub(small_tub), [AuditIssue(IssueType.NO_TRACK, np.arange(8))], [])
    with pytest.raises(UserError, match="every record of tub is suspect or excluded"):
        write_repaired_copy(result, tmp_path / "clean")
    assert list(tmp_path.iterdir()) == [small_tub]


@pytest.mark.parametrize(("frame_shape", "expected_size"), [((24, 32), (320, 240)), ((400, 1280), (640, 200))])
def test_report_resizes_frames_and_states_the_calibration(tmp_path, frame_shape, expected_size):
    recording = load_tub(write_tub(tmp_path / "tub", [make_texture(seed, frame_shape) for seed in range(2)]))
    write_audit_report(tmp_path / "audit.html", AuditResult(recording, [AuditIssue(IssueType.STUCK, np.arange(2))], []))
    page = (tmp_path / "audit.html").read_text()
    assert PIL.Image.open(io.BytesIO(b64decode(re.search(r'jpeg;base64,([^"]+)', page)[1]))).size == expected_size
    assert 'id="calibration"' in page


def test_repaired_copy_of_an_imported_log_has_the_same_units_path_and_orientation(tmp_path):
    source_directory = tmp_path / "source"
    source_directory.mkdir()
    lines = ["image,time_ms,steering,speed (km/h),east,north"]
    for row in range(60):
        (source_directory / f"{row}.jpg").write_bytes(encode_jpeg(make_texture(row, (24, 32))))
        angle_rad = row / 50
        lines.append(f"{row}.jpg,{100 * row},-45,36,{50 - 50 * np.cos(angle_rad)},{50 * np.sin(angle_rad)}")
    (source_directory / "drive.csv").write_text("\n".join(lines))
    (source_directory / "recording.toml").write_text(
        'steering_unit = "degrees"\nfull_lock = 90\npositive_steering = "left"\nflip = "vertical"\n'
        'columns.east = "east"\ncolumns.north = "north"\n'
    )
    original = load_recording(source_directory)
    original.table.loc[20:29, "excluded"] = True
    assert write_repaired_copy(AuditResult(original, [], []), tmp_path / "clean") == 50

    copy = load_recording(tmp_path / "clean")
    expected_table = original.table[~original.table["excluded"]]
    assert copy.get_column("steering").tolist() == [0.5] * 50
    for name, tolerance in (("time_s", 1e-9), ("speed", 1e-9), ("path_heading_rad", 0.02), ("path_x_m", 0.1)):
        assert copy.get_column(name) == pytest.approx(expected_table[name].to_numpy(), abs=tolerance)
    assert Path(copy.image_paths[0][0]).read_bytes() == Path(original.image_paths[0][0]).read_bytes()
    assert Path(copy.image_paths[0][0]).is_relative_to(tmp_path / "clean")
