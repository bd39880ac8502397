"""Out-of-distribution detection: the distance from a frame's descriptor to the nearest one in the training data.

The descriptor holds the brightness, color, contrast, texture and glare of three bands: sky, horizon and ground.
SelfOracle (Stocco et al. 2020) uses an autoencoder's reconstruction error instead, which needs a second network, and
which decreases in fog.
"""

import math
from collections.abc import Iterable

import cv2
import numpy as np

from steerclone.core.arrays import FloatArray, Image
from steerclone.core.camera import UNITY_CAMERA, CameraModel
from steerclone.core.geometry import FRAME_HEIGHT, HOOD_ROW
from steerclone.model_io.attachments import Attachment
from steerclone.model_io.graph import InvalidModelError, Json, ModelGraph

REFERENCE_FRAME_COUNT = 400
BAND_COUNT = 3
BAND_HEIGHT = 11  # pixels, after downscaling
BAND_WIDTH = 80
HOOD_MARGIN_PX = 4  # above Unity's hood
GLARE_LEVEL = 245  # of the green channel
#: The insignificant variation of each descriptor feature, which applies even if the training data varies less
FEATURE_TOLERANCES = np.tile((0.15, 0.04, 0.04, 0.2, 0.2, 0.2, 0.1, 0.1), BAND_COUNT)
MAX_RANGE_EXCESS = 1.5  # in tolerances, by which a feature may lie outside its training range
CALIBRATION_QUANTILE = 0.98  # of the validation frames' distances
CALIBRATION_MARGIN = 1.2
MIN_DISTANCE_THRESHOLD = 3.3  # Unity's graphics settings alone move a descriptor nearly this far
SMOOTHING_S = 0.3
SCORING_INTERVAL_S = 0.095  # a descriptor costs as much as a small network, and the scene changes slowly
_LOG_TABLE = np.log(np.arange(256, dtype=np.float32) + 8)
#: The columns map log RGB to brightness, red minus green, and blue minus green.
_COLOR_MATRIX = np.array([[1 / 3, 1, 0], [1 / 3, -1, -1], [1 / 3, 0, 1]], np.float32)


def compute_descriptor(frame: Image, scene_fraction: float | None = None) -> FloatArray:
    """Return the (BAND_COUNT * 8,) descriptor of an RGB frame of any size.

    It describes the top `scene_fraction` of the rows or, with None, those above Unity's hood.
    """
    if scene_fraction is None:
        image = frame[: len(frame) * (HOOD_ROW - HOOD_MARGIN_PX) // FRAME_HEIGHT]
    else:
        image = frame[: math.ceil(len(frame) * scene_fraction)]
    for scale in (2, 1):  # OpenCV halves an image much faster than it averages by any other factor
        size = (scale * BAND_WIDTH, scale * BAND_COUNT * BAND_HEIGHT)
        image = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
    log_colors = cv2.transform(cv2.LUT(image, _LOG_TABLE), _COLOR_MATRIX.T)
    bands = log_colors.reshape(BAND_COUNT, BAND_HEIGHT, BAND_WIDTH, 3)
    glare_counts = np.count_nonzero(image[..., 1].reshape(BAND_COUNT, -1) >= GLARE_LEVEL, axis=1)
    glares = np.sqrt(glare_counts / (BAND_HEIGHT * BAND_WIDTH))

    features: list[float] = []
    for band, glare in zip(bands, glares.tolist(), strict=True):
        brightness = np.ascontiguousarray(band[..., 0])
        contrast = math.log(cv2.meanStdDev(brightness)[1].item() + 0.01 + 0.01)
        texture_x = _compute_log_mean_difference(brightness[:, 1:], brightness[:, :-1])
        texture_y = _compute_log_mean_difference(brightness[1:], brightness[:-1])
        features += [*cv2.mean(band)[:3], contrast, texture_x, texture_y, glare, texture_x - texture_y]
    return np.array(features)


class NoveltyDetector:
    """Scores frames against reference descriptors. A score above 1 is out of distribution.

    Args:
        settings: Those of the "novelty" attachment: "seen" holds the descriptors and "distance" the threshold.
            The optional "scene_fraction" is the argument of `compute_descriptor`.
    """

    def __init__(self, settings: Json) -> None:
        references = np.array(settings["seen"], float)
        self._distance_threshold = float(settings["distance"])
        if references.shape[1:] != FEATURE_TOLERANCES.shape or not self._distance_threshold > 0:
            raise InvalidModelError(
                f"has a damaged novelty alarm: descriptor shape {references.shape}, distance={self._distance_threshold}"
            )
        self._scene_fraction = settings.get("scene_fraction")
        if self._scene_fraction is not None and not 0 < self._scene_fraction <= 1:
            raise InvalidModelError(f"has a damaged novelty alarm: scene_fraction={self._scene_fraction}")
        centered = references - references.mean(axis=0)
        covariance = centered.T @ centered / len(references) + np.diag(FEATURE_TOLERANCES**2)
        self._whitening = np.linalg.inv(np.linalg.cholesky(covariance)).T
        self._whitened_references = references @ self._whitening
        self._squared_norms = (self._whitened_references**2).sum(axis=1)
        self._feature_minimums = references.min(axis=0)
        self._feature_maximums = references.max(axis=0)
        self._last_score = 0.0
        self._last_score_time_s = -math.inf

    def __call__(self, frame: Image) -> float:
        """Return more than 1 if the descriptor is far from all references, or any feature is outside their range.

        The range test covers training data so varied that few descriptors are far from it.
        """
        descriptor = compute_descriptor(frame, self._scene_fraction)
        range_excess = np.maximum(self._feature_minimums - descriptor, descriptor - self._feature_maximums)
        range_score = float((range_excess / FEATURE_TOLERANCES).max()) / MAX_RANGE_EXCESS
        return max(self.compute_distance(descriptor) / self._distance_threshold, range_score)

    def score_frame_at(self, frame: Image, time_s: float) -> float:
        """Score the consecutive frames of an episode, reusing each score for SCORING_INTERVAL_S."""
        if not 0 <= time_s - self._last_score_time_s < SCORING_INTERVAL_S:
            self._last_score = self(frame)
            self._last_score_time_s = time_s
        return self._last_score

    def compute_distance(self, descriptor: FloatArray) -> float:
        """Return the Mahalanobis distance to the nearest reference."""
        whitened = descriptor @ self._whitening
        partial_squares = self._squared_norms - 2 * (self._whitened_references @ whitened)
        return math.sqrt(max(partial_squares.min() + whitened @ whitened, 0.0))


def calibrate_detector(
    train_frames: Iterable[Image],
    validation_frames: Iterable[Image],
    previous: Attachment | None = None,
    camera: CameraModel | None = UNITY_CAMERA,
) -> Attachment:
    """Build the "novelty" attachment.

    Args:
        train_frames: The source of the reference descriptors.
        validation_frames: Their distances set the threshold.
        previous: The attachment of the model that is being fine-tuned. Its references stay in distribution.
        camera: Its hood is omitted from the descriptors, unless `previous` has already determined their rows.
    """
    settings: Json = previous.settings if previous else {"seen": [], "distance": MIN_DISTANCE_THRESHOLD}
    if not previous and camera != UNITY_CAMERA:
        settings["scene_fraction"] = camera.hood_row / camera.height if camera else 1.0
    scene_fraction = settings.get("scene_fraction")
    descriptors = [compute_descriptor(frame, scene_fraction) for frame in train_frames]
    references = np.array([*settings["seen"], *descriptors], float)
    reference_count = min(len(references), 2 * REFERENCE_FRAME_COUNT)
    indices = np.linspace(0, len(references) - 1, reference_count).astype(int)
    settings = settings | {"seen": references[indices].round(3).tolist()}

    detector = NoveltyDetector(settings)
    distances = [detector.compute_distance(compute_descriptor(frame, scene_fraction)) for frame in validation_frames]
    distance_quantile = float(np.quantile(distances or [0.0], CALIBRATION_QUANTILE))
    distance_threshold = max(CALIBRATION_MARGIN * distance_quantile, settings["distance"])
    settings |= {"distance": distance_threshold, "threshold": 1.0, "smoothing_s": SMOOTHING_S}
    return Attachment(ModelGraph(), settings)


def _compute_log_mean_difference(first: FloatArray, second: FloatArray) -> float:
    return math.log(cv2.norm(first, second, cv2.NORM_L1) / first.size + 0.01)
