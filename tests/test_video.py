import av
import numpy as np
import pytest
from helpers import START_MS, run_expecting_error, run_script, write_recording

from steerclone.core.images import encode_jpeg
from steerclone.datasets.timestamps import format_timestamp


def save_frame(directory, name, level, shape=(160, 320, 3)):
    directory.mkdir(exist_ok=True)
    (directory / name).write_bytes(encode_jpeg(np.full(shape, level, np.uint8)))


def decode_video(path):
    with av.open(path) as video:
        stream = video.streams.video[0]
        assert (stream.codec_context.name, stream.codec_context.pix_fmt) == ("h264", "yuv420p")
        assert (stream.codec_context.colorspace, stream.codec_context.color_range) == (6, 1)  # BT.601, 16 to 235
        frames = [(frame.time, frame.to_ndarray(format="rgb24").mean()) for frame in video.decode(stream)]
        return *zip(*frames, strict=True), video.duration / av.time_base


def test_irregular_frames_play_in_real_time_without_gaps_or_unrelated_files(tmp_path):
    for index, time_ms in enumerate([0, 100, 150, 400, 500, 60_000, 60_100]):
        save_frame(tmp_path / "run1", f"{format_timestamp(START_MS + time_ms)}.jpg", 30 * index)
    save_frame(tmp_path / "run1", "cover.jpg", 255)
    for name in (".DS_Store", "notes.txt", f"{format_timestamp(START_MS + 450)}.jpg"):
        (tmp_path / "run1" / name).write_text("not a frame")
    run_script("video.py", "run1/", cwd=tmp_path, new_interpreter=True)
    times_s, levels, duration_s = decode_video(tmp_path / "run1.mp4")
    assert times_s == pytest.approx([0, 0.1, 0.15, 0.4, 0.5, 0.6, 0.7], abs=0.002)
    assert levels == pytest.approx(range(0, 210, 30), abs=3)
    assert duration_s == pytest.approx(0.8, abs=0.01)


def test_fps_numbered_frames_and_odd_sizes(tmp_path):
    for index in range(12):
        save_frame(tmp_path / "run.1", f"frame{index}.jpg", 20 * index, (65, 99, 3))
    run_script("video.py", "run.1", "--fps", 48, cwd=tmp_path)
    _, levels, duration_s = decode_video(tmp_path / "run.1.mp4")
    assert levels == pytest.approx(range(0, 240, 20), abs=3)
    assert duration_s == pytest.approx(0.25, abs=0.01)


def test_missing_frames_are_reported_and_preserve_previous_video(tmp_path):
    (tmp_path / "run1.mp4").write_text("an earlier lap")
    assert "no directory" in run_expecting_error("video.py", "run1", cwd=tmp_path)
    (tmp_path / "run1").mkdir()
    assert "no images" in run_expecting_error("video.py", "run1", cwd=tmp_path)
    (tmp_path / "run1" / "1.jpg").touch()
    run_script("video.py", "run1", "--fps", 30, cwd=tmp_path, ok=False)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run1", "run1.mp4"]
    assert (tmp_path / "run1.mp4").read_text() == "an earlier lap"


def test_nothing_is_written_into_a_recording(constant_model, tmp_path):
    directory = write_recording(tmp_path / "mine", [(0, 1, 0, 20)] * 4)
    original_paths = sorted(directory.rglob("*"))
    run_script("video.py", "mine/IMG", cwd=tmp_path)
    assert "never written to" in run_expecting_error("drive.py", constant_model, "mine/IMG", cwd=tmp_path)
    assert "--video lap.mp4" in run_expecting_error("drive.py", constant_model, "lap.mp4", cwd=tmp_path)
    assert sorted(directory.rglob("*")) == original_paths
    assert (tmp_path / "mine.mp4").exists()
