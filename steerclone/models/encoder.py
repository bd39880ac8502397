"""The encoder that the town and Wayve backbones share, and its weights, which are pretrained on perception alone.

As in Hawke et al. (2020), it has learned to segment, and to estimate depth and optical flow, but not to drive. So a
method that starts from it spends its budget on control, and inherits nothing from another method. `--weights` can
name a model that was trained to drive instead.
"""

from collections.abc import Sequence
from typing import Any

from steerclone.core.warp import InputCrop
from steerclone.model_io.checkpoint import read_checkpoint
from steerclone.model_io.shipped import ENCODER_ALIAS, resolve_weights_alias
from steerclone.models.registry import PretrainedWeights, register_backbone
from steerclone.models.steering import has_trained_steering
from steerclone.models.weight_transfer import copy_weights, list_image_layers

LATENT_LAYER = "scene"  #: the encoder's last layer, which the decoder reads
#: It starts higher than PilotNet's, for traffic lights, and has twice the width, for pedestrians.
CROP = InputCrop(top=8, bottom=136, height=64, width=160, downscale=2)


def get_encoder_layers(layers: Sequence[Any]) -> list[Any]:
    """Return the encoder's convolutions, which have all of its weights, from a backbone's or a model's `layers`."""
    from steerclone.backend import keras

    layer_count = 1 + [layer.name for layer in layers].index(LATENT_LAYER)
    return [layer for layer in layers[:layer_count] if isinstance(layer, keras.layers.Conv2D)]


def load_town_weights(layers: Sequence[Any], source: str) -> None:
    """Copy the backbone's `layers` from the model file `source`, or only its encoder if it has no steering loss."""
    checkpoint = read_checkpoint(resolve_weights_alias(source))
    copied_layers = layers if has_trained_steering(checkpoint.metadata) else get_encoder_layers(layers)
    copy_weights(copied_layers, list_image_layers(checkpoint.graph), source)


_SHARED_SETTINGS: dict[str, Any] = {
    "crop": CROP,
    "color": "exposure",
    "cache_gb": 2.4,
    "pretrained_weights": PretrainedWeights(
        ENCODER_ALIAS, load_town_weights, shipped_alias=ENCODER_ALIAS, driving_learning_rate=2e-3, has_encoder=True
    ),
}


@register_backbone("town", head_units=(96, 48), **_SHARED_SETTINGS)
@register_backbone("wayve", head_units=(96, 96, 48), command_mode="layers", supports_decoders=True, **_SHARED_SETTINGS)
def build_town_backbone(dropout: float) -> list[Any]:
    from steerclone.backend import keras

    layers = keras.layers
    return [  # (64, 160, 3), or 6 channels with the previous frame
        layers.Conv2D(40, 6, strides=4, padding="same", activation="relu"),  # (16, 40, 40)
        layers.Conv2D(64, 3, strides=2, padding="same", activation="relu"),  # (8, 20, 64)
        layers.Conv2D(64, 3, padding="same", activation="relu", name=LATENT_LAYER),
        layers.Conv2D(64, 4, strides=2, activation="relu"),  # (3, 9, 64)
        layers.Flatten(),
        layers.Dropout(dropout),
        layers.Dense(160, activation="relu"),
    ]
