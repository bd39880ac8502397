"""The video of a recording, with its logged steering and optionally a model's."""

import contextlib
import logging
import math
from pathlib import Path

import cv2
import numpy as np

from steerclone.core.arrays import FloatArray, Image
from steerclone.core.geometry import MPS_PER_MPH
from steerclone.core.types import NavigationInput
from steerclone.datasets.driving_log import SkippedRow
from steerclone.datasets.recording import Recording
from steerclone.datasets.timeline import DEFAULT_STEP_S
from steerclone.evaluation.recorded_inputs import RecordedInputs, RecordedObservation
from steerclone.evaluation.recording_policy import load_policy_for_frames
from steerclone.reporting.policy_overlay import PolicyOverlay
from steerclone.utils.errors import UserError
from steerclone.utils.logs import create_progress_bar, log_truncated
from steerclone.visualization import overlay
from steerclone.visualization.video import VideoWriter, compute_nominal_fps, open_video, select_zoom

logger = logging.getLogger(__name__)

MIN_FRAME_WIDTH_PX = 160  # a narrower frame is enlarged to fit the status bar
FOOTER_HEIGHT_PX = 14
EXCLUDED_COLOR = (255, 110, 110)


def write_recording_video(
    recording: Recording, output_path: Path, fps: float | None, model_path: Path | None, recipe: str | None
) -> VideoWriter:
    """Encode the center images of `recording`, and return the closed writer.

    Args:
        recording: Its camera is calibrated, to draw the path of the steering.
        output_path: The MP4 file.
        fps: The frame rate, or None for real time without the pauses between episodes.
        model_path: A model whose steering and saliency are drawn too.
        recipe: The preprocessing of a third-party model.

    Raises:
        UserError: The model is invalid, or no image can be read.
    """
    inputs = RecordedInputs.from_recording(recording)
    policy_overlay = None
    if model_path:
        policy_overlay = PolicyOverlay(load_policy_for_frames(model_path, recipe, inputs.frame_shape))
    annotator = _RowAnnotator(inputs, policy_overlay)
    _report_assumptions(recording, fps)
    rows = inputs.find_usable_rows()
    skipped_messages = []
    nominal_fps = fps or compute_nominal_fps(float(np.median(recording.row_durations_s)))
    with (
        open_video(output_path, nominal_fps) as writer,
        contextlib.closing(inputs.stream_observations(rows, inputs.frame_shape)) as items,
    ):
        for item in create_progress_bar("Encoding", items, total=len(rows)):
            if isinstance(item, SkippedRow):
                skipped_messages.append(f"Skipped: {item.reason}.")
                continue
            time_s = writer.frame_count / fps if fps else float(inputs.time_s[item.row])
            writer.add_frame(annotator.annotate_row(item), time_s)
    log_truncated(skipped_messages)
    if not writer.frame_count:
        raise UserError(f"none of the images of {recording.name} can be read.")
    return writer


def _report_assumptions(recording: Recording, fps: float | None) -> None:
    if fps is None and recording.table["time_s"].isna().all():
        logger.info(f"Without usable timestamps, the video plays at {1 / DEFAULT_STEP_S:.0f} fps. --fps sets it.")
    episode_count = recording.table["drive"].nunique()
    if episode_count > 1:
        logger.info(f"{recording.name} has {episode_count} episodes, and the video omits the pauses between them.")
    if not recording.vehicle:
        logger.info(f"The video shows the steering without its path, because {recording.calibration.problem}.")


class _RowAnnotator:
    """The green gauge and path show the model's steering if there is a model, and otherwise the logged steering."""

    def __init__(self, inputs: RecordedInputs, policy_overlay: PolicyOverlay | None) -> None:
        self._inputs = inputs
        self._policy_overlay = policy_overlay
        self._episode: int | None = None
        height, width, _ = inputs.frame_shape
        enlargement = math.ceil(MIN_FRAME_WIDTH_PX / width)
        self._size = (enlargement * width, enlargement * height)
        self._zoom = select_zoom(self._size)
        camera = inputs.recording.camera
        self._camera = camera.resize(*self._size) if camera and enlargement > 1 else camera

    def annotate_row(self, item: RecordedObservation) -> Image:
        row, observation = item
        recording = self._inputs.recording
        logged_steering = float(recording.get_column("steering")[row])
        speed_mph = float(recording.get_column("speed")[row])
        steering, mask = self._predict_steering(item) if self._policy_overlay else (logged_steering, None)
        image = overlay.annotate_frame(
            cv2.resize(observation.frame, self._size),
            steering,
            speed_mph if math.isfinite(speed_mph) else None,
            None if mask is None else cv2.resize(mask, self._size),
            camera=self._camera,
            vehicle=recording.vehicle,
            zoom=self._zoom,
            navigation_input=NavigationInput(observation.command, observation.turn_signal),
        )
        text = f"{recording.row_noun} {recording.get_column('line')[row]}"
        if self._policy_overlay:
            text += f"  logged {logged_steering:+.2f}"
            self._draw_logged_path(image, logged_steering, float(np.nan_to_num(speed_mph)))
        if recording.get_column("excluded")[row]:
            self._draw_footer(image, f"{text}  excluded", EXCLUDED_COLOR)
        else:
            self._draw_footer(image, text, overlay.TEXT_COLOR)
        return self._policy_overlay.append_perception(image) if self._policy_overlay else image

    def _predict_steering(self, item: RecordedObservation) -> tuple[float, FloatArray | None]:
        assert self._policy_overlay
        episode = int(self._inputs.recording.get_column("drive")[item.row])
        if episode != self._episode:
            self._policy_overlay.reset()
        self._episode = episode
        return self._policy_overlay.predict_steering(item.observation, self._inputs.get_image_name(item.row))

    def _draw_logged_path(self, image: Image, steering: float, speed_mph: float) -> None:
        vehicle = self._inputs.recording.vehicle
        if not (self._camera and vehicle):
            return
        speed_mps = MPS_PER_MPH * speed_mph
        arc = overlay.project_steering_arc(steering, camera=self._camera, vehicle=vehicle, speed_mps=speed_mps)
        polylines = [(2**overlay.SUBPIXEL_BITS * self._zoom * (arc + 0.5)).round().astype(np.int32)]
        thickness = overlay.compute_overlay_scale(image)
        cv2.polylines(image, polylines, False, overlay.TEXT_COLOR, thickness, cv2.LINE_AA, overlay.SUBPIXEL_BITS)

    def _draw_footer(self, image: Image, text: str, color: tuple[int, int, int]) -> None:
        scale = max(self._zoom, overlay.compute_overlay_scale(image))
        footer = image[-FOOTER_HEIGHT_PX * scale :]
        footer //= 3
        origin = (5 * scale, len(footer) - 4 * scale)
        font_scale = overlay.CAPTION_FONT_SCALE * scale
        cv2.putText(footer, text, origin, overlay.FONT, font_scale, color, (scale + 1) // 2, cv2.LINE_AA)
