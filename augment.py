"""Augmentation: side cameras, shifted viewpoints, flips, brightness and shadows.

Good driving never shows how to recover from a mistake. So most samples are viewed from a pose that the car never had,
and are labeled with the steering that leads back to the path.

    python augment.py DATA [--out sheet.png]      # draws a grid of samples with their labels
"""

if __name__ == "__main__":  # before the slow imports, so that Ctrl-C during them gives no traceback
    from steerclone.cli.process import prepare_startup

    prepare_startup()

from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np
import PIL.Image
from numpy.random import Generator
from numpy.typing import ArrayLike

from steerclone.cli.augment_command import write_preview
from steerclone.cli.console import run_command
from steerclone.core.arrays import BoolArray, FloatArray, Image, IntArray
from steerclone.core.geometry import CAMERA_RIGHT_M, FOCAL_PX
from steerclone.core.rig import Rig
from steerclone.core.warp import CameraPoses, InputCrop
from steerclone.datasets.dataset import Dataset
from steerclone.datasets.distortions import distort_image
from steerclone.datasets.labels import Labels
from steerclone.datasets.sampler import ImageTransform
from steerclone.reporting.frame_examples import create_frame_examples, draw_example_grid
from steerclone.training.config import TrainConfig

OFFSET_LOOKAHEAD_M = 7.0  # at this distance, pure pursuit gives a side camera the usual offset of 0.2
MAX_YAW_STD_DEG = 10.0  # at Unity's field of view. Through a narrow lens, a larger rotation would leave little image.
REAL_PITCH_FACTOR = 2.0  #: with the default range, it gives 5 degrees each way


@dataclass(frozen=True)
class AugmentationConfig:
    """Meters are for Unity's car, and pixels for its camera. `sample_viewpoints` converts them for any other."""

    lateral_std_m: float = 1.0  #: two thirds of the views are then warped from a side camera
    yaw_std_m: float = 0.85  #: as a shift of the lookahead point: 4 degrees on the lake, and 7 in the jungle
    max_forward_m: float = 0.5  #: fills in the road between one frame and the next
    margin_std_px: float = 24.0  #: fake blank edges, so that the real ones do not reveal how far a view was rotated
    pitch_range_px: tuple[float, float] = (-3.0, 6.0)  #: the horizon may be higher when driving than when recording
    max_roll_deg: float = 2.0
    unwarped_fraction: float = 0.0  #: of the samples. Per-pixel ground truth is known only for these.
    flip_probability: float = 0.5
    flip_any_road: bool = False  #: even one on which the car must keep right
    color_jitter: bool = True
    brightness_range: tuple[float, float] = (0.6, 1.4)
    tint_std: float = 0.08
    shadow_probability: float = 0.4
    shadow_mask_count: int = 256  #: masks are computed once, because that is slower than applying them
    distort: bool = False  #: the blur, noise and occlusions of Codevilla et al. (2018)


_RECORDED_POSE = AugmentationConfig(
    lateral_std_m=0, yaw_std_m=0, max_forward_m=0, margin_std_px=0, pitch_range_px=(0, 0), max_roll_deg=0
)
# A warp assumes flat ground, so a large one would misplace the vehicles and stop lines that determine the speed.
_TOWN = replace(
    _RECORDED_POSE, lateral_std_m=0.4, yaw_std_m=0.4, pitch_range_px=(-1, 1), max_roll_deg=0.5, shadow_probability=0.2
)
#: By the value of --augment
AUGMENTATIONS = {
    "full": AugmentationConfig(),
    "town": _TOWN,
    "wayve": replace(_TOWN, unwarped_fraction=0.6),
    "unwarped": replace(_TOWN, unwarped_fraction=1.0),
    "cil": replace(_RECORDED_POSE, flip_probability=0, shadow_probability=0, distort=True),
    "light": _RECORDED_POSE,
    "none": replace(_RECORDED_POSE, flip_probability=0, shadow_probability=0, color_jitter=False),
}
#: The field that enables each augmentation, by the name under which a run's write-up shows it
AUGMENTATION_FIELDS = {
    "Flip": "flip_probability",
    "Lateral shift": "lateral_std_m",
    "Yaw": "yaw_std_m",
    "Forward shift": "max_forward_m",
    "Pitch": "pitch_range_px",
    "Roll": "max_roll_deg",
    "Border artifacts": "margin_std_px",
    "Brightness and color": "color_jitter",
    "Shadow": "shadow_probability",
    "Blur, noise and occlusion": "distort",
}


def add_side_camera_offset(steering: FloatArray, poses: CameraPoses, side_offset: float | FloatArray) -> FloatArray:
    """Add `side_offset` for the left camera, subtract it for the right, and correct any other pose in proportion."""
    side_camera_distance_m = np.where(poses.right_m < 0, -CAMERA_RIGHT_M[1], CAMERA_RIGHT_M[2])
    lateral_error_m = poses.right_m + OFFSET_LOOKAHEAD_M * poses.yaw_rad
    return np.clip(steering - side_offset * (lateral_error_m / side_camera_distance_m), -1, 1)


def sample_viewpoints(rng: Generator, labels: Labels, rows: IntArray, config: AugmentationConfig) -> CameraPoses:
    """Return a random pose near the recorded one for each row. The sampler warps the nearest camera's image to it."""
    size = len(rows)
    is_warped = rng.random(size) >= config.unwarped_fraction if config.unwarped_fraction else np.ones(size, bool)
    scale = is_warped * np.where(labels.displaced[rows], 0.4, 1.0)  # a real off-center image is better than a warp
    vehicle_scale = labels.get_rig_values(rows, lambda rig: rig.scale)
    yaw_std_rad = scale * config.yaw_std_m * vehicle_scale / labels.lookahead_m[rows]
    yaw_std_rad = np.minimum(yaw_std_rad, labels.get_rig_values(rows, compute_max_yaw_std_rad))
    # A narrow lens magnifies a change of pitch. Through a wide one, a rotation leaves a narrower blank edge.
    field_of_view = labels.get_rig_values(rows, lambda rig: rig.relative_field_of_view)
    pitch_scale = is_warped * np.minimum(field_of_view, 1)
    margin_scale = (
        is_warped * labels.get_rig_values(rows, lambda rig: rig.relative_width) / np.maximum(field_of_view, 1)
    )
    return CameraPoses(
        right_m=scale * config.lateral_std_m * vehicle_scale * rng.normal(size=size).clip(-2.2, 2.2),
        yaw_rad=yaw_std_rad * rng.normal(size=size).clip(-2.5, 2.5),
        ahead_m=is_warped * vehicle_scale * rng.uniform(-config.max_forward_m, config.max_forward_m, size),
        pitch_rad=pitch_scale * rng.uniform(*get_pitch_range_px(labels, rows, config)) / FOCAL_PX,
        roll_rad=np.radians(is_warped * rng.uniform(-config.max_roll_deg, config.max_roll_deg, size)),
        is_flipped=is_warped & sample_flips(rng, labels.keeps_right[rows], config),
        margins_px=(margin_scale[:, None] * config.margin_std_px * rng.normal(size=(size, 2)).clip(0, 3)).astype(int),
    )


def get_pitch_range_px(labels: Labels, rows: IntArray, config: AugmentationConfig) -> FloatArray:
    """Return the (2, len(rows)) limits. They are wider for a real camera, whose mount moves between drives."""
    is_unity = labels.get_rig_values(rows, lambda rig: rig.has_unity_camera)
    real_limit_px = REAL_PITCH_FACTOR * max(config.pitch_range_px)
    return np.where(is_unity, np.array(config.pitch_range_px)[:, None], [[-real_limit_px], [real_limit_px]])


def compute_max_yaw_std_rad(rig: Rig) -> float:
    return np.inf if rig.has_unity_camera else np.radians(MAX_YAW_STD_DEG * rig.relative_field_of_view)


def sample_flips(rng: Generator, keeps_right: BoolArray, config: AugmentationConfig) -> BoolArray:
    """Return which images to flip left to right, so that left and right curves are equally common."""
    return (rng.random(len(keeps_right)) < config.flip_probability) & (config.flip_any_road | ~keeps_right)


def flip_steering(steering: FloatArray, is_flipped: ArrayLike) -> FloatArray:
    return np.where(is_flipped, -steering, steering)


def sample_color_matrices(rng: Generator, count: int, config: AugmentationConfig) -> FloatArray:
    """Return (count, 3, 4) matrices that change the brightness, tint, saturation and haze of (red, green, blue, 1)."""
    saturation = rng.uniform(0.5, 1.3, (count, 1, 1))
    brightness = rng.uniform(*config.brightness_range, (count, 1, 1))
    tint = 1 + config.tint_std * rng.normal(size=(count, 3, 1))
    haze = np.broadcast_to(rng.uniform(-3, 20, (count, 1, 1)), (count, 3, 1))
    return np.concatenate([brightness * tint * (saturation * np.eye(3) + (1 - saturation) / 3), haze], axis=2)


def adjust_brightness(image: Image, color_matrix: FloatArray) -> None:
    cv2.transform(image, color_matrix, image)  # in place. It saturates at 255, where NumPy would wrap around.


def sample_shadow_mask(rng: Generator, height: int, width: int) -> Image:
    """Return the light that reaches each pixel, out of 255: a straight edge, roughened as if by leaves."""
    y, x = np.mgrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j]
    angle = rng.uniform(0, 2 * np.pi)
    noise = cv2.resize(rng.normal(size=rng.integers(3, 12, 2)), (width, height), interpolation=cv2.INTER_CUBIC)
    edge_distance = x * np.cos(angle) + y * np.sin(angle) + rng.uniform(-0.6, 0.6) + noise * rng.uniform() ** 2
    darkness = rng.uniform(0.3, 0.8) * (1 - rng.uniform() * np.array([0, 0.04, 0.14]))  # skylight makes it blue
    coverage = np.clip(edge_distance * rng.uniform(4, 30), 0, 1)
    return (255 * (1 - coverage[..., None] * darkness)).astype(np.uint8)


def apply_shadow(image: Image, shadow_mask: Image) -> None:
    cv2.multiply(image, shadow_mask, image, scale=1 / 255)  # in place


@dataclass(frozen=True)
class Augmenter:
    """Combines the functions above. The sampler calls its first three methods for each batch."""

    config: AugmentationConfig
    crop: InputCrop
    seed: int
    side_offset: float

    def sample_poses(self, rng: Generator, labels: Labels, rows: IntArray) -> CameraPoses:
        return sample_viewpoints(rng, labels, rows, self.config)

    def compute_steering(self, labels: Labels, rows: IntArray, poses: CameraPoses) -> FloatArray:
        """Steer toward the driven path where a row has one, and otherwise correct the logged steering."""
        path_steering = labels.compute_path_steering(rows, poses)
        unity_poses = replace(poses, right_m=poses.right_m / labels.get_rig_values(rows, lambda rig: rig.scale))
        side_offset = self.side_offset * labels.get_rig_values(rows, lambda rig: rig.steering_factor)
        offset_steering = add_side_camera_offset(labels.logged[rows], unity_poses, side_offset)
        steering = np.where(np.isnan(path_steering), offset_steering, path_steering)
        trim = labels.get_rig_values(rows, lambda rig: rig.steering_trim)  # the steering that drives straight
        return np.clip(trim + flip_steering(steering - trim, poses.is_flipped), -1, 1)

    def sample_image_transform(self, rng: Generator, batch_size: int) -> ImageTransform:
        config = self.config
        has_shadow = (rng.random(batch_size) < config.shadow_probability).tolist()
        shadow_indices = rng.integers(config.shadow_mask_count, size=batch_size).tolist()
        color_matrices = sample_color_matrices(rng, batch_size, config)

        def transform_images(images: Image) -> None:
            for index, image in enumerate(images):
                if has_shadow[index]:
                    apply_shadow(image, self._shadow_masks[shadow_indices[index]])
                if config.color_jitter:
                    adjust_brightness(image, color_matrices[index])
                if config.distort:
                    image[:] = distort_image(image, rng)

        return transform_images

    def isolate_augmentations(self) -> dict[str, Augmenter]:
        """Return, by name, a copy that applies only that augmentation, to every sample. The write-up shows these."""
        disabled = {field: getattr(AUGMENTATIONS["none"], field) for field in AUGMENTATION_FIELDS.values()}
        combined = replace(self.config, unwarped_fraction=0, shadow_mask_count=4)
        configs = {}
        for name, field in AUGMENTATION_FIELDS.items():
            value = getattr(combined, field)
            if value != disabled[field]:
                settings = dict(disabled)
                settings[field] = 1.0 if field.endswith("probability") else value
                configs[name] = replace(combined, **settings)
        configs["All combined"] = combined
        return {name: replace(self, config=config) for name, config in configs.items()}

    @cached_property
    def _shadow_masks(self) -> list[Image]:
        rng = np.random.default_rng(self.seed)
        return [sample_shadow_mask(rng, *self.crop.shape[:2]) for _ in range(self.config.shadow_mask_count)]


def create_augmenter(train_config: TrainConfig, crop: InputCrop) -> Augmenter:
    train_config.validate_choices(augment=AUGMENTATIONS)
    config = AUGMENTATIONS[train_config.augment]
    if train_config.mirror is not None:
        config = replace(config, flip_probability=0.5 if train_config.mirror else 0, flip_any_road=True)
    if train_config.ground_truth_period and not config.unwarped_fraction:
        config = replace(config, unwarped_fraction=AUGMENTATIONS["wayve"].unwarped_fraction)
    return Augmenter(config, crop, train_config.seed, train_config.side_offset)


def draw_augmentations(dataset: Dataset, config: TrainConfig) -> PIL.Image.Image:
    """Return a figure of one training row: its cameras, crop and each augmentation, with their steering labels."""
    return draw_example_grid(create_frame_examples(dataset, config, create_augmenter))


def main() -> None:
    write_preview(create_augmenter)


if __name__ == "__main__":
    run_command(main)
