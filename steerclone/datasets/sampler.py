"""Batches of augmented images with their labels.

Each image is warped directly into the network's input crop, which is several times cheaper than warping a full frame
and then cropping it.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import NamedTuple, Protocol

import numpy as np

from steerclone.core.arrays import BoolArray, FloatArray, Image, InputArray, IntArray
from steerclone.core.warp import CameraPoses, InputCrop, ViewSynthesizer
from steerclone.datasets.dataset import Dataset
from steerclone.datasets.ground_truth import GroundTruthReader
from steerclone.datasets.labels import Labels
from steerclone.datasets.sequences import extend_to_sequences, smooth_poses
from steerclone.datasets.signals import Signals

type ImageTransform = Callable[[Image], None]  #: modifies a (batch, height, width, 3) array in place


class Augmenter(Protocol):
    """The random changes that are made to each sample. `augment.py` implements it."""

    def sample_poses(self, rng: np.random.Generator, labels: Labels, rows: IntArray) -> CameraPoses:
        """Return the camera pose from which to view each of `rows`."""

    def compute_steering(self, labels: Labels, rows: IntArray, poses: CameraPoses) -> FloatArray:
        """Return the steering label of each of `rows` at its pose."""

    def sample_image_transform(self, rng: np.random.Generator, batch_size: int) -> ImageTransform:
        """Return the photometric changes for one batch. They are applied to each of its image inputs."""


class ImageSource(NamedTuple):
    """Where an image input comes from, relative to a sample's row."""

    camera: int = 0  #: an index into `geometry.CAMERAS`
    is_previous: bool = False  #: from `Signals.previous_row`


CENTER_FRAME = {"frame": ImageSource()}


@dataclass(frozen=True)
class SampleBatch:
    """What inputs and heads make their arrays from. For example, `batch.signals.speed_mph[batch.rows]`."""

    images: dict[str, Image]  #: by input name, each (batch, height, width, 3). The center camera's is "frame".
    steering: FloatArray  #: (batch,) labels, already corrected for each sample's pose and flip
    rows: IntArray  #: (batch,) indices into the arrays of `signals`
    poses: CameraPoses
    signals: Signals  #: of the whole dataset, and not corrected for flips
    #: (batch, height, width, 4) from `GroundTruthReader.read_batch`, if it was requested
    ground_truth: IntArray | None = None

    @property
    def is_flipped(self) -> BoolArray:
        """(batch,): which samples are flipped left to right. A target that has a side must be flipped too."""
        return np.broadcast_to(self.poses.is_flipped, len(self.rows))


class Sampler:
    def __init__(
        self,
        dataset: Dataset,
        crop: InputCrop,
        augmenter: Augmenter,
        seed: int,
        *,
        image_sources: Mapping[str, ImageSource] = CENTER_FRAME,
        preprocess_image: Callable[[Image], InputArray] | None = None,
        ground_truth_period: int = 0,
        sequence_length: int = 1,
    ) -> None:
        """Create a sampler.

        Args:
            preprocess_image: Applied last, for a third-party model whose preprocessing is outside it.
            ground_truth_period: One training batch in this many has ground truth, and so does every validation batch.
                With 0, none has.
            sequence_length: Each so many samples of a batch are consecutive frames. It must divide the batch size.
        """
        self._sequence_length = sequence_length
        self._dataset = dataset
        self._crop = replace(crop, downscale=dataset.frames.downscale)
        self._augmenter = augmenter
        self._seed = seed
        self._image_sources = image_sources
        self._preprocess_image = preprocess_image
        self._ground_truth = GroundTruthReader(dataset.recordings) if ground_truth_period else None
        self._ground_truth_period = ground_truth_period
        self._cumulative_probabilities = np.cumsum(dataset.probabilities)

    def sample_batch(self, step: int, batch_size: int) -> SampleBatch:
        """Return a training batch that depends only on the seed and `step`, so batches can be made in any order."""
        rng = np.random.default_rng([self._seed, step])
        cumulative = self._cumulative_probabilities
        indices = np.searchsorted(cumulative, rng.uniform(0, cumulative[-1], batch_size // self._sequence_length))
        rows = self._extend_rows(self._dataset.training_rows[indices], self._dataset.training_rows)
        poses = self._sample_poses(rng, rows)
        batch = self._make_batch(rows, poses, self._augmenter.sample_image_transform(rng, batch_size))
        includes_ground_truth = self._ground_truth_period and step % self._ground_truth_period == 0
        return self._add_ground_truth(batch) if includes_ground_truth else batch

    def iter_validation_batches(self, batch_size: int) -> Iterator[SampleBatch]:
        """Yield each validation row once, from a fixed shifted pose, so a model that cannot recover scores badly."""
        validation_rows = self._dataset.validation_rows
        all_rows = self._extend_rows(validation_rows[:: self._sequence_length], validation_rows)
        for start in range(0, len(all_rows), batch_size):
            rows = all_rows[start : start + batch_size]
            poses = self._sample_poses(np.random.default_rng(rows[0]), rows)
            batch = self._make_batch(rows, CameraPoses(poses.right_m, poses.yaw_rad), transform=None)
            yield self._add_ground_truth(batch)

    def _extend_rows(self, rows: IntArray, allowed_rows: IntArray) -> IntArray:
        if self._sequence_length == 1:
            return rows
        previous_row = self._dataset.signals.previous_row
        is_allowed = np.zeros(len(previous_row), bool)
        is_allowed[allowed_rows] = True
        return extend_to_sequences(rows, self._sequence_length, previous_row, is_allowed)

    def _sample_poses(self, rng: np.random.Generator, rows: IntArray) -> CameraPoses:
        poses = self._augmenter.sample_poses(rng, self._dataset.labels, rows)
        return poses if self._sequence_length == 1 else smooth_poses(poses, self._sequence_length)

    def _make_batch(self, rows: IntArray, poses: CameraPoses, transform: ImageTransform | None) -> SampleBatch:
        dataset = self._dataset
        poses = self._restrict_poses(rows, poses)
        images = {}
        for name, source in self._image_sources.items():
            source_rows = dataset.signals.previous_row[rows] if source.is_previous else rows
            images[name] = self._render_images(source_rows, poses.shift_to_camera(source.camera))
            if transform:
                transform(images[name])
            if self._preprocess_image:
                images[name] = np.stack([self._preprocess_image(image) for image in images[name]])

        steering = self._augmenter.compute_steering(dataset.labels, rows, poses).astype(np.float32)
        return SampleBatch(images, steering, rows, poses, dataset.signals)

    def _restrict_poses(self, rows: IntArray, poses: CameraPoses) -> CameraPoses:
        """Keep only the flip where the vehicle is unknown: no other change of pose can be labeled without it."""
        labels = self._dataset.labels
        if all(rig.vehicle for rig in labels.rigs):
            return poses
        has_vehicle = labels.get_rig_values(rows, lambda rig: rig.vehicle is not None)
        return CameraPoses(
            right_m=has_vehicle * poses.right_m,
            yaw_rad=has_vehicle * poses.yaw_rad,
            ahead_m=has_vehicle * poses.ahead_m,
            pitch_rad=has_vehicle * poses.pitch_rad,
            roll_rad=has_vehicle * poses.roll_rad,
            is_flipped=poses.is_flipped,
            margins_px=None if poses.margins_px is None else np.where(has_vehicle[:, None], poses.margins_px, 0),
        )

    def _render_images(self, rows: IntArray, poses: CameraPoses) -> Image:
        frames = self._dataset.frames
        images = np.empty((len(rows), *self._crop.shape), np.uint8)
        for rig, indices in self._dataset.labels.group_by_rig(rows):
            rig_poses = _select_poses(poses, indices)
            cameras = rig_poses.find_nearest_cameras(frames.has_image[rows[indices]])
            sources = map(frames.get_frame, rows[indices].tolist(), cameras.tolist(), strict=True)
            if rig.camera:
                synthesizer = ViewSynthesizer(rig_poses, cameras, self._crop, rig.camera)
                for pose_index, (index, frame) in enumerate(zip(indices.tolist(), sources, strict=True)):
                    synthesizer.warp_frame(pose_index, frame, images[index])
            else:
                for index, frame in zip(indices.tolist(), sources, strict=True):
                    self._crop.crop_frame(frame, images[index], frames.downscale)
                flipped_indices = indices[np.broadcast_to(rig_poses.is_flipped, len(indices))]
                images[flipped_indices] = images[flipped_indices, :, ::-1]
        return images

    def _add_ground_truth(self, batch: SampleBatch) -> SampleBatch:
        if not self._ground_truth:
            return batch
        rows = batch.rows
        ground_truth = self._ground_truth.read_batch(rows, batch.poses.is_recorded_pose(0).tolist(), self._crop)
        has_previous_input = any(source.is_previous for source in self._image_sources.values())
        shows_motion = (self._dataset.signals.previous_row[rows] != rows) & has_previous_input
        ground_truth[~shows_motion, ..., 2:] = 0  # optical flow cannot be inferred from a single frame
        return replace(batch, ground_truth=ground_truth)


def _select_poses(poses: CameraPoses, indices: IntArray) -> CameraPoses:
    values = {field.name: getattr(poses, field.name) for field in fields(poses)}
    return replace(poses, **{name: value[indices] for name, value in values.items() if np.ndim(value)})
