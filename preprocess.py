"""From a camera frame to a network's input, and from recordings to a dataset.

python preprocess.py DATA              # summarizes a recording, and warns of what will harm training
python preprocess.py DATA --csv -      # prints its rows as they are parsed
python preprocess.py DATA --audit      # checks the log against the images; --clean DIR writes a repaired copy
python preprocess.py DATA --edit       # opens it in a browser, to mark ranges that training excludes
python preprocess.py DATA --calibration FILE.png   # draws the measured horizon and the driven path on its frames
"""

if __name__ == "__main__":  # before the slow imports, so that Ctrl-C during them gives no traceback
    from steerclone.cli.process import prepare_startup

    prepare_startup()

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from steerclone.cli.console import run_command
from steerclone.cli.edit_command import edit_recording
from steerclone.cli.preprocess_command import inspect_recording, parse_preprocess_arguments, write_parsed_rows
from steerclone.core.warp import InputCrop
from steerclone.datasets.cropping import fit_crop
from steerclone.datasets.dataset import Dataset, DatasetOptions
from steerclone.datasets.frame_cache import FrameCache
from steerclone.datasets.loading import open_recordings, report_audit_issues, report_data_problems
from steerclone.model_io.graph import Shape
from steerclone.models.build import PreprocessingLayers
from steerclone.training.config import TrainConfig
from steerclone.training.pretrained import validate_frame_size
from steerclone.training.selection import select_training_data
from steerclone.training.sources import restore_camera_files

# Unity's frame has 160 rows of 320 pixels. The horizon is at row 61, and the hood begins at row 136. For any other
# camera, `fit_crop` begins a crop at the same angle above the horizon, and ends it at that camera's hood.
#: Rows 40 to 135, averaged to 48x80. It includes some sky, because roads climb.
PILOTNET_SMALL_CROP = InputCrop(top=40, bottom=136, height=48, width=80, downscale=2)
#: Rows 60 to 134, resized to the paper's 66x200
PILOTNET_2016_CROP = InputCrop(top=60, bottom=135, height=66, width=200)

#: BT.601, as a matrix that multiplies a row of (red, green, blue)
RGB_TO_YUV = np.array([[0.299, -0.14713, 0.615], [0.587, -0.28886, -0.51499], [0.114, 0.436, -0.10001]])


def build_crop_layers(crop: InputCrop, frame_shape: Shape, suffix: str = "") -> list[Any]:
    """Return the layers that crop and resize a raw frame.

    They are saved inside the model, so driving cannot preprocess differently from training. For speed, training skips
    them and warps each image directly to `crop`, so change the crop above rather than these layers.
    """
    from steerclone.backend import keras

    frame_height, frame_width, _ = frame_shape
    margins = ((crop.top, frame_height - crop.bottom), (crop.left_margin, crop.right_margin))
    crop_layer = keras.layers.Cropping2D(margins, name=f"crop{suffix}")
    cropped_height = crop.bottom - crop.top
    cropped_width = frame_width - crop.left_margin - crop.right_margin
    if crop.downscale == 2 and not (cropped_height % crop.height or cropped_width % crop.width):
        pool_size = (cropped_height // crop.height, cropped_width // crop.width)
        return [crop_layer, keras.layers.AveragePooling2D(pool_size, name=f"shrink{suffix}")]

    resize_layer = keras.layers.Resizing(crop.height, crop.width, name=f"shrink{suffix}")
    if crop.downscale == 1:
        return [crop_layer, resize_layer]
    # Interpolation alone would skip most pixels of a large frame. In training, the JPEG decoder does this averaging.
    return [crop_layer, keras.layers.AveragePooling2D(crop.downscale, name=f"downscale{suffix}"), resize_layer]


def build_exposure_layers() -> list[Any]:
    """Compress the brightness almost logarithmically and standardize it, so that shade and sun look alike."""
    from steerclone.backend import keras

    return [
        keras.layers.Rescaling(1 / 48),
        keras.layers.Activation("softsign"),
        # Not LayerNormalization: Keras forgets all but its first axis when it loads an .h5 file.
        keras.layers.GroupNormalization(groups=1, epsilon=1e-3, center=False, scale=False),
    ]


def build_yuv_layers() -> list[Any]:
    """Convert RGB of 0 to 255 to YUV of about -1 to 1. A frozen 1x1 convolution does so without a Lambda layer."""
    from steerclone.backend import keras

    layer = keras.layers.Conv2D(3, 1, trainable=False, name="yuv")
    layer.build((None, None, None, 3))
    layer.set_weights([RGB_TO_YUV[None, None] / 127.5, np.array([-1.0, 0.0, 0.0])])
    return [layer]


#: By the `color` of a backbone
COLOR_LAYERS = {"exposure": build_exposure_layers, "yuv": build_yuv_layers, "rgb": lambda: []}
PREPROCESSING_LAYERS = PreprocessingLayers(build_crop_layers, COLOR_LAYERS)


def load_dataset(
    data: Sequence[Path | str] | Path | str,
    config: TrainConfig | DatasetOptions | None = None,
    *,
    quiet: bool = False,
    ray_address: str | None = None,
) -> Dataset:
    """Read recordings, decode and check their images, and label, split and balance their rows.

    Args:
        data: Recordings, zip files, Donkeycar tubs, or directories of them. With none, they are selected as by
            `python model.py`: `config.lessons`, the directory `data`, or the built-in expert's demonstrations.
        config: The config that the dataset will be trained with (default: that of `python model.py`).
        quiet: Skip the warnings about the data, and the quick audit.
        ray_address: A Ray cluster on which to record demonstrations that are not cached.

    Raises:
        UserError: No recording is usable. Unusable rows and images are skipped, and logged.
    """
    paths = [Path(data)] if isinstance(data, Path | str) else [Path(path) for path in data]
    if isinstance(config, DatasetOptions):
        options = config
    else:
        config = config or TrainConfig()
        options = config.dataset_options
        paths = select_training_data(paths, config, ray_address)
    recordings = open_recordings(paths, options.camera)
    pretrained = config.pretrained_checkpoint if isinstance(config, TrainConfig) else None
    if pretrained:
        validate_frame_size(pretrained, recordings[0].frame_shape)
        restore_camera_files(pretrained.path, recordings)
    downscale = fit_crop(options.unity_crop, recordings).downscale if options.unity_crop else options.downscale
    frames = FrameCache(recordings, downscale, options.cache_bytes)
    if not frames.has_image.any():
        recordings[0].require_images()
    dataset = Dataset.from_recordings(recordings, frames, options)
    if not quiet:
        report_data_problems(dataset, is_fine_tuning=bool(pretrained))
        report_audit_issues(dataset)
    return dataset


def main() -> None:
    args = parse_preprocess_arguments()
    if args.edit:
        edit_recording(args)
        return
    if args.csv:
        write_parsed_rows(args.log_path, args.csv)
    if args.json or args.audit or args.calibration or args.save_camera or not args.csv:
        inspect_recording(args)


if __name__ == "__main__":
    run_command(main)
