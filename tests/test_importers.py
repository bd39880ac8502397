"""Logs of other projects: their conventions, their options, and the path from GPS."""

import math
import re
import shutil

import av
import numpy as np
import PIL.Image
import platformdirs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steerclone.cli.outputs import validate_output
from steerclone.core.camera import UNITY_CAMERA
from steerclone.core.geometry import MPS_PER_MPH, wrap_angle
from steerclone.core.images import read_image
from steerclone.core.vehicle_profile import UNITY_VEHICLE
from steerclone.datasets.calibration.result import Calibration, CalibrationSource
from steerclone.datasets.discovery import find_log, find_logs
from steerclone.datasets.importers.options import read_options
from steerclone.datasets.measured_path import MotionLog, compute_measured_path
from steerclone.datasets.readers import read_rows
from steerclone.datasets.recording import load_recording
from steerclone.utils.errors import UserError

EARTH_RADIUS_M = 6.371e6
RADIUS_M = 100.0  # of the right-hand circle that the logs drive
SPEED_MPS = 10.0
STEERING = [0.0, 0.25, -0.5, 0.125]


@pytest.fixture(autouse=True)
def cache_directory(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda _: directory)
    return directory


def write_images(directory, names, width=32, height=16):
    """Each image is white in its top left quarter."""
    frame = np.zeros((height, width, 3), np.uint8)
    frame[: height // 2, : width // 2] = 255
    paths = [directory / name for name in names]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
    PIL.Image.fromarray(frame).save(paths[0])
    for path in paths[1:]:
        shutil.copyfile(paths[0], path)


def find_white_corner(path):
    frame = read_image(path)
    corners = {"top left": frame[1, 1], "top right": frame[1, -2]}
    corners |= {"bottom left": frame[-2, 1], "bottom right": frame[-2, -2]}
    return max(corners, key=lambda name: corners[name].sum())


def write_lines(path, *lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n")
    return path


def compute_circle(time_s):
    """Return the heading, and the position as north + east * 1j."""
    heading_rad = SPEED_MPS * time_s / RADIUS_M
    return heading_rad, RADIUS_M * (np.sin(heading_rad) + 1j * (1 - np.cos(heading_rad)))


def format_thunderhill(steering):
    """The clock runs five times too fast, as in the real logs."""
    lines = ["path,heading,longitude,latitude,vel0,vel1,vel2,steering,throttle,brake"]
    for row, value in enumerate(steering):
        heading_rad, position_m = compute_circle(0.2 * row)
        latitude = 0.69 + position_m.real / EARTH_RADIUS_M
        longitude = -2.135 + position_m.imag / EARTH_RADIUS_M / math.cos(0.69)
        velocity = f"{SPEED_MPS * math.sin(heading_rad):.6f},{SPEED_MPS * math.cos(heading_rad):.6f},0"
        name = f"IMG/15395510-{1489359352755164 + 40_000 * row}.jpeg"
        lines.append(f"{name},0,{longitude:.8f},{latitude:.8f},{velocity},{-9.2 * value:.6f},-2e17,0")
    return lines


def format_udacity(steering):
    lines = ["index,timestamp,width,height,frame_id,filename,angle,torque,speed,lat,long,alt"]
    for row, value in enumerate(steering):
        for offset, camera in enumerate(("left", "center", "right")):
            time_ns = 1479512770308802490 + 50_000_000 * row + offset
            image = f"{camera}_camera,{camera}/{time_ns}.jpg"
            lines.append(f"2016-11-18 23:46:10,{time_ns},640,480,{image},{-8.2 * value:.6f},0.1,4.4704,0.0,0.0,0.0")
    return lines


def format_sullychen(steering):
    return [f"{row}.jpg {540 * value:.6f}" for row, value in enumerate(steering)]


def format_csv(steering):
    return ["file,t_ms,steering", *(f"a{row}.png,{50 * row},{value:.6f}" for row, value in enumerate(steering))]


FORMATTERS = {
    "output.txt": format_thunderhill,
    "interpolated.csv": format_udacity,
    "data.txt": format_sullychen,
    "log.csv": format_csv,
}


def write_log(directory, name, lines, *, has_images=True):
    if has_images:
        write_images(directory, re.findall(r"[\w/-]+\.(?:jpe?g|png)", "\n".join(lines)))
    if name == "log.csv":
        write_lines(directory / "recording.toml", "format = 1")
    return write_lines(directory / name, *lines)


def write_video(path, times_ms, rotation_deg=0, codec="libx264"):
    """The bottom half of frame N has the gray level 10 * N, and its top left quarter is white."""
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, rate=1000, width=64, height=32)
        if rotation_deg:
            stream.set_display_rotation(rotation_deg)
        for index, time_ms in enumerate(times_ms):
            pixels = np.zeros((32, 64, 3), np.uint8)
            pixels[:16, :32] = 255
            pixels[16:] = 10 * index
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = time_ms
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def apply_suggestion(path, options_path):
    """Write the lines that the error for `path` shows, and return its message."""
    with pytest.raises(UserError) as error:
        load_recording(path)
    previous_lines = options_path.read_text().splitlines() if options_path.exists() else []
    write_lines(options_path, *re.findall("`(.+?)`", str(error.value)), *previous_lines)
    return str(error.value)


@pytest.mark.parametrize(
    ("name", "step_s"), [("output.txt", 0.04), ("interpolated.csv", 0.05), ("data.txt", 1 / 30), ("log.csv", 0.05)]
)
def test_each_format_is_discovered_and_normalized(tmp_path, name, step_s):
    write_log(tmp_path / "drive", name, FORMATTERS[name](STEERING))
    recording = load_recording(tmp_path)
    assert recording.get_column("steering") == pytest.approx(STEERING)
    assert np.diff(recording.get_column("time_s")) == pytest.approx(step_s, abs=1e-5)
    assert recording.get_image_mask().tolist() == [[True, False, False]] * 4
    assert (recording.name, recording.skipped_rows) == ("drive", [])
    assert "positive_steering=" in recording.notes[0]


def test_udacity_survives_rounded_timestamps_and_has_no_path_without_a_fix(tmp_path):
    lines = [re.sub(r",\d{19},", ",1.47951E+18,", line) for line in format_udacity(STEERING)]
    recording = load_recording(write_log(tmp_path, "interpolated.csv", lines))
    assert np.diff(recording.get_column("time_s")) == pytest.approx(0.05, abs=1e-5)
    assert recording.get_column("speed") == pytest.approx(10)
    assert all("center" in center for center, _, _ in recording.image_paths)
    assert not recording.has_measured_path


def test_sullychen_2018_has_milliseconds_and_a_data_directory(tmp_path):
    write_images(tmp_path / "data", ["0.jpg", "1.jpg"])
    write_lines(tmp_path / "data.txt", "0.jpg 54.0,2018-07-01 17:09:44:972", "1.jpg -27.0,2018-07-01 17:09:45:22")
    recording = load_recording(tmp_path)
    assert recording.get_column("steering") == pytest.approx([0.1, -0.05])
    assert np.diff(recording.get_column("time_s")) == pytest.approx(0.05, abs=1e-5)


def test_thunderhill_is_flipped_and_follows_its_gps_on_a_corrected_clock(tmp_path):
    lines = format_thunderhill([-7e20] + [0.0] * 79)
    write_log(tmp_path, "output.txt", lines)
    write_lines(tmp_path / "outputNew.csv", *lines)
    recording = load_recording(tmp_path)
    assert [row.line_number for row in recording.skipped_rows] == [2]
    assert find_white_corner(recording.image_paths[0][0]) == "bottom left"
    assert recording.row_durations_s == pytest.approx(0.2, rel=0.01)
    assert recording.get_column("speed") == pytest.approx(SPEED_MPS / MPS_PER_MPH, rel=0.001)
    assert recording.table["throttle"].isna().all()

    recording.calibration = Calibration(source=CalibrationSource.FILE, camera=UNITY_CAMERA, vehicle=UNITY_VEHICLE)
    (trajectory,) = recording.trajectories  # the steering is zero, so the curve is from the GPS
    assert trajectory.compute_mean_curvature(np.array([50.0])) == pytest.approx(1 / RADIUS_M, rel=0.01)
    assert trajectory.x_m[-1] == pytest.approx(compute_circle(0.2 * 79)[1].imag, abs=1)


def resave_with_semicolons(lines):
    return [re.sub(r"(?<=\d)\.(?=\d)", ",", re.sub("[ ,]", ";", line)) for line in lines]


RESAVES = {
    "quoted": lambda lines: [re.sub("[^,]+", r'"\g<0>"', line) for line in lines],
    "tabs": lambda lines: [line.replace(",", "\t") for line in lines],
    "semicolons": lambda lines: resave_with_semicolons([line.replace("-18 ", "-18T") for line in lines]),
    "reversed columns": lambda lines: [",".join(line.split(",")[::-1]) for line in lines],
    "reversed rows": lambda lines: [lines[0], *lines[:0:-1]],
    "index column": lambda lines: [f"{row or ''},{line}" for row, line in enumerate(lines)],
    "scientific": lambda lines: [re.sub(r"\d+\.\d{6}\b", lambda x: f"{float(x[0]):.9E}", line) for line in lines],
    "concatenated": lambda lines: [*lines, "", *lines],
}


@pytest.mark.parametrize("name", FORMATTERS)
@settings(max_examples=25)
@given(
    steering=st.lists(st.floats(-1, 1), min_size=3, max_size=8),
    resave=st.sampled_from(sorted(RESAVES)),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_resaved_logs_give_the_same_steering(tmp_path, name, steering, resave, encoding, newline):
    log_path = write_log(tmp_path, name, [], has_images=False)
    log_path.write_text(newline.join(RESAVES[resave](FORMATTERS[name](steering))), encoding, newline="")
    assert [row.steering for row in read_rows(find_log(tmp_path)).rows] == pytest.approx(steering, abs=1e-6)


@pytest.mark.parametrize("name", FORMATTERS)
@settings(max_examples=25)
@given(
    position=st.integers(0, 1000),
    length=st.integers(0, 40),
    text=st.sampled_from(["nan", "1e999", "9e99", ",", ";", '"', "\n", "\0", "-", ""]) | st.text(max_size=5),
)
def test_a_corrupted_log_gives_valid_rows_or_a_user_error(tmp_path, name, position, length, text):
    original = "\n".join(FORMATTERS[name](STEERING * 2))
    position %= len(original)
    log_path = write_log(tmp_path, name, [], has_images=False)
    log_path.write_text(original[:position] + text + original[position + length :], "utf-8")
    try:
        log = read_rows(find_log(tmp_path))
    except UserError as error:
        assert str(tmp_path) in str(error)
    else:
        assert log.rows
        assert all(abs(row.steering) <= 1 for row in log.rows)


def test_the_suggested_lines_resolve_an_ambiguous_csv(tmp_path):
    write_images(tmp_path, ["a.png", "b.png", "c.png"])
    rows = ["a.png,0.0,90,36", "b.png,0.1,-45,36", "c.png,0.2,180,36"]
    log_path = write_lines(tmp_path / "drive.csv", "file,time,angle,speed", *rows)
    assert 'steering_unit = "degrees"' in apply_suggestion(log_path, tmp_path / "recording.toml")
    assert "speed_unit" in apply_suggestion(log_path, tmp_path / "recording.toml")
    assert load_recording(log_path).get_column("steering") == pytest.approx(np.array([90, -45, 180]) / 540)


def test_a_named_csv_with_a_time_column_needs_no_options(tmp_path):
    log = read_rows(write_lines(tmp_path / "drive.csv", *format_csv(STEERING)))
    assert log.times_s == pytest.approx([0, 0.05, 0.1, 0.15])


def test_a_driving_log_in_degrees_is_imported_with_the_suggested_lines(tmp_path):
    write_images(tmp_path, ["a.png", "b.png"])
    write_lines(tmp_path / "driving_log.csv", "center,steering (deg)", "a.png,27", "b.png,-54")
    assert "divide it by 25" in apply_suggestion(tmp_path, tmp_path / "recording.toml")
    assert load_recording(tmp_path).get_column("steering") == pytest.approx([0.05, -0.1])


def test_an_options_file_elsewhere_maps_columns_and_leaves_the_source_alone(tmp_path):
    write_images(tmp_path / "source" / "pictures", [f"{row}.png" for row in range(5)], width=128, height=64)
    write_lines(tmp_path / "source" / "log.txt", *(f"{row}.png {90 + 10 * row} 36" for row in range(5)))
    source_bytes = {path: path.read_bytes() for path in (tmp_path / "source").rglob("*.*")}
    options_path = write_lines(
        tmp_path / "work" / "monday.toml",
        *('log = "../source/log.txt"', 'reader = "csv"', 'image_directory = "../source/pictures"', "lines = [[2, 4]]"),
        *('steering_unit = "degrees"', "steering_center = 90", "full_lock = 40", 'positive_steering = "left"'),
        *('speed_unit = "km/h"', "frame_rate_hz = 10", "rotation_deg = 90", "max_width = 40"),
        *("[columns]", "steering = 2", "speed = 3"),
    )
    recording = load_recording(options_path)
    assert (recording.name, recording.frame_shape) == ("monday", (64, 32, 3))
    assert recording.get_column("steering") == pytest.approx([-0.25, -0.5, -0.75])
    assert recording.get_column("speed") == pytest.approx(10 / MPS_PER_MPH)
    assert find_white_corner(recording.image_paths[0][0]) == "top right"
    assert "32x64" in recording.notes[-1]
    assert {path: path.read_bytes() for path in (tmp_path / "source").rglob("*.*")} == source_bytes
    for name in ("log.txt", "pictures/2.png"):
        with pytest.raises(UserError, match="part of a recording"):
            validate_output(tmp_path / "source" / name, ".txt", ".png", inputs=[options_path])
    validate_output(tmp_path / "source" / "plot.png", ".png", inputs=[options_path])


def test_cached_frames_are_reused_until_the_source_or_an_option_changes(tmp_path):
    write_log(tmp_path, "log.csv", format_csv(STEERING))
    (tmp_path / "a1.png").write_bytes(b"corrupted")
    (tmp_path / "a2.png").unlink()
    write_lines(tmp_path / "recording.toml", 'flip = "horizontal"')
    first = load_recording(tmp_path)
    second = load_recording(tmp_path)
    assert first.image_paths == second.image_paths
    assert second.skipped_rows == [(3, "a1.png is not an image"), (4, "a2.png is missing")]
    assert find_white_corner(first.image_paths[0][0]) == "top right"
    write_images(tmp_path, ["a1.png"])
    assert find_white_corner(load_recording(tmp_path).image_paths[1][0]) == "top right"
    write_lines(tmp_path / "recording.toml", "rotation_deg = 180")
    assert find_white_corner(load_recording(tmp_path).image_paths[0][0]) == "bottom right"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("format = 2", "newer steerclone"),
        ("ful_lock = 2", "Did you mean full_lock"),
        ("full_lock = 0", "full_lock=0 is not a number"),
        ('flip = "upside"', "'vertical'"),
        ("lines = [[9, 2]]", "list of ranges"),
        ('[columns]\nflip = "vertical"', "above"),
        ('log = "C:\\Users\\log.csv"', "forward slashes"),
    ],
)
def test_invalid_options_are_named(tmp_path, line, message):
    with pytest.raises(UserError, match=message):
        read_options(write_lines(tmp_path / "recording.toml", line))


def test_unrelated_files_with_a_known_name_are_not_recordings(tmp_path):
    write_lines(tmp_path / "data.txt", "1 2 3")
    write_lines(tmp_path / "output.txt", "epoch,loss", "1,0.5")
    with pytest.raises(UserError, match="no recording"):
        find_logs(tmp_path)


def test_a_zipped_import_is_read_once(tmp_path):
    write_log(tmp_path / "day", "data.txt", format_sullychen(STEERING))
    archive = shutil.make_archive(tmp_path / "day", "zip", tmp_path / "day")
    assert load_recording(archive).get_column("steering") == pytest.approx(STEERING)
    assert find_logs(tmp_path) == [tmp_path / "day" / "data.txt"]


def test_a_driving_log_of_another_camera_keeps_its_size_and_speed(tmp_path):
    names = [f"IMG/center_2020_01_01_00_00_00_{100 * row:03d}.jpg" for row in range(8)]
    write_images(tmp_path, names, width=800, height=96)
    write_lines(tmp_path / "driving_log.csv", *(f"{name},,,0.1,1,0,65" for name in names))
    recording = load_recording(tmp_path)
    assert recording.frame_shape == (96, 800, 3)
    assert recording.get_column("speed") == pytest.approx(65)


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.mkv", "libx264"), ("a.avi", "mpeg4")])
def test_video_frames_are_matched_by_presentation_time(tmp_path, name, codec):
    times_ms = np.array([0, 100, 110, 300, 350, 700, 800, 1200])
    write_video(tmp_path / name, times_ms.tolist(), codec=codec)
    write_lines(tmp_path / "a.csv", "time_s,steering", *(f"{100 + row / 10},{row / 10}" for row in range(11)))
    assert "video_offset_s = 100.000" in apply_suggestion(tmp_path, tmp_path / "recording.toml")
    recording = load_recording(tmp_path / name)
    frame_indices = np.array([0, 1, 3, 4, 5, 6])  # one is above the frame rate, and one is after the log
    assert (recording.row_noun, recording.get_column("line").tolist()) == ("frame", list(frame_indices + 1))
    assert recording.get_column("steering") == pytest.approx(times_ms[frame_indices] / 1000)
    gray_levels = [read_image(center)[24:].mean() for center, _, _ in recording.image_paths]
    assert gray_levels == pytest.approx(10 * frame_indices, abs=4)
    with pytest.raises(UserError, match="part of a recording"):
        validate_output(tmp_path / "a.csv", ".csv", inputs=[tmp_path])


@settings(max_examples=6)
@given(steps_ms=st.lists(st.integers(50, 300), min_size=2, max_size=10), offset_s=st.floats(0, 2))
def test_video_steering_is_interpolated_at_any_frame_rate_and_offset(tmp_path, steps_ms, offset_s):
    times_ms = np.cumsum([0, *steps_ms])
    write_video(tmp_path / "a.mp4", times_ms.tolist())
    write_lines(tmp_path / "a.csv", "time,steering", *(f"{row / 10},{row / 100}" for row in range(60)))
    log = read_rows(write_lines(tmp_path / "recording.toml", f"video_offset_s = {offset_s}"))
    assert [row.steering for row in log.rows] == pytest.approx((times_ms / 1000 + offset_s) / 10)


def test_video_rotation_metadata_is_applied_before_the_options(tmp_path):
    video_path = write_video(tmp_path / "a.mp4", [0, 100], rotation_deg=90)  # counterclockwise
    write_lines(tmp_path / "a.csv", "time,steering", "0,0", "0.1,0")
    recording = load_recording(video_path)
    assert (recording.frame_shape, find_white_corner(recording.image_paths[0][0])) == ((64, 32, 3), "bottom left")
    write_lines(tmp_path / "recording.toml", 'flip = "vertical"')
    assert find_white_corner(load_recording(video_path).image_paths[0][0]) == "top left"


def test_a_file_that_is_not_a_video_is_rejected(tmp_path):
    write_lines(tmp_path / "a.csv", "time,steering", "0,0", "0.1,0")
    with pytest.raises(UserError, match="is not a complete MP4"):
        load_recording(write_lines(tmp_path / "a.mp4", "version 1"))


def compute_path(time_s, **known_values):
    unknown = np.full(len(time_s), np.nan)
    values = {"speed_mps": unknown, "heading_rad": unknown, "velocity_mps": unknown + 0j, "position_m": unknown + 0j}
    return compute_measured_path(MotionLog(time_s=time_s, **(values | known_values)))


@settings(max_examples=10)
@given(seed=st.integers(0, 1000), rows_per_fix=st.sampled_from([1, 4, 20]))
def test_the_path_from_a_slow_noisy_gps_has_the_true_heading(seed, rows_per_fix):
    time_s = np.arange(1600) / 20
    heading_rad, position_m = compute_circle(time_s)
    position_m += np.random.default_rng(seed).normal(0, 0.2, (len(time_s), 2)) @ [1, 1j]
    position_m = position_m[::rows_per_fix].repeat(rows_per_fix)
    position_m[700:900] = np.nan
    path = compute_path(time_s, position_m=position_m)
    assert np.isnan(path.heading_rad[700:900]).all()
    assert np.isnan(path.x_m[700:900]).all()
    rows = np.r_[50:650, 950:1550]
    assert np.abs(path.heading_rad - heading_rad)[rows].max() < 0.05
    assert path.speed_mps[rows] == pytest.approx(SPEED_MPS, rel=0.05)


def test_the_heading_is_unknown_at_standstill_and_does_not_flip_in_reverse():
    time_s = np.arange(400) / 10
    speed_mps = np.interp(time_s, [0, 10, 14, 18, 20, 24, 26, 30, 40], [10, 10, 0, 0, -2, -2, 0, 8, 8])
    path = compute_path(time_s, velocity_mps=speed_mps * np.exp(1j))
    assert np.isnan(path.heading_rad[145:175]).all()
    assert np.nanmax(np.abs(wrap_angle(path.heading_rad - 1))) < 1e-6
    assert path.speed_mps[205:235] == pytest.approx(-2)
    assert not np.isnan(path.x_m).any()


def test_steering_that_opposes_the_logged_heading_needs_a_stated_sign(tmp_path):
    phases = np.arange(80) / 8
    rows = [f"{row}.png,{row / 10},{math.cos(phase) / 2},{30 * math.sin(phase)},5" for row, phase in enumerate(phases)]
    write_log(tmp_path, "log.csv", ["image,time,steering,yaw,speed_mps", *rows])
    heading_lines = ('columns.heading = "yaw"', 'heading_unit = "degrees"', 'positive_heading = "left"')
    write_lines(tmp_path / "recording.toml", *heading_lines)
    assert 'positive_steering = "left"' in apply_suggestion(tmp_path, tmp_path / "recording.toml")
    recording = load_recording(tmp_path)
    assert recording.get_column("steering") == pytest.approx(-np.cos(phases) / 2)
    assert recording.get_column("path_heading_rad") == pytest.approx(np.radians(90 - 30 * np.sin(phases)), abs=0.01)
