"""Opening a model to show its steering on a recording, which may come from another camera."""

import contextlib
import logging
from pathlib import Path

from steerclone.model_io.graph import Shape
from steerclone.policies.base import DrivingPolicy
from steerclone.policies.loading import load_policy
from steerclone.utils.errors import UserError

logger = logging.getLogger(__name__)


def load_policy_for_frames(path: Path, recipe: str | None, frame_shape: Shape) -> DrivingPolicy:
    """Return a policy for `frame_shape` or, with a warning, for its own camera. Resize the frames to its `frame_shape`.

    Raises:
        UserError: The file cannot be read, or the policy accepts neither shape.
    """
    try:
        return load_policy(path, recipe=recipe, frame_shape=frame_shape)
    except UserError:
        with contextlib.suppress(UserError):
            policy = load_policy(path, recipe=recipe)
            logger.warning(
                f"{path} was made for another camera, so the frames are resized from {frame_shape[1]}x{frame_shape[0]} "
                f"to {policy.frame_shape[1]}x{policy.frame_shape[0]}."
            )
            return policy
        raise
