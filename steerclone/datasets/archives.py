"""Zipped recordings, which are extracted once into the user's cache and then read like any other directory."""

import contextlib
import lzma
import os
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from steerclone.datasets.cache import get_cache_entry
from steerclone.utils.errors import UserError, format_error

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z", ".rar")
MAX_MEMBER_COUNT = 3_000_000  # a million rows with three cameras
MAX_EXPANSION_RATIO = 100  # images hardly compress, and a log compresses about tenfold

_CACHE_NAME = "archives-v1"
#: The file in each cache entry that holds the path of its archive
_SOURCE_NAME = ".source"
_BLOCK_BYTES = 4096  # the disk space that even the smallest file takes
_MIN_ARCHIVE_BYTES = 10**6  # a smaller archive may expand as much as one of this size
_ENCRYPTED_FLAG = 0x1  # of a zip member's general-purpose bits


def is_archive(name: str) -> bool:
    return name.lower().endswith(ARCHIVE_SUFFIXES)


def list_file_names(archive: Path) -> list[str]:
    """Return the base name of each member, without extracting any."""
    with _open_zip(archive) as zip_file:
        return [PurePosixPath(member.filename).name for member in zip_file.infolist()]


def extract_archive(archive: Path) -> Path:
    """Return a directory with the contents of `archive`, named after it. It is extracted unless it is in the cache.

    Raises:
        UserError: `archive` is not a zip file, or is encrypted, corrupted or too large.
    """
    encoded_path = os.fsencode(archive.resolve())
    directory_name = archive.stem.strip(". ") or "recording"
    with _open_zip(archive) as zip_file:
        members = zip_file.infolist()

        def build_entry(entry: Path) -> None:
            _check_size(archive, members, entry.parents[1])
            # This creates no link, and no file outside the directory.
            zip_file.extractall(entry / directory_name, members)
            (entry / _SOURCE_NAME).write_bytes(encoded_path)

        checksums = [(member.filename, member.file_size, member.CRC) for member in members]
        return get_cache_entry(_CACHE_NAME, (encoded_path, archive.stem, checksums), build_entry) / directory_name


def get_source_path(path: Path) -> Path:
    """Return the archive that `path` was extracted from, or `path` itself if it was not."""
    entry = _find_cache_entry(path)
    return Path(os.fsdecode((entry / _SOURCE_NAME).read_bytes())) if entry else path


def get_display_path(path: Path) -> Path:
    """Return `path` as a message should show it: `day3.zip/driving_log.csv` rather than its copy in the cache."""
    entry = _find_cache_entry(path)
    return get_source_path(path).joinpath(*path.relative_to(entry).parts[1:]) if entry else path


def _find_cache_entry(path: Path) -> Path | None:
    for parent in path.parents:
        if parent.parent.name == _CACHE_NAME and (parent / _SOURCE_NAME).is_file():
            return parent
    return None


@contextlib.contextmanager
def _open_zip(archive: Path) -> Iterator[zipfile.ZipFile]:
    """Open `archive`, and turn a failure to read or extract it into a UserError."""
    remedy = "Extract it, and pass the directory."
    if archive.suffix.lower() != ".zip":
        raise UserError(f"{archive} is a {archive.suffix} archive, and only .zip is read. {remedy}")
    try:
        with zipfile.ZipFile(archive) as zip_file:
            for member in zip_file.infolist():
                member.filename = member.filename.replace("\\", "/")  # as Windows PowerShell 5 writes them
            if any(member.flag_bits & _ENCRYPTED_FLAG for member in zip_file.infolist()):
                raise UserError(f"{archive} is encrypted. {remedy}")
            yield zip_file
    except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, ValueError) as error:
        raise UserError(f"{archive} is damaged or incomplete ({format_error(error):.100}). Copy it again.") from None
    except (NotImplementedError, OSError) as error:
        raise UserError(f"cannot extract {archive} ({format_error(error):.200}). {remedy}") from None


def _check_size(archive: Path, members: list[zipfile.ZipInfo], cache_directory: Path) -> None:
    """Reject an archive bomb. The declared sizes can be trusted, because `zipfile` never reads past them."""
    size_bytes = sum(member.file_size + _BLOCK_BYTES for member in members)
    max_size_bytes = MAX_EXPANSION_RATIO * max(archive.stat().st_size, _MIN_ARCHIVE_BYTES)
    if len(members) > MAX_MEMBER_COUNT or size_bytes > max_size_bytes:
        raise UserError(
            f"{archive} expands to {len(members):,} files and {size_bytes / 1e6:,.0f} MB; the limits are "
            f"{MAX_MEMBER_COUNT:,} files and {MAX_EXPANSION_RATIO} times its size. If you trust it, extract it."
        )
    if size_bytes > shutil.disk_usage(cache_directory).free:
        raise UserError(
            f"{archive} needs {size_bytes / 1e6:,.0f} MB in {cache_directory}, which has less free space. "
            "Extract it on another disk, and pass the directory."
        )
