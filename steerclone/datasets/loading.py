"""Opening the recordings of a dataset, and reporting what in them may harm training."""

import logging
from collections.abc import Sequence
from pathlib import Path

from steerclone.datasets.audit.result import AuditResult
from steerclone.datasets.calibration.result import CalibrationSource
from steerclone.datasets.dataset import Dataset
from steerclone.datasets.discovery import add_unaided_log, find_all_logs
from steerclone.datasets.frame_cache import validate_frame_shapes
from steerclone.datasets.recording import Recording
from steerclone.datasets.statistics import compute_data_summary, list_data_warnings
from steerclone.utils.errors import UserError
from steerclone.utils.text import format_count

logger = logging.getLogger(__name__)

MAX_REPORTED_ISSUES = 5  # for each recording


def open_recordings(paths: Sequence[Path], camera_file: Path | None = None) -> list[Recording]:
    """Open every recording in `paths`. One that cannot be read is skipped with a message, unless none can be read.

    Raises:
        UserError: No recording can be read, or their frames differ in size.
    """
    logs = {log.resolve(): log for own_log in find_all_logs(paths) for log in add_unaided_log(own_log)}
    recordings = []
    errors = []
    for log in logs.values():
        try:
            recordings.append(Recording.from_log(log, camera_file))
        except UserError as error:
            errors.append(error)
    if not recordings:
        raise errors[0]
    for skipped in errors:
        logger.info(f"Skipped: {skipped}")
    validate_frame_shapes(recordings)  # before any time is spent on calibration
    return recordings


def report_data_problems(dataset: Dataset, *, is_fine_tuning: bool = False) -> None:
    """Log the skipped rows, any fallback to weaker labels or augmentation, and warnings about the data's coverage."""
    for recording in dataset.recordings:
        recording.report_skipped_rows()
        _report_calibration(recording)
        if excluded_count := recording.excluded_row_count:
            logger.info(f"{recording.name}: skipping {format_count(excluded_count, 'row')} marked as excluded.")
        if dataset.options.labels == "path" and recording.no_trajectory_reason and not recording.has_poses:
            logger.info(f"{recording.name}: labeled by logged steering, because {recording.no_trajectory_reason}.")
    if not any(recording.is_corrections for recording in dataset.recordings):  # those are short and one-sided by design
        for warning in list_data_warnings(compute_data_summary(dataset.recordings), is_fine_tuning=is_fine_tuning):
            logger.warning(warning)


def _report_calibration(recording: Recording) -> None:
    calibration = recording.calibration
    if calibration.source != CalibrationSource.PRESET or calibration.problem:
        logger.info(f"{recording.name}: {calibration.format_summary()}")
    if not calibration.vehicle:
        unknown = "the vehicle's response to steering" if calibration.camera else "the camera's geometry"
        logger.info(
            f"{recording.name}: {unknown} is unknown, so images are flipped and recolored, but not shifted or rotated. "
            "--camera FILE.toml can give the missing values."
        )


def report_audit_issues(dataset: Dataset) -> None:
    """Run the quick audit on each recording whose labels come from its log, and warn of what it finds."""
    first_row = 0
    for recording in dataset.recordings:
        if not recording.has_poses:
            audit = AuditResult.from_recording(recording, dataset.frames.make_frame_getter(first_row), quick=True)
            for issue in audit.issues[:MAX_REPORTED_ISSUES]:
                logger.warning(f"{recording.name}: {audit.format_issue(issue)}")
            if audit.issues:
                path = recording.log_path if recording.is_imported else recording.log_path.parent
                logger.info(
                    "To list every issue and repair them in a copy: "
                    f'python preprocess.py "{path}" --clean NEW_DIRECTORY'
                )
        first_row += len(recording.table)
