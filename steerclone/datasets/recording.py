"""A recording: its rows as a table, their episodes, and the paths of its images."""

import itertools
import logging
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from steerclone.core.arrays import BoolArray, FloatArray
from steerclone.core.camera import CameraModel
from steerclone.core.geometry import CAMERAS, FRAME_SHAPE, MPS_PER_MPH
from steerclone.core.images import find_modal_shape
from steerclone.core.types import Command
from steerclone.core.vehicle_profile import VehicleProfile
from steerclone.datasets import tub
from steerclone.datasets.archives import get_display_path
from steerclone.datasets.calibration.footage import Footage
from steerclone.datasets.calibration.resolution import resolve_calibration
from steerclone.datasets.calibration.result import Calibration
from steerclone.datasets.calibration.unity_preset import has_unity_image_names
from steerclone.datasets.discovery import find_log, has_corrections
from steerclone.datasets.driving_log import (
    SkippedRow,
    report_skipped_rows,
)
from steerclone.datasets.importers.formats import is_options_file
from steerclone.datasets.importers.options import ImportOptions
from steerclone.datasets.layout import CAMERA_FILE_NAME, OPTIONS_FILE_NAME, is_video
from steerclone.datasets.log_contents import load_log_contents
from steerclone.datasets.speed_units import SpeedUnit
from steerclone.datasets.table import find_file
from steerclone.datasets.timeline import DEFAULT_STEP_S, has_missing_rows
from steerclone.datasets.trajectory import MOVING_MPH, Trajectory
from steerclone.datasets.trajectory_building import build_trajectories, detect_simulator_reversing
from steerclone.utils.errors import UserError

logger = logging.getLogger(__name__)

CENTER_CAMERA = CAMERAS.index("center")
MAX_UNKNOWN_FRACTION = 0.5  #: of the speeds or timestamps, for a trajectory to be integrated


def load_recording(path: str | Path, *, camera: str | Path | None = None) -> Recording:
    """Load one recording, and log its skipped rows and any conversion of its speed.

    Args:
        path: A `driving_log.csv`, a Donkeycar tub, a log that `importers` reads or its options file, or a directory,
            zip file or wildcard pattern with one recording.
        camera: A TOML file whose values override the calibration, as `--camera` does.

    Returns:
        The recording. Missing images are already skipped; corrupt ones are found when a `FrameCache` decodes them.

    Raises:
        UserError: `path` has no recording or several, or its log is rejected.
    """
    recording = Recording.from_log(find_log(Path(path)), Path(camera) if camera else None)
    recording.report_skipped_rows()
    return recording


@dataclass
class Recording:
    """The rows of one driving log or tub, in chronological order.

    Attributes:
        log_path: The `driving_log.csv`, the file that marks a tub, or an imported log or its options file.
        table: The columns `line`, `steering`, `throttle`, `brake`, `speed` (mph), `command`, `time_s`, `drive` (the
            episode index) and `excluded` (by the user), with NaN for unknown values. Recordings of the built-in
            simulator also have the columns of their sidecars (see `poses`). A row with bad images stays, because it
            still describes the car's motion. A log with GPS, poses or headings also has `path_x_m`, `path_z_m` and
            `path_heading_rad` (see `MeasuredPath`), and its speed is negative in reverse.
        image_paths: The center, left and right image of each row; None if it is absent or was skipped.
        skipped_rows: The line and reason for each skipped row or image.
        notes: Clauses for the user about how the log was interpreted.
        speed_unit: The unit of the log. `table` is always in mph.
        camera_file: The value of `--camera`.
        imported_path: For an imported recording, the log or video that `line` refers to.
        import_options: For an imported recording, the options that it was read with.
        skipped_center_paths: By row, each center image that exists but was skipped.
    """

    log_path: Path
    table: pd.DataFrame
    image_paths: list[list[str | None]]
    skipped_rows: list[SkippedRow] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    speed_unit: SpeedUnit = field(default_factory=SpeedUnit)
    camera_file: Path | None = None
    imported_path: Path | None = None
    import_options: ImportOptions | None = None
    skipped_center_paths: dict[int, str] = field(default_factory=dict)

    @classmethod
    def from_log(cls, log_path: Path, camera_file: Path | None = None) -> Recording:
        """Read a log with its sidecars, locate its images, and convert its speed to mph.

        Raises:
            UserError: The log is invalid, none of its images exists, or its speed unit is ambiguous.
        """
        contents = load_log_contents(log_path)
        recording = cls(
            log_path,
            contents.table,
            contents.image_paths,
            contents.skipped_rows,
            contents.notes,
            contents.speed_unit,
            camera_file,
            contents.imported_path,
            contents.import_options,
        )
        for row, camera, reason in contents.missing_images:
            recording.skip_image(row, camera, reason)
        return recording

    @property
    def name(self) -> str:
        is_named_options = is_options_file(self.log_path) and self.log_path.name.lower() != OPTIONS_FILE_NAME
        if is_named_options or is_video(self.log_path):  # a directory may have several
            return self.log_path.stem
        return self.log_path.absolute().parent.name

    @property
    def has_poses(self) -> bool:
        return "x_m" in self.table

    @property
    def has_measured_path(self) -> bool:
        return "path_heading_rad" in self.table

    @property
    def is_imported(self) -> bool:
        return self.imported_path is not None

    @property
    def is_corrections(self) -> bool:
        return has_corrections(self.log_path)

    @property
    def excluded_row_count(self) -> int:
        return int(self.table["excluded"].sum())

    @property
    def row_noun(self) -> str:
        """What the `line` column numbers: the lines of a log, the records of a tub, or the frames of a video."""
        if self.imported_path and is_video(self.imported_path):
            return "frame"
        return "record" if self.is_tub else "line"

    @property
    def is_tub(self) -> bool:
        return tub.is_tub_marker(self.log_path)

    @property
    def has_unity_layout(self) -> bool:
        return not (self.is_tub or self.is_imported)

    @property
    def is_unity_log(self) -> bool:
        """Whether the throttle, the brake and the speed have Unity's meaning. It may calibrate the recording."""
        return self.has_unity_layout and self.frame_shape == FRAME_SHAPE and self.calibration.is_preset

    def find_camera_file(self) -> Path | None:
        """Return the file of `--camera`, or else the `camera.toml` beside the log, if there is one."""
        return self.camera_file or find_file(self.log_path.parent, CAMERA_FILE_NAME)

    @cached_property
    def calibration(self) -> Calibration:
        """The camera and the vehicle. For any but Unity's, the first use takes seconds, and the result is cached."""
        heading_rad = self.get_column("path_heading_rad") if "path_heading_rad" in self.table else None
        # The paths as loaded, so that the result is the same before and after corrupt images are skipped.
        center_paths = [
            center or self.skipped_center_paths.get(row) for row, (center, _, _) in enumerate(self.image_paths)
        ]
        footage = Footage(
            frame_shape=self.frame_shape,
            image_paths=[
                None if is_excluded else path
                for path, is_excluded in zip(center_paths, self.table["excluded"], strict=True)
            ],
            time_s=np.cumsum(self.row_durations_s),
            episodes=self.get_column("drive").astype(int),
            steering=self.get_column("steering"),
            speed_mps=self.get_column("speed") * MPS_PER_MPH,
            heading_rad=heading_rad,
            has_unity_layout=self.has_unity_layout,
            has_unity_image_names=has_unity_image_names(self.image_paths),
            is_simulated=self.has_poses,
        )
        return resolve_calibration(footage, self.find_camera_file())

    @property
    def camera(self) -> CameraModel | None:
        """None if the calibration is not confident of it. `calibration.problem` then says why."""
        return self.calibration.camera

    @property
    def vehicle(self) -> VehicleProfile | None:
        """None if the calibration is not confident of it, or of the camera."""
        return self.calibration.vehicle

    @cached_property
    def speed_mph(self) -> FloatArray:
        """(row_count,) speed as logged, or else from the images, where negative is reverse. NaN if it is unknown."""
        measured_mps = self.calibration.speed_mps
        return self.get_column("speed") if measured_mps is None else measured_mps / MPS_PER_MPH

    @cached_property
    def interpolated_speed_mph(self) -> FloatArray:
        """`speed_mph`, with each unknown value interpolated from the nearest rows."""
        return pd.Series(self.speed_mph).interpolate(limit_direction="both").to_numpy()

    @cached_property
    def median_speed_mph(self) -> float:
        """Of the rows in which the car moves forward. A recording that has a trajectory has some."""
        return float(np.median(self.speed_mph[self.speed_mph > self.moving_threshold_mph]))

    @property
    def moving_threshold_mph(self) -> float:
        return MOVING_MPH * (self.vehicle.scale if self.vehicle else 1.0)

    @cached_property
    def frame_shape(self) -> tuple[int, ...]:
        return find_modal_shape([center for center, _, _ in self.image_paths if center]) or FRAME_SHAPE

    @cached_property
    def row_durations_s(self) -> FloatArray:
        """(row_count,) duration of each row. The first row of an episode gets the median."""
        steps_s = self.table.groupby("drive")["time_s"].diff()
        return steps_s.fillna(steps_s.median() if steps_s.notna().any() else DEFAULT_STEP_S).to_numpy()

    @cached_property
    def no_trajectory_reason(self) -> str | None:
        """Why no trajectory can be computed, or None if one can."""
        if not self.vehicle:
            return self.calibration.problem
        if np.isnan(self.speed_mph).mean() > MAX_UNKNOWN_FRACTION:
            return "the log has no speed"
        if not (self.speed_mph > self.moving_threshold_mph).any():
            return f"the logged speed never rises above {self.moving_threshold_mph:.2g} mph"
        if np.isnan(self.trajectory_times_s).mean() > MAX_UNKNOWN_FRACTION:
            return "the image names have no timestamps" if self.has_unity_layout else "the log has no usable timestamps"
        if has_missing_rows(self.trajectory_times_s):
            return "too many rows are missing between those in the log"
        return None

    @cached_property
    def trajectories(self) -> list[Trajectory]:
        """One trajectory for each contiguous segment of forward driving."""
        if self.no_trajectory_reason or not self.vehicle:
            return []
        speed_mph = self.interpolated_speed_mph
        is_simulator_log = self.has_poses or self.is_unity_log
        if is_simulator_log and self.calibration.speed_mps is None:  # only there does the brake also reverse
            is_reversing = detect_simulator_reversing(self.table, speed_mph)
        else:
            is_reversing = speed_mph < -self.moving_threshold_mph
        return build_trajectories(self.table, self.trajectory_times_s, speed_mph.clip(0), is_reversing, self.vehicle)

    @cached_property
    def trajectory_times_s(self) -> FloatArray:
        """(row_count,) times. A speed from the images assumes `row_durations_s`, and so needs no timestamps."""
        is_measured = self.calibration.speed_mps is not None
        return np.cumsum(self.row_durations_s) if is_measured else self.get_column("time_s")

    @cached_property
    def _commands(self) -> FloatArray:
        return np.nan_to_num(self.get_column("command"))

    def copy_without_exclusions(self) -> Recording:
        """Return the recording as it was before any row was excluded. The copy shares `image_paths`.

        It also shares the calibration, unless that gives the speed, which is not measured in excluded rows. The copy
        then has its own, which is cached if the recording was used before it was edited.
        """
        copy = replace(self, table=self.table.assign(excluded=False))
        if self.calibration.speed_mps is None:
            copy.calibration = self.calibration
        return copy

    def get_column(self, name: str) -> FloatArray:
        return self.table[name].to_numpy()

    def get_command(self, row: int) -> Command:
        return Command(int(self._commands[row]))

    def get_image_mask(self) -> BoolArray:
        """Return a (row_count, 3) mask of the images that are usable."""
        flat_mask = np.fromiter(map(bool, itertools.chain.from_iterable(self.image_paths)), bool)
        return flat_mask.reshape(-1, len(CAMERAS))

    def skip_image(self, row: int, camera: int, reason: str) -> None:
        """Mark one image as unusable. Skipping a row's center image also skips its side images."""
        if camera == CENTER_CAMERA:
            if center_path := self.image_paths[row][CENTER_CAMERA]:
                self.skipped_center_paths[row] = center_path
            paths: list[str | None] = [None] * len(CAMERAS)
        else:
            paths = list(self.image_paths[row])
            paths[camera] = None
        self.image_paths[row] = paths
        self.skipped_rows.append(SkippedRow(int(self.table["line"].iat[row]), reason))

    def require_images(self) -> None:
        """Raise UserError if every image was skipped."""
        if not self.get_image_mask().any():
            line, reason = min(self.skipped_rows)
            log_name = get_display_path(self.imported_path or self.log_path)
            raise UserError(f"no row of {log_name} has a usable center image ({self.row_noun} {line}: {reason}).")

    def report_skipped_rows(self) -> None:
        """Log `skipped_rows` and `notes`."""
        report_skipped_rows(self.imported_path or self.log_path, self.skipped_rows)
        for note in self.notes:
            logger.info(f"{self.name}: {note}.")
