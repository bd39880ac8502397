"""View synthesis: the frame of a camera that is shifted or rotated from the recorded one (Bojarski et al. 2016).

Pixels below the horizon are assumed to be flat ground, and those above it infinitely distant, so each region is
transformed by one homography. Augmentation and replay both use this module.
"""

import functools
from dataclasses import dataclass, replace

import cv2
import numpy as np

from steerclone.core import geometry
from steerclone.core.arrays import BoolArray, FloatArray, Image, IntArray
from steerclone.core.camera import UNITY_CAMERA, CameraModel
from steerclone.core.hood import draw_hood

_GRID_SIZE = 25  # points on each side of the grid through which a distorted view is interpolated
_WARP_FLAGS = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP  # the matrices map output pixels to source pixels


@dataclass(frozen=True)
class InputCrop:
    """The region of a frame that a network takes as input, and the size to which it is resized.

    Attributes:
        top: The first row of the crop.
        bottom: The row after its last.
        height: The height in pixels after resizing.
        width: The width in pixels after resizing.
        downscale: The reduction applied when frames are decoded: 2 if the network averages at least 2x2 pixels.
        left_margin: The columns that are removed at the left.
        right_margin: The columns that are removed at the right.
    """

    top: int = 0
    bottom: int = geometry.FRAME_HEIGHT
    height: int = geometry.FRAME_HEIGHT
    width: int = geometry.FRAME_WIDTH
    downscale: int = 1
    left_margin: int = 0
    right_margin: int = 0

    @classmethod
    def from_frame_shape(cls, frame_shape: tuple[int, ...]) -> InputCrop:
        """Return the crop that leaves such a frame unchanged."""
        height, width = frame_shape[:2]
        return cls(top=0, bottom=height, height=height, width=width)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, 3

    @property
    def size(self) -> tuple[int, int]:
        """(width, height), as OpenCV takes it."""
        return self.width, self.height

    def crop_frame(self, frame: Image, out: Image | None = None, frame_downscale: int = 1) -> Image:
        """Crop and resize a frame that is `1 / frame_downscale` of full size, writing to `out` if that is given."""
        rows = slice(self.top // frame_downscale, self.bottom // frame_downscale)
        columns = slice(self.left_margin // frame_downscale, -(self.right_margin // frame_downscale) or None)
        return cv2.resize(frame[rows, columns], self.size, out)


@dataclass(frozen=True)
class CameraPoses:
    """A batch of virtual poses of the center camera, each relative to its recorded pose. Arrays are (batch,)."""

    right_m: FloatArray
    yaw_rad: FloatArray
    ahead_m: FloatArray | float = 0.0
    pitch_rad: FloatArray | float = 0.0
    roll_rad: FloatArray | float = 0.0
    is_flipped: BoolArray | bool = False  #: the scene is reflected about the virtual car's longitudinal axis
    #: (batch, 2) columns to discard at the left and right of the source frame, which emulates a warp's border artifacts
    margins_px: IntArray | None = None

    def shift_to_camera(self, camera_index: int) -> CameraPoses:
        """Return the poses of `geometry.CAMERAS[camera_index]` on the same virtual cars."""
        offset_m = np.where(self.is_flipped, -1, 1) * geometry.CAMERA_RIGHT_M[camera_index]
        return replace(self, right_m=self.right_m + offset_m)

    def is_recorded_pose(self, camera_indices: IntArray | int) -> BoolArray:
        """Return which poses equal that of their source camera, and so need no warp."""
        differences = np.broadcast_arrays(
            self.right_m - geometry.CAMERA_RIGHT_M[camera_indices],
            self.yaw_rad,
            self.ahead_m,
            self.pitch_rad,
            self.roll_rad,
            self.is_flipped,
            0 if self.margins_px is None else self.margins_px.sum(axis=1),
        )
        return ~np.any(differences, axis=0)

    def find_nearest_cameras(self, is_available: BoolArray) -> IntArray:
        """Return the index of the camera nearest to each pose, among those that `is_available` (batch, 3) marks."""
        distances_m = np.abs(self.right_m[:, None] - geometry.CAMERA_RIGHT_M)
        return np.where(is_available, distances_m, np.inf).argmin(axis=1)


@dataclass(frozen=True)
class _ViewTransforms:
    """The stages of the mapping from an output pixel to a source pixel. The matrices apply in this order."""

    camera: CameraModel
    crop: InputCrop
    output_to_frame: FloatArray  #: (3, 3): from pixels of the resized crop to those of the full-size frame
    camera_to_vehicle: FloatArray  #: (batch, 3, 3): from the virtual camera's axes to the recorded vehicle's
    ground_translation: FloatArray  #: (batch, 3, 3): to the source camera's ray that meets the same point on the ground
    frame_to_source: FloatArray  #: (batch, 3, 3): to pixels of the downscaled source frame, without its margins


class ViewSynthesizer:
    """Warps recorded frames to a batch of poses.

    Args:
        poses: The virtual poses to synthesize.
        camera_indices: (batch,) camera that recorded each source frame. Only Unity's has any but 0.
        crop: The region and size of the output.
        camera: The camera of both the source frames and the output.
    """

    def __init__(self, poses: CameraPoses, camera_indices: IntArray, crop: InputCrop, camera: CameraModel) -> None:
        batch_size = len(camera_indices)
        self._crop = crop
        self._camera = camera
        self._is_recorded_pose = poses.is_recorded_pose(camera_indices).tolist()

        reflection = _make_identities(batch_size)
        reflection[:, 0, 0] = np.where(poses.is_flipped, -1, 1)
        camera_to_vehicle = (
            geometry.make_rotation(poses.yaw_rad) @ reflection @ camera.make_rotation(poses.pitch_rad, poses.roll_rad)
        )
        # A ray r from a camera translated by t meets the ground at t + r * height / r_down, which is linear in r.
        ground_translation = _make_identities(batch_size)
        ground_translation[:, 0, 1] = (poses.right_m - geometry.CAMERA_RIGHT_M[camera_indices]) / camera.height_m
        ground_translation[:, 2, 1] = poses.ahead_m / camera.height_m

        # Warping directly to the crop's size halves the work, and blurs about as much as the model's own resize.
        scale_x = (camera.width - crop.left_margin - crop.right_margin) / crop.width
        scale_y = (crop.bottom - crop.top) / crop.height
        output_to_frame = _make_upscale_matrix(scale_x, scale_y, crop.left_margin, crop.top)

        margins_px = np.tile((camera.left_margin_px, camera.right_margin_px), (batch_size, 1))
        margins = (margins_px if poses.margins_px is None else margins_px + poses.margins_px) // crop.downscale
        self._source_columns = [slice(left, -right or None) for left, right in margins.tolist()]
        frame_to_source = np.tile(
            np.linalg.inv(_make_upscale_matrix(crop.downscale, crop.downscale)), (batch_size, 1, 1)
        )
        frame_to_source[:, 0, 2] -= margins[:, 0]

        transforms = _ViewTransforms(
            camera, crop, output_to_frame, camera_to_vehicle, ground_translation, frame_to_source
        )
        self._warp = _LensWarp(transforms) if camera.distortion else _PinholeWarp(transforms)

    def warp_frame(self, index: int, frame: Image, out: Image | None = None) -> Image:
        """Return the crop seen from pose `index`, given a source frame that is `1 / crop.downscale` of full size.

        The hood and the margins move with the camera, so they are not warped. Unity's frames may omit the hood's rows.
        """
        crop = self._crop
        camera = self._camera
        output = np.empty(crop.shape, np.uint8) if out is None else out
        if self._is_recorded_pose[index] and crop.bottom // crop.downscale <= len(frame):
            return crop.crop_frame(frame, output, crop.downscale)
        self._warp.apply(index, frame[: camera.hood_row // crop.downscale, self._source_columns[index]], output)
        if camera.is_unity:
            if output.shape == geometry.FRAME_SHAPE:
                draw_hood(output)
        elif (mask := _compute_occlusion_mask(camera, crop)) is not None:
            cv2.copyTo(crop.crop_frame(frame, frame_downscale=crop.downscale), mask, output)
        return output


class _PinholeWarp:
    """One homography for the sky, and one for the ground."""

    def __init__(self, transforms: _ViewTransforms) -> None:
        camera = transforms.camera
        crop = transforms.crop
        output_to_ray = transforms.camera_to_vehicle @ np.linalg.inv(camera.intrinsics) @ transforms.output_to_frame
        ray_to_source = transforms.frame_to_source @ camera.intrinsics @ camera.make_rotation().T

        # The horizon is the line of pixels (column, row, 1) whose rays have no downward component.
        horizon_lines = output_to_ray[:, 1]
        horizon_rows = -(horizon_lines[:, 0] * crop.width / 2 + horizon_lines[:, 2]) / horizon_lines[:, 1]
        self._horizon_rows = np.clip(np.ceil(horizon_rows), 0, crop.height).astype(int).tolist()
        ground_to_output = _make_identities(len(horizon_lines))
        ground_to_output[:, 1, 2] = self._horizon_rows

        self._sky_matrices = ray_to_source @ output_to_ray
        self._ground_matrices = ray_to_source @ transforms.ground_translation @ output_to_ray @ ground_to_output

    def apply(self, index: int, source: Image, output: Image) -> None:
        horizon_row = self._horizon_rows[index]
        for region, matrix in (
            (output[:horizon_row], self._sky_matrices[index]),
            (output[horizon_row:], self._ground_matrices[index]),
        ):
            if len(region):
                cv2.warpPerspective(source, matrix, region.shape[1::-1], region, _WARP_FLAGS, cv2.BORDER_REPLICATE)


class _LensWarp:
    """The same mapping through a lens with distortion. It is smooth, so it is computed on a grid and interpolated."""

    def __init__(self, transforms: _ViewTransforms) -> None:
        camera = transforms.camera
        crop = transforms.crop
        columns = np.linspace(0, crop.width - 1, _GRID_SIZE)
        rows = np.linspace(0, crop.height - 1, _GRID_SIZE)
        self._output_to_grid = np.array([[1 / columns[1], 0, 0], [0, 1 / rows[1], 0]])
        grid_px = np.stack(np.meshgrid(columns, rows), axis=-1).reshape(-1, 2)
        grid_px = grid_px * transforms.output_to_frame.diagonal()[:2] + transforms.output_to_frame[:2, 2]

        rays = camera.compute_rays(grid_px).astype(np.float32) @ transforms.camera_to_vehicle.mT.astype(np.float32)
        ground_shifts = (transforms.ground_translation - np.eye(3))[:, None, :, 1].astype(np.float32)
        rays += np.maximum(rays[..., 1:2], 0) * ground_shifts
        pixels = camera.project_rays(rays @ camera.make_rotation().astype(np.float32))
        pixels = pixels.clip(-camera.width, 2 * camera.width)  # or one ray behind the lens would swamp its grid cell
        pixels = pixels / crop.downscale + transforms.frame_to_source[:, None, :2, 2].astype(np.float32)
        self._grids = pixels.reshape(-1, _GRID_SIZE, _GRID_SIZE, 2)

    def apply(self, index: int, source: Image, output: Image) -> None:
        size = output.shape[1::-1]
        pixels = cv2.warpAffine(self._grids[index], self._output_to_grid, size, None, _WARP_FLAGS, cv2.BORDER_REPLICATE)
        cv2.remap(source, pixels, None, cv2.INTER_LINEAR, output, cv2.BORDER_REPLICATE)


def make_scene_mask(
    size: tuple[int, int], hood_row: int, left_margin_px: int, right_margin_px: int, *, border_px: int = 0
) -> Image:
    """Return a (height, width) mask that is 1 above the hood and between the margins, and 0 elsewhere.

    `size` is the frame's (width, height). The region is reduced by `border_px` on each of its four sides.
    """
    width, height = size
    mask = np.zeros((height, width), np.uint8)
    mask[border_px : hood_row - border_px, left_margin_px + border_px : width - right_margin_px - border_px] = 1
    return mask


@functools.lru_cache(maxsize=16)
def _compute_occlusion_mask(camera: CameraModel, crop: InputCrop) -> Image | None:
    """Return a mask of the crop's pixels that show the hood or a margin, or None if there are none."""
    scene_mask = make_scene_mask(
        (camera.width, camera.height), camera.hood_row, camera.left_margin_px, camera.right_margin_px
    )
    mask = crop.crop_frame(1 - scene_mask)
    return mask if mask.any() else None


def synthesize_side_view(frame: Image, camera_index: int) -> Image:
    """Approximate a side camera's frame from the center camera's, which is the only one that Unity sends."""
    poses = CameraPoses(np.zeros(1), np.zeros(1)).shift_to_camera(camera_index)
    return ViewSynthesizer(poses, np.zeros(1, int), InputCrop(), UNITY_CAMERA).warp_frame(0, frame[: geometry.HOOD_ROW])


def _make_identities(count: int) -> FloatArray:
    return np.tile(np.eye(3), (count, 1, 1))


def _make_upscale_matrix(scale_x: float, scale_y: float, left: int = 0, top: int = 0) -> FloatArray:
    """Return the matrix from the pixel centers of a downscaled crop with its corner at (left, top) to the frame's."""
    return np.array([[scale_x, 0, left + (scale_x - 1) / 2], [0, scale_y, top + (scale_y - 1) / 2], [0, 0, 1]])
