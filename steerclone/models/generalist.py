"""The backbone of the shipped generalist. A model with other heads can start from its weights."""

from collections.abc import Sequence
from typing import Any

from steerclone.core.warp import InputCrop
from steerclone.model_io.checkpoint import read_checkpoint
from steerclone.model_io.shipped import GENERALIST_ALIAS, resolve_weights_alias
from steerclone.models.registry import PretrainedWeights, register_backbone
from steerclone.models.weight_transfer import copy_weights, list_image_layers


def load_backbone_weights(layers: Sequence[Any], source: str) -> None:
    """Copy the weights of `layers` from the model file `source`, which was trained with the same backbone."""
    copy_weights(layers, list_image_layers(read_checkpoint(resolve_weights_alias(source)).graph), source)


@register_backbone(
    "generalist",
    crop=InputCrop(top=40, bottom=136, height=48, width=160, downscale=2),
    color="exposure",
    head_units=(48,),
    cache_gb=2.4,
    pretrained_weights=PretrainedWeights(
        "none", load_backbone_weights, shipped_alias=GENERALIST_ALIAS, driving_learning_rate=1.5e-3
    ),
)
def build_generalist_backbone(dropout: float) -> list[Any]:
    """It has twice the default's horizontal resolution, for the distant edge lines of a wide road."""
    from steerclone.backend import keras

    layers = keras.layers
    return [  # (48, 160, 3)
        layers.Conv2D(24, (6, 4), strides=(3, 4), activation="relu"),  # (15, 40, 24)
        layers.Conv2D(48, (3, 4), strides=2, activation="relu"),  # (7, 19, 48)
        layers.Conv2D(64, 3, strides=2, activation="relu"),  # (3, 9, 64)
        layers.Conv2D(96, 3, activation="relu"),  # (1, 7, 96)
        layers.Flatten(),
        layers.Dropout(dropout),
        layers.Dense(160, activation="relu"),
    ]
