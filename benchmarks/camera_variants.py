"""Turns a recording of Unity's camera into a tub of another camera, whose true calibration is therefore known.

The lens is a radial polynomial about the output's center, and deliberately not the model that calibration fits.
"""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np

from steerclone import Action, Observation, Policy
from steerclone.core.arrays import FloatArray, Image
from steerclone.core.camera import UNITY_CAMERA
from steerclone.core.images import encode_jpeg, read_image
from steerclone.datasets.recording import Recording


@dataclass(frozen=True)
class CameraVariant:
    """A region of Unity's frame, resized to `width` by `height`."""

    top: int = 0
    bottom: int = 160
    left: int = 0
    right: int = 320
    width: int = 160
    height: int = 120
    barrel: float = 0.0  #: the corners are pulled inward by this fraction, relative to the center

    def transform_frame(self, frame: Image) -> Image:
        region = frame[self.top : self.bottom, self.left : self.right]
        resized = cv2.resize(region, (self.width, self.height), interpolation=cv2.INTER_AREA)
        return cv2.remap(resized, self._source_px, None, cv2.INTER_LINEAR) if self.barrel else resized

    def transform_pixel(self, column: float, row: float) -> tuple[float, float]:
        """Return where a pixel of Unity's frame appears in the variant's."""
        column = (column + 0.5 - self.left) * self.width / (self.right - self.left) - 0.5
        row = (row + 0.5 - self.top) * self.height / (self.bottom - self.top) - 0.5
        distances = np.linalg.norm(self._source_px - (column, row), axis=-1)
        nearest_row, nearest_column = np.unravel_index(distances.argmin(), distances.shape)
        remainder = ((column, row) - self._source_px[nearest_row, nearest_column]) * (1 + self.barrel)
        return float(nearest_column + remainder[0]), float(nearest_row + remainder[1])

    @property
    def horizon_row(self) -> float:
        return self.transform_pixel(*UNITY_CAMERA.vanishing_point)[1]

    @cached_property
    def _source_px(self) -> FloatArray:
        center = np.array([self.width - 1, self.height - 1]) / 2
        offsets = np.dstack(np.meshgrid(np.arange(self.width), np.arange(self.height))) - center
        radii_squared = (offsets**2).sum(axis=-1, keepdims=True) / (center**2).sum()
        return (center + offsets * (1 + self.barrel * radii_squared) / (1 + self.barrel)).astype(np.float32)


VARIANTS = {
    "squeezed": CameraVariant(),  # with the hood, and pixels that are not square
    "cropped": CameraVariant(top=10, bottom=136, left=60, right=260),
    "barrel": CameraVariant(top=20, bottom=150, width=200, height=96, barrel=0.3),
    "off-center": CameraVariant(top=35, bottom=136, left=10, right=280, width=240, height=120, barrel=0.15),
}


def sample_variant(rng: np.random.Generator) -> CameraVariant:
    top, bottom, left, right = rng.integers((0, 120, 0, 250), (40, 161, 70, 321)).tolist()
    width = int(rng.integers(160, 321))
    stretch = rng.choice((1.0, rng.uniform(0.8, 1.5)))  # half of the variants have square pixels
    height = round(stretch * width * (bottom - top) / (right - left))
    return CameraVariant(top, bottom, left, right, width, height, barrel=round(max(rng.uniform(-0.1, 0.35), 0), 2))


@dataclass
class VariantPolicy:
    """Drives from Unity's frames with a policy that was trained on a variant of them."""

    policy: Policy
    variant: CameraVariant

    def reset(self) -> None:
        self.policy.reset()

    def select_action(self, observation: Observation) -> Action:
        return self.policy.select_action(replace(observation, frame=self.variant.transform_frame(observation.frame)))


def write_tub(directory: Path, recording: Recording, variant: CameraVariant, rows: range | None = None) -> Path:
    """Write the center camera of `rows` (default: all) as a tub, which has no speed."""
    (directory / "images").mkdir(parents=True)
    lines = []
    for index, row in enumerate(rows or range(len(recording.table))):
        image_name = f"{index}_cam_image_array_.jpg"
        frame = variant.transform_frame(read_image(str(recording.image_paths[row][0])))
        (directory / "images" / image_name).write_bytes(encode_jpeg(frame))
        record = {
            "_index": index,
            "_timestamp_ms": round(1000 * recording.get_column("time_s")[row]),
            "cam/image_array": image_name,
            "user/angle": float(recording.get_column("steering")[row]),
            "user/throttle": float(recording.get_column("throttle")[row]),
            "user/mode": "user",
        }
        lines.append(json.dumps(record) + "\n")
    (directory / "catalog_0.catalog").write_text("".join(lines))
    return directory
