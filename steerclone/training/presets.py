"""Named sets of `TrainConfig` values."""

from collections.abc import Mapping
from typing import Any

from steerclone.models.steering import NO_STEERING_LOSS
from steerclone.utils.errors import UserError

LANE_CHANGE_DEMONSTRATIONS = frozenset({"town", "town-truth", "urban", "highway"})

_TOWN = {
    "lessons": ("town",),
    "net": "town",
    "command": "branched",
    "desire": True,
    "pedals": "speed",
    "augment": "town",
    "balance": "situation",
    "validation_fraction": 0.02,
    "batch_size": 256,
    "samples_per_epoch": 250_000,
}
_WAYVE = {"net": "wayve", "pedals": "plan", "history": True, "balance": "grid"}
#: Two frames show that the car has stopped, which invites stalling. The last two sets show when to move on.
_WAYVE_LESSONS = ("town-truth", "pull-away", "obstacles")

PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "generalist": {  # the shipped simulator.h5
        "lessons": ("varied",),
        "net": "generalist",
        "validation_fraction": 0.03,
        "batch_size": 256,
        "samples_per_epoch": 440_000,
    },
    "town": _TOWN,  # the first stage of the shipped town.h5
    "perception": {  # the shipped perception.h5, from which the town and Wayve backbones start
        "lessons": ("town-truth",),
        "net": "wayve",
        "weights": "none",
        "command": "none",
        "history": True,
        "loss": NO_STEERING_LOSS,
        "augment": "unwarped",
        "balance": "none",
        "novelty": False,
        "validation_fraction": 0.01,
        "batch_size": 64,
        "samples_per_epoch": 64_000,
    },
    "wayve": _WAYVE,
    "wayve-urban": _TOWN
    | _WAYVE
    | {
        "lessons": _WAYVE_LESSONS,
        "command": None,
        "augment": "wayve",
        "samples_per_epoch": 140_000,
    },
    # One round on the built-in circuits. As in the papers, no sample is shifted away from the recorded pose.
    "dagger": {
        "command": "none",
        "pedals": "speed",
        "auxiliary": True,
        "decoders": False,
        "novelty": True,
        "augment": "light",
        "balance": "situation",
        "validation_fraction": 0.15,
        "epochs": 1,
        "samples_per_epoch": 140_000,
        "frame_cache_gb": 0.5,
        "min_safety_rows": 1,
    },
}


def expand_preset(name: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values of the preset `name`, updated with `overrides`. net="wayve" adds that network's settings."""
    if name not in list(PRESETS):  # a TOML file can give a value that is not hashable
        raise UserError(f"there is no preset {name!r}. Choose from {', '.join(PRESETS)}.")
    settings = PRESETS[name]
    if overrides.get("net") == "wayve" and name in ("default", "town") and "pretrained" not in overrides:
        settings = PRESETS["wayve-urban"] | {"command": _TOWN["command"]} if name == "town" else _WAYVE
    if overrides.get("sides") and settings.get("lessons") == _WAYVE_LESSONS:
        settings = settings | {"lessons": ("urban",)}  # which has all three cameras
    settings = settings | dict(overrides)
    is_driving_wayve = settings.get("net") == "wayve" and settings.get("loss") != NO_STEERING_LOSS
    if is_driving_wayve and settings.get("lessons") and "desire" not in overrides:
        settings["desire"] = bool(LANE_CHANGE_DEMONSTRATIONS.intersection(settings["lessons"]))
    return settings
