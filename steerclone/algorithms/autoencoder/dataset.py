"""The inputs and targets of each type of autoencoder."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import cv2
import numpy as np

from steerclone.algorithms.autoencoder.classes import CLASS_SOURCES, DEFAULT_CLASS_SOURCE, ClassLabels
from steerclone.core.arrays import FloatArray, Image, InputArray, IntArray
from steerclone.core.camera import UNITY_CAMERA, CameraModel
from steerclone.core.geometry import HALF_WIDTH_M
from steerclone.core.semantics import SemanticClass
from steerclone.core.vehicle_profile import UNITY_VEHICLE, VehicleProfile
from steerclone.core.warp import InputCrop
from steerclone.datasets.cropping import fit_crop
from steerclone.datasets.dataset import Dataset, DatasetOptions
from steerclone.datasets.ground_truth import crop_label_map, has_ground_truth
from steerclone.datasets.sampler import Augmenter, SampleBatch, Sampler
from steerclone.models.autoencoders import IMAGE_HEIGHT, IMAGE_WIDTH, AutoencoderConfig
from steerclone.training.loop import Batch
from steerclone.utils.errors import UserError
from steerclone.visualization.overlay import project_steering_arc

logger = logging.getLogger(__name__)

INPUT_CROP = InputCrop(top=8, bottom=136, height=IMAGE_HEIGHT, width=IMAGE_WIDTH, downscale=2)
DATASET_OPTIONS = DatasetOptions(validation_fraction=0.1, balance="none", unity_crop=INPUT_CROP)
VALIDATION_SAMPLE_COUNT = 512
NOISE_STD = 40.0  # of pixel values from 0 to 255
OCCLUSION_COUNT = 4  # for each image
PATH_MASK_CLASS_COUNT = 2


class AugmenterFactory(Protocol):
    def __call__(self, crop: InputCrop, seed: int, *, flip: bool, distort: bool) -> Augmenter:
        """Return an augmenter that keeps the recorded pose, and optionally flips and distorts images."""


@dataclass(frozen=True)
class AutoencoderDataset:
    dataset: Dataset
    config: AutoencoderConfig
    class_labels: ClassLabels | None  #: a CVAE's condition. A VAE has them only to score its samples.
    create_augmenter: AugmenterFactory
    seed: int

    @cached_property
    def crop(self) -> InputCrop:
        return fit_crop(INPUT_CROP, self.dataset.recordings)

    def create_sampler(self, dataset: Dataset, *, distort: bool = False) -> Sampler:
        """Return a sampler of (64, 160, 3) images from `dataset`, which is a subset of `self.dataset`."""
        seed = self.seed + 1 if distort else self.seed
        uses_ground_truth = self.config.output_channels == len(SemanticClass)  # which is unknown for a flipped image
        augmenter = self.create_augmenter(self.crop, seed, flip=not uses_ground_truth, distort=distort)
        return Sampler(dataset, self.crop, augmenter, seed, ground_truth_period=int(uses_ground_truth))

    def sample_validation_batch(self, dataset: Dataset) -> SampleBatch:
        """Return a fixed sample of the validation rows of `dataset`, which is a subset of `self.dataset`."""
        return self.create_sampler(dataset.select_validation_set()).sample_batch(0, VALIDATION_SAMPLE_COUNT)

    def make_batch(self, batch: SampleBatch) -> Batch:
        """Return the inputs of `build_training_model` and the targets of `compute_autoencoder_loss`."""
        config = self.config
        rng = np.random.default_rng(batch.rows)
        images = batch.images["frame"]
        inputs: list[InputArray] = [corrupt_images(images, rng) if config.model_type == "denoising" else images]
        if self.class_labels and config.class_names:
            inputs.append(self.class_labels.encode_one_hot(batch))
        if config.is_variational:
            inputs.append(rng.normal(size=(len(images), config.latent_size)))
        return inputs, {"reconstruction": self._make_label_maps(batch) if config.is_segmentation else images}

    def _make_label_maps(self, batch: SampleBatch) -> IntArray:
        if batch.ground_truth is not None:
            return batch.ground_truth[..., 0]
        frame_height, frame_width, _ = self.dataset.frames.frame_shape
        masks = np.empty((len(batch.rows), IMAGE_HEIGHT, IMAGE_WIDTH), np.uint8)
        for rig, indices in self.dataset.labels.group_by_rig(batch.rows):
            camera = rig.camera or UNITY_CAMERA.resize(frame_width, frame_height)  # `prepare_dataset` warns of these
            masks[indices] = render_path_masks(batch.steering[indices], self.crop, camera, rig.vehicle or UNITY_VEHICLE)
        return masks


def prepare_dataset(
    dataset: Dataset, config: AutoencoderConfig, class_source: str | None, create_augmenter: AugmenterFactory, seed: int
) -> AutoencoderDataset:
    """Label `dataset`, and complete `config` with the output channels and class names that the data determines.

    Args:
        dataset: Loaded with DATASET_OPTIONS.
        class_source: A key of CLASS_SOURCES, or None for the default. Only variational types have classes.

    Raises:
        UserError: There are no validation rows, or the data does not have the classes that are required.
    """
    if not len(dataset.validation_rows):
        raise UserError("the recording is too short for a validation set. Record at least a few seconds.")

    if config.is_segmentation and all(map(has_ground_truth, dataset.recordings)):
        config = replace(config, output_channels=len(SemanticClass))
    elif config.is_segmentation:
        logger.info("A recording has no CLASS directory, so the segmentation target is the path ahead of the car.")
        if not all(rig.vehicle for rig in dataset.labels.rigs):
            logger.warning("A recording is not calibrated, so its path is drawn as Unity's, and may miss the road.")
        config = replace(config, output_channels=PATH_MASK_CLASS_COUNT)

    class_labels = _create_class_labels(dataset, config, class_source)
    if class_labels and config.model_type == "cvae":
        config = replace(config, class_names=class_labels.names)
        dataset = class_labels.balance_dataset(dataset)
        if not len(dataset.validation_rows):
            raise UserError("no validation row is clearly a curve or a straight. Record a complete lap.")
    return AutoencoderDataset(dataset, config, class_labels, create_augmenter, seed)


def corrupt_images(images: Image, rng: np.random.Generator) -> Image:
    """Return a copy of the (batch, 64, 160, 3) `images` with Gaussian noise and black rectangles."""
    # One noise image is shifted for each sample, because generating more would take longer than the training step.
    noise = NOISE_STD * rng.standard_normal(images.shape[1:], np.float32)
    corrupted = np.stack([image + np.roll(noise, rng.integers(noise.size)) for image in images]).clip(0, 255)
    for image in corrupted:
        for top, left in rng.integers((IMAGE_HEIGHT, IMAGE_WIDTH), size=(OCCLUSION_COUNT, 2)):
            image[top : top + IMAGE_HEIGHT // 4, left : left + IMAGE_WIDTH // 8] = 0
    return corrupted.astype(np.uint8)


def render_path_masks(steering: FloatArray, crop: InputCrop, camera: CameraModel, vehicle: VehicleProfile) -> IntArray:
    """Return (batch, height, width) masks that are 1 on the ground that the car covers at each `steering`."""
    masks = []
    for sample_steering in steering.tolist():
        left_edge, right_edge = (
            project_steering_arc(sample_steering, right_m=right_m, start_m=1.0, camera=camera, vehicle=vehicle)
            for right_m in (-HALF_WIDTH_M, HALF_WIDTH_M)
        )
        mask = np.zeros((camera.height, camera.width), np.uint8)
        cv2.fillPoly(mask, [np.vstack([left_edge, right_edge[::-1]]).round().astype(np.int32)], (1,))
        masks.append(crop_label_map(mask, crop, camera.frame_shape))
    return np.stack(masks)


def _create_class_labels(dataset: Dataset, config: AutoencoderConfig, class_source: str | None) -> ClassLabels | None:
    if not config.is_variational:
        return None
    try:
        return CLASS_SOURCES[class_source or DEFAULT_CLASS_SOURCE](dataset)
    except UserError:
        if config.model_type == "cvae" or class_source:
            raise
        return None  # a VAE trains without classes, and only its class scores are omitted
