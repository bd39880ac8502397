"""`CLASS/`, `DEPTH/` and `FLOW/`: the simulator's segmentation, depth and optical flow for the center camera."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np

from steerclone.core.arrays import FloatArray, IntArray
from steerclone.core.geometry import FRAME_SHAPE
from steerclone.core.semantics import SemanticClass
from steerclone.core.warp import InputCrop
from steerclone.datasets.layout import GROUND_TRUTH_DIRECTORIES
from steerclone.utils.errors import UserError

if TYPE_CHECKING:
    from steerclone.datasets.recording import Recording

DEPTH_STEPS_PER_M = 100  # depth is stored in centimeters, in a 16-bit PNG
FLOW_STEPS_PER_PX = 64  # as in KITTI's files
FAR_M = 300.0  # a greater depth is sky
_ZERO_FLOW = 2**15  # the stored value of no motion, as in KITTI's files
_UNKNOWN_CLASS = -1
_CLASS_DIRECTORY, _DEPTH_DIRECTORY, _FLOW_DIRECTORY = GROUND_TRUTH_DIRECTORIES


def save_ground_truth(
    directory: Path, image_name: str, classes: IntArray, depth_m: FloatArray, flow_px: FloatArray
) -> None:
    """Save the ground truth of one center image as three PNG files.

    Args:
        directory: The recording.
        image_name: The file name of the center image.
        classes: (height, width) uint8 `SemanticClass` of each pixel.
        depth_m: (height, width) depth of each pixel.
        flow_px: (height, width, 2) optical flow, rightward and downward.
    """
    flow_right, flow_down = np.moveaxis(FLOW_STEPS_PER_PX * flow_px + _ZERO_FLOW, 2, 0)
    flow_bgr = np.dstack([np.ones_like(flow_down), flow_down, flow_right])  # OpenCV's channel order
    label_maps = (classes, _quantize_to_uint16(DEPTH_STEPS_PER_M * depth_m), _quantize_to_uint16(flow_bgr))
    for subdirectory, label_map in zip(GROUND_TRUTH_DIRECTORIES, label_maps, strict=True):
        (directory / subdirectory).mkdir(exist_ok=True)
        _, png = cv2.imencode(".png", label_map)
        (directory / subdirectory / image_name).with_suffix(".png").write_bytes(png.tobytes())


def has_ground_truth(recording: Recording) -> bool:
    return all(recording.log_path.with_name(name).is_dir() for name in GROUND_TRUTH_DIRECTORIES)


class GroundTruthReader:
    """Reads ground truth on demand. Row indices run through all of `recordings`, in order."""

    def __init__(self, recordings: Sequence[Recording]) -> None:
        #: The recording's directory and the center image of each row; None where either is unavailable
        self._row_sources: list[tuple[Path | None, str | None]] = []
        for recording in recordings:
            directory = recording.log_path.parent if has_ground_truth(recording) else None
            self._row_sources += [(directory, paths[0]) for paths in recording.image_paths]

    def read_batch(self, row_indices: IntArray, is_requested: Sequence[bool], input_crop: InputCrop) -> IntArray:
        """Read the ground truth of the rows `row_indices` for which `is_requested` is true.

        Returns:
            (batch, height, width, 4) int16: class, depth, rightward flow and downward flow, in the units of
            DEPTH_STEPS_PER_M and FLOW_STEPS_PER_PX. The class is -1 in a row that is not requested or has no files.

        Raises:
            UserError: A file is corrupted.
        """
        batch = np.zeros((len(row_indices), input_crop.height, input_crop.width, 4), np.int16)
        for sample, row_index, should_read in zip(batch, row_indices.tolist(), is_requested, strict=True):
            directory, center_path = self._row_sources[row_index]
            if not (should_read and directory and center_path):
                sample[..., 0] = _UNKNOWN_CLASS
                continue
            file_name = Path(center_path).with_suffix(".png").name
            sample[..., 0] = _read_label_map(directory / _CLASS_DIRECTORY / file_name, input_crop)
            depth = _read_label_map(directory / _DEPTH_DIRECTORY / file_name, input_crop)
            sample[..., 1] = np.minimum(depth, np.iinfo(np.int16).max)
            flow_bgr = _read_label_map(directory / _FLOW_DIRECTORY / file_name, input_crop)
            # Red is rightward and green is downward. Flipping the top bit subtracts _ZERO_FLOW.
            sample[..., 2:] = (flow_bgr[..., :0:-1] ^ _ZERO_FLOW).view(np.int16)
        return batch


def compute_class_iou(true_classes: IntArray, predicted_classes: IntArray) -> dict[SemanticClass, float]:
    """Return the intersection over union, pooled over all pixels, of each class that occurs in `true_classes`."""
    iou_by_class = {}
    for semantic_class in SemanticClass:
        is_true = true_classes == semantic_class
        if is_true.any():
            is_predicted = predicted_classes == semantic_class
            iou_by_class[semantic_class] = float(np.sum(is_true & is_predicted) / np.sum(is_true | is_predicted))
    return iou_by_class


def crop_label_map[LabelMap: (IntArray, FloatArray)](
    label_map: LabelMap, input_crop: InputCrop, frame_shape: tuple[int, ...] = FRAME_SHAPE
) -> LabelMap:
    """Crop and resize `label_map`, which covers a whole frame at any resolution, as `input_crop` does an image.

    The interpolation is nearest-neighbor, because class ids cannot be averaged.
    """
    frame_height, frame_width, _ = frame_shape
    height, width = label_map.shape[:2]
    top = input_crop.top * height // frame_height
    bottom = input_crop.bottom * height // frame_height
    left = input_crop.left_margin * width // frame_width
    right = (frame_width - input_crop.right_margin) * width // frame_width
    return cv2.resize(label_map[top:bottom, left:right], input_crop.size, interpolation=cv2.INTER_NEAREST)


def _quantize_to_uint16(values: FloatArray) -> IntArray:
    return values.clip(0, np.iinfo(np.uint16).max).round().astype(np.uint16)


def _read_label_map(path: Path, input_crop: InputCrop) -> IntArray:
    subdirectory = path.parent.name
    png = np.fromfile(path, np.uint8)
    label_map = cv2.imdecode(png, cv2.IMREAD_UNCHANGED) if len(png) else None
    expected_channel_shape = (3,) if subdirectory == _FLOW_DIRECTORY else ()
    if label_map is None or label_map.shape[2:] != expected_channel_shape:
        raise UserError(
            f"{path} is damaged. Record again, or delete the directory {subdirectory} to train without ground truth."
        )
    if subdirectory != _CLASS_DIRECTORY:
        label_map = label_map.astype(np.uint16, copy=False)
    return crop_label_map(label_map, input_crop)
