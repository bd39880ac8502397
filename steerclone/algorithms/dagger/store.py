"""A DAgger run on disk. Each stage is written atomically, so a run that is killed resumes at the stage that it was in.

Round 0 is the same for every method, and they share it.
"""

import contextlib
import hashlib
import json
import logging
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock

from steerclone.utils import files
from steerclone.utils.errors import UserError
from steerclone.utils.fingerprints import compute_package_fingerprint
from steerclone.utils.registry import get_plugin_paths
from steerclone.utils.version import __version__

logger = logging.getLogger(__name__)

FORMAT = 2  # format 1 has no `code`
MANIFEST_NAME = "run.json"
#: These replace the actual values in the digest, so that the runs of format 1 keep their names.
_FIXED_DIGEST_VALUES = {"learning_rate": 0.006, "safety": False}


class RunStore:
    def __init__(
        self, runs_directory: Path, settings: dict[str, Any], variant_name: str, scripts: Sequence[Path]
    ) -> None:
        """Open the run that has these `settings` and was made by this code, or create it.

        A run of an earlier release is adopted, and is then tied to this code like any other.
        """
        digest = hashlib.sha256(json.dumps(settings | _FIXED_DIGEST_VALUES, sort_keys=True).encode()).hexdigest()[:8]
        stem = f"dagger-seed-{settings['seed']}-{digest}"
        code = compute_package_fingerprint([*scripts, *get_plugin_paths()])
        self._variant_name = variant_name
        self.directory = _find_run(runs_directory, stem, code) or runs_directory / f"{stem}-{code}"
        manifest_path = self.directory / MANIFEST_NAME
        files.validate_output_file(manifest_path, ".json")
        with files.write_atomically(manifest_path, backup=False) as partial:
            partial.write_text(
                json.dumps({"format": FORMAT, "version": __version__, "code": code, **settings}, indent=2)
            )

    def get_round_directory(self, round_index: int) -> Path:
        return self.directory / (f"{self._variant_name}/round-{round_index}" if round_index else "round-0")

    @contextlib.contextmanager
    def lock_round(self, round_index: int) -> Iterator[None]:
        """Another process that needs the same round waits, and then finds its stages complete."""
        directory = self.get_round_directory(round_index)
        directory.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(directory / "lock")
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            logger.info(f"Waiting for another process, which is working in {directory}.")
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def run_stage(self, round_index: int, name: str, function: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
        """Return the result of `function`, now or from an earlier attempt. It fills the directory that it is given."""
        directory = self.get_round_directory(round_index) / name
        if not directory.exists():
            partial_directory = directory.with_name(name + files.PARTIAL_MARKER)
            shutil.rmtree(partial_directory, ignore_errors=True)
            partial_directory.mkdir()
            files.write_json(partial_directory / "result.json", function(partial_directory))
            partial_directory.rename(directory)
        return _read_json(directory / "result.json", self.directory)


def _find_run(runs_directory: Path, stem: str, code: str) -> Path | None:
    paths = sorted(runs_directory.glob(f"{stem}-*/{MANIFEST_NAME}"), key=lambda path: -path.stat().st_mtime)
    manifests = {path.parent: _read_json(path, path.parent) for path in paths}
    for directory, manifest in manifests.items():
        if manifest.get("code") == code:
            return directory
    # Once this release has a run, other code means an edit rather than an upgrade.
    if not manifests or any(manifest.get("version") == __version__ for manifest in manifests.values()):
        return None
    directory, manifest = next(iter(manifests.items()))
    if manifest.get("format", FORMAT) > FORMAT:
        raise UserError(f"{directory} has format {manifest['format']}, which needs a newer steerclone.")
    logger.info(
        f"Continuing the run that steerclone {manifest.get('version')} began. "
        f"If you have also edited the code since, delete {directory} to start again."
    )
    return directory


def _read_json(path: Path, run_directory: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except OSError, ValueError, TypeError:
        raise UserError(f"{path} is missing or damaged. Delete {run_directory} to start this run again.") from None
