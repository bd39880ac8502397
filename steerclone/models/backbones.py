"""SafeDAgger's backbone. PilotNet is in `model.py`, and the backbone for towns in `encoder.py`."""

from typing import Any

from steerclone.core.warp import InputCrop
from steerclone.models.registry import register_backbone


@register_backbone("safedagger", crop=InputCrop(top=0, bottom=136, height=72, width=160), head_units=(64,))
def build_safedagger_backbone(dropout: float) -> list[Any]:
    """The primary network of Zhang and Cho (2017). Its second dense layer is in each head."""
    from steerclone.backend import keras

    layers = keras.layers
    blocks = []
    for _ in range(4):
        blocks += [layers.Conv2D(64, 3, padding="same", activation="relu"), layers.MaxPooling2D()]
    return [  # (72, 160, 3)
        layers.Rescaling(1 / 127.5, -1),
        *blocks,  # (4, 10, 64)
        # With padding="same", oneDNN has no fast gradient for a kernel that is taller than its input: 100 times slower.
        layers.ZeroPadding2D(2),
        layers.Conv2D(128, 5, activation="relu"),
        layers.Flatten(),
        layers.Dropout(dropout),
        layers.Dense(128, activation="relu"),
    ]
