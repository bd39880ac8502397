"""An audit as a self-contained HTML file, with example images of each suspect segment."""

import functools
import hashlib
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from matplotlib.figure import Figure

from steerclone.core.arrays import IntArray
from steerclone.core.geometry import CAMERAS
from steerclone.core.images import encode_jpeg, read_image
from steerclone.datasets.audit.issues import AuditIssue, IssueType, split_runs
from steerclone.datasets.audit.ranges import MAX_LISTED_RANGES
from steerclone.datasets.audit.result import AuditResult, find_flagged_rows
from steerclone.datasets.recording import CENTER_CAMERA, Recording
from steerclone.datasets.statistics import (
    TURNING_THRESHOLD,
    compute_data_summary,
    format_data_summary,
    list_data_warnings,
)
from steerclone.datasets.trajectory import MOVING_MPH
from steerclone.reporting import plots
from steerclone.reporting.definitions import Term
from steerclone.reporting.html import create_template_environment
from steerclone.reporting.redaction import redact_directories
from steerclone.utils import files
from steerclone.visualization.overlay import annotate_frame

MAX_EXAMPLE_COUNT = 60  #: issues that are shown with images
IMAGES_PER_EXAMPLE = 3
MIN_IMAGE_WIDTH_PX = 320  #: a narrower frame is enlarged, so that its status bar is legible
MAX_IMAGE_WIDTH_PX = 640  #: a wider frame is reduced, which limits the size of the page
PLOT_MARGIN_ROWS = 30  #: on each side of a segment

_ISSUE_TERMS = {
    IssueType.INVERTED_STEERING: Term(
        "Opposite steering",
        "The images show the car turning one way, and the log has steering to the other. --clean inverts it.",
    ),
    IssueType.REVERSING: Term(
        "Reversing",
        "The images show the car moving backward, or it turns against its steering on the brake or reverse throttle. "
        "--clean drops these rows.",
    ),
    IssueType.STEERING_LAG: Term(
        "Out of sync",
        "The steering matches the turn in the images only when shifted by this many rows. --clean shifts it.",
    ),
    IssueType.SWAPPED_CAMERAS: Term(
        "Wrong columns",
        "The three images fit together in an order other than center, left, right. --clean reorders them.",
    ),
    IssueType.OFF_ROAD: Term(
        "Off the road", "The ground in front of the car has the colors of the roadside. --clean drops these rows."
    ),
    IssueType.DUPLICATE_FRAMES: Term(
        "Duplicates",
        "The center image is byte-identical to an earlier one, although the car is moving. --clean drops these rows.",
    ),
    IssueType.NO_TRACK: Term(
        "No track",
        "The images show no forward motion, and resemble none that do: the car is carried, overturned or covered. "
        "--clean drops these rows.",
    ),
    IssueType.STUCK: Term(
        "Stuck", "The images stay the same although the throttle is applied. --clean drops these rows."
    ),
}
_SUMMARY_TERMS = (
    Term("Drive", "An uninterrupted run of rows."),
    Term("Stationary", f"The fraction of rows at {MOVING_MPH:g} mph or less, scaled by the size of the car."),
    Term(
        "Turning", f"The fraction of rows whose smoothed steering (-1 to 1) exceeds {TURNING_THRESHOLD} to that side."
    ),
    Term("Squared error", "The mean squared error of a constant prediction. A useful model has a lower one."),
    Term("Labels", "The source of the steering that a model is trained to predict."),
)


@dataclass(frozen=True)
class _CaptionedImage:
    caption: str
    jpeg: bytes


@dataclass(frozen=True)
class _IssueEntry:
    text: str
    detail: str
    images: list[_CaptionedImage]  #: empty if the issue has no example
    plot_yaw: Callable[..., Figure] | None  #: takes `is_narrow`


def write_audit_report(path: Path, result: AuditResult) -> None:
    """Write the recording's summary, every issue and skipped row, and images of up to MAX_EXAMPLE_COUNT issues."""
    recording = result.recording
    summary = compute_data_summary([recording])
    issue_types = {issue.type for issue in result.issues}
    original_rows = _find_original_rows(recording) if IssueType.DUPLICATE_FRAMES in issue_types else {}
    example_indices = _select_example_issues(result.issues)
    entries = [
        _IssueEntry(
            result.format_issue(issue),
            _describe_lines(result, issue, original_rows),
            _render_images(recording, issue, original_rows) if index in example_indices else [],
            _make_yaw_plotter(result, issue) if index in example_indices else None,
        )
        for index, issue in enumerate(result.issues)
    ]
    speed_notes = recording.speed_unit.list_notes()  # which are among the result's remarks
    template = create_template_environment().get_template("audit.html")
    text = template.render(
        result=result,
        entries=entries,
        issue_terms=[term for issue_type, term in _ISSUE_TERMS.items() if issue_type in issue_types],
        skipped_groups=_describe_skipped_rows(recording),
        notes=[redact_directories(note, recording.log_path) for note in recording.notes if note not in speed_notes],
        calibration_summary=redact_directories(recording.calibration.format_summary(), recording.log_path),
        warnings=list_data_warnings(summary),
        summary_rows=_split_summary(format_data_summary(summary)),
        summary_terms=_SUMMARY_TERMS,
    )
    files.write_text(path, text)


def _split_summary(text: str) -> list[tuple[str, str]]:
    """Return the (label, text) rows of `format_data_summary`, without its warnings."""
    unwrapped = re.sub(r"\n +", "; ", text)
    return re.findall(r"^(\w+) +(.*)$", unwrapped, re.MULTILINE)


def _describe_skipped_rows(recording: Recording) -> list[str]:
    """Return a sentence for each reason, with all of its lines."""
    lines_by_reason: dict[str, list[int]] = {}
    for line, reason in sorted(recording.skipped_rows):
        lines_by_reason.setdefault(reason, []).append(line)
    return [
        f"{_format_all_lines(recording, lines)}: {redact_directories(reason, recording.log_path)}"
        for reason, lines in lines_by_reason.items()
    ]


def _format_all_lines(recording: Recording, lines: Sequence[int] | IntArray) -> str:
    """Unlike `format_ranges`, list every range, however many there are."""
    numbers = np.unique(lines)
    runs = split_runs(numbers)
    ranges = ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"{recording.row_noun.capitalize()}{'s' if len(numbers) > 1 else ''} {ranges}"


def _describe_lines(result: AuditResult, issue: AuditIssue, original_rows: Mapping[int, int]) -> str:
    """Return what `format_issue` omits: scattered lines, and the originals of duplicates."""
    recording = result.recording
    lines = result.get_flagged_lines(issue)
    sentences = []
    if np.count_nonzero(np.diff(lines) > 1) >= MAX_LISTED_RANGES:
        sentences.append(f"{_format_all_lines(recording, lines)}.")
    if issue.type == IssueType.DUPLICATE_FRAMES:
        rows = [original_rows[row] for row in issue.rows.tolist() if row in original_rows]
        if rows:
            original_lines = recording.get_column("line")[rows].tolist()
            sentences.append(f"First seen in {_format_all_lines(recording, original_lines).lower()}.")
    return " ".join(sentences)


def _find_original_rows(recording: Recording) -> dict[int, int]:
    """Map each row whose center image is byte-identical to an earlier one to the first row with that image."""
    first_rows: dict[bytes, int] = {}
    original_rows = {}
    for row, paths in enumerate(recording.image_paths):
        if center_path := paths[CENTER_CAMERA]:
            first_row = first_rows.setdefault(hashlib.blake2b(Path(center_path).read_bytes()).digest(), row)
            if first_row != row:
                original_rows[row] = first_row
    return original_rows


def _select_example_issues(issues: Sequence[AuditIssue]) -> set[int]:
    """Return the indices of the longest issues of each type in turn, so that no type displaces another."""
    type_counts: Counter[IssueType] = Counter()
    ranks = {}
    for index, issue in sorted(enumerate(issues), key=lambda item: -len(item[1].rows)):
        type_counts[issue.type] += 1
        ranks[index] = type_counts[issue.type]
    return set(sorted(ranks, key=ranks.__getitem__)[:MAX_EXAMPLE_COUNT])


def _render_images(recording: Recording, issue: AuditIssue, original_rows: Mapping[int, int]) -> list[_CaptionedImage]:
    image_mask = recording.get_image_mask()
    rows = find_flagged_rows(recording, issue)
    if issue.type == IssueType.SWAPPED_CAMERAS:
        row = _select_example_rows(recording, rows[image_mask[rows].all(axis=1)])[0]
        return [_render_camera_column(recording, row, name) for name in ("left", "center", "right")]
    example_rows = _select_example_rows(recording, rows[image_mask[rows, CENTER_CAMERA]])
    images = [_render_steering(recording, row) for row in example_rows]
    if issue.type == IssueType.DUPLICATE_FRAMES and example_rows and example_rows[0] in original_rows:
        original = _render_steering(recording, original_rows[example_rows[0]])
        caption = f"{original.caption}, the original of {images[0].caption.lower()}"
        return [_CaptionedImage(caption, original.jpeg), *images[: IMAGES_PER_EXAMPLE - 1]]
    return images


def _select_example_rows(recording: Recording, rows: IntArray) -> list[int]:
    """Split `rows` evenly, and take the row of each part with the largest steering, whose arc is the clearest."""
    magnitudes = np.abs(recording.get_column("steering"))
    return [int(part[magnitudes[part].argmax()]) for part in np.array_split(rows, IMAGES_PER_EXAMPLE) if len(part)]


def _render_camera_column(recording: Recording, row: int, camera_name: str) -> _CaptionedImage:
    frame = read_image(recording.image_paths[row][CAMERAS.index(camera_name)] or "")
    return _CaptionedImage(f"{_format_row(recording, row)}, {camera_name} column", encode_jpeg(frame))


def _render_steering(recording: Recording, row: int) -> _CaptionedImage:
    frame = read_image(recording.image_paths[row][CENTER_CAMERA] or "")
    camera = recording.camera
    height, width, _ = frame.shape
    if width > MAX_IMAGE_WIDTH_PX:
        size = (MAX_IMAGE_WIDTH_PX, max(round(height * MAX_IMAGE_WIDTH_PX / width), 1))
    elif width < MIN_IMAGE_WIDTH_PX:
        size = (MIN_IMAGE_WIDTH_PX, round(height * MIN_IMAGE_WIDTH_PX / width))
    else:
        size = (width, height)
    image = annotate_frame(
        cv2.resize(frame, size, interpolation=cv2.INTER_AREA if width > size[0] else cv2.INTER_LINEAR),
        recording.get_column("steering")[row],
        camera=camera and camera.resize(*size),
        vehicle=recording.vehicle,
    )
    return _CaptionedImage(_format_row(recording, row), encode_jpeg(image))


def _format_row(recording: Recording, row: int) -> str:
    return f"{recording.row_noun.capitalize()} {recording.get_column('line')[row]}"


def _make_yaw_plotter(result: AuditResult, issue: AuditIssue) -> Callable[..., Figure] | None:
    if issue.type not in (IssueType.INVERTED_STEERING, IssueType.STEERING_LAG):
        return None
    series = next((series for series in result.yaw_series if issue.rows[0] in series.rows), None)
    if series is None:
        return None
    lines = result.recording.get_column("line")
    rows = series.rows[:-1]
    is_plotted = (rows >= issue.rows[0] - PLOT_MARGIN_ROWS) & (rows <= issue.rows[-1] + PLOT_MARGIN_ROWS)
    flagged_rows = find_flagged_rows(result.recording, issue)
    flagged_span = (lines[flagged_rows[0]], lines[flagged_rows[-1]])
    return functools.partial(
        plots.plot_yaw,
        lines[rows[is_plotted]],
        series.logged_rad[is_plotted],
        series.observed_rad[is_plotted],
        flagged_span,
    )
