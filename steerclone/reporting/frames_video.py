"""The video of a directory of frames, such as `drive.py` saves."""

import logging
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np

from steerclone.core.arrays import Image
from steerclone.core.images import ImageDecodeError, find_modal_shape, read_image
from steerclone.core.types import NavigationInput, Observation
from steerclone.datasets.timestamps import parse_timestamp
from steerclone.utils.errors import UserError
from steerclone.utils.logs import create_progress_bar
from steerclone.utils.text import format_count
from steerclone.visualization.video import MAX_FRAME_GAP_S, VideoWriter, compute_nominal_fps, open_video, select_zoom

logger = logging.getLogger(__name__)

SUFFIXES = (".jpg", ".jpeg", ".png", ".gif")
DEFAULT_FPS = 60.0  # as in Udacity's script


def write_frames_video(
    frames: list[Path], output_path: Path, fps: float | None, model_path: Path | None, recipe: str | None
) -> VideoWriter:
    """Encode the result of `find_frames`, and return the closed writer. `fps=None` selects real time.

    With `model_path`, that model's outputs are drawn. Raises UserError if it or every frame is unreadable.
    """
    shape = find_frame_shape(frames)
    annotate_image = create_annotator(model_path, recipe, frames, shape) if model_path else None
    times_s, nominal_fps = compute_frame_times(frames, fps)
    report_separate_episodes(frames)
    with open_video(output_path, nominal_fps) as writer:
        for frame, time_s in zip(create_progress_bar("Encoding", frames), times_s, strict=True):
            try:
                image = read_image(frame, shape)
            except ImageDecodeError as error:
                logger.info(f"Skipped: {frame.name} {error}.")
                continue
            if annotate_image:
                capture_time_s = parse_timestamp(frame.name) or time_s  # the model's clock does not follow `fps`
                image = annotate_image(image, frame, capture_time_s)
            writer.add_frame(image, writer.frame_count / fps if fps else time_s)
    return writer


def list_images(directory: Path) -> list[Path]:
    return [path for path in directory.iterdir() if path.suffix.lower() in SUFFIXES and not path.name.startswith(".")]


def find_frames(directory: Path) -> list[Path]:
    """Return the images whose names follow the most common pattern, in numeric order."""
    if directory.is_file():
        raise UserError(f"{directory} is a file. Name the directory of frames, such as {directory.with_suffix('')}.")
    if not directory.is_dir():
        raise UserError(
            f"there is no directory {directory}. `python drive.py model.h5 {directory}` saves frames there."
        )
    paths = list_images(directory)
    if not paths:
        hint = f" Try {directory / 'IMG'}." if (directory / "IMG").is_dir() else ""
        raise UserError(f"{directory} has no images ({', '.join(SUFFIXES)}).{hint}")
    patterns = [re.sub(r"\d+", "0", path.stem) for path in paths]
    counts = Counter(patterns)
    # The double weight selects the center camera in a recording's IMG directory.
    main_pattern = max(sorted(counts), key=lambda pattern: counts[pattern] * (2 if pattern.startswith("center") else 1))
    if counts[main_pattern] > 1:
        paths = [path for path, pattern in zip(paths, patterns, strict=True) if pattern == main_pattern]
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name))


def parse_frame_times(frames: list[Path]) -> list[float] | None:
    """Return the timestamps in the names, in seconds, or None unless there are several frames and each has one."""
    timestamps = [parse_timestamp(frame.name) for frame in frames]
    times_s = [time_s for time_s in timestamps if time_s is not None]
    return times_s if len(times_s) == len(frames) > 1 else None


def find_frame_shape(frames: list[Path]) -> tuple[int, ...]:
    """Return the most common shape in a sample of `frames`, or else the shape of the first that can be read."""
    shape = find_modal_shape(frames)
    if shape:
        return shape
    errors = []
    for frame in frames:
        try:
            return read_image(frame).shape
        except ImageDecodeError as error:
            errors.append(f"{frame.name} {error}")
    raise UserError(f"none of the images in {frames[0].parent} can be read: {errors[0]}.")


def report_separate_episodes(frames: list[Path]) -> None:
    """A recording, a restarted simulator or an earlier release of `drive.py` can put several in one directory."""
    times_s = parse_frame_times(frames)
    if times_s is None:
        return
    intervals_s = np.diff(times_s)
    start_indices = 1 + np.flatnonzero(intervals_s > max(MAX_FRAME_GAP_S, 2 * np.median(intervals_s)))
    if len(start_indices):
        logger.info(
            f"{frames[0].parent} has {len(start_indices) + 1} episodes, based on the timestamp gaps, and the "
            f"video joins them. For the last one alone, move {frames[start_indices[-1]].name} and the frames after it "
            "to another directory."
        )


def compute_frame_times(frames: list[Path], fps: float | None) -> tuple[list[float], float]:
    """Return each frame's time in seconds and the nominal frame rate. `fps=None` selects real time."""
    if fps is None:
        times_s = parse_frame_times(frames)
        if times_s is not None:
            return times_s, compute_nominal_fps(float(np.median(np.diff(times_s))))
        logger.info(f"The file names have no timestamps, so the video plays at {DEFAULT_FPS:.0f} fps.")
        fps = DEFAULT_FPS
    return [index / fps for index in range(len(frames))], fps


def create_annotator(
    model_path: Path, recipe: str | None, frames: list[Path], shape: tuple[int, ...]
) -> Callable[[Image, Path, float], Image]:
    """Return `annotate(image, path, time_s)`, which draws saliency, steering, logged speed and perception outputs."""
    from steerclone.datasets import telemetry
    from steerclone.datasets.table import get_image_key
    from steerclone.policies.base import NOMINAL_SPEED_MPH
    from steerclone.policies.loading import load_policy
    from steerclone.reporting.policy_overlay import PolicyOverlay
    from steerclone.visualization.overlay import annotate_frame

    directory = frames[0].parent
    overlay = PolicyOverlay(load_policy(model_path, recipe=recipe, frame_shape=shape))
    camera, vehicle = overlay.get_training_geometry()
    telemetry_rows = telemetry.read_telemetry(directory)
    missing_count = sum(get_image_key(frame.name) not in telemetry_rows for frame in frames)
    if missing_count:
        logger.info(
            f"The video shows no speed and follows no command in {format_count(missing_count, 'frame')}, because "
            f"there is no {telemetry.get_telemetry_path(directory).name} with a valid row for each."
        )

    def annotate_image(image: Image, path: Path, time_s: float) -> Image:
        speed_mph, navigation = telemetry_rows.get(get_image_key(path.name), (None, NavigationInput()))
        observed_speed_mph = NOMINAL_SPEED_MPH if speed_mph is None else abs(speed_mph)
        observation = Observation(image, observed_speed_mph, time_s, *navigation)
        steering, mask = overlay.predict_steering(observation, path.name)
        annotated = annotate_frame(
            image,
            steering,
            speed_mph,
            mask,
            camera=camera,
            vehicle=vehicle,
            zoom=select_zoom(shape),
            navigation_input=navigation,
        )
        return overlay.append_perception(annotated)

    return annotate_image
