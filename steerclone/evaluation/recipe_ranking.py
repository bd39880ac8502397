"""Creating a policy, or else ranking the likely recipes of a model that lacks its preprocessing."""

import time
from dataclasses import replace

import numpy as np

from steerclone.core.geometry import FRAME_SHAPE
from steerclone.datasets.recording import Recording
from steerclone.evaluation.open_loop import evaluate_open_loop, read_center_frames
from steerclone.model_io.checkpoint import Checkpoint
from steerclone.model_io.graph import Shape
from steerclone.model_io.preprocessing import Preprocessing
from steerclone.policies.base import NonFiniteOutputError
from steerclone.policies.neural import MissingPreprocessingError, NeuralPolicy
from steerclone.utils.errors import UserError

RANKING_ROW_COUNT = 100  # at most this many frames are used to rank the candidate recipes
RANKING_TIMEOUT_S = 6.0
SUGGESTED_RECIPE_COUNT = 4


def create_policy(
    checkpoint: Checkpoint, speed_mph: float | None, recording: Recording | None, frame_shape: Shape = FRAME_SHAPE
) -> NeuralPolicy:
    """Create a `NeuralPolicy`.

    Raises:
        UserError: The model is invalid, or needs preprocessing that it does not specify. In that case the message
            ranks the likely recipes by their fit to `recording`.
    """
    try:
        return NeuralPolicy(checkpoint, speed_mph, frame_shape)
    except MissingPreprocessingError as error:
        if recording is None or recording.frame_shape != FRAME_SHAPE:  # the candidates crop frames of that shape
            raise
        correlations = _compute_recipe_correlations(error, recording)
        best_recipes = sorted(correlations, key=lambda recipe: -correlations[recipe])[:SUGGESTED_RECIPE_COUNT]
        ranking = "; ".join(f"{recipe} ({correlations[recipe]:.2f})" for recipe in best_recipes)
        raise UserError(
            f"{error.cause}. Likely recipes, by correlation with the steering in {recording.name}: {ranking}. "
            "The best fit is often not the author's, so check their drive.py."
        ) from None


def _compute_recipe_correlations(error: MissingPreprocessingError, recording: Recording) -> dict[str, float]:
    """Test the candidate recipes, the most common first, until RANKING_TIMEOUT_S has passed."""
    rows = np.flatnonzero(recording.get_image_mask()[:, 0])
    frames = read_center_frames(recording, rows[:: len(rows) // RANKING_ROW_COUNT + 1])
    deadline_s = time.monotonic() + RANKING_TIMEOUT_S
    checkpoints = [
        replace(error.checkpoint, preprocessing=Preprocessing.from_text(recipe, error.checkpoint.input_shape))
        for recipe in error.candidates
    ]
    policy = NeuralPolicy(checkpoints[0])
    correlations = {}
    for recipe, checkpoint in zip(error.candidates, checkpoints, strict=True):
        policy.checkpoint = checkpoint  # avoids compiling the same graph again
        try:
            correlations[recipe] = evaluate_open_loop(policy, recording, frames).correlation
        except NonFiniteOutputError:
            correlations[recipe] = 0.0
        if time.monotonic() > deadline_s:
            break
    return correlations
