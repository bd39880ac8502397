"""The cache of built-in demonstrations."""

import contextlib
import functools
import hashlib
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import platformdirs

from steerclone.datasets.writer import LogRecord, LogWriter
from steerclone.utils import parallel
from steerclone.utils.fingerprints import compute_fingerprint, find_dependencies
from steerclone.worlds.demonstration_episodes import DEMONSTRATIONS
from steerclone.worlds.pose_sets.circuits import CIRCUIT_COUNT, record_circuit_poses
from steerclone.worlds.pose_sets.varied import VARIED_CIRCUIT_COUNT, record_varied_poses
from steerclone.worlds.scenario import DEMONSTRATION_PREFIX

logger = logging.getLogger(__name__)

#: Saves the images of the track with the given index in the given directory, and returns its log records.
type TrackRecorder = Callable[[Path, int], list[LogRecord]]

CHECKSUM_FILE_NAME = "whole"
CACHE_EXPIRY_S = 24 * 3600  # for the entries of other versions of the code, and those of killed runs


def get_demonstrations(name: str = "circuits", ray_address: str | None = None) -> Path:
    """Return the directory of a set of demonstrations in the user's cache. Record it first if it is missing or damaged.

    Args:
        name: One of `scenario.DEMONSTRATION_NAMES`.
        ray_address: The Ray cluster to record on. None uses local processes.
    """
    cache_directory = platformdirs.user_cache_path("steerclone") / "demonstrations"
    # Keyed by the source code that renders them, so that a change to the simulator invalidates them.
    version_directory = cache_directory / compute_fingerprint(find_dependencies(Path(__file__)))
    directory = version_directory / f"{DEMONSTRATION_PREFIX}{name}"
    if _is_complete(directory):
        version_directory.touch()
        return directory

    record_track: TrackRecorder
    if name == "circuits":
        record_track = record_circuit_poses
        track_count = CIRCUIT_COUNT
    elif name == "varied":
        record_track = record_varied_poses
        track_count = VARIED_CIRCUIT_COUNT
    else:
        record_track = DEMONSTRATIONS[name].record_episode
        track_count = DEMONSTRATIONS[name].episode_count
    logger.info(f"Recording the expert on {track_count} tracks, into {cache_directory}.")
    cache_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="partial-", dir=cache_directory) as temporary_directory:
        partial_directory = Path(temporary_directory) / directory.name
        _record_tracks(partial_directory, record_track, track_count, ray_address)
        (partial_directory / CHECKSUM_FILE_NAME).write_text(_compute_checksum(partial_directory))
        if not _is_complete(directory):  # a concurrent process may have finished first
            shutil.rmtree(directory, ignore_errors=True)
            version_directory.mkdir(exist_ok=True)
            partial_directory.rename(directory)
    for entry in cache_directory.iterdir():
        if entry != version_directory and time.time() - entry.stat().st_mtime > CACHE_EXPIRY_S:
            shutil.rmtree(entry, ignore_errors=True)
    return directory


def _record_tracks(directory: Path, record_track: TrackRecorder, track_count: int, ray_address: str | None) -> None:
    record_into_directory = functools.partial(record_track, directory)
    with contextlib.closing(LogWriter(directory)) as log_writer:
        for records in parallel.map_in_parallel(record_into_directory, range(track_count), "Recording", ray_address):
            for record in records:
                log_writer.add_record(record)


def _compute_checksum(directory: Path) -> str:
    """Hash the contents of the CSV files, and the names and sizes of the images."""
    image_sizes = [
        sorted((entry.name, entry.stat().st_size) for entry in os.scandir(subdirectory))
        for subdirectory in sorted(directory.glob("*/"))
    ]
    digest = hashlib.sha256(repr(image_sizes).encode())
    for csv_path in sorted(directory.glob("*.csv")):
        digest.update(csv_path.read_bytes())
    return digest.hexdigest()


def _is_complete(directory: Path) -> bool:
    try:
        return (directory / CHECKSUM_FILE_NAME).read_bytes() == _compute_checksum(directory).encode()
    except OSError:
        return False
