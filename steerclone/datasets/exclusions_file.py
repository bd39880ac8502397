"""The format of `exclusions.json`, which lists the images that training excludes, for each log in its directory.

    {"format": 1, "logs": {"driving_log.csv": [{"reason": "crash", "images": ["IMG/1.jpg"], "crc32": 305419896}]}}

The reader is strict: whatever it skipped would be trained on, and would be lost at the next write.
"""

import hashlib
import json
import os
import tempfile
from collections import Counter
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import filelock

from steerclone.datasets.archives import get_display_path
from steerclone.utils import files
from steerclone.utils.errors import UserError, format_error
from steerclone.utils.schema import Key, get_keys, read_stored_fields, to_stored

FORMAT_VERSION = 1
MAX_FILE_BYTES = 200_000_000  # several million image names
LOCK_TIMEOUT_S = 10.0


@dataclass(frozen=True, kw_only=True)
class Exclusion:
    """A set of rows, identified by their center images, so that it does not depend on the order of a log's lines."""

    reason: Annotated[str, Key("reason")] = ""
    #: Of the file `image_names[0]`. It distinguishes recordings that number their images alike, as all tubs do.
    checksum: Annotated[int | None, Key("crc32")] = None
    image_names: Annotated[tuple[str, ...], Key("images")]  #: relative to the log's directory, with forward slashes

    @cached_property
    def id(self) -> str:
        """A hash of the contents, which is therefore the same in every process."""
        return hashlib.sha256(ascii((self.reason, self.image_names)).encode()).hexdigest()[:16]


#: By the path of the log, relative to the file's directory
type ExclusionsByLog = dict[str, list[Exclusion]]


def read_exclusions_file(path: Path) -> ExclusionsByLog:
    """Return the contents of `path`, which are empty if it does not exist. Raises UserError if it is invalid."""
    if not os.path.lexists(path):
        return {}
    try:
        if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it must be a file of at most {MAX_FILE_BYTES // 10**6} MB")
        return _parse_document(json.loads(path.read_bytes(), object_pairs_hook=_create_unique_dict))
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(
            f"{get_display_path(path)} cannot be read, so the excluded rows are unknown ({format_error(error):.200}). "
            "Correct it, or move it away to use every row."
        ) from None


def write_exclusions_file(path: Path, exclusions_by_log: ExclusionsByLog) -> None:
    """Replace `path` atomically. The caller holds `lock_exclusions_file` from before it reads the previous contents."""
    logs = {log_name: list(map(to_stored, exclusions)) for log_name, exclusions in exclusions_by_log.items()}
    text = json.dumps({"format": FORMAT_VERSION, "logs": logs}, indent=2, ensure_ascii=False)
    try:
        with files.write_atomically(path, backup=False) as partial_path:
            # The escape of an undecodable byte in a file name is also its JSON escape.
            partial_path.write_text(text + "\n", encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise UserError(f"cannot write {path} ({error.strerror}), so the change is not saved.") from None


def lock_exclusions_file(path: Path) -> AbstractContextManager[object]:
    """Return a context manager that excludes other writers. The lock file is kept out of the recording."""
    digest = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:16]
    lock_path = Path(tempfile.gettempdir()) / f"steerclone-exclusions-{digest}.lock"
    try:
        return filelock.FileLock(lock_path).acquire(LOCK_TIMEOUT_S)
    except OSError as error:  # includes the timeout
        raise UserError(f"cannot lock {path}, so the change is not saved: {format_error(error)}") from None


def _create_unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key!r} is repeated")
    return dict(pairs)


def _parse_document(document: Any) -> ExclusionsByLog:
    version = document.get("format") if isinstance(document, dict) else None
    if type(version) is int and version > FORMAT_VERSION:
        raise ValueError(f"its format is {version}, which needs a newer steerclone")
    if version != FORMAT_VERSION or set(document) != {"format", "logs"} or not isinstance(document["logs"], dict):
        raise ValueError(f'expected {{"format": {FORMAT_VERSION}, "logs": {{...}}}} with no other key')
    exclusions_by_log = {}
    for log_name, items in document["logs"].items():
        if not isinstance(items, list):
            raise ValueError(f"the value of {log_name!r} must be a list")
        exclusions_by_log[log_name] = [
            _parse_exclusion(item, f"item {number} of {log_name!r}") for number, item in enumerate(items, 1)
        ]
    return exclusions_by_log


def _parse_exclusion(item: Any, location: str) -> Exclusion:
    keys = get_keys(Exclusion).values()
    if not isinstance(item, dict) or not set(item) <= set(keys):
        raise ValueError(f"{location} must be an object with no keys other than {', '.join(keys)}")
    image_names = item.get("images")
    if not (isinstance(image_names, list) and image_names and all(isinstance(name, str) for name in image_names)):
        raise ValueError(f"images in {location} must be a list of one or more file names")
    if not isinstance(item.get("reason", ""), str) or not isinstance(item.get("crc32"), int | None):
        raise ValueError(f"reason in {location} must be a string, and crc32 an integer")
    return Exclusion(**read_stored_fields(Exclusion, item | {"images": tuple(image_names)}))
