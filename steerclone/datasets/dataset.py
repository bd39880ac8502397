"""Recordings prepared for training: frames, labels, the validation split and sampling probabilities."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from steerclone.core.arrays import BoolArray, FloatArray, Image, IntArray
from steerclone.core.rig import UNITY_RIG, Rig
from steerclone.core.warp import InputCrop
from steerclone.datasets.balancing import (
    BALANCING_STRATEGIES,
    TrainingRows,
    compute_sample_weights,
    upweight_corrections,
)
from steerclone.datasets.frame_cache import DEFAULT_CACHE_BYTES, FrameCache
from steerclone.datasets.ground_truth import has_ground_truth
from steerclone.datasets.labels import Labels
from steerclone.datasets.recording import Recording
from steerclone.datasets.rigs import find_largest_recording
from steerclone.datasets.signals import Signals
from steerclone.datasets.split import split_rows
from steerclone.datasets.statistics import compute_data_summary
from steerclone.utils.errors import UserError
from steerclone.utils.schema import to_stored

HISTOGRAM_BINS = np.linspace(-1.025, 1.025, 42)  # zero is at the center of a bin


@dataclass(frozen=True)
class DatasetOptions:
    """The settings that are fixed when a dataset is loaded. `TrainConfig.dataset_options` derives them."""

    labels: str = "path"  #: or "offset"
    validation_fraction: float = 0.0
    balance: str = "steering"  #: a key of BALANCING_STRATEGIES
    downscale: int = 1  #: frames are decoded at 1 / downscale of their size
    #: A backbone's crop. If it is set, frames other than Unity's are decoded at the downscale that `fit_crop` gives.
    unity_crop: InputCrop | None = field(default=None, compare=False)
    camera: Path | None = None  #: a TOML file whose values override the calibration of every recording
    keep_stationary: bool = False  #: also train on rows where the car stands still
    cache_bytes: int = field(default=DEFAULT_CACHE_BYTES, compare=False)  #: of decoded frames


@dataclass(frozen=True)
class Dataset:
    """A row index counts through all the recordings, in order."""

    recordings: Sequence[Recording] = field(repr=False)
    options: DatasetOptions
    frames: FrameCache = field(repr=False)
    labels: Labels = field(repr=False)
    signals: Signals = field(repr=False)
    training_rows: IntArray = field(repr=False)
    probabilities: FloatArray = field(repr=False)  #: of sampling each of `training_rows`
    validation_rows: IntArray = field(repr=False)

    @classmethod
    def from_recordings(cls, recordings: Sequence[Recording], frames: FrameCache, options: DatasetOptions) -> Dataset:
        """Label, split and balance `recordings`. Raises UserError if no row can be trained on."""
        weights = np.concatenate(
            [compute_sample_weights(recording, keep_stationary=options.keep_stationary) for recording in recordings]
        )
        weights *= frames.has_image[:, 0]
        is_training, is_validation = np.hstack(
            [split_rows(recording, options.validation_fraction) for recording in recordings]
        )
        training_rows = np.flatnonzero(is_training & (weights > 0))
        validation_rows = np.flatnonzero(is_validation & (weights > 0))
        if not len(training_rows):  # too few rows to spare any for validation
            training_rows = np.flatnonzero(weights)
            validation_rows = validation_rows[:0]
        if not len(training_rows):
            has_exclusions = any(recording.table["excluded"].any() for recording in recordings)
            condition = " and is not excluded" if has_exclusions else ""
            raise UserError(f"no row of {recordings[0].log_path} has an image of the car moving forward{condition}.")

        labels = Labels.from_recordings(recordings, use_path=options.labels == "path")
        signals = Signals.from_recordings(recordings)
        balance = BALANCING_STRATEGIES[options.balance]
        trim = labels.get_rig_values(training_rows, lambda rig: rig.steering_trim)
        steering = labels.compute_steering(training_rows) - trim
        balanced = balance(TrainingRows(training_rows, steering, weights[training_rows], signals))
        is_correction = np.concatenate(
            [np.full(len(recording.table), recording.is_corrections) for recording in recordings]
        )
        probabilities = upweight_corrections(balanced / balanced.sum(), is_correction[training_rows])
        return cls(recordings, options, frames, labels, signals, training_rows, probabilities, validation_rows)

    @property
    def has_ground_truth(self) -> bool:
        """Whether any recording has per-pixel classes, depth and optical flow."""
        return any(map(has_ground_truth, self.recordings))

    @property
    def rig(self) -> Rig:
        """The camera and the vehicle of the largest recording, which a trained model stores."""
        return Rig.from_recording(find_largest_recording(self.recordings))

    def select_training_rows(self, mask: BoolArray) -> Dataset:
        """Return a dataset with only the training rows in `mask`, unless that would leave none."""
        is_kept = mask[self.training_rows]
        if not is_kept.any():
            return self
        return replace(self, training_rows=self.training_rows[is_kept], probabilities=self.probabilities[is_kept])

    def select_validation_set(self) -> Dataset:
        """Return a dataset that samples the validation rows, uniformly."""
        return replace(self, training_rows=self.validation_rows, probabilities=np.ones(len(self.validation_rows)))

    def decode_frames(self, downscale: int) -> Dataset:
        """Return a dataset whose frames are `1 / downscale` of full size."""
        if self.frames.downscale == downscale:
            return self
        return replace(self, frames=FrameCache(self.recordings, downscale, self.options.cache_bytes))

    def compute_fingerprint(self) -> str:
        """Return a digest of the rows that are sampled, their labels and their calibration, but not of the images."""
        rows = np.concatenate([self.training_rows, self.validation_rows]).astype("<i8")
        signals = (self.labels.logged, self.signals.speed_mph, self.signals.command)
        thousandths = np.round(1000 * np.nan_to_num(np.column_stack(signals))).astype("<i8")
        rigs = "".join(repr(rig) for rig in self.labels.rigs if rig != UNITY_RIG)
        return hashlib.sha256(rows.tobytes() + thousandths.tobytes() + rigs.encode()).hexdigest()

    def read_sample_frames(self, rows: IntArray, max_count: int) -> Iterator[Image]:
        """Read full-size center frames, evenly spaced through `rows`."""
        indices = np.linspace(0, len(rows) - 1, min(len(rows), max_count)).astype(int)
        return map(self.frames.read_full_frame, rows[indices].tolist())

    def get_validation_masks(self) -> list[BoolArray]:
        """Return the mask of the validation rows of each recording."""
        mask = np.zeros(len(self.labels.logged), bool)
        mask[self.validation_rows] = True
        return np.split(mask, np.cumsum([len(recording.table) for recording in self.recordings])[:-1])

    def to_metadata(self) -> dict[str, Any]:
        """Return the `data` object of a model file. It names directories but no paths, because models are shared."""
        return {
            "recordings": [{"name": recording.name, "rows": len(recording.table)} for recording in self.recordings],
            "training_rows": len(self.training_rows),
            "validation_rows": len(self.validation_rows),
            "steering_histogram": self._compute_histograms(),
            **to_stored(compute_data_summary(self.recordings)),
        }

    def _compute_histograms(self) -> dict[str, list[float]]:
        """Return the fraction of the training rows in each steering bin: as logged, as labeled, and as sampled."""
        rows = self.training_rows
        labels = self.labels.compute_steering(rows)
        uniform = np.full(len(rows), 1 / len(rows))
        series = {
            "logged": (self.labels.logged[rows], uniform),
            "labelled": (labels, uniform),
            "balanced": (labels, self.probabilities),
        }
        return {
            key: np.histogram(values, HISTOGRAM_BINS, weights=weights)[0].round(5).tolist()
            for key, (values, weights) in series.items()
        }
