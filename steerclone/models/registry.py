"""The registries of backbones, inputs and heads. Built-in components and plugins use the same decorators."""

import difflib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from steerclone.core.warp import InputCrop
from steerclone.models.interfaces import Head, Input
from steerclone.utils.errors import UserError
from steerclone.utils.registry import Registry

type BuildLayers = Callable[[float], list[Any]]  #: from a dropout rate to a list of Keras layers

#: A misspelling of one of these would otherwise be ignored
_OPTIONAL_METHODS = (
    "update_prediction",
    "extract_attachment",
    "compute_steering",
    "validate_dataset",
    "build_features",
)


@dataclass(frozen=True)
class PretrainedWeights:
    """How a backbone gets the weights that `--weights` names."""

    default_source: str
    load_weights: Callable[[Sequence[Any], str], None]  #: takes the backbone's built layers, and a source
    #: If a source is a model of this package, the alias of a shipped one. Backbones with one `load_weights` are alike.
    shipped_alias: str | None = None
    #: The default peak rate if such a source was trained to drive, which a higher rate would overwrite
    driving_learning_rate: float | None = None
    has_encoder: bool = False  #: the backbone starts with the layers of `encoder.py`, which can be frozen


@dataclass(frozen=True)
class Backbone:
    """The arguments of `register_backbone`."""

    build_layers: BuildLayers
    crop: InputCrop
    head_units: tuple[int, ...]
    head_activation: str
    color: str
    cache_gb: float
    command_mode: str
    supports_decoders: bool
    max_learning_rate: float | None
    pretrained_weights: PretrainedWeights | None


BACKBONES = Registry[Backbone]("backbone")
INPUTS = Registry[type[Input]]("input", needed_by_workers=True)
HEADS = Registry[type[Head]]("head", needed_by_workers=True)


def register_backbone(
    name: str,
    *,
    crop: InputCrop,
    head_units: Sequence[int] = (32,),
    head_activation: str = "relu",
    color: str = "rgb",
    cache_gb: float = 1.0,
    command_mode: str = "branched",
    supports_decoders: bool = False,
    max_learning_rate: float | None = None,
    pretrained_weights: PretrainedWeights | None = None,
) -> Callable[[BuildLayers], BuildLayers]:
    """Register a function as `--net name`. It takes the dropout rate, and returns layers that end in flat features.

    Args:
        crop: The rows of Unity's frame that the layers take as input, and the size to which those are resized. It is
            fitted to any other camera.
        head_units: The sizes of the dense layers between the features and each output.
        head_activation: The activation of those dense layers.
        color: A key of `preprocess.COLOR_LAYERS`. With "rgb", the layers get pixel values from 0 to 255.
        cache_gb: The memory for decoded frames during training.
        command_mode: The default of `--command`, for data that has commands.
        supports_decoders: It has the layer `encoder.LATENT_LAYER`, at an eighth of the crop's size.
        max_learning_rate: Limits the default of `--learning-rate`, as pretrained layers need.
        pretrained_weights: Makes `--weights` apply to this backbone.
    """

    def register(build_layers: BuildLayers) -> BuildLayers:
        backbone = Backbone(
            build_layers,
            crop,
            tuple(head_units),
            head_activation,
            color,
            cache_gb,
            command_mode,
            supports_decoders,
            max_learning_rate,
            pretrained_weights,
        )
        BACKBONES.add_entry(name, backbone, build_layers.__module__)
        return build_layers

    return register


def register_input[Class: type](name: str) -> Callable[[Class], Class]:
    """Register a class that implements `Input` as `--input name`. Its constructor takes no arguments."""
    return _make_class_decorator(INPUTS, name, ("shape", "make_batch", "encode_observation"))


def register_head[Class: type](name: str) -> Callable[[Class], Class]:
    """Register a class that implements `Head` as `--head name`. Its constructor takes no arguments."""
    return _make_class_decorator(HEADS, name, ("validate_dataset", "build_output", "make_targets", "compute_loss"))


def _make_class_decorator(registry: Registry[Any], name: str, members: Sequence[str]) -> Callable[[Any], Any]:
    def register(component_class: Any) -> Any:
        missing = [member for member in members if not hasattr(component_class, member)]
        if missing:
            raise UserError(f"{component_class.__name__}, registered as {name!r}, lacks {', '.join(missing)}.")
        for attribute in vars(component_class):
            for intended in difflib.get_close_matches(attribute, _OPTIONAL_METHODS, 1, cutoff=0.9):
                if attribute != intended:
                    raise UserError(f"{component_class.__name__} has {attribute}. Did you mean {intended}?")
        if not hasattr(component_class, "name"):
            component_class.name = name
        registry.add_entry(name, component_class, component_class.__module__)
        return component_class

    return register
