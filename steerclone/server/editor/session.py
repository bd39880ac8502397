"""The editor's state, and the JSON documents that describe it to the page. A row is an index into the table."""

import base64
import contextlib
import math
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from steerclone.core.arrays import FloatArray, IntArray
from steerclone.core.geometry import MPS_PER_MPH
from steerclone.core.images import ImageDecodeError, encode_jpeg, read_image
from steerclone.datasets.editing import open_exclusion_store
from steerclone.datasets.exclusions_file import Exclusion
from steerclone.datasets.recording import CENTER_CAMERA, Recording
from steerclone.datasets.timeline import DEFAULT_STEP_S
from steerclone.evaluation.predictions import find_error_peaks
from steerclone.evaluation.recording_policy import load_policy_for_frames
from steerclone.policies.base import DrivingPolicy
from steerclone.server.editor.analysis import BackgroundAnalysis
from steerclone.utils.errors import UserError
from steerclone.visualization.overlay import project_steering_arc

MAX_FRAME_SIDE_PX = 960  # the page's width
MAX_ERROR_COUNT = 20

type _Document = dict[str, Any]


class EditorSession:
    """One recording, as it was when it was opened. Call the methods from one thread."""

    def __init__(self, recording: Recording, policy: DrivingPolicy | None = None) -> None:
        self.recording = recording
        self.model_name = policy.path.name if policy else None
        self.store = open_exclusion_store(recording)
        self.analysis = BackgroundAnalysis(recording, policy)
        self._time_s = np.cumsum(recording.row_durations_s) - recording.row_durations_s[0]
        self._removed_exclusions: dict[str, Exclusion] = {}  # by id, for undo
        self._exclusions_document: _Document = {}
        self._file_version: tuple[int, ...] | None = None  # at which `_exclusions_document` was read

    @classmethod
    def from_log(
        cls, log_path: Path, camera_file: Path | None = None, model_path: Path | None = None, recipe: str | None = None
    ) -> EditorSession:
        """Open a recording and a model. Raises UserError if either is invalid."""
        recording = Recording.from_log(log_path, camera_file)
        policy = load_policy_for_frames(model_path, recipe, recording.frame_shape) if model_path else None
        return cls(recording, policy)

    def describe_recording(self) -> _Document:
        """Return the columns of the timeline, with null for unknown values."""
        recording = self.recording
        has_timestamps = bool(recording.table["time_s"].notna().any())
        return {
            "row_noun": recording.row_noun,
            "assumed_frame_rate_hz": None if has_timestamps else round(1 / DEFAULT_STEP_S),
            "frame_shape": recording.frame_shape,
            "lines": recording.get_column("line").tolist(),
            "time_s": _to_json_list(self._time_s),
            "steering": _to_json_list(recording.get_column("steering")),
            "throttle": _to_json_list(recording.get_column("throttle")),
            "episode_starts": (np.flatnonzero(np.diff(recording.get_column("drive"))) + 1).tolist(),
        }

    def describe_frame(self, row: int) -> _Document:
        """Return the image of `row` as a base64 JPEG, or else why it has none, and the paths of its steering."""
        path = self.recording.image_paths[row][CENTER_CAMERA]
        speed_mph = float(self.recording.get_column("speed")[row])
        document: _Document = {
            "name": Path(path or "").name,
            "speed_mph": speed_mph if math.isfinite(speed_mph) else None,
            "logged_path": self._project_path(float(self.recording.get_column("steering")[row]), speed_mph),
            "predicted_path": self._project_path(float(self.analysis.predicted[row]), speed_mph),
        }
        if not path:
            return document | {"error": "The image is missing."}
        try:
            image = read_image(path)
        except ImageDecodeError as error:
            return document | {"error": f"The image {error}."}
        height, width, _ = image.shape
        scale = MAX_FRAME_SIDE_PX / max(height, width)
        if scale < 1:
            size = (math.ceil(scale * width), math.ceil(scale * height))
            image = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
        return document | {"jpeg": base64.b64encode(encode_jpeg(image)).decode()}

    def describe_analysis(self, first_row: int) -> _Document:
        """Return the background results so far, with the predictions from `first_row` on."""
        analysis = self.analysis
        # Read before the results, so that a task that is reported as done has all of its results in the document.
        tasks = {name: {"state": status.state, "error": status.error} for name, status in analysis.tasks.items()}
        calibration = analysis.calibration
        return {
            "tasks": tasks,
            "no_path_reason": calibration.problem if calibration and not calibration.vehicle else None,
            "remarks": analysis.remarks,
            "findings": [{"text": finding.text, "runs": _find_runs(finding.rows)} for finding in analysis.findings],
            "predicted": _to_json_list(analysis.predicted[first_row : analysis.predicted_row_count]),
        }

    def describe_exclusions(self) -> _Document:
        """Return the saved exclusions, which another page or program may have changed. Raises UserError."""
        file_version: tuple[int, ...] = ()
        with contextlib.suppress(OSError):
            status = self.store.path.stat()
            file_version = (status.st_ino, status.st_mtime_ns, status.st_size)
        if file_version != self._file_version:
            exclusions = self.store.read_exclusions()
            items = [
                {"id": exclusion.id, "reason": exclusion.reason, "runs": _find_runs(self.store.find_rows(exclusion))}
                for exclusion in exclusions
            ]
            self._exclusions_document = {"exclusions": items, "warnings": self.store.list_warnings(exclusions)}
            self._file_version = file_version
        return self._exclusions_document

    def find_largest_errors(self) -> list[int]:
        """Return the row of the largest error in each of the worst events that are not excluded, worst first."""
        errors = self.analysis.predicted - self.recording.get_column("steering")
        for exclusion in self.describe_exclusions()["exclusions"]:
            for first_row, last_row in exclusion["runs"]:
                errors[first_row : last_row + 1] = np.nan
        episodes = self.recording.get_column("drive").astype(int)
        return find_error_peaks(np.nan_to_num(errors), self._time_s, episodes, MAX_ERROR_COUNT)

    def exclude_rows(self, rows: IntArray, reason: str) -> str | None:
        """Save an exclusion, and return its id, or None if it was already saved. Raises UserError."""
        return self._add_exclusion(self.store.create_exclusion(rows, reason))

    def remove_exclusion(self, exclusion_id: str) -> str | None:
        """Delete an exclusion, and return its id, or None if it was already deleted. Raises UserError."""
        self._file_version = None
        exclusion = self.store.remove_exclusion(exclusion_id)
        if exclusion is None:
            return None
        self._removed_exclusions[exclusion_id] = exclusion
        return exclusion_id

    def undo_removal(self, exclusion_id: str) -> str | None:
        """Save an exclusion that `remove_exclusion` deleted. The result and errors are those of `exclude_rows`."""
        if exclusion_id not in self._removed_exclusions:
            raise UserError(f"no exclusion with id={exclusion_id!r:.40} was removed.")
        return self._add_exclusion(self._removed_exclusions[exclusion_id])

    def _add_exclusion(self, exclusion: Exclusion) -> str | None:
        self._file_version = None  # a file system's timestamps may be too coarse to show the change
        return exclusion.id if self.store.add_exclusion(exclusion) else None

    def _project_path(self, steering: float, speed_mph: float) -> list[list[float]] | None:
        """Return the points (x, y) of the path that `steering` drives, as fractions of the frame's size."""
        calibration = self.analysis.calibration
        if not (calibration and calibration.camera and calibration.vehicle and math.isfinite(steering)):
            return None
        speed_mps = MPS_PER_MPH * float(np.nan_to_num(speed_mph))
        arc = project_steering_arc(
            steering, camera=calibration.camera, vehicle=calibration.vehicle, speed_mps=speed_mps
        )
        height, width, _ = calibration.camera.frame_shape
        points: list[list[float]] = ((arc[np.isfinite(arc).all(axis=1)] + 0.5) / (width, height)).round(4).tolist()
        return points


def _to_json_list(values: FloatArray) -> list[float | None]:
    return [value if math.isfinite(value) else None for value in values.astype(float).round(4).tolist()]


def _find_runs(rows: IntArray) -> list[tuple[int, int]]:
    """Return the first and last row of each run of consecutive values in the ascending `rows`."""
    runs = np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)
    return [(int(run[0]), int(run[-1])) for run in runs if len(run)]
