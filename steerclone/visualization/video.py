"""Encoding of H.264 video in MP4 files that browsers can play."""

import contextlib
import io
from collections.abc import Iterator, Sequence
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from steerclone.core.arrays import Image
from steerclone.utils.errors import UserError, format_error
from steerclone.utils.files import write_atomically

TIME_BASE_S = Fraction(1, 90_000)
MAX_FRAME_GAP_S = 1.0  # a longer gap is a break between episodes, and is removed
MIN_FRAME_DURATION_S = 1e-4
MAX_NOMINAL_FPS = 120
MAX_ZOOMED_SIDE_PX = 1280
DEFAULT_CRF = 21  # x264's constant rate factor; higher is smaller and of lower quality
CLIP_CRF = 28
#: FFmpeg's codes for the output of the RGB conversion, which players would otherwise guess: BT.601 of sRGB, 16 to 235
_COLOR_METADATA = {"colorspace": 6, "color_range": 1, "color_primaries": 1, "color_trc": 13}


def compute_nominal_fps(median_interval_s: float) -> float:
    """Return the frame rate to declare for frames that are about `median_interval_s` apart."""
    return float(np.clip(round(1 / max(median_interval_s, 1e-3)), 1, MAX_NOMINAL_FPS))


def select_zoom(frame_shape: tuple[int, ...]) -> int:
    """Return the factor by which to enlarge a frame, so that text that is drawn on it stays legible after encoding."""
    return 2 if 2 * max(frame_shape[:2]) <= MAX_ZOOMED_SIDE_PX else 1


class VideoWriter:
    """A variable frame rate encoder: each frame lasts until the next one's timestamp, so playback is in real time."""

    def __init__(
        self, container: av.container.OutputContainer, fps: float, thread_count: int, crf: int = DEFAULT_CRF
    ) -> None:
        self.frame_count = 0
        self._container = container
        self._stream = container.add_stream("libx264", Fraction(fps).limit_denominator(1001))
        # No B-frames, because they do not work with irregular timestamps.
        self._stream.codec_context.options = {"preset": "superfast", "crf": str(crf), "bf": "0"}
        self._stream.codec_context.pix_fmt = "yuv420p"
        for name, code in _COLOR_METADATA.items():
            setattr(self._stream.codec_context, name, code)
        self._stream.time_base = TIME_BASE_S
        self._stream.codec_context.time_base = TIME_BASE_S
        self._stream.codec_context.thread_count = thread_count
        self._stream.codec_context.thread_type = "FRAME"
        self._frame_duration_s = 1 / fps
        self._presentation_time_s = 0.0
        self._previous_time_s = 0.0

    @property
    def duration_s(self) -> float:
        return self._presentation_time_s + self._frame_duration_s

    def add_frame(self, image: Image, time_s: float) -> None:
        """Append `image`, captured at `time_s`. The first image sets the video's size."""
        height, width = image.shape[:2]
        if height % 2 or width % 2:  # 4:2:0 chroma subsampling needs even sides
            image = np.pad(image, [(0, height % 2), (0, width % 2), (0, 0)], "edge")
        if self.frame_count:
            interval_s = time_s - self._previous_time_s
            if 0 < interval_s <= max(MAX_FRAME_GAP_S, 2 * self._frame_duration_s):
                self._frame_duration_s = max(interval_s, MIN_FRAME_DURATION_S)
            self._presentation_time_s += self._frame_duration_s
        else:
            self._stream.codec_context.height, self._stream.codec_context.width = image.shape[:2]
        self._previous_time_s = time_s
        frame = av.VideoFrame.from_ndarray(image, "rgb24")
        frame.pts = round(self._presentation_time_s / TIME_BASE_S)
        frame.time_base = TIME_BASE_S
        self._encode_frame(frame)
        self.frame_count += 1

    def flush(self) -> None:
        """Write the frames that the encoder has buffered. No frame can be added afterward."""
        self._encode_frame(None)

    def _encode_frame(self, frame: av.VideoFrame | None) -> None:
        for packet in self._stream.encode(frame):
            packet.duration = round(self._frame_duration_s / TIME_BASE_S)  # only the last frame's is used
            self._container.mux(packet)


def encode_clip(frames: Sequence[Image], fps: float) -> bytes:
    """Return a small MP4, for embedding in an HTML page."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", "mp4") as container:
        writer = VideoWriter(container, fps, thread_count=1, crf=CLIP_CRF)
        for index, frame in enumerate(frames):
            writer.add_frame(frame, index / fps)
        writer.flush()
    return buffer.getvalue()


class _EmptyVideoError(Exception):
    """Aborts the atomic write of an empty video."""


@contextlib.contextmanager
def open_video(path: Path, fps: float = 30.0, thread_count: int = 0) -> Iterator[VideoWriter]:
    """Yield a writer whose video replaces `path` when the block ends, unless the block fails or adds no frame.

    A `thread_count` of 0 uses all cores. An encoder failure raises UserError.
    """
    try:
        with (
            write_atomically(path) as partial_path,
            av.open(str(partial_path), "w", "mp4", {"movflags": "faststart"}) as container,
        ):
            writer = VideoWriter(container, fps, thread_count)
            yield writer
            if not writer.frame_count:
                raise _EmptyVideoError
            writer.flush()
    except _EmptyVideoError:
        pass
    except av.FFmpegError as error:
        raise UserError(f"cannot write {path}: {format_error(error)}") from None
