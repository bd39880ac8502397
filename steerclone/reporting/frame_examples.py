"""One training row, shown with its cameras, its crop and each augmentation. Training's own sampler renders them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, runtime_checkable

import cv2
import numpy as np
import PIL.Image
import PIL.ImageDraw
import PIL.ImageFont

from steerclone.core.arrays import FloatArray, Image, IntArray
from steerclone.core.camera import CameraModel
from steerclone.core.geometry import CAMERAS
from steerclone.core.images import read_image
from steerclone.core.warp import CameraPoses, InputCrop
from steerclone.datasets.dataset import Dataset
from steerclone.datasets.frame_cache import FrameCache
from steerclone.datasets.labels import Labels
from steerclone.datasets.sampler import Augmenter, ImageTransform, SampleBatch, Sampler
from steerclone.training.config import TrainConfig
from steerclone.visualization.overlay import make_image_grid

#: An example is the most visible of this many random samples, because a typical one may hardly differ from the crop.
CANDIDATE_COUNT = 6
STEERING_QUANTILE = 0.9  # of the row's absolute label: a curve, on which a flip visibly changes the label
CAMERA_SAMPLE_COUNT = 512  # poses that are sampled to find which cameras training uses
IMAGE_WIDTH_PX = 480
CAPTION_HEIGHT_PX = 54
COLUMN_COUNT = 3
UNUSED_NOTE = "not used in this run"


@runtime_checkable
class SeparableAugmenter(Protocol):
    """An `Augmenter` that lacks this method is shown only with all of its augmentations combined."""

    def isolate_augmentations(self) -> Mapping[str, Augmenter]:
        """Return, by name, an augmenter that applies only that augmentation."""


@dataclass(frozen=True)
class FrameExample:
    name: str
    image: Image  #: (height, width, 3) RGB
    steering: float  #: the label that training gives to this image
    note: str = ""

    @property
    def description(self) -> str:
        steering_text = f"steering {round(self.steering, 3) + 0.0:+.3f}"  # adding 0.0 removes the sign of -0.0
        return f"{steering_text}; {self.note}" if self.note else steering_text


@dataclass(frozen=True)
class _FixedPoseAugmenter:
    """Views each row from its recorded pose, with the labels of `augmenter`."""

    augmenter: Augmenter
    is_flipped: bool = False

    def sample_poses(self, rng: np.random.Generator, labels: Labels, rows: IntArray) -> CameraPoses:
        return CameraPoses(np.zeros(len(rows)), np.zeros(len(rows)), is_flipped=self.is_flipped)

    def compute_steering(self, labels: Labels, rows: IntArray, poses: CameraPoses) -> FloatArray:
        return self.augmenter.compute_steering(labels, rows, poses)

    def sample_image_transform(self, rng: np.random.Generator, batch_size: int) -> ImageTransform:
        return lambda images: None


def create_frame_examples(
    dataset: Dataset,
    config: TrainConfig,
    create_augmenter: Callable[[TrainConfig, InputCrop], Augmenter],
    crop: InputCrop | None = None,
) -> list[FrameExample]:
    """Return the cameras, the crop, the flip and each augmentation that changes one row of `dataset`.

    Args:
        dataset: The row is one of its training rows.
        config: The settings that `create_augmenter` receives.
        create_augmenter: The function of `augment.py`.
        crop: The network's crop (default: that of `config`). Augmentations are rendered before its resize.
    """
    frame_height, frame_width, _ = dataset.frames.frame_shape
    if crop is None:
        crop = config.select_crop(dataset) or InputCrop.from_frame_shape(dataset.frames.frame_shape)
    columns = slice(crop.left_margin, frame_width - crop.right_margin)
    display_crop = replace(crop, height=crop.bottom - crop.top, width=columns.stop - columns.start, downscale=1)
    # A third-party model is trained on whole frames, which it crops itself.
    sampler_crop = display_crop if config.crop else InputCrop.from_frame_shape(dataset.frames.frame_shape)
    augmenter = create_augmenter(config, sampler_crop)
    row = _select_row(dataset)
    row_dataset = _load_row(dataset, row)
    camera = dataset.labels.rigs[dataset.labels.rig_index[row]].camera

    def sample_batch(augmenter: Augmenter, batch_size: int = 1, step: int = 0) -> SampleBatch:
        batch = Sampler(row_dataset, sampler_crop, augmenter, config.seed).sample_batch(step, batch_size)
        images = batch.images["frame"][:, crop.top - sampler_crop.top : crop.bottom - sampler_crop.top]
        return replace(batch, images={"frame": images})

    reference = _get_example("Crop", sample_batch(_FixedPoseAugmenter(augmenter)))
    crop_note = f"rows {crop.top} to {crop.bottom - 1}" if display_crop.height < frame_height else "all rows kept"
    if display_crop.width < frame_width:
        crop_note += f", columns {columns.start} to {columns.stop - 1}"
    examples = _create_camera_examples(dataset, row_dataset.training_rows, config, augmenter)
    examples.append(replace(reference, note=crop_note))
    if crop.size != display_crop.size:
        resized = cv2.resize(reference.image, crop.size, interpolation=cv2.INTER_AREA)
        enlarged = cv2.resize(resized, display_crop.size, interpolation=cv2.INTER_NEAREST)
        examples.append(FrameExample("Resize", enlarged, reference.steering, f"{crop.height} x {crop.width} pixels"))

    variants = {"All combined": augmenter}
    if isinstance(augmenter, SeparableAugmenter):
        variants = dict(augmenter.isolate_augmentations())
    batches = {
        name: sample_batch(variant, CANDIDATE_COUNT, step) for step, (name, variant) in enumerate(variants.items())
    }
    if "Flip" not in batches or not batches["Flip"].is_flipped.any():
        is_used = any(batch.is_flipped.any() for batch in batches.values())
        flip = _get_example("Flip", sample_batch(_FixedPoseAugmenter(augmenter, is_flipped=True)))
        examples.append(replace(flip, note="" if is_used else UNUSED_NOTE))
    for name, batch in batches.items():
        differences = [cv2.norm(image, reference.image, cv2.NORM_L1) for image in batch.images["frame"]]
        if max(differences):  # without a calibrated camera, for example, the sampler applies no warp
            examples.append(_get_example(name, batch, int(np.argmax(differences)), camera))
    return examples


def _select_row(dataset: Dataset) -> int:
    """Return a training row on a curve, preferring one that has every camera, can be flipped and is in its lane."""
    rows = dataset.training_rows
    labels = dataset.labels
    has_vehicle = np.array([rig.vehicle is not None for rig in labels.rigs])[labels.rig_index]
    for is_preferred in (has_vehicle, dataset.frames.has_image.all(axis=1), ~labels.keeps_right, ~labels.displaced):
        if is_preferred[rows].any():
            rows = rows[is_preferred[rows]]
    order = np.argsort(np.abs(labels.compute_steering(rows)), kind="stable")
    return int(rows[order[int(STEERING_QUANTILE * len(rows))]])


def _load_row(dataset: Dataset, row: int) -> Dataset:
    """Return a dataset that samples only `row`, at full size. The frames of `dataset` may be downscaled."""
    is_selected = np.arange(len(dataset.labels.logged)) == row
    frames = FrameCache(dataset.recordings, rows=is_selected)
    return replace(dataset, frames=frames, training_rows=np.array([row]), probabilities=np.ones(1))


def _create_camera_examples(
    dataset: Dataset, rows: IntArray, config: TrainConfig, augmenter: Augmenter
) -> list[FrameExample]:
    """Return the recorded frames of the one row in `rows`, from left to right."""
    (row,) = rows.tolist()
    image_paths = [paths for recording in dataset.recordings for paths in recording.image_paths][row]
    repeated_rows = np.repeat(rows, CAMERA_SAMPLE_COUNT)
    poses = augmenter.sample_poses(np.random.default_rng(config.seed), dataset.labels, repeated_rows)
    sampled_cameras = poses.find_nearest_cameras(dataset.frames.has_image[repeated_rows])
    input_cameras = [image_input.camera for image_input in config.model_config.create_image_inputs()]
    recorded_pose = CameraPoses(np.zeros(1), np.zeros(1))

    examples = []
    for name in ("left", "center", "right"):
        camera = CAMERAS.index(name)
        if not dataset.frames.has_image[row, camera]:
            continue
        pose = recorded_pose.shift_to_camera(camera)
        if name == "center":
            note = f"logged as {dataset.labels.logged[row]:+.3f}"
        elif camera in input_cameras:
            note = "an input beside the center camera"
            pose = recorded_pose
        else:
            note = "" if camera in sampled_cameras else UNUSED_NOTE
        image = read_image(image_paths[camera], dataset.frames.frame_shape)
        steering = augmenter.compute_steering(dataset.labels, rows, pose).item()
        examples.append(FrameExample(f"{name.capitalize()} camera", image, steering, note))
    return examples


def _get_example(name: str, batch: SampleBatch, index: int = 0, camera: CameraModel | None = None) -> FrameExample:
    note = "flipped" if batch.is_flipped[index] and name != "Flip" else _describe_pose(batch, index, camera)
    return FrameExample(name, batch.images["frame"][index], float(batch.steering[index]), note)


def _describe_pose(batch: SampleBatch, index: int, camera: CameraModel | None) -> str:
    """Return the size of the sample's one change of pose, or an empty string if it has none or several."""
    poses = batch.poses
    unit_m = 1.0
    distance_template = "{:.2g} m" if camera and not camera.is_unity else "{:.1f} m"
    if camera and camera.is_height_assumed:
        unit_m = camera.height_m
        distance_template = "{:.1f} camera heights"
    components = (
        (poses.right_m / unit_m, distance_template, "right", "left"),
        (poses.ahead_m / unit_m, distance_template, "forward", "back"),
        (np.degrees(poses.yaw_rad), "{:.1f} degrees", "right", "left"),
        (np.degrees(poses.pitch_rad), "{:.1f} degrees", "", ""),
        (np.degrees(poses.roll_rad), "{:.1f} degrees", "", ""),
    )
    descriptions = []
    for values, template, positive_direction, negative_direction in components:
        if value := np.broadcast_to(values, len(batch.rows))[index]:
            direction = positive_direction if value > 0 else negative_direction
            descriptions.append(f"{template.format(abs(value))} {direction}".strip())
    return descriptions[0] if len(descriptions) == 1 else ""


def draw_example(example: FrameExample) -> PIL.Image.Image:
    """Return the example's image, IMAGE_WIDTH_PX wide, below its name and its steering label."""
    height, width, _ = example.image.shape
    size = (IMAGE_WIDTH_PX, max(round(height * IMAGE_WIDTH_PX / width), 1))
    canvas = PIL.Image.new("RGB", (IMAGE_WIDTH_PX, CAPTION_HEIGHT_PX + size[1]), "white")
    canvas.paste(PIL.Image.fromarray(cv2.resize(example.image, size)), (0, CAPTION_HEIGHT_PX))
    draw = PIL.ImageDraw.Draw(canvas)
    draw.text((2, 3), example.name, "#1a2230", _load_font(21))
    draw.text((2, 29), example.description, "#4a5565", _load_font(18))
    return canvas


def draw_example_grid(examples: Sequence[FrameExample]) -> PIL.Image.Image:
    """Return all of `examples` as one figure."""
    images = [np.asarray(draw_example(example)) for example in examples]
    rows = []
    for start in range(0, len(images), COLUMN_COUNT):
        row_images = images[start : start + COLUMN_COUNT]
        height = max(map(len, row_images)) + 12
        cells = np.full((COLUMN_COUNT, height, IMAGE_WIDTH_PX, 3), 255, np.uint8)
        for cell, image in zip(cells, row_images, strict=False):
            cell[: len(image)] = image
        rows.append(np.asarray(make_image_grid(list(cells), COLUMN_COUNT, gap_px=12)))
    return PIL.Image.fromarray(np.vstack(rows))


@functools.cache
def _load_font(size_px: int) -> PIL.ImageFont.FreeTypeFont | PIL.ImageFont.ImageFont:
    return PIL.ImageFont.load_default(size_px)
