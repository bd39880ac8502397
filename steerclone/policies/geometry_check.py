"""Detects that a model is driving with another camera or vehicle than it was trained for."""

from steerclone.core.env_geometry import EnvGeometry
from steerclone.core.rig import Rig
from steerclone.core.types import Policy
from steerclone.policies.neural import NeuralPolicy


def describe_geometry_mismatch(policy: Policy, geometry: EnvGeometry) -> str | None:
    """Return a predicate, whose subject is the model, if its geometry differs materially from an environment's."""
    if not isinstance(policy, NeuralPolicy):
        return None
    checkpoint = policy.checkpoint
    if checkpoint.camera is None:
        if checkpoint.metadata and geometry.camera.is_unity:
            return "was trained on an uncalibrated camera, but is driving with Unity's."
        return None
    if checkpoint.camera.frame_shape != geometry.camera.frame_shape:  # a third-party model's recipe adapts the frames
        return None
    differences = geometry.list_differences(Rig(checkpoint.camera, checkpoint.vehicle))
    if not differences:
        return None
    return f"was trained for another camera or vehicle, and may drive badly: here {'; '.join(differences)}."
