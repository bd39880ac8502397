"""The figures that Udacity's write-up template asks for, as files and as a section of a run's report."""

import io
import re
from pathlib import Path
from typing import Any

import PIL.Image
from markupsafe import Markup

from steerclone.core.warp import InputCrop
from steerclone.datasets.dataset import Dataset
from steerclone.datasets.rigs import find_largest_recording
from steerclone.model_io.checkpoint import Checkpoint
from steerclone.models.config import read_model_config
from steerclone.reporting.architecture import create_panels, render_diagram
from steerclone.reporting.frame_examples import CANDIDATE_COUNT, create_frame_examples, draw_example, draw_example_grid
from steerclone.reporting.html import create_template_environment
from steerclone.reporting.keras_summary import format_keras_summary
from steerclone.reporting.network_blocks import create_blocks
from steerclone.reporting.plots import plot_steering_histogram
from steerclone.training.pretrained import find_input_crop
from steerclone.training.result import TrainResult
from steerclone.training.runs import CALIBRATION_FIGURE_NAME
from steerclone.training.trainer import AugmenterFactory
from steerclone.utils import files

DIRECTORY_NAME = "writeup"
JPEG_QUALITY = 90


def write_writeup(
    run_directory: Path,
    checkpoint: Checkpoint,
    dataset: Dataset,
    result: TrainResult,
    create_augmenter: AugmenterFactory,
) -> Markup:
    """Write the figures into the subdirectory `writeup`, and return the report's section that shows them.

    Args:
        run_directory: It must contain the loss.png of `write_losses`. Its calibration.png, if any, is shown too.
        checkpoint: The saved model of `result`.
        dataset: What the model was trained on.
        result: From `train_model`.
        create_augmenter: The function of `augment.py`.
    """
    directory = run_directory / DIRECTORY_NAME
    model_config = read_model_config(checkpoint)
    panels = create_panels(create_blocks(result.keras_model, model_config.input_names, model_config.output_names))
    keras_summary = format_keras_summary(result.keras_model)
    crop = find_input_crop(checkpoint) or _find_third_party_crop(checkpoint, result, dataset.frames.frame_shape)
    examples = create_frame_examples(dataset, result.config, create_augmenter, crop)
    examples_by_file_name = {f"{re.sub(r'\W+', '_', example.name.lower())}.jpg": example for example in examples}

    files.write_text(directory / "architecture.svg", render_diagram(panels))
    files.write_text(directory / "model_summary.txt", keras_summary)
    _write_bytes(directory / "loss.png", (run_directory / "loss.png").read_bytes())
    with files.write_atomically(directory / "steering_histogram.png") as partial_path:
        plot_steering_histogram(result.metadata["data"]["steering_histogram"]).savefig(partial_path)
    _write_bytes(directory / "augmentations.jpg", _encode_jpeg(draw_example_grid(examples)))
    for file_name, example in examples_by_file_name.items():
        _write_bytes(directory / "images" / file_name, _encode_jpeg(draw_example(example)))

    calibration_path = run_directory / CALIBRATION_FIGURE_NAME
    calibration_png = calibration_path.read_bytes() if calibration_path.exists() else None
    if calibration_png:
        _write_bytes(directory / CALIBRATION_FIGURE_NAME, calibration_png)

    environment = create_template_environment()
    environment.globals |= {
        "calibration_png": calibration_png,
        "calibration_summary": find_largest_recording(dataset.recordings).calibration.format_summary(),
        "history": result.history,
        "keras_summary": keras_summary,
        "examples": examples_by_file_name,
        "candidate_count": CANDIDATE_COUNT,
        "preprocessing": checkpoint.preprocessing.text if checkpoint.preprocessing else None,
    }
    files.write_text(directory / "figures.md", environment.get_template("writeup.md").render())
    section = environment.get_template("writeup.html").render(
        diagrams=[(render_diagram([panel]).encode(), panel.width_px) for panel in panels],
        encode_image=lambda image: _encode_jpeg(PIL.Image.fromarray(image)),
    )
    return Markup(section)


def _find_third_party_crop(checkpoint: Checkpoint, result: TrainResult, frame_shape: tuple[int, ...]) -> InputCrop:
    """Return the frame's rows that the first step of the recipe or the first Cropping2D keeps, or else all rows."""
    frame_height, frame_width, _ = frame_shape
    rows = (0, frame_height)
    if checkpoint.preprocessing:
        first_step = checkpoint.preprocessing.steps[0]
        if first_step.name == "crop":
            rows = first_step.values[:2]
    elif layers := list(filter(_is_image_cropping, result.keras_model._flatten_layers())):
        scale = frame_height / layers[0].input.shape[1]  # the frame may have been resized first
        top_margin, bottom_margin = layers[0].cropping[0]
        rows = (round(scale * top_margin), frame_height - round(scale * bottom_margin))
    top, bottom = rows
    return InputCrop(top, bottom, bottom - top, frame_width)


def _is_image_cropping(layer: Any) -> bool:
    """Whether `layer` crops an image, and not a feature map."""
    return type(layer).__name__ == "Cropping2D" and layer.input.shape[-1] <= 3


def _encode_jpeg(image: PIL.Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=JPEG_QUALITY)
    return buffer.getvalue()


def _write_bytes(path: Path, data: bytes) -> None:
    with files.write_atomically(path) as partial_path:
        partial_path.write_bytes(data)
