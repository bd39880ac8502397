"""Running all the checks of one recording, and their result."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from steerclone.core.arrays import IntArray
from steerclone.core.geometry import CAMERAS
from steerclone.datasets.audit.horizon import HorizonStrip
from steerclone.datasets.audit.image_checks import (
    MAX_FRAME_HOLD_S,
    find_duplicate_frames,
    find_off_road_segments,
    find_swapped_cameras,
)
from steerclone.datasets.audit.issues import ISSUE_DESCRIPTIONS, AuditIssue, FrameGetter, IssueType
from steerclone.datasets.audit.ranges import format_ranges
from steerclone.datasets.audit.scene_checks import find_no_track_segments, find_stuck_segments, sample_scene
from steerclone.datasets.audit.steering_checks import (
    YawSeries,
    find_reversing_segments,
    find_steering_issues,
    measure_yaw,
)
from steerclone.datasets.discovery import find_log
from steerclone.datasets.frame_cache import FrameCache
from steerclone.datasets.recording import CENTER_CAMERA, Recording
from steerclone.datasets.rigs import has_unity_camera
from steerclone.datasets.speed_units import UNIT_REMEDY, UnitSource
from steerclone.datasets.timeline import REPEATED_IMAGE_REASON
from steerclone.datasets.trajectory import MOVING_MPH
from steerclone.utils.text import format_count

UNITY_DOWNSCALE = 2
MIN_DOWNSCALED_WIDTH_PX = 120  #: of the frames of any other camera
QUICK_CAMERA_ROW_STRIDE = 20
QUICK_SCENE_SAMPLE_COUNT = 1200
QUICK_YAW_STEP_COUNT = 4000  #: for any camera but Unity's
MAX_UNMEASURED_FRACTION = 0.2  #: of the rows. If more have no observed yaw, the result says so.


def audit_recording(recording: Recording | str | Path, *, camera: str | Path | None = None) -> AuditResult:
    """Check a recording's log against its images. Nothing is written but the cache of its calibration and frames.

    Every image is decoded. Corrupt ones are added to the recording's `skipped_rows`, which are logged.

    Args:
        recording: A recording, or a path that `load_recording` accepts.
        camera: A TOML file whose values override the calibration, as `--camera` does.

    Raises:
        UserError: The recording cannot be loaded, or has no usable image.
    """
    camera_file = Path(camera) if camera else None
    if not isinstance(recording, Recording):
        recording = Recording.from_log(find_log(Path(recording)), camera_file)
    elif camera_file:
        recording = replace(recording, camera_file=camera_file)
    frames = FrameCache([recording], _select_downscale(recording))
    recording.require_images()
    recording.report_skipped_rows()
    return AuditResult.from_recording(recording, frames.get_frame)


def find_flagged_rows(recording: Recording, issue: AuditIssue) -> IntArray:
    """Return the rows of `issue` that are wrong. Zero steering is still correct when inverted."""
    if issue.type == IssueType.INVERTED_STEERING:
        return issue.rows[recording.get_column("steering")[issue.rows] != 0]
    return issue.rows


@dataclass(frozen=True)
class AuditResult:
    """The issues of a recording, ordered by first row, and the yaw measurements behind the steering issues."""

    recording: Recording
    issues: list[AuditIssue]
    yaw_series: list[YawSeries]
    skipped_image_checks: list[str] = field(default_factory=list)  #: a message for each

    @classmethod
    def from_recording(cls, recording: Recording, get_frame: FrameGetter, *, quick: bool = False) -> AuditResult:
        """Run the checks. Rows that the user has excluded are never flagged.

        With `quick`, the checks of duplicates, off-road driving and reversing are omitted, and others sample the rows.
        """
        is_unity = has_unity_camera(recording)
        step_stride = math.ceil(len(recording.table) / QUICK_YAW_STEP_COUNT) if quick and not is_unity else 1
        yaw_series = measure_yaw(recording, get_frame, step_stride)
        issues = list(find_steering_issues(recording, yaw_series, step_stride))
        skipped_checks = []
        if is_unity:
            if not quick:
                issues += find_duplicate_frames(recording)
            issues += find_swapped_cameras(recording, get_frame, QUICK_CAMERA_ROW_STRIDE if quick else 1)
            if not quick:
                issues += find_off_road_segments(recording, get_frame)
        else:
            samples = sample_scene(recording, get_frame, QUICK_SCENE_SAMPLE_COUNT if quick else None)
            if not quick:
                issues += find_reversing_segments(recording)
            issues = _merge_issues(issues, list(find_stuck_segments(recording, samples)))
            if not quick:
                issues = _merge_issues(issues, list(find_duplicate_frames(recording, MAX_FRAME_HOLD_S)))
            issues = _merge_issues(issues, list(find_no_track_segments(samples)))
            skipped_checks = _describe_skipped_image_checks(recording, has_reference=samples.has_reference)
        issues = _remove_rows(issues, np.flatnonzero(recording.get_column("excluded")))
        issues = [issue for issue in issues if len(find_flagged_rows(recording, issue))]
        return cls(recording, sorted(issues, key=lambda issue: int(issue.rows[0])), yaw_series, skipped_checks)

    @cached_property
    def skipped_checks(self) -> list[str]:
        """A message for each check that could not be run."""
        messages = [self._describe_unchecked_steering(), self._describe_unchecked_speed_unit()]
        return [*filter(None, messages), *self.skipped_image_checks]

    def get_flagged_lines(self, issue: AuditIssue) -> IntArray:
        """Return the line numbers that `issue` flags, ascending. Every message and count derives from these."""
        return np.unique(self.recording.get_column("line")[find_flagged_rows(self.recording, issue)])

    def get_repeated_lines(self) -> list[int]:
        """Return the lines that name the image of an earlier line. They are not in the recording's table."""
        return sorted(line for line, reason in self.recording.skipped_rows if reason.startswith(REPEATED_IMAGE_REASON))

    def get_suspect_lines(self) -> list[int]:
        """Return the flagged lines of every issue, and the repeated lines, ascending."""
        lines = set(self.get_repeated_lines())
        for issue in self.issues:
            lines.update(self.get_flagged_lines(issue).tolist())
        return sorted(lines)

    def format_issue(self, issue: AuditIssue) -> str:
        description = ISSUE_DESCRIPTIONS[issue.type]
        if issue.lag_rows:
            description += f": {format_count(abs(issue.lag_rows), 'row')} {'late' if issue.lag_rows > 0 else 'early'}"
        if issue.type == IssueType.SWAPPED_CAMERAS:
            camera_names = [CAMERAS[issue.camera_columns.index(column)] for column in range(len(CAMERAS))]
            description += f": they are {', '.join(camera_names)}"
        return f"{format_ranges(self.get_flagged_lines(issue), self.recording.row_noun)}: {description}."

    def describe_total(self) -> str:
        noun = f"suspect {self.recording.row_noun}"
        suspect_count = len(self.get_suspect_lines())
        total = format_count(suspect_count, noun) if suspect_count else f"no {noun}s"
        return f"{total}, in what could be checked" if self.skipped_checks else total

    def list_remarks(self) -> list[str]:
        """Return the findings that are not in `issues`, followed by `unchecked`."""
        remarks = []
        repeated_lines = self.get_repeated_lines()
        if repeated_lines:
            noun = self.recording.row_noun
            remarks.append(f"{format_ranges(np.array(repeated_lines), noun)}: the image is named by an earlier {noun}.")
        remarks += [f"Speed: {note}." for note in self.recording.speed_unit.list_notes()]
        return remarks + self.skipped_checks

    def format_summary(self, max_issue_count: int = 30) -> str:
        lines = [f"Audit     {self.describe_total()}"]
        lines += [self.format_issue(issue) for issue in self.issues[:max_issue_count]]
        if len(self.issues) > max_issue_count:
            lines.append(f"... and {format_count(len(self.issues) - max_issue_count, 'more segment')}.")
        lines += self.list_remarks()
        return "\n          ".join(lines)

    def to_json(self) -> dict[str, Any]:
        """Return the audit's part of the output of `preprocess.py --json`."""
        issues = [
            {"kind": str(issue.type), "text": self.format_issue(issue), "lines": self.get_flagged_lines(issue).tolist()}
            for issue in self.issues
        ]
        return {"suspect_lines": self.get_suspect_lines(), "doubts": issues, "unchecked": self.skipped_checks}

    def _describe_unchecked_steering(self) -> str | None:
        if self.recording.no_trajectory_reason:
            return f"The steering was not checked, because {self.recording.no_trajectory_reason}."
        if self.recording.camera and not HorizonStrip.from_camera(self.recording.camera):
            return "The steering was not checked, because the images show too little of the horizon."
        # The leading NaN makes a recording with no series count as unmeasured.
        observed_rad = np.concatenate([[np.nan], *(series.observed_rad for series in self.yaw_series)])
        unmeasured_fraction = np.isnan(observed_rad).mean()
        if unmeasured_fraction > MAX_UNMEASURED_FRACTION:
            return f"The steering of {unmeasured_fraction:.0%} of the rows could not be checked against the images."
        return None

    def _describe_unchecked_speed_unit(self) -> str | None:
        is_moving = self.recording.get_column("speed") > MOVING_MPH
        if self.recording.speed_unit.source == UnitSource.DEFAULT and is_moving.any():
            return f"The speed unit could not be verified, and is assumed to be mph. {UNIT_REMEDY}"
        return None


def _select_downscale(recording: Recording) -> int:
    """Return the factor by which frames are reduced when decoded. JPEG decoding supports the powers of 2 up to 8."""
    if has_unity_camera(recording):
        return UNITY_DOWNSCALE
    width = recording.frame_shape[1]
    return max((factor for factor in (2, 4, 8) if width / factor >= MIN_DOWNSCALED_WIDTH_PX), default=1)


def _remove_rows(issues: list[AuditIssue], rows: IntArray) -> list[AuditIssue]:
    """Return `issues` without `rows`. An issue that has no other row is omitted."""
    issues = [issue._replace(rows=issue.rows[~np.isin(issue.rows, rows)]) for issue in issues]
    return [issue for issue in issues if len(issue.rows)]


def _merge_issues(issues: list[AuditIssue], overriding_issues: list[AuditIssue]) -> list[AuditIssue]:
    """Return both lists. A row that is in both keeps only its overriding issue, which explains the other."""
    if not overriding_issues:
        return issues
    return [*_remove_rows(issues, np.concatenate([issue.rows for issue in overriding_issues])), *overriding_issues]


def _describe_skipped_image_checks(recording: Recording, *, has_reference: bool) -> list[str]:
    """Return a message for each check of the images that does not apply to a camera other than Unity's."""
    messages = []
    if not has_reference:
        messages.append("Whether the images show the track was not checked, because too few show forward motion.")
    if np.isnan(recording.get_column("throttle")).all():
        messages.append("Whether the car is stuck was not checked, because the log has no throttle.")
    if np.delete(recording.get_image_mask(), CENTER_CAMERA, axis=1).any():
        messages.append("The order of the cameras was not checked, because the side cameras' positions are unknown.")
    messages.append("Off-road driving was not checked, because its test by color needs the simulator's camera.")
    return messages
