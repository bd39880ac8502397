"""Directories in the user's cache that are built once, appear atomically, and are deleted when long unused."""

import contextlib
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

MAX_UNUSED_DAYS = 14  # after which a cache entry is deleted

_SECONDS_PER_DAY = 24 * 3600


def get_cache_entry(cache_name: str, key: object, build_entry: Callable[[Path], None]) -> Path:
    """Return the directory for `key` in the cache `cache_name`, and build it if it is absent.

    Args:
        cache_name: Includes the version of the entries' layout.
        key: Everything that the contents depend on. Its `repr` is hashed.
        build_entry: Fills an empty directory, which becomes the entry only if it returns.
    """
    import platformdirs  # lazily, because drive.py does not need it

    cache_directory = platformdirs.user_cache_path("steerclone") / cache_name
    entry = cache_directory / hashlib.sha256(ascii(key).encode()).hexdigest()[:16]
    if not entry.is_dir():
        cache_directory.mkdir(parents=True, exist_ok=True)
        _prune_cache(cache_directory)
        with tempfile.TemporaryDirectory(prefix="partial-", dir=cache_directory) as temporary_directory:
            partial_entry = Path(temporary_directory, entry.name)
            partial_entry.mkdir()
            build_entry(partial_entry)
            try:
                partial_entry.rename(entry)
            except OSError:
                if not entry.is_dir():  # otherwise another process finished first
                    raise
    os.utime(entry)  # the time of last use, for `_prune_cache`
    return entry


def _prune_cache(cache_directory: Path) -> None:
    """Delete the entries unused for MAX_UNUSED_DAYS, including those of a build that was killed."""
    cutoff_time_s = time.time() - MAX_UNUSED_DAYS * _SECONDS_PER_DAY
    for entry in cache_directory.iterdir():
        with contextlib.suppress(OSError):  # another process may be pruning too
            if entry.stat().st_mtime < cutoff_time_s:
                # Renamed first, so that an interrupted deletion cannot leave an incomplete entry under a valid key.
                shutil.rmtree(entry.rename(entry.with_suffix(".stale")))
