"""The recordings that a model was trained on, so that `--from` can train on them again.

`sources.json` is in the run's directory and not in the model file, because people share models, and paths name users.
Format 2 adds `fingerprints` to the `logs` of format 1: for each recording, the hashes of a sample of its rows.
Its optional `camera_files` has the path of each recording's `--camera`, or null.
"""

import contextlib
import filecmp
import json
import logging
import math
import shutil
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from steerclone.core.arrays import FloatArray
from steerclone.datasets.archives import get_source_path
from steerclone.datasets.discovery import find_logs
from steerclone.datasets.recording import Recording
from steerclone.model_io.checkpoint import Checkpoint, wrap_model_errors
from steerclone.training import runs
from steerclone.utils.errors import UserError
from steerclone.utils.files import write_json
from steerclone.worlds.scenario import DEMONSTRATION_NAMES, DEMONSTRATION_PREFIX

logger = logging.getLogger(__name__)

FORMAT = 2
FILE_NAME = "sources.json"
FINGERPRINT_ROW_COUNT = 32
MIN_MATCHING_FRACTION = 0.5  # of those rows, so that a recording still matches after it is edited or appended to
#: By the name of their recording. The `simulator.h5` of releases up to 0.3.0 has the first.
_DEMONSTRATIONS_BY_RECORDING_NAME = {"built-in": "circuits"} | {
    f"{DEMONSTRATION_PREFIX}{name}": name for name in DEMONSTRATION_NAMES
}


@dataclass
class Sources:
    """The training data of a model, by whether it is still available."""

    logs: list[Path] = field(default_factory=list)  #: verified to hold the rows that were trained on
    demonstration_names: list[str] = field(default_factory=list)  #: of the built-in expert, which can be recorded again
    problems: list[str] = field(default_factory=list)  #: a clause for each recording that is unavailable


@dataclass(frozen=True)
class _StoredSources:
    """The lists in `sources.json`, which have an element for each recording, or are empty."""

    paths: list[Path] = field(default_factory=list)
    fingerprints: list[list[int]] = field(default_factory=list)
    camera_files: list[Path | None] = field(default_factory=list)


def write_sources(run_directory: Path, recordings: Sequence[Recording]) -> None:
    logs = [str(get_source_path(recording.log_path).absolute()) for recording in recordings]
    fingerprints = [_compute_fingerprint(recording) for recording in recordings]
    stored: dict[str, Any] = {"format": FORMAT, "logs": logs, "fingerprints": fingerprints}
    camera_files = [recording.camera_file for recording in recordings]
    if any(camera_files):
        stored["camera_files"] = [str(path.absolute()) if path else None for path in camera_files]
    write_json(run_directory / FILE_NAME, stored)


def restore_camera_files(model_path: Path, recordings: Sequence[Recording]) -> None:
    """Give each of `recordings` that has no `camera_file` the one with which the model was trained on it, if any.

    The recordings must not have been calibrated yet. A camera file that no longer exists is reported, and not used.
    """
    try:
        stored = _read_sources_file(model_path)
    except UserError:  # training on named DATA does not depend on this file
        return
    for path, fingerprint, camera_file in zip(stored.paths, stored.fingerprints, stored.camera_files, strict=False):
        for recording in recordings:
            is_same_path = get_source_path(recording.log_path).resolve() == path.resolve()
            if not camera_file or recording.camera_file or not is_same_path:
                continue
            if not _matches_fingerprint(recording, fingerprint):
                continue
            usage = f"{recording.name}: {model_path.name} was trained with --camera {camera_file}"
            if camera_file.is_file():
                recording.camera_file = camera_file
                logger.info(f"{usage}, which is used again.")
            else:
                logger.warning(f"{usage}, which has been moved or deleted. Pass --camera to keep that calibration.")


def copy_sources(model_path: Path, run_directory: Path) -> None:
    """Give the run of a converted model the sources of the original at `model_path`."""
    if path := _find_sources_file(model_path):
        shutil.copyfile(path, run_directory / FILE_NAME)


def find_sources(model: Checkpoint) -> Sources:
    """Look for each recording in the model's metadata at the path that its run's `sources.json` gives."""
    with wrap_model_errors(model.path):
        summary = model.metadata.get("data", {})
        entries = [(str(entry["name"]), int(entry["rows"])) for entry in summary.get("recordings", ())]
    if not entries:
        return Sources(problems=[f"{model.path.name} does not say what it was trained on"])

    stored = _read_sources_file(model.path)
    paths = stored.paths
    fingerprints = stored.fingerprints
    sources = Sources()
    matched_steering = []
    for index, (name, row_count) in enumerate(entries):
        path = paths[index] if index < len(paths) else None
        fingerprint = fingerprints[index] if index < len(fingerprints) else None
        recording = _open_matching_recording(path, row_count, fingerprint) if path else None
        if recording:
            sources.logs.append(recording.log_path)
            matched_steering.append(recording.get_column("steering")[:row_count])
        elif name in _DEMONSTRATIONS_BY_RECORDING_NAME:
            sources.demonstration_names.append(_DEMONSTRATIONS_BY_RECORDING_NAME[name])
        elif path is None:
            sources.problems.append(f"the path of {name} is unknown, as the model's run is not in {runs.DIRECTORY}")
        elif path.exists():
            sources.problems.append(f"{path} no longer holds the same recording")
        else:
            sources.problems.append(f"{path} has been moved or deleted")

    if (
        not fingerprints
        and len(sources.logs) == len(entries)
        and not _is_consistent_with_summary(matched_steering, summary)
    ):
        return Sources(problems=[f"the data at {', '.join(map(str, paths))} has changed"])
    return sources


def _hash_rows(recording: Recording) -> list[int]:
    """Hash each row's parsed time and steering, which are the same however the log is re-saved."""
    thousandths = np.round(1000 * np.nan_to_num(recording.table[["time_s", "steering"]].to_numpy())).astype("<i8")
    return [zlib.crc32(row.tobytes()) for row in thousandths]


def _compute_fingerprint(recording: Recording) -> list[int]:
    hashes = list(dict.fromkeys(_hash_rows(recording)))
    return hashes[:: math.ceil(len(hashes) / FINGERPRINT_ROW_COUNT)]


def _matches_fingerprint(recording: Recording, fingerprint: list[int]) -> bool:
    return bool(np.isin(fingerprint, _hash_rows(recording)).mean() >= MIN_MATCHING_FRACTION)


def _open_matching_recording(path: Path, row_count: int, fingerprint: list[int] | None) -> Recording | None:
    with contextlib.suppress(UserError, OSError):
        for recording in map(Recording.from_log, find_logs(path)):  # an archive may hold several
            if fingerprint is None:
                if len(recording.table) >= row_count:
                    return recording
            elif _matches_fingerprint(recording, fingerprint):
                return recording
    return None


def _is_consistent_with_summary(steering_columns: Sequence[FloatArray], summary: dict[str, Any]) -> bool:
    """Format 1 has no fingerprints, but the model's metadata has the moments of all its steering together."""
    steering = np.concatenate(steering_columns)
    expected = [summary.get("mean_steering", np.nan), summary.get("error_of_the_mean", np.nan)]
    return bool(np.allclose([steering.mean(), steering.var()], expected))


def _find_sources_file(model_path: Path) -> Path | None:
    """Find the latest run that holds this very model: under the working directory, or beside the model."""
    directories = (runs.DIRECTORY, model_path.parent / runs.DIRECTORY)
    candidates = [path for directory in directories for path in sorted(directory.glob(f"*/{FILE_NAME}"), reverse=True)]
    for path in (model_path.with_name(FILE_NAME), *candidates):
        with contextlib.suppress(OSError):
            if path.is_file() and filecmp.cmp(path.with_name(runs.MODEL_NAME), model_path, shallow=False):
                return path
    return None


def _read_sources_file(model_path: Path) -> _StoredSources:
    if not (path := _find_sources_file(model_path)):
        return _StoredSources()
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] > FORMAT:
            raise UserError(f"{path} has format {stored['format']}, which needs a newer steerclone.")
        return _StoredSources(
            paths=list(map(Path, stored["logs"])),
            fingerprints=list(stored.get("fingerprints", ())),
            camera_files=[Path(name) if name else None for name in stored.get("camera_files", ())],
        )
    except ValueError, LookupError, TypeError:
        raise UserError(f"{path} is damaged. Delete it, and name the model's recordings as DATA.") from None
