"""The settings of a DAgger run."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from steerclone.algorithms.dagger import torcs_task, town_task
from steerclone.algorithms.dagger.circuit_task import CircuitTask
from steerclone.algorithms.dagger.replay_task import ReplayTask
from steerclone.algorithms.dagger.tasks import Task
from steerclone.model_io.shipped import ENCODER_ALIAS, GENERALIST_ALIAS, resolve_weights_alias
from steerclone.models.config import PEDAL_MODES, SPEED_INPUT_PEDAL_MODES
from steerclone.models.registry import BACKBONES
from steerclone.training.config import TrainConfig
from steerclone.training.resolution import select_learning_rate
from steerclone.utils.errors import UserError
from steerclone.utils.fingerprints import compute_fingerprint
from steerclone.utils.numbers import validate_number
from steerclone.worlds.scenario import DEMONSTRATION_NAMES, TORCS_TYPE

logger = logging.getLogger(__name__)

METHODS = ("dagger", "safe", "dart", "clone")
#: The heads that can brake, as driving in traffic requires
BRAKING_PEDAL_MODES = tuple(mode for mode in PEDAL_MODES if mode not in ("none", "throttle"))
DEFAULT_TEST_COUNT = 14
PRETRAINED_SETTINGS = {"net": "generalist", "weights": GENERALIST_ALIAS}  #: with no --net
#: With those weights, whose recovery from a large offset only shifted views preserve
CIRCUIT_SETTINGS = {"samples_per_epoch": 60_000, "augment": "full", "balance": "steering"}
#: Only these heads learn at the rate that preserves the generalist's steering, and add no input to it
TARGET_SPEED_PEDAL_MODES = ("speed", "race")
REPLAY_SETTINGS = {"pedals": "none", "auxiliary": False, "augment": "full", "balance": "steering"}
#: The type, minimum and maximum of each numeric field
RANGES: dict[str, tuple[type, float, float]] = {
    "rounds": (int, 0, 100),
    "km": (float, 0.1, 1000),
    "mixing": (float, 0, 1),
    "tests": (int, 1, 28),
    "test_km": (float, 0.05, 1000),
    "samples": (int, 1, 10**9),
}


@dataclass(frozen=True, kw_only=True)
class DAggerConfig:
    """Each field has the name of its `dagger.py` option. Raises UserError if values are invalid or conflict."""

    method: str = "dagger"  #: one of METHODS
    rounds: int = 3  #: after round 0, which is behavior cloning
    #: At most, in each round. Round 0 drives twice this, unless its data is already recorded.
    #: A replay multiplies it by the scale of its vehicle.
    km: float = 6.0
    mixing: float | None = None  #: with "dagger", the expert is in control with probability mixing ** round
    track: str | None = None  #: "gentle" or "hard", to use only those circuits; or "town", "torcs" or "torcs:NAME"
    lessons: Sequence[str] = ()  #: in towns, demonstrations that replace the expert's driving in round 0
    replay: Path | str | None = None  #: a recording to drive in place of the circuits. Its path is the expert.
    camera: Path | str | None = None  #: a TOML file whose values override the calibration of `replay`
    tests: int | None = None  #: evaluation laps in traffic (default: 14)
    test_km: float | None = None  #: in TORCS, the length of each evaluation episode (default: a lap)
    net: str | None = None  #: initialized as by `model.py`. The default has shipped weights, except in a replay.
    weights: Path | str | None = None  #: the backbone's initial weights, as in `model.py`
    freeze_encoder: bool = False  #: in towns, as in `model.py`
    pedals: str | None = None  #: default: "speed", or in TORCS "race"
    samples: int | None = None  #: trained on in each round, and twice as many in round 0
    seed: int = 0

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise UserError(f"method={self.method!r} is not one of {', '.join(METHODS)}.")
        for name, number_range in RANGES.items():
            if getattr(self, name) is not None:
                validate_number(name, getattr(self, name), *number_range)
        if self.pedals not in (None, *BRAKING_PEDAL_MODES):
            raise UserError(f"pedals={self.pedals!r:.40} is not one of {', '.join(BRAKING_PEDAL_MODES)}.")
        if self.net:
            BACKBONES.get_entry(self.net)  # or an unknown one would fail only after round 0 has been driven
        if self.mixing is not None and self.method != "dagger":
            raise UserError("--mixing applies only to --method dagger.")
        if self.lessons and self.track != town_task.TOWN_TYPE:
            raise UserError("--lessons applies only to --track town.")
        if not set(self.lessons) <= set(DEMONSTRATION_NAMES):
            raise UserError(f"lessons={self.lessons!r:.60} is not a list of {', '.join(DEMONSTRATION_NAMES)}.")
        if self.test_km and not self.is_torcs:
            raise UserError("--test-km applies only to --track torcs or torcs:NAME.")
        if self.camera and not self.replay:
            raise UserError("--camera describes a recording, so it needs --replay.")
        if self.replay and self.track:
            raise UserError("--replay and --track each select where to drive. Pass only one.")
        if self.replay and self.pedals:
            raise UserError("--pedals does not apply to --replay, which trains only the steering.")
        if self.replay and self.method == "clone":
            raise UserError("--method clone does not apply to --replay: round 0 already clones the whole recording.")

    @property
    def is_torcs(self) -> bool:
        return str(self.track).partition(":")[0] == TORCS_TYPE

    @property
    def test_count(self) -> int:
        return self.tests or DEFAULT_TEST_COUNT

    @cached_property
    def train_config(self) -> TrainConfig:
        """That of round 0, which has a safety classifier because every method shares it."""
        overrides = self._get_task_settings() | {"seed": self.seed, "freeze_encoder": self.freeze_encoder}
        if self.net:
            overrides["net"] = self.net
        if self.weights:
            overrides["weights"] = self.weights
        if self.pedals:
            overrides["pedals"] = self.pedals
        if self.camera:
            overrides["camera"] = Path(self.camera)
        if self.samples or self.replay:
            overrides["samples_per_epoch"] = self.samples
        return TrainConfig.from_preset("dagger", safety=True, **overrides)

    @property
    def variant_name(self) -> str:
        """The directory of this method's rounds within a run."""
        return f"{self.method}-{self.mixing}" if self.mixing else self.method

    def create_task(self, ray_address: str | None = None) -> Task:
        if self.track == town_task.TOWN_TYPE:
            return town_task.TownTask(self.seed, self.test_count, self.lessons, ray_address)
        if self.replay:
            if self.tests:
                logger.warning("--tests is not used: a replay is evaluated on its validation rows.")
            return ReplayTask(
                Path(self.replay), self.seed, self.train_config.validation_fraction, self.train_config.camera
            )
        if self.track and self.is_torcs:
            if self.tests and self.track != TORCS_TYPE:
                logger.warning(f"--tests is not used: the model is evaluated on {self.track} alone.")
            test_distance_m = self.test_km and 1000 * self.test_km
            return torcs_task.TorcsTask(self.track, self.seed, self.test_count, test_distance_m)
        return CircuitTask(self.track, self.seed, self.test_count)

    def to_run_settings(self, task: Task) -> dict[str, Any]:
        """Return the settings in `run.json`, whose digest names the run. They are the same for every method."""
        config = replace(self.train_config, learning_rate=select_learning_rate(self.train_config))
        settings = {"school": task.name, "km": float(self.km), "tests": self.test_count}
        if self.is_torcs:
            settings |= {"tests": len(task.list_test_specs()["traffic"]), "test_km": float(self.test_km or 0)}
        if config.weights in (GENERALIST_ALIAS, ENCODER_ALIAS) or Path(config.weights or "").is_file():
            settings["weights_digest"] = compute_fingerprint([resolve_weights_alias(str(config.weights))])
        return settings | config.to_metadata() | config.model_config.to_metadata()

    def _get_task_settings(self) -> dict[str, Any]:
        """Return how the task's training differs from the preset. A `net` has its own initial weights."""
        if self.replay:
            return REPLAY_SETTINGS
        if self.track == town_task.TOWN_TYPE:
            balance = "brake" if self.pedals in SPEED_INPUT_PEDAL_MODES else "situation"
            return town_task.TRAIN_SETTINGS | {"balance": balance, "weights": None if self.net else ENCODER_ALIAS}
        if self.is_torcs:
            return torcs_task.TRAIN_SETTINGS | ({} if self.net else PRETRAINED_SETTINGS)
        weights = self.weights or ("none" if self.net else GENERALIST_ALIAS)
        if self.net not in (None, "generalist") or weights == "none":
            return {"net": self.net or "generalist"}
        keep_steering = self.pedals in (None, *TARGET_SPEED_PEDAL_MODES)
        return PRETRAINED_SETTINGS | CIRCUIT_SETTINGS | {"keep_steering": keep_steering}
