"""Train a camera-based driving policy by imitation, drive with it, and evaluate it. See docs/reference/api.md.

Each name is imported at its first use, so `import steerclone` is instant and loads no TensorFlow. Calls log through
`logging`, write only to the paths that they are given, and leave process-wide state alone.
"""

import importlib
import logging
from typing import TYPE_CHECKING, Any

from steerclone.utils.version import __version__ as __version__

if TYPE_CHECKING:
    from augment import draw_augmentations
    from dagger import run_dagger
    from model import train_model
    from preprocess import load_dataset
    from steerclone.backend import configure_backend
    from steerclone.core.camera import CameraModel
    from steerclone.core.rollout import run_episode
    from steerclone.core.types import Action, Command, Environment, Observation, Policy, Prediction
    from steerclone.core.vehicle_profile import VehicleProfile
    from steerclone.core.warp import InputCrop
    from steerclone.datasets.audit.result import audit_recording
    from steerclone.datasets.dataset import Dataset
    from steerclone.datasets.editing import add_exclusion, read_exclusions, remove_exclusion
    from steerclone.datasets.recording import load_recording
    from steerclone.datasets.sampler import SampleBatch
    from steerclone.evaluation.episode_video import write_episode_video
    from steerclone.evaluation.evaluate import evaluate_policy, evaluate_policy_open_loop
    from steerclone.evaluation.metrics import compute_metrics
    from steerclone.models.interfaces import BuildContext, ControlHead, Head, Input, PolicyState
    from steerclone.models.registry import register_backbone, register_head, register_input
    from steerclone.policies.loading import load_policy
    from steerclone.reporting.calibration_figure import draw_calibration
    from steerclone.reporting.open_loop_report import write_open_loop_report
    from steerclone.reporting.report import write_report
    from steerclone.training.config import TrainConfig
    from steerclone.utils.errors import UserError
    from steerclone.utils.registry import load_plugin
    from steerclone.worlds.factory import make_env
    from steerclone.worlds.recording_job import record_demonstrations
    from steerclone.worlds.replay import make_replay_env

_MODULES = {
    "Action": "core.types",
    "BuildContext": "models.interfaces",
    "CameraModel": "core.camera",
    "Command": "core.types",
    "ControlHead": "models.interfaces",
    "Dataset": "datasets.dataset",
    "Environment": "core.types",
    "Head": "models.interfaces",
    "Input": "models.interfaces",
    "InputCrop": "core.warp",
    "Observation": "core.types",
    "Policy": "core.types",
    "PolicyState": "models.interfaces",
    "Prediction": "core.types",
    "SampleBatch": "datasets.sampler",
    "TrainConfig": "training.config",
    "UserError": "utils.errors",
    "VehicleProfile": "core.vehicle_profile",
    "add_exclusion": "datasets.editing",
    "audit_recording": "datasets.audit.result",
    "compute_metrics": "evaluation.metrics",
    "configure_backend": "backend",
    "draw_augmentations": "scripts.augment",
    "draw_calibration": "reporting.calibration_figure",
    "evaluate_policy": "evaluation.evaluate",
    "evaluate_policy_open_loop": "evaluation.evaluate",
    "load_dataset": "scripts.preprocess",
    "load_plugin": "utils.registry",
    "load_policy": "policies.loading",
    "load_recording": "datasets.recording",
    "make_env": "worlds.factory",
    "make_replay_env": "worlds.replay",
    "read_exclusions": "datasets.editing",
    "record_demonstrations": "worlds.recording_job",
    "register_backbone": "models.registry",
    "register_head": "models.registry",
    "register_input": "models.registry",
    "remove_exclusion": "datasets.editing",
    "run_dagger": "scripts.dagger",
    "run_episode": "core.rollout",
    "train_model": "scripts.model",
    "write_episode_video": "evaluation.episode_video",
    "write_open_loop_report": "reporting.open_loop_report",
    "write_report": "reporting.report",
}
__all__ = [
    "Action",
    "BuildContext",
    "CameraModel",
    "Command",
    "ControlHead",
    "Dataset",
    "Environment",
    "Head",
    "Input",
    "InputCrop",
    "Observation",
    "Policy",
    "PolicyState",
    "Prediction",
    "SampleBatch",
    "TrainConfig",
    "UserError",
    "VehicleProfile",
    "add_exclusion",
    "audit_recording",
    "compute_metrics",
    "configure_backend",
    "draw_augmentations",
    "draw_calibration",
    "evaluate_policy",
    "evaluate_policy_open_loop",
    "load_dataset",
    "load_plugin",
    "load_policy",
    "load_recording",
    "make_env",
    "make_replay_env",
    "read_exclusions",
    "record_demonstrations",
    "register_backbone",
    "register_head",
    "register_input",
    "remove_exclusion",
    "run_dagger",
    "run_episode",
    "train_model",
    "write_episode_video",
    "write_open_loop_report",
    "write_report",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in ("TrainConfig", "load_dataset"):
        importlib.import_module(f"{__name__}.scripts.model")  # registers the default backbones
    if name in ("register_head", "register_input"):
        importlib.import_module(f"{__name__}.models.config")  # reserves the built-in names
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
