"""The rows of a recording that the user has excluded from training: matching `exclusions.json` to a log's rows."""

import contextlib
import logging
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from steerclone.core.arrays import BoolArray, IntArray
from steerclone.datasets.archives import get_display_path, get_source_path, is_archive
from steerclone.datasets.discovery import ImageFinder
from steerclone.datasets.driving_log import LogRow, get_base_name
from steerclone.datasets.exclusions_file import (
    Exclusion,
    ExclusionsByLog,
    lock_exclusions_file,
    read_exclusions_file,
    write_exclusions_file,
)
from steerclone.datasets.layout import EXCLUSIONS_FILE_NAME, is_video
from steerclone.datasets.table import find_file, get_image_key
from steerclone.datasets.timestamps import parse_timestamp
from steerclone.utils import files
from steerclone.utils.errors import UserError
from steerclone.utils.text import format_count

logger = logging.getLogger(__name__)

_MAX_ARCHIVE_DEPTH = 3  # the number of directories above an extracted log in which its archive is looked for
_VIDEO_FRAME_NAME = re.compile(r"frame_(\d{1,12})\.jpg")  # as `importers.video.format_frame_name` writes it


def read_exclusion_mask(log_path: Path, rows: Sequence[LogRow]) -> BoolArray:
    """Return the (row_count,) mask of the excluded `rows`, and log a warning for each exclusion that is not applied.

    The arguments and errors are those of `ExclusionStore` and its `read_exclusions`.
    """
    store = ExclusionStore(log_path, [row.center for row in rows])
    exclusions = store.read_exclusions()
    for warning in store.list_warnings(exclusions):
        logger.warning(warning)
    return store.compute_mask(exclusions)


class ExclusionStore:
    """The exclusions of one log. Every call reads the file again, so several processes can edit it.

    Args:
        log_path: The log, the file that marks a tub, or the video whose frames are the rows.
        logged_paths: Each row's center image as the log names it, with forward slashes.

    Attributes:
        path: The `exclusions.json` beside the log or, if that is in an archive, beside the archive.
    """

    def __init__(self, log_path: Path, logged_paths: Sequence[str]) -> None:
        self.path = _get_sidecar_path(get_source_path(log_path).parent)
        self._log_path = log_path
        self._log_name = get_display_path(log_path).relative_to(self.path.parent).as_posix()
        self._logged_paths = logged_paths
        self._image_finder = ImageFinder(log_path.parent)
        self._match_image = cache(self._find_image_rows)  # the editor matches every name again after each change

    def read_exclusions(self) -> list[Exclusion]:
        """Return the log's exclusions. Raises UserError if the file is invalid, or belongs to other images."""
        return self._read_file()[self._log_name]

    def create_exclusion(self, rows: Sequence[int] | IntArray, reason: str = "") -> Exclusion:
        """Return an exclusion of one or more `rows`, without saving it. Those of a video must be consecutive."""
        if is_video(self._log_path) and (np.diff(np.unique(rows)) > 1).any():
            raise UserError("the rows of a video's exclusion must be consecutive. Exclude each range separately.")
        image_names = tuple(dict.fromkeys(map(self._get_image_name, rows)))
        return Exclusion(reason=reason, checksum=self._compute_checksum(rows[0]), image_names=image_names)

    def add_exclusion(self, exclusion: Exclusion) -> bool:
        """Save `exclusion`, and return whether it is new. Raises UserError if the file cannot be read or written."""
        with self._edit_exclusions() as exclusions:
            is_new = exclusion.id not in (other.id for other in exclusions)
            if is_new:
                exclusions.append(exclusion)
        return is_new

    def remove_exclusion(self, exclusion_id: str) -> Exclusion | None:
        """Delete and return the exclusion with `exclusion_id`, if there is one. Errors are as for `add_exclusion`."""
        with self._edit_exclusions() as exclusions:
            removed = next((exclusion for exclusion in exclusions if exclusion.id == exclusion_id), None)
            exclusions[:] = [exclusion for exclusion in exclusions if exclusion.id != exclusion_id]
        return removed

    def find_rows(self, exclusion: Exclusion) -> IntArray:
        """Return the ascending indices of the rows of `exclusion`."""
        if frame_range := self._find_frame_range(exclusion):
            frame_numbers = self._frame_numbers
            return np.flatnonzero((frame_numbers >= frame_range.start) & (frame_numbers < frame_range.stop))
        return np.unique(np.array([row for name in exclusion.image_names for row in self._match_image(name)], int))

    def compute_mask(self, exclusions: Sequence[Exclusion]) -> BoolArray:
        is_excluded = np.zeros(len(self._logged_paths), bool)
        for exclusion in exclusions:
            is_excluded[self.find_rows(exclusion)] = True
        return is_excluded

    def list_warnings(self, exclusions: Sequence[Exclusion]) -> list[str]:
        """Return a sentence for each reason that a stored exclusion, which might be expected to apply, does not."""
        warnings = []
        by_name = [item for item in exclusions if not self._find_frame_range(item)]
        unmatched_names = [name for item in by_name for name in item.image_names if not self._match_image(name)]
        if unmatched_names:
            warnings.append(
                f"{self.path} excludes {format_count(len(unmatched_names), 'image')} that {self._log_name} does not "
                f"have, such as {unmatched_names[0]!r:.100}. If the images were renamed, exclude them again."
            )
        for path, log_name, other_exclusions in self._list_other_logs():
            if path == self.path and other_exclusions and not self._is_other_file(log_name):
                warnings.append(f"{path} has exclusions for {log_name!r:.100}, which does not exist; none is applied.")
            elif any(item not in exclusions and self._verify_checksum(item) for item in other_exclusions):
                warnings.append(
                    f"{path} excludes some of the same images from {log_name}, which does not apply to "
                    f"{get_display_path(self._log_path)}. Exclude them there too, with --edit."
                )
        return warnings

    def require_writable(self) -> None:
        """Raise UserError if the file's directory is read-only."""
        if not files.is_writable(self.path):
            raise UserError(
                f"exclusions cannot be saved, because {self.path.absolute().parent} is read-only. "
                "Make it writable, or copy the recording."
            )

    @contextlib.contextmanager
    def _edit_exclusions(self) -> Iterator[list[Exclusion]]:
        self.require_writable()
        with lock_exclusions_file(self.path):
            exclusions_by_log = self._read_file()
            yield exclusions_by_log[self._log_name]
            write_exclusions_file(self.path, exclusions_by_log)

    def _read_file(self) -> ExclusionsByLog:
        """Return the file's contents, with an entry for this log that includes those stored under a previous name."""
        exclusions_by_log = read_exclusions_file(self.path)
        if self._log_name not in exclusions_by_log and get_source_path(self._log_path) != self._log_path:
            # The recording may have been zipped with its exclusions. The first edit copies them out of the archive.
            archived_path = _get_sidecar_path(self._log_path.parent)
            exclusions_by_log[self._log_name] = read_exclusions_file(archived_path).get(self._log_path.name, [])
        own_exclusions = exclusions_by_log.setdefault(self._log_name, [])
        self._require_same_images(own_exclusions)
        for log_name, exclusions in list(exclusions_by_log.items()):
            if log_name != self._log_name and self._is_previous_name(log_name, exclusions):
                own_exclusions += exclusions_by_log.pop(log_name)
        return exclusions_by_log

    def _is_previous_name(self, log_name: str, exclusions: Sequence[Exclusion]) -> bool:
        return not self._is_other_file(log_name) and any(map(self._verify_checksum, exclusions))

    def _is_other_file(self, log_name: str) -> bool:
        """Return whether the log `log_name`, or its archive, exists and is not this log in another letter case."""
        file_name = log_name.partition("/")[0]
        return file_name.lower() != self._log_name.lower() and os.path.lexists(self.path.parent / file_name)

    def _require_same_images(self, exclusions: Sequence[Exclusion]) -> None:
        # A name with a timestamp identifies its frame even if the file has been encoded again.
        numbered = [exclusion for exclusion in exclusions if parse_timestamp(exclusion.image_names[0]) is None]
        results = list(map(self._verify_checksum, numbered))
        if False in results and True not in results:
            raise UserError(
                f"{self.path} was made for other images: {numbered[results.index(False)].image_names[0]!r:.100} has "
                "changed. Move the file away or, if these are the same frames, set each crc32 in it to null."
            )

    def _list_other_logs(self) -> Iterator[tuple[Path, str, list[Exclusion]]]:
        """Yield the entries of the other logs in the file, and of the archives that the log may be extracted from."""
        for log_name, exclusions in self._read_file().items():
            if log_name != self._log_name:
                yield self.path, log_name, exclusions
        for directory in self.path.absolute().parents[1 : 1 + _MAX_ARCHIVE_DEPTH]:
            path = directory / EXCLUSIONS_FILE_NAME
            with contextlib.suppress(UserError):  # reported when one of its own logs is opened
                for log_name, exclusions in read_exclusions_file(path).items():
                    if is_archive(log_name.partition("/")[0]):
                        yield path, log_name, exclusions

    def _verify_checksum(self, exclusion: Exclusion) -> bool | None:
        """Return whether the first image of `exclusion` is unchanged, or None if that cannot be determined."""
        rows = self._match_image(exclusion.image_names[0])
        checksum = self._compute_checksum(rows[0]) if rows else None
        return None if None in (checksum, exclusion.checksum) else checksum == exclusion.checksum

    def _compute_checksum(self, row: int) -> int | None:
        """Return None for a row without an image file, such as a frame of a video."""
        path = self._image_finder.find_image(self._logged_paths[row])
        try:
            return zlib.crc32(Path(path).read_bytes()) if path else None
        except OSError:
            return None

    def _get_image_name(self, row: int) -> str:
        """Return a path relative to the log, because the logged one may be absolute, and change with the computer."""
        logged_path = self._logged_paths[row]
        path = self._image_finder.find_image(logged_path)
        if path:
            return path.removeprefix(f"{self._log_path.parent}{os.sep}").replace(os.sep, "/")
        is_unique = len(self._rows_by_base_name[get_image_key(logged_path)]) == 1
        return get_base_name(logged_path) if is_unique else logged_path

    def _find_frame_range(self, exclusion: Exclusion) -> range | None:
        """Return the frame numbers that a video's exclusion spans: `max_frame_rate_hz` selects which are rows."""
        if not is_video(self._log_path):
            return None
        frame_numbers = list(map(_parse_frame_number, exclusion.image_names))
        return None if min(frame_numbers) < 0 else range(min(frame_numbers), max(frame_numbers) + 1)

    @cached_property
    def _frame_numbers(self) -> IntArray:
        return np.array(list(map(_parse_frame_number, self._logged_paths)), int)

    @cached_property
    def _rows_by_base_name(self) -> dict[str, list[int]]:
        rows_by_base_name = defaultdict(list)
        for row, logged_path in enumerate(self._logged_paths):
            rows_by_base_name[get_image_key(logged_path)].append(row)
        return rows_by_base_name

    def _find_image_rows(self, image_name: str) -> list[int]:
        """Return the rows that have this image. Its directory matters only if it tells two images apart."""
        name = image_name.replace("\\", "/").strip().lower()
        rows = self._rows_by_base_name.get(get_image_key(name), [])
        if parse_timestamp(get_base_name(name)) is not None:
            return rows
        row_names = {row: self._get_image_name(row).lower() for row in rows}
        for candidate in (name, get_base_name(name)):  # a row's name has no directory if its file is missing
            if candidate in row_names.values():
                return [row for row in rows if row_names[row] == candidate]
        if "/" in name:
            return []
        if len(set(row_names.values())) > 1:
            choices = " or ".join(sorted(set(row_names.values())))
            raise UserError(f"{image_name!r:.100} in {self.path} is ambiguous. Write {choices:.200}.")
        return rows


def _parse_frame_number(image_name: str) -> int:
    """Return -1 if `image_name` is not that of a video's frame."""
    match = _VIDEO_FRAME_NAME.fullmatch(image_name)
    return int(match[1]) if match else -1


def _get_sidecar_path(directory: Path) -> Path:
    return find_file(directory, EXCLUSIONS_FILE_NAME) or directory / EXCLUSIONS_FILE_NAME
