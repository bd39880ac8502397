"""`TrainConfig`: every setting of a training run, validated once for the commands, DAgger and the Python API."""

import difflib
import math
from collections.abc import Collection
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from steerclone.core.warp import InputCrop
from steerclone.datasets.balancing import BALANCING_STRATEGIES
from steerclone.datasets.cropping import fit_crop
from steerclone.datasets.dataset import Dataset, DatasetOptions
from steerclone.model_io.checkpoint import Checkpoint, read_checkpoint, read_metadata, wrap_model_errors
from steerclone.model_io.shipped import resolve_model_alias, resolve_weights_alias
from steerclone.models.config import (
    COMMAND_MODES,
    OPTION_COMPONENTS,
    PEDAL_MODES,
    SPEED_INPUT_PEDAL_MODES,
    ModelConfig,
    read_model_config,
)
from steerclone.models.encoder import LATENT_LAYER
from steerclone.models.perception import DECODER_PERIOD_STEPS, PerceptionHead
from steerclone.models.recurrent import SEQUENCE_LENGTH
from steerclone.models.registry import BACKBONES, PretrainedWeights
from steerclone.models.steering import NO_STEERING_LOSS, has_trained_steering
from steerclone.training.loop import TrainSchedule
from steerclone.training.presets import LANE_CHANGE_DEMONSTRATIONS, expand_preset
from steerclone.training.pretrained import find_input_crop
from steerclone.utils.errors import UserError
from steerclone.utils.numbers import validate_number
from steerclone.utils.schema import Key, read_stored_fields, to_stored
from steerclone.worlds.scenario import DEMONSTRATION_NAMES

DEFAULT_LEARNING_RATE = 6e-3
FINE_TUNING_LEARNING_RATE = 1e-3
KEPT_STEERING_LEARNING_RATE = 6e-4  #: at 0.0015 the generalist forgets how to steer through hairpins in the rain

#: The type, minimum and maximum of each numeric field
RANGES: dict[str, tuple[type, float, float]] = {
    "side_offset": (float, 0, 1),
    "validation_fraction": (float, 0, 0.9),
    "dropout": (float, 0, 0.95),
    "epochs": (int, 0, 10_000),
    "samples_per_epoch": (int, 1, 10**9),
    "batch_size": (int, 1, 4096),
    "learning_rate": (float, 1e-9, 1),
    "seed": (int, 0, 2**32 - 1),
    "frame_cache_gb": (float, 0, 10_000),
    "min_safety_rows": (int, 1, 10**9),
}
CHOICES = {
    "labels": ("path", "offset"),
    "balance": tuple(BALANCING_STRATEGIES),
    "command": COMMAND_MODES,
    "pedals": PEDAL_MODES,
}
#: The settings that fine-tuning takes from the pretrained model, unless they are given again
_INHERITED_FIELDS = (
    "labels",
    "side_offset",
    "augment",
    "mirror",
    "balance",
    "validation_fraction",
    "optimizer",
    "loss",
)
#: These are stored only if they differ from their default, which is what release 0.1.0 always used
_OPTIONAL_KEYS = ("optimizer", "loss", "weights", "keep_steering", "freeze_encoder")
_MODEL_FIELDS = tuple(field.name for field in fields(ModelConfig))
_STRING_FIELDS = ("net", "augment", "recipe", "optimizer", "loss", "weights")
PATH_FIELDS = ("pretrained", "camera")
_LIST_FIELDS = ("lessons", "inputs", "heads")


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """Each field is named as its `model.py` option, if any. `resolve_config` replaces each None to suit the data.

    The constructor takes its values literally. `from_preset` also applies what `model.py` does: the preset that
    `net="wayve"` implies, and the data settings stored in `pretrained`.

    Fields with a `Key` are stored under `recipe` in the model file, and those of `ModelConfig` under `method`.

    Raises:
        UserError: A value is invalid, or two values conflict.
    """

    # Data
    lessons: tuple[str, ...] = ()  #: demonstrations of the built-in expert, which are used in place of DATA
    labels: Annotated[str, Key("labels")] = "path"  #: steer toward the driven path; or "offset", as logged
    side_offset: Annotated[float, Key("side_offset")] = 0.2  #: the steering added for a side camera, with "offset"
    augment: Annotated[str, Key("augment")] = "full"  #: a key of `augment.AUGMENTATIONS`
    mirror: Annotated[bool | None, Key("mirror")] = None  #: None flips images unless the road has a side to keep to
    balance: Annotated[str, Key("balance")] = "steering"
    validation_fraction: Annotated[float, Key("validation_share")] = 0.1
    frame_cache_gb: float | None = None  #: None uses the backbone's
    camera: Path | None = None  #: a TOML file whose values override the calibration of every recording

    # Network
    net: Annotated[str, Key("net")] = "pilotnet-small"  #: a registered backbone
    dropout: Annotated[float, Key("dropout")] = 0.1
    #: For a backbone such as resnet18: a model hub name, a file, or "none" for random weights. None uses its default.
    weights: Annotated[str | None, Key("weights")] = None
    #: If `weights` is a model that was trained to drive, also start from its steering head, at a lower learning rate
    keep_steering: Annotated[bool, Key("keep_steering")] = False
    freeze_encoder: Annotated[bool, Key("freeze_encoder")] = False  #: do not train the town or Wayve encoder
    pretrained: Path | None = None  #: `--from`: a model to fine-tune, or "pretrained" for the shipped generalist
    recipe: str | None = None  #: the preprocessing that a third-party `pretrained` model expects

    # Methods
    command: str | None = None  #: how the navigation command is used. None uses it if the data has commands.
    pedals: str = "none"  #: the head that controls the throttle and brake
    mixture: bool = False  #: predict a mixture distribution over the steering
    desire: bool = False  #: change lanes on request
    #: With `desire`, carry the offset from the target lane, and not the distance since the request. None: yes.
    lane_tracking: bool | None = None
    speed_head: bool = False  #: also predict the speed from the image
    speed_dropout: bool = False  #: set the speed input to 0 in some of the samples
    history: bool = False  #: also take the frame from 0.2 s earlier
    sides: bool = False  #: also take the left and right cameras
    auxiliary: bool = False  #: also predict SafeDAgger's affordances
    decoders: bool | None = None  #: also predict segmentation, depth and flow. None: if `net` and the data allow it.
    cvae: bool = False  #: train as a conditional variational autoencoder
    recurrent: bool = False  #: carry a GRU's state from frame to frame
    inputs: tuple[str, ...] = ()  #: more registered inputs
    heads: tuple[str, ...] = ()  #: more registered heads

    # Monitors. None keeps those of `pretrained`, and otherwise gives novelty detection only.
    novelty: Annotated[bool | None, Key("novelty")] = None
    safety: Annotated[bool | None, Key("safety")] = None
    min_safety_rows: int = 100  #: the validation rows that the safety classifier needs

    # Optimization
    optimizer: Annotated[str, Key("optimizer")] = "muon"  #: a key of `model.OPTIMIZERS`
    loss: Annotated[str, Key("loss")] = "pseudo-huber"  #: of the steering: a key of `model.STEERING_LOSSES`
    epochs: Annotated[int, Key("epochs")] = 6  #: 0 only converts `pretrained`
    samples_per_epoch: Annotated[int | None, Key("samples_per_epoch")] = None
    batch_size: Annotated[int, Key("batch_size")] = 128
    learning_rate: Annotated[float | None, Key("learning_rate")] = None  #: the peak
    seed: Annotated[int, Key("seed")] = 0

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value is not None or field.default is not None:
                object.__setattr__(self, field.name, _validate_field(field.name, value))
        self._validate_combination()

    @classmethod
    def from_preset(cls, name: str = "default", /, **overrides: Any) -> TrainConfig:
        """Combine, in rising precedence: the defaults, the data settings of `pretrained`, a preset and `overrides`."""
        field_names = [field.name for field in fields(cls)]
        for unknown in sorted(overrides.keys() - field_names):
            suggestions = difflib.get_close_matches(unknown, field_names, 1) or field_names
            raise UserError(f"there is no setting {unknown!r}. Did you mean {', '.join(suggestions)}?")
        for field_name in overrides.keys() & _LIST_FIELDS:
            overrides[field_name] = _validate_field(field_name, overrides[field_name])
        settings = expand_preset(name, overrides)
        if settings.get("pretrained"):
            settings = _merge_pretrained_settings(settings)
        config = cls(**settings)
        config.validate_weights()
        return config

    @cached_property
    def pretrained_checkpoint(self) -> Checkpoint | None:
        return read_checkpoint(self.pretrained, self.recipe) if self.pretrained else None

    @property
    def model_config(self) -> ModelConfig:
        """The inputs and heads. It is final only after `resolve_config`."""
        values = {name: getattr(self, name) for name in _MODEL_FIELDS}
        values["lane_tracking"] = self.desire and self.lane_tracking is not False
        if self.pretrained_checkpoint:
            stored = read_model_config(self.pretrained_checkpoint)
            values = {name: getattr(stored, name) for name in _MODEL_FIELDS} | {"decoders": self.decoders}
        return ModelConfig(**{name: value for name, value in values.items() if value is not None})

    @property
    def crop(self) -> InputCrop | None:
        """The crop of `pretrained`, or else the backbone's, which `select_crop` fits to the data.

        It is None for a third-party model, which gets whole frames.
        """
        checkpoint = self.pretrained_checkpoint
        return find_input_crop(checkpoint) if checkpoint else BACKBONES.get_entry(self.net).crop

    @property
    def schedule(self) -> TrainSchedule:
        assert self.samples_per_epoch and self.learning_rate, "the config is not resolved"
        return TrainSchedule(self.epochs, math.ceil(self.samples_per_epoch / self.batch_size), self.learning_rate)

    @property
    def has_decodable_backbone(self) -> bool:
        return self.net in BACKBONES and BACKBONES[self.net].supports_decoders

    @property
    def pretrained_weights(self) -> PretrainedWeights | None:
        """How `net` loads `weights`. It is None for a backbone that cannot."""
        return _find_pretrained_weights(self.net)

    @property
    def trains_steering(self) -> bool:
        return self.loss != NO_STEERING_LOSS

    @property
    def ground_truth_period(self) -> int:
        """One training batch in this many has `SampleBatch.ground_truth`. It is 0 if no head needs that."""
        heads = [head for head in self.model_config.create_heads() if getattr(head, "needs_ground_truth", False)]
        if not heads:
            return 0
        is_auxiliary = self.trains_steering and all(isinstance(head, PerceptionHead) for head in heads)
        return DECODER_PERIOD_STEPS if is_auxiliary else 1

    @property
    def dataset_options(self) -> DatasetOptions:
        cache_gb = self.frame_cache_gb
        if cache_gb is None:
            cache_gb = BACKBONES[self.net].cache_gb if self.net in BACKBONES else 1.0
        return DatasetOptions(
            labels=self.labels,
            validation_fraction=self.validation_fraction,
            balance=self.balance,
            downscale=self.crop.downscale if self.crop else 1,
            unity_crop=None if self.pretrained else self.crop,
            camera=self.camera.resolve() if self.camera else None,
            keep_stationary=self.model_config.pedals not in ("none", "throttle"),
            cache_bytes=round(1e9 * cache_gb),
        )

    def select_crop(self, dataset: Dataset) -> InputCrop | None:
        """Return the part of the frames of `dataset` that the network takes, or None for a third-party model."""
        crop = self.crop
        return fit_crop(crop, dataset.recordings) if crop and not self.pretrained else crop

    def validate_pretrained_methods(self) -> None:
        """Raise UserError if a method that differs from its default also differs from that of `pretrained`."""
        if self.pretrained:
            changed = [name for name in ("net", *_MODEL_FIELDS) if getattr(self, name) != getattr(TrainConfig, name)]
            settings = {name: getattr(self, name) for name in ("pretrained", "recipe", *changed)}
            _merge_pretrained_settings(settings, self.pretrained_checkpoint)

    def validate_weights(self) -> None:
        """Raise UserError if `weights` must be a model file of this backbone, and is not."""
        loader = self.pretrained_weights
        if self.pretrained or self.weights in (None, "none") or loader is None or loader.shipped_alias is None:
            return
        path = resolve_weights_alias(str(self.weights))
        if not path.exists():
            raise UserError(f"there is no file {path}. --weights takes a model file, {loader.shipped_alias} or none.")
        source_net = read_metadata(path).get("recipe", {}).get("net")
        source_loader = _find_pretrained_weights(source_net)
        if source_net in BACKBONES and (source_loader is None or source_loader.load_weights is not loader.load_weights):
            raise UserError(f"weights={self.weights!r} was trained with --net {source_net}, and net is {self.net!r}.")

    def validate_choices(self, **choices: Collection[str]) -> None:
        """Raise UserError unless each named field has one of its choices, which the flat scripts define."""
        for name, values in choices.items():
            if getattr(self, name) not in values:
                hint = f" Pass --{name} to override the value in {self.pretrained}." if self.pretrained else ""
                raise UserError(f"{name}={getattr(self, name)!r:.40} is not one of {', '.join(values)}.{hint}")

    def to_metadata(self) -> dict[str, Any]:
        """Return the `recipe` object of a model file."""
        stored = to_stored(self)
        if self.weights and Path(self.weights).is_file():
            stored["weights"] = Path(self.weights).name  # models are shared, and a path may name its user
        for key in _OPTIONAL_KEYS:
            if stored[key] == getattr(TrainConfig, key):
                del stored[key]
        return stored

    def _validate_frozen_encoder(self) -> None:
        checkpoint = self.pretrained_checkpoint
        if not checkpoint:
            if self.pretrained_weights is None or not self.pretrained_weights.has_encoder or self.weights == "none":
                raise UserError(
                    "--freeze-encoder needs --net town or wayve with pretrained weights, "
                    f"and net is {self.net!r} with weights={self.weights!r}."
                )
        elif all(layer.name != LATENT_LAYER for layer in checkpoint.graph.layers):
            raise UserError(f"--freeze-encoder needs the town or Wayve encoder, which {self.pretrained} does not have.")
        elif self.model_config.sides and not any(layer.first_call_name for layer in checkpoint.graph.layers):
            raise UserError(f"--freeze-encoder needs one encoder, and {self.pretrained} has one for each camera.")

    def _validate_combination(self) -> None:
        if self.epochs == 0 and self.safety:
            raise UserError("safety=True (--safety) is trained together with the model, so it needs epochs above 0.")
        if self.mixture and self.loss != TrainConfig.loss:
            raise UserError(f"--mixture minimizes its likelihood, so loss={self.loss!r} does not apply.")
        if self.recurrent and self.batch_size % SEQUENCE_LENGTH:
            raise UserError(f"with --recurrent, batch_size={self.batch_size} must be a multiple of {SEQUENCE_LENGTH}.")
        for name in OPTION_COMPONENTS.intersection((*self.heads, *self.inputs)):
            raise UserError(f"{name!r} is built in, and has an option of its own. See `python model.py --help`.")
        if self.freeze_encoder:
            self._validate_frozen_encoder()
        if self.pretrained:
            return
        if self.speed_dropout and self.pedals not in SPEED_INPUT_PEDAL_MODES:
            raise UserError(f"--speed-dropout needs --pedals separate or combined, and pedals is {self.pedals!r}.")
        if self.recipe or self.epochs == 0:
            raise UserError("--recipe and epochs=0 (-n 0) need a pretrained model (--from).")
        if self.decoders and not self.has_decodable_backbone:
            raise UserError(f"--decoders needs --net wayve, and net is {self.net!r}.")
        if self.history and self.net in ("pilotnet-2016", "resnet18"):
            raise UserError(f"{self.net} takes one frame, so --history does not apply.")
        if self.weights and self.net in BACKBONES and not self.pretrained_weights:
            names = ", ".join(name for name in BACKBONES if BACKBONES[name].pretrained_weights)
            raise UserError(f"--weights needs a --net that can load them ({names}), and net is {self.net!r}.")
        if self.desire and self.lessons and not LANE_CHANGE_DEMONSTRATIONS.intersection(self.lessons):
            raise UserError(f"the lessons {', '.join(self.lessons)} have no lane changes: add highway, or --no-desire.")


def _find_pretrained_weights(net: str) -> PretrainedWeights | None:
    """A model file may name the backbone of a plugin that is not loaded."""
    return BACKBONES[net].pretrained_weights if net in BACKBONES else None


def _validate_field(name: str, value: Any) -> Any:
    """Return `value` in the type of the field `name`. It may come from a TOML file, a model file or a caller."""
    if name in RANGES:
        return validate_number(name, value, *RANGES[name])
    if name in CHOICES:
        if value in CHOICES[name]:
            return value
        expected = f"one of {', '.join(CHOICES[name])}"
    elif name in _LIST_FIELDS:
        is_list = isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)
        if is_list and (name != "lessons" or set(value) <= set(DEMONSTRATION_NAMES)):
            return tuple(value)
        expected = f"a list of {', '.join(DEMONSTRATION_NAMES) if name == 'lessons' else 'names'}"
    elif name in PATH_FIELDS:
        if isinstance(value, str | Path):
            return resolve_model_alias(value) if name == "pretrained" else Path(value)
        expected = "a path"
    elif name in ("weights", "recipe") and isinstance(value, Path):
        return str(value)
    else:
        if isinstance(value, str if name in _STRING_FIELDS else bool):
            return value
        expected = "a string" if name in _STRING_FIELDS else "true or false"
    raise UserError(f"{name}={value!r:.60} is not {expected}.")


def _merge_pretrained_settings(settings: dict[str, Any], checkpoint: Checkpoint | None = None) -> dict[str, Any]:
    """Add the data settings of the pretrained model, and its network and methods, which `settings` may not change."""
    path = _validate_field("pretrained", settings["pretrained"])
    checkpoint = checkpoint or read_checkpoint(path, settings.get("recipe"))
    model_config = read_model_config(checkpoint)
    with wrap_model_errors(path):
        stored = read_stored_fields(TrainConfig, checkpoint.metadata.get("recipe", {}))
    fixed = {name: getattr(model_config, name) for name in _MODEL_FIELDS if name != "decoders"}
    network_fields = ("net", "dropout", "weights", "keep_steering")  # the last sets the rate that a head was scaled for
    fixed |= {name: stored.get(name, getattr(TrainConfig, name)) for name in network_fields}
    for name, value in fixed.items():
        if settings.get(name) is not None and _validate_field(name, settings[name]) != value:
            message = f"--from keeps the model's own network and methods, so {name} cannot be {settings[name]!r}."
            loader = _find_pretrained_weights(fixed["net"])
            if name in _MODEL_FIELDS and loader is not None and loader.shipped_alias is not None:
                message += f" To keep only its backbone, pass --net {fixed['net']} --weights {path} in place of --from."
            raise UserError(message)
    # The settings of an encoder's pretraining would never teach it to steer.
    inherited_fields = _INHERITED_FIELDS if has_trained_steering(checkpoint.metadata) else ()
    return {name: stored[name] for name in inherited_fields if name in stored} | settings | fixed
