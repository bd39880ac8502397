"""The command line and the output of `augment.py`."""

import argparse
from pathlib import Path

import numpy as np

from steerclone.cli.options import add_camera_option, parse_seed
from steerclone.cli.outputs import validate_output
from steerclone.cli.train_options import add_label_options
from steerclone.core.arrays import Image
from steerclone.core.geometry import HOOD_ROW, MPS_PER_MPH
from steerclone.core.warp import InputCrop
from steerclone.datasets.cropping import select_downscale
from steerclone.datasets.dataset import Dataset, DatasetOptions
from steerclone.datasets.frame_cache import FrameCache
from steerclone.datasets.labels import Labels
from steerclone.datasets.loading import open_recordings, report_audit_issues, report_data_problems
from steerclone.datasets.rigs import has_unity_camera
from steerclone.datasets.sampler import Sampler
from steerclone.training.config import TrainConfig
from steerclone.training.trainer import AugmenterFactory
from steerclone.utils.files import write_atomically
from steerclone.visualization.overlay import annotate_frame, make_image_grid

MAX_ROW_COUNT = 1000  # whose images are opened
SAMPLE_COUNT = 24
COLUMN_COUNT = 4
NOMINAL_WIDTH_PX = 320  # of a sample. Frames that are much larger are downscaled, and much smaller ones enlarged.


def write_preview(create_augmenter: AugmenterFactory) -> None:
    """Parse the command line, and write a grid of augmented samples with their labels."""
    parser = argparse.ArgumentParser(description="Draw a grid of training samples with their labels.")
    parser.add_argument("data", nargs="+", type=Path, metavar="DATA", help="The recordings to sample from.")
    parser.add_argument(
        "--out", type=Path, default=Path("sheet.png"), help="The .png or .jpg file to write (default: %(default)s)."
    )
    parser.add_argument("--seed", type=parse_seed, default=0, help="The random seed (default: %(default)s).")
    add_camera_option(parser)
    add_label_options(parser)
    parser.set_defaults(labels=TrainConfig.labels, side_offset=TrainConfig.side_offset)
    args = parser.parse_args()
    validate_output(args.out, ".png", ".jpg", inputs=args.data)

    config = TrainConfig(labels=args.labels, side_offset=args.side_offset, seed=args.seed)
    dataset = load_subset(args.data, DatasetOptions(labels=config.labels, camera=args.camera))
    crop = _select_crop(dataset)
    batch = Sampler(dataset, crop, create_augmenter(config, crop), config.seed).sample_batch(0, SAMPLE_COUNT)
    samples = zip(batch.images["frame"], batch.steering.tolist(), batch.rows.tolist(), strict=True)
    images = [_annotate_sample(image, steering, dataset.labels, row) for image, steering, row in samples]
    with write_atomically(args.out) as partial_path:
        make_image_grid(images, COLUMN_COUNT).save(partial_path)
    print(args.out)


def _select_crop(dataset: Dataset) -> InputCrop:
    """Return the whole of the frames as they are cached."""
    if all(map(has_unity_camera, dataset.recordings)):
        return InputCrop(bottom=HOOD_ROW, height=HOOD_ROW)
    downscale = dataset.frames.downscale
    height, width, _ = dataset.frames.frame_shape
    return InputCrop(0, height - height % downscale, height // downscale, width // downscale, downscale)


def _annotate_sample(image: Image, steering: float, labels: Labels, row: int) -> Image:
    rig = labels.rigs[labels.rig_index[row]]
    height, width, _ = image.shape
    camera = rig.camera
    if camera and camera.width != width:
        camera = camera.resize(width, height)
    speed_mph = labels.speed_mps[row] / MPS_PER_MPH if rig.vehicle and rig.vehicle.understeer_s2_per_m2 else None
    zoom = max(NOMINAL_WIDTH_PX // width, 1)
    return annotate_frame(image, steering, speed_mph, camera=camera, vehicle=rig.vehicle, zoom=zoom)


def load_subset(paths: list[Path], options: DatasetOptions, max_row_count: int = MAX_ROW_COUNT) -> Dataset:
    """Load at most `max_row_count` evenly spaced rows, so that the preview of a long recording is quick."""
    recordings = open_recordings(paths, options.camera)
    row_count = sum(len(recording.table) for recording in recordings)
    is_selected = np.arange(row_count) % (row_count // max_row_count + 1) == 0
    downscale = select_downscale(recordings[0].frame_shape[1] / NOMINAL_WIDTH_PX)
    frames = FrameCache(recordings, downscale, rows=is_selected)
    if not frames.has_image.any():
        recordings[0].require_images()
    dataset = Dataset.from_recordings(recordings, frames, options)
    report_data_problems(dataset)
    if is_selected.all():
        report_audit_issues(dataset)
    return dataset.select_training_rows(is_selected)
