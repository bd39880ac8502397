"""Donkeycar's default training recipe (its `linear` pilot), in stock Keras.

    python benchmarks/donkeycar_baseline.py TUB --out linear.keras

The frames are decoded once and kept in memory, which is faster than Donkeycar's own input pipeline.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from steerclone import load_recording
from steerclone.backend import keras
from steerclone.core.images import read_image

CONVOLUTIONS = ((24, 5, 2), (32, 5, 2), (64, 5, 2), (64, 3, 1), (64, 3, 1))  # filters, kernel size and stride
DENSE_UNITS = (100, 50)
DROPOUT = 0.2
BATCH_SIZE = 128
MAX_EPOCHS = 100


def build_linear_pilot(frame_shape: tuple[int, ...]) -> Any:
    """Return the network, which takes RGB from 0 to 1 and gives the steering and the throttle."""
    frame = keras.Input(frame_shape, name="img_in")
    features = frame
    for filters, kernel_size, stride in CONVOLUTIONS:
        features = keras.layers.Dropout(DROPOUT)(
            keras.layers.Conv2D(filters, kernel_size, stride, activation="relu")(features)
        )
    features = keras.layers.Flatten()(features)
    for units in DENSE_UNITS:
        features = keras.layers.Dropout(DROPOUT)(keras.layers.Dense(units, activation="relu")(features))
    return keras.Model(frame, [keras.layers.Dense(1, name=f"n_outputs{index}")(features) for index in range(2)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tub", type=Path, metavar="TUB", help="The tub to train on.")
    parser.add_argument("--seed", type=int, default=0, help="The seed of the weights and of the split.")
    parser.add_argument("--out", required=True, help="The .keras file to write.")
    args = parser.parse_args()

    keras.utils.set_random_seed(args.seed)
    recording = load_recording(args.tub)
    rows = np.random.default_rng(args.seed).permutation(np.flatnonzero(recording.get_image_mask()[:, 0]))
    frames = np.stack([read_image(str(recording.image_paths[row][0])) for row in rows]).astype(np.float32) / 255
    targets = [recording.get_column(name)[rows] for name in ("steering", "throttle")]

    model = build_linear_pilot(frames.shape[1:])
    model.compile("adam", "mse")
    callbacks = [
        keras.callbacks.EarlyStopping(patience=5, min_delta=0.0005),
        keras.callbacks.ModelCheckpoint(args.out, save_best_only=True),
    ]
    model.fit(frames, targets, BATCH_SIZE, MAX_EPOCHS, verbose=2, callbacks=callbacks, validation_split=0.2)


if __name__ == "__main__":
    main()
