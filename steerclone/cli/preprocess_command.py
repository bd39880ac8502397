"""The command line and the output of `preprocess.py`."""

import argparse
import logging
from pathlib import Path

from steerclone.cli.edit_command import add_editor_options, validate_editor_options
from steerclone.cli.options import add_camera_option
from steerclone.cli.outputs import validate_output
from steerclone.datasets.audit.repair import validate_repair_directory, write_repaired_copy
from steerclone.datasets.audit.result import AuditResult, audit_recording
from steerclone.datasets.calibration.camera_file import format_camera_file
from steerclone.datasets.discovery import find_log
from steerclone.datasets.driving_log import LOG_COLUMNS, get_base_name, report_skipped_rows
from steerclone.datasets.frame_cache import validate_images
from steerclone.datasets.layout import CAMERA_FILE_NAME
from steerclone.datasets.readers import read_rows
from steerclone.datasets.recording import Recording
from steerclone.datasets.statistics import compute_data_summary, format_data_summary, list_data_warnings
from steerclone.datasets.table import find_file
from steerclone.utils import files
from steerclone.utils.errors import UserError
from steerclone.utils.schema import to_stored
from steerclone.utils.text import format_count

logger = logging.getLogger(__name__)

AUDIT_REPORT_NAME = "audit.html"


def parse_preprocess_arguments() -> argparse.Namespace:
    """Parse the command line, find the recording's log as `log_path`, and validate the outputs."""
    parser = argparse.ArgumentParser(description="Summarize a recording, and warn of what will harm training.")
    parser.add_argument(
        "data",
        type=Path,
        metavar="DATA",
        help="A recording's directory, its driving_log.csv, a zip file, a Donkeycar tub, a log to import, "
        "or a video with its CSV.",
    )
    parser.add_argument(
        "--csv",
        metavar="FILE",
        help="Write the parsed rows, without opening any image (- for stdout). "
        "Speeds are converted to mph only if the header states their unit.",
    )
    parser.add_argument("--json", metavar="FILE", help="Write the summary as JSON (- for stdout).")
    parser.add_argument("--audit", action="store_true", help="Check the log against the images, and list suspect rows.")
    parser.add_argument(
        "--report", type=Path, metavar="FILE", help=f"Audit, and write the report here (default: {AUDIT_REPORT_NAME})."
    )
    parser.add_argument(
        "--clean", type=Path, metavar="DIR", help="Audit, and write a repaired copy in this new directory."
    )
    _add_calibration_options(parser)
    add_editor_options(parser)
    args = parser.parse_args()
    validate_editor_options(parser, args)
    if args.csv == args.json == "-":
        parser.error("only one of --csv and --json can be -")
    args.audit = args.audit or bool(args.report or args.clean)
    for name in ("csv", "json", "report", "clean", "calibration", "save_camera"):
        if args.edit and getattr(args, name):
            parser.error(f"--edit writes only the exclusions. Run --{name.replace('_', '-')} separately")
    args.log_path = find_log(args.data)
    inputs = [args.log_path, args.camera]
    outputs = ((args.csv, ".csv"), (args.json, ".json"), (args.report, ".html"), (args.calibration, ".png"))
    for destination, suffix in outputs:
        validate_output(destination, suffix, inputs=inputs)
    if args.save_camera and _is_new_own_camera_file(args.save_camera, args.log_path):
        files.validate_output_file(args.save_camera, ".toml")
    else:
        validate_output(args.save_camera, ".toml", inputs=inputs)
    return args


def _add_calibration_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("calibration")
    add_camera_option(group, "DATA")
    group.add_argument(
        "--calibration",
        type=Path,
        metavar="FILE.png",
        help="Draw the horizon and the driven path on frames of the recording, and write that image here.",
    )
    group.add_argument(
        "--save-camera",
        type=Path,
        metavar="FILE.toml",
        help="Write the calibration as a camera file, which can be the recording's camera.toml if it has none yet.",
    )


def _is_new_own_camera_file(path: Path, log_path: Path) -> bool:
    """Return whether `path` is the camera file of this recording, which has none. No other output may create it."""
    directory = log_path.parent
    return path.resolve() == directory.resolve() / CAMERA_FILE_NAME and not find_file(directory, CAMERA_FILE_NAME)


def write_parsed_rows(log_path: Path, destination: str) -> None:
    log = read_rows(log_path)
    report_skipped_rows(log_path, log.skipped_rows)
    rows = []
    for row in log.rows:
        image_names = [path and get_base_name(path) for path in (row.center, row.left, row.right)]
        rows.append([*image_names, row.steering, row.throttle, row.brake, row.speed])
    files.write_csv(destination, LOG_COLUMNS, rows)


def inspect_recording(args: argparse.Namespace) -> None:
    """Check every image, audit the recording if asked, and write the results."""
    recording = Recording.from_log(args.log_path, args.camera)
    if args.clean:
        validate_repair_directory(recording, args.clean)
    audit = None
    if args.audit:
        audit = audit_recording(recording)
    else:
        validate_images(recording)
    recording.require_images()
    if not audit:  # the audit has reported them
        recording.report_skipped_rows()

    summary = compute_data_summary([recording])
    if args.json:
        skipped_rows = [to_stored(row) for row in sorted(recording.skipped_rows)]
        result = to_stored(summary) | {"left_out": skipped_rows, "warnings": list_data_warnings(summary)}
        if summary.excluded_row_count:
            result["excluded_rows"] = summary.excluded_row_count
        result["calibration"] = recording.calibration.to_json()
        files.write_json(args.json, result | (audit.to_json() if audit else {}))
    if "-" not in (args.csv, args.json):
        print(format_data_summary(summary, recording.calibration))
        if audit:
            print(audit.format_summary())
    if audit and args.clean:
        _write_clean_copy(audit, args.clean)
    if audit and (args.report or not args.json):
        _write_report(audit, args.report, args.clean)
    if args.calibration:
        from steerclone.reporting.calibration_figure import write_calibration_figure

        write_calibration_figure(args.calibration, recording)
        logger.info(f"Wrote {args.calibration}.")
    if args.save_camera:
        _write_camera_file(args.save_camera, recording)


def _write_clean_copy(audit: AuditResult, output_directory: Path) -> None:
    message = f"Wrote {format_count(write_repaired_copy(audit, output_directory), 'row')} in {output_directory}"
    if excluded_count := audit.recording.excluded_row_count:
        message += f", without {format_count(excluded_count, 'excluded row')}"
    logger.info(f"{message}.")


def _write_camera_file(path: Path, recording: Recording) -> None:
    if not recording.camera:
        raise UserError(f"{recording.name} has no calibration to save, because {recording.calibration.problem}.")
    files.write_text(path, format_camera_file(recording.camera, recording.vehicle))
    logger.info(f"Wrote {path}.")


def _write_report(audit: AuditResult, path: Path | None, clean_directory: Path | None) -> None:
    """By default the report goes in the working directory or, if that is read-only, in the repaired copy."""
    from steerclone.reporting.audit_report import write_audit_report

    defaults = [directory / AUDIT_REPORT_NAME for directory in (Path(), clean_directory) if directory]
    path = path or next(filter(files.is_writable, defaults), None)
    if not path:
        logger.info(
            f"The working directory is read-only, so there is no {AUDIT_REPORT_NAME}. Name a file with --report."
        )
        return
    write_audit_report(path, audit)
    logger.info(f"Wrote {path}.")
