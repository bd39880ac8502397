"""A video of one episode, for the Python API."""

import os
from pathlib import Path

from steerclone.core.env_geometry import get_env_geometry
from steerclone.core.geometry import CONTROL_STEP_S, FRAME_WIDTH
from steerclone.core.rollout import Episode, Transition, run_episode
from steerclone.core.types import Environment, Observation, Policy
from steerclone.utils.files import validate_output_file
from steerclone.visualization.overlay import annotate_frame
from steerclone.visualization.video import open_video


def write_episode_video(path: str | os.PathLike[str], policy: Policy, env: Environment) -> Episode:
    """Run one episode as `run_episode` does, and write the camera's view, with the steering and speed, in real time.

    Args:
        path: The .mp4 file to write. A different file at that path is kept under a backup name.
        policy: Any policy, such as one from `load_policy`.
        env: From `make_env` or `make_replay_env`.

    Returns:
        The episode, for `compute_metrics`.

    Raises:
        UserError: `path` does not end in .mp4, or cannot be written.
    """
    validate_output_file(Path(path), ".mp4")
    geometry = get_env_geometry(env)
    zoom = max(FRAME_WIDTH // geometry.camera.width, 1)
    with open_video(Path(path), fps=1 / CONTROL_STEP_S) as writer:

        def add_frame(observation: Observation, transition: Transition) -> None:
            frame = observation.frame
            steering = min(max(transition.action.steering, -1.0), 1.0)
            # A user's own environment may have another camera, and no `geometry`.
            camera = geometry.camera if frame.shape == geometry.camera.frame_shape else None
            image = annotate_frame(
                frame, steering, observation.speed_mph, camera=camera, vehicle=geometry.vehicle, zoom=zoom
            )
            writer.add_frame(image, observation.time_s)

        return run_episode(policy, env, add_frame)
