"""A video with a timed log. Each frame that is used becomes a row, with the log interpolated at its time."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter

from steerclone.core.arrays import FloatArray, Image, IntArray
from steerclone.datasets.archives import get_display_path
from steerclone.datasets.cache import get_cache_entry
from steerclone.datasets.driving_log import SkippedRow
from steerclone.datasets.importers.frames import (
    MAX_PENDING_FRAMES,
    FrameTransform,
    ImportedFrames,
    cache_frames,
    get_file_state,
)
from steerclone.datasets.importers.options import ImportOptions
from steerclone.datasets.timeline import assign_episodes
from steerclone.utils.errors import UserError, format_error
from steerclone.utils.logs import create_progress_bar
from steerclone.utils.parallel import get_cpu_count
from steerclone.utils.text import format_count

MAX_FRAME_COUNT = 2_000_000
MAX_SIDE_PIXELS = 8192

_CACHE_NAME = "video-indexes-v1"
_INDEX_NAME = "index.json"
#: The demuxers of `layout.VIDEO_SUFFIXES`. Others include playlists, which would open further files or URLs.
_CONTAINER_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpegts", "protocol_whitelist": "file"}
_MIN_STEP_FRACTION = 0.9  # of 1 / max_frame_rate_hz, so that jitter does not halve a rate that equals it
_TIME_TOLERANCE_S = 0.001  # Matroska's resolution
_PERPENDICULAR_FLIPS = {"vertical": "horizontal", "horizontal": "vertical"}


@dataclass(frozen=True, kw_only=True)
class VideoIndex:
    """What is known of a video without decoding more than its first frame."""

    timestamps: list[int]  #: of each frame, ascending, in units of `time_base_s`
    has_presentation_times: bool  #: false for AVI, whose frames are identified by their order
    time_base_s: float
    height: int
    width: int
    rotation_deg: int  #: clockwise, to display a frame upright


@dataclass(frozen=True, kw_only=True)
class FrameMatch:
    index: VideoIndex
    frame_numbers: IntArray  #: (row_count,) from 1, in presentation order
    values: dict[str, FloatArray]  #: each (row_count,)
    notes: list[str]


def format_frame_name(frame_number: int) -> str:
    return f"frame_{frame_number:07d}.jpg"


def summarize_skipped_rows(log_path: Path, skipped_rows: Sequence[SkippedRow]) -> list[str]:
    """Return a note on the skipped lines of the log, which are not rows of the recording."""
    if not skipped_rows:
        return []
    line_number, reason = min(skipped_rows)
    return [f"skipped {format_count(len(skipped_rows), 'line')} of {log_path.name} (line {line_number}: {reason})"]


def match_frames(path: Path, values: dict[str, FloatArray], options: ImportOptions) -> FrameMatch:
    """Select frames at up to `options.max_frame_rate_hz`, and interpolate `values` at their presentation times.

    Args:
        path: The video.
        values: The columns of the log, including an ascending `time_s`.
        options: The offset and the frame rate.

    Raises:
        UserError: The video cannot be read, or does not overlap the log in time.
    """
    index = _load_index(path)
    log_times_s = values["time_s"]
    frame_times_s = (np.array(index.timestamps) - index.timestamps[0]) * index.time_base_s + options.video_offset_s
    next_rows = np.searchsorted(log_times_s, frame_times_s - _TIME_TOLERANCE_S)
    previous_rows = np.searchsorted(log_times_s, frame_times_s + _TIME_TOLERANCE_S) - 1
    episodes = np.concatenate([assign_episodes(log_times_s), [-1]])  # -1 is also for the times outside the log
    is_logged = (episodes[next_rows] == episodes[previous_rows]) & (episodes[next_rows] >= 0)
    if not is_logged.any():
        raise options.create_error(
            f"its times are {log_times_s[0]:.3f} to {log_times_s[-1]:.3f} s, and those of {path.name} are "
            f"{frame_times_s[0]:.3f} to {frame_times_s[-1]:.3f} s",
            f"video_offset_s = {log_times_s[0]:.3f}  # the log's time at the first frame",
        )
    frames = _limit_frame_rate(np.flatnonzero(is_logged), frame_times_s, options.max_frame_rate_hz)
    times_s = frame_times_s[frames]
    frame_values = {name: np.interp(times_s, log_times_s, column) for name, column in values.items()}
    notes = [
        f"{len(frames):,} of the {len(frame_times_s):,} frames of {path.name} are used, with "
        f"video_offset_s={options.video_offset_s:.13g} and max_frame_rate_hz={options.max_frame_rate_hz:g}"
    ]
    if not is_logged.all():
        notes.append(f"the log does not cover {format_count(int((~is_logged).sum()), 'frame')}")
    return FrameMatch(index=index, frame_numbers=frames + 1, values=frame_values | {"time_s": times_s}, notes=notes)


def decode_frames(path: Path, match: FrameMatch, options: ImportOptions) -> ImportedFrames:
    """Return the matched frames as upright JPEGs. They are decoded as a stream, unless they are in the cache."""
    index = match.index
    transform = FrameTransform.from_options(options, index.height, index.width)
    # The options describe the video as a player shows it, which is after its own rotation.
    flip = _PERPENDICULAR_FLIPS.get(transform.flip, "none") if index.rotation_deg % 180 else transform.flip
    rotation_deg = (transform.rotation_deg + index.rotation_deg) % 360
    transform = dataclasses.replace(transform, flip=flip, rotation_deg=rotation_deg)
    names = [format_frame_name(number) for number in match.frame_numbers.tolist()]

    def write_frames(entry: Path) -> dict[int, str]:
        def write_frame(decoded: tuple[int, Image]) -> int:
            row, frame = decoded
            transform.write_frame(frame, entry / names[row])
            return row

        with ThreadPoolExecutor(get_cpu_count()) as executor:
            rows = executor.map(write_frame, _decode_rows(path, match, transform), buffersize=MAX_PENDING_FRAMES)
            written_rows = set(create_progress_bar("Decoding", rows, total=len(names), unit=" frames"))
        reason = f"it is corrupted, or is not {index.width}x{index.height}"
        return {row: reason for row in range(len(names)) if row not in written_rows}

    return cache_frames(get_file_state(path), names, transform, write_frames)


def _limit_frame_rate(frames: IntArray, times_s: FloatArray, max_rate_hz: float) -> IntArray:
    selected_frames = []
    next_time_s = -np.inf
    for frame, time_s in zip(frames.tolist(), times_s[frames].tolist(), strict=True):
        if time_s >= next_time_s:
            selected_frames.append(frame)
            next_time_s = time_s + _MIN_STEP_FRACTION / max_rate_hz
    return np.array(selected_frames)


@contextlib.contextmanager
def _open_video(path: Path) -> Iterator[InputContainer]:
    try:
        with av.open(str(path.absolute()), container_options=_CONTAINER_OPTIONS) as container:
            if not container.streams.video:
                raise UserError(f"{get_display_path(path)} has no video stream.")
            yield container
    except av.FFmpegError as error:
        raise UserError(
            f"{get_display_path(path)} is not a complete MP4, MOV, MKV, WebM, AVI or MTS video "
            f"({error.strerror or format_error(error)})."
        ) from None


def _load_index(path: Path) -> VideoIndex:
    """The index is cached, because building it reads the whole file."""

    def build_entry(entry: Path) -> None:
        (entry / _INDEX_NAME).write_text(json.dumps(vars(_build_index(path))))

    entry = get_cache_entry(_CACHE_NAME, get_file_state(path), build_entry)
    return VideoIndex(**json.loads((entry / _INDEX_NAME).read_bytes()))


def _build_index(path: Path) -> VideoIndex:
    with _open_video(path) as container:
        first_frame = next(_decode_stream(container), None)
    timestamps = set()
    with _open_video(path) as container:
        stream = container.streams.video[0]
        has_presentation_times = container.format.name != "avi"
        for packet in container.demux(stream):
            timestamp = packet.pts if has_presentation_times else packet.dts
            if packet.size and timestamp is not None and not packet.is_discard:  # a trimmed video discards some
                timestamps.add(timestamp)
            if len(timestamps) > MAX_FRAME_COUNT:
                raise UserError(f"{get_display_path(path)} has more than {MAX_FRAME_COUNT:,} frames. Split it.")
        time_base = stream.time_base
    if first_frame is None or not timestamps or not time_base:
        raise UserError(f"{get_display_path(path)} has no frame that can be decoded.")
    if max(first_frame.width, first_frame.height) > MAX_SIDE_PIXELS:
        raise UserError(f"{get_display_path(path)} is larger than {MAX_SIDE_PIXELS} pixels per side. Reduce it.")
    return VideoIndex(
        timestamps=sorted(timestamps),
        has_presentation_times=has_presentation_times,
        time_base_s=float(time_base),
        height=first_frame.height,
        width=first_frame.width,
        rotation_deg=90 * round(-first_frame.rotation / 90) % 360,  # FFmpeg's is counterclockwise
    )


def _decode_stream(container: InputContainer) -> Iterator[av.VideoFrame]:
    stream = container.streams.video[0]
    stream.cctx.thread_type = "AUTO"
    for packet in container.demux(stream):
        with contextlib.suppress(av.InvalidDataError):  # the frames of a corrupted packet are reported as skipped
            yield from stream.decode(packet)


def _decode_rows(path: Path, match: FrameMatch, transform: FrameTransform) -> Iterator[tuple[int, Image]]:
    """Yield the index and the reduced RGB frame of each row whose frame can be decoded."""
    index = match.index
    frame_indices = (match.frame_numbers - 1).tolist()
    keys = [index.timestamps[frame] for frame in frame_indices] if index.has_presentation_times else frame_indices
    row_by_key: dict[int | None, int] = {key: row for row, key in enumerate(keys)}
    width, height = transform.reduced_size
    reformatter = VideoReformatter()
    with _open_video(path) as container:
        for frame_index, frame in enumerate(_decode_stream(container)):
            row = row_by_key.pop(frame.pts if index.has_presentation_times else frame_index, None)
            if row is not None and (frame.height, frame.width) == (index.height, index.width):
                reduced_frame = reformatter.reformat(frame, width, height, "rgb24", interpolation="AREA")
                yield row, np.asarray(reduced_frame.to_ndarray(), np.uint8)
            if not row_by_key:
                return
