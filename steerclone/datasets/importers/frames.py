"""Upright, reduced copies of a recording's frames, which are written once into the user's cache."""

import json
import math
import os
import shutil
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import simplejpeg

from steerclone.core.arrays import Image
from steerclone.core.images import ImageDecodeError, find_modal_shape, read_image
from steerclone.datasets.cache import get_cache_entry
from steerclone.datasets.importers.options import ImportOptions
from steerclone.utils.errors import UserError
from steerclone.utils.logs import create_progress_bar
from steerclone.utils.parallel import get_cpu_count

JPEG_QUALITY = 90
MAX_PENDING_FRAMES = 16

_CACHE_NAME = "frames-v1"
_FAILURES_NAME = "failures.json"
_BYTES_PER_PIXEL = 0.2  # of a typical road scene at JPEG_QUALITY


@dataclass(frozen=True, kw_only=True)
class FrameTransform:
    """A reduction by an integer factor, then a flip, then a clockwise rotation."""

    source_height: int
    source_width: int
    flip: str
    rotation_deg: int
    max_width: int

    @classmethod
    def from_options(cls, options: ImportOptions, height: int, width: int) -> FrameTransform:
        return cls(
            source_height=height,
            source_width=width,
            flip=options.flip or "none",
            rotation_deg=options.rotation_deg,
            max_width=options.max_width,
        )

    @property
    def downscale(self) -> int:
        return math.ceil((self.source_height if self.rotation_deg % 180 else self.source_width) / self.max_width)

    @property
    def reduced_size(self) -> tuple[int, int]:
        """(width, height) before the rotation."""
        return max(self.source_width // self.downscale, 1), max(self.source_height // self.downscale, 1)

    @property
    def is_identity(self) -> bool:
        return self.downscale == 1 and self.flip == "none" and not self.rotation_deg

    def write_frame(self, frame: Image, path: Path) -> None:
        """Write an RGB `frame`, which its decoder may already have reduced, as a JPEG."""
        if frame.shape[1::-1] != self.reduced_size:
            frame = cv2.resize(frame, self.reduced_size, interpolation=cv2.INTER_AREA)
        if self.flip != "none":
            frame = np.flip(frame, axis=0 if self.flip == "vertical" else 1)
        upright_frame = np.ascontiguousarray(np.rot90(frame, -self.rotation_deg // 90))
        path.write_bytes(simplejpeg.encode_jpeg(upright_frame, JPEG_QUALITY, colorsubsampling="420"))

    def format_note(self) -> str:
        width, height = self.reduced_size[:: -1 if self.rotation_deg % 180 else 1]
        changes = []
        if self.flip != "none":
            changes.append(f"flipped {self.flip}ly")
        if self.rotation_deg:
            changes.append(f"rotated {self.rotation_deg} degrees clockwise")
        if self.downscale > 1:
            changes.append(f"reduced by {self.downscale} (max_width={self.max_width})")
        return (
            f"the {self.source_width}x{self.source_height} frames are {' and '.join(changes) or 'decoded'} in the "
            f"cache, so a model takes upright {width}x{height} frames"
        )


@dataclass(frozen=True)
class ImportedFrames:
    paths: list[str | None]  #: for each row; None if its frame is missing or corrupted
    failures: dict[int, str]  #: the reason for each row whose frame is corrupted
    notes: list[str]


def cache_frames(
    key: object, names: Sequence[str | None], transform: FrameTransform, write_frames: Callable[[Path], dict[int, str]]
) -> ImportedFrames:
    """Return the cached frames for `key`, and write them first if they are absent.

    Args:
        key: Identifies the source and its state.
        names: The relative path of each row's frame in the cache entry, or None if it has none.
        transform: What `write_frames` applies.
        write_frames: Writes `names` in a directory, and returns the reason for each row that failed.

    Raises:
        UserError: The cache cannot be written.
    """

    def build_entry(entry: Path) -> None:
        size_bytes = len(names) * math.prod(transform.reduced_size) * _BYTES_PER_PIXEL
        if size_bytes > shutil.disk_usage(entry).free:
            raise UserError(
                f"the frames need about {size_bytes / 1e6:,.0f} MB in {entry.parents[1]}, which has less free space. "
                "Lower max_width, or select fewer lines."
            )
        (entry / _FAILURES_NAME).write_text(json.dumps(list(write_frames(entry).items())))

    try:
        entry = get_cache_entry(_CACHE_NAME, (key, names, transform, JPEG_QUALITY), build_entry)
        failures = dict(json.loads((entry / _FAILURES_NAME).read_bytes()))
    except OSError as error:
        raise UserError(f"cannot store the converted frames in the cache ({error}).") from None
    paths = [f"{entry}{os.sep}{name}" if name and row not in failures else None for row, name in enumerate(names)]
    return ImportedFrames(paths, failures, [transform.format_note()])


def convert_images(source_paths: list[str | None], options: ImportOptions) -> ImportedFrames:
    """Return upright images of at most `options.max_width`. These are `source_paths` if they need no change."""
    shape = find_modal_shape([path for path in source_paths if path])
    if shape is None:
        return ImportedFrames(source_paths, {}, [])
    transform = FrameTransform.from_options(options, *shape[:2])
    if transform.is_identity:
        return ImportedFrames(source_paths, {}, [])
    sources = {row: Path(path).absolute() for row, path in enumerate(source_paths) if path}
    names = _create_cache_names(sources)

    def write_frames(entry: Path) -> dict[int, str]:
        def convert_image(row: int) -> str | None:
            try:
                frame = read_image(sources[row], shape, transform.downscale)
            except ImageDecodeError as error:
                return f"{sources[row].name} {error}"
            (entry / names[row]).parent.mkdir(exist_ok=True)
            transform.write_frame(frame, entry / names[row])
            return None

        with ThreadPoolExecutor(get_cpu_count()) as executor:
            reasons = executor.map(convert_image, sources, buffersize=MAX_PENDING_FRAMES)
            progress_bar = create_progress_bar("Converting", reasons, total=len(sources), unit=" images")
            return {row: reason for row, reason in zip(sources, progress_bar, strict=True) if reason}

    key = [get_file_state(path) for path in sources.values()]
    return cache_frames(key, [names.get(row) for row in range(len(source_paths))], transform, write_frames)


def get_file_state(path: Path) -> tuple[str, int, int, int]:
    """Return what changes when the file at `path` does. Unlike `st_mtime`, `st_ctime` cannot be set back."""
    status = path.stat()
    return str(path.absolute()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _create_cache_names(sources: dict[int, Path]) -> dict[int, str]:
    """Keep each image's name, for messages. Images of the same name go in different directories."""
    use_counts = Counter[str]()
    names = {}
    for row, source in sources.items():
        name = source.name if source.suffix.lower() in (".jpg", ".jpeg") else f"{source.name}.jpg"
        names[row] = f"{use_counts[name.lower()]}{os.sep}{name}"
        use_counts[name.lower()] += 1
    return names
