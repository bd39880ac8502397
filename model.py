"""Train a network to steer as the driver in a recording did.

    python model.py path/to/recording                # writes model.h5
    python model.py --resume                         # continues the latest run that was interrupted
    python model.py more/data --from model.h5        # fine-tunes a model

This file defines the networks, layer by layer, and a `main` that loads, trains, saves and reports. `preprocess.py` has
the crop and the color conversion, and `augment.py` the augmentation. Editing any of the three changes what is trained.
"""

if __name__ == "__main__":  # before the slow imports, so that Ctrl-C during them gives no traceback
    from steerclone.cli.process import prepare_startup

    prepare_startup()

import logging
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from steerclone.cli.console import handle_stop_signals, run_command
from steerclone.cli.train_options import parse_train_arguments
from steerclone.cli.train_stages import finish_run, open_run, run_conversion, save_run
from steerclone.core.arrays import Tensor
from steerclone.datasets.dataset import Dataset
from steerclone.models.registry import register_backbone
from steerclone.models.steering import NO_STEERING_LOSS
from steerclone.scripts import augment, preprocess
from steerclone.training.config import TrainConfig
from steerclone.training.loop import Callback
from steerclone.training.overfitting import format_overfitting_warning
from steerclone.training.resolution import resolve_config
from steerclone.training.result import TrainResult
from steerclone.training.trainer import Trainer, TrainingFunctions
from steerclone.utils.text import format_count

logger = logging.getLogger(__name__)

HUBER_DELTA = 0.03  # the steering error at which the loss turns from quadratic to linear

# A complete model is:
#
#     RGB frame (160, 320, 3) -> crop, resize -> color layers -> backbone -> head -> steering
#
# The next two functions are backbones. Each decorator names one for --net, and selects its crop, color layers and head.
# Importing Keras takes seconds, so it is imported inside the functions, and --help stays instant. `steerclone.backend`
# provides the ordinary `keras` module, after selecting TensorFlow or JAX for it.


@register_backbone("pilotnet-small", crop=preprocess.PILOTNET_SMALL_CROP, color="exposure", head_units=(32,))
def build_pilotnet_small(dropout: float) -> list[Any]:
    """The default: PilotNet's design with a twentieth of its FLOPs, and 91,713 trainable parameters."""
    from steerclone.backend import keras

    layers = keras.layers
    return [  # (48, 80, 3)
        layers.Conv2D(16, (8, 6), strides=(4, 2), activation="relu"),  # (11, 38, 16)
        layers.Conv2D(32, (3, 5), strides=2, activation="relu"),  # (5, 17, 32)
        layers.Conv2D(48, 3, strides=(1, 2), activation="relu"),  # (3, 8, 48)
        layers.Conv2D(64, 3, activation="relu"),  # (1, 6, 64)
        layers.Flatten(),  # (384,)
        layers.Dropout(dropout),
        layers.Dense(96, activation="relu"),  # then the head: Dense(32), Dense(1)
    ]


@register_backbone(
    "pilotnet-2016", crop=preprocess.PILOTNET_2016_CROP, color="yuv", head_units=(50, 10), head_activation="elu"
)
def build_pilotnet_2016(dropout: float) -> list[Any]:
    """NVIDIA's network (Bojarski et al. 2016), with 252,219 trainable parameters. The paper names no activation."""
    from steerclone.backend import keras

    layers = keras.layers
    return [  # (66, 200, 3)
        layers.Conv2D(24, 5, strides=2, activation="elu"),  # (31, 98, 24)
        layers.Conv2D(36, 5, strides=2, activation="elu"),  # (14, 47, 36)
        layers.Conv2D(48, 5, strides=2, activation="elu"),  # (5, 22, 48)
        layers.Conv2D(64, 3, activation="elu"),  # (3, 20, 64)
        layers.Conv2D(64, 3, activation="elu"),  # (1, 18, 64)
        layers.Flatten(),  # (1152,)
        layers.Dropout(dropout),
        layers.Dense(100, activation="elu"),  # then the head: Dense(50), Dense(10), Dense(1)
    ]


def build_head_layers(head_units: Sequence[int], activation: str, output_size: int) -> list[Any]:
    """The layers between a backbone and one output. For the steering, `output_size` is 1."""
    from steerclone.backend import keras

    hidden_layers = [keras.layers.Dense(units, activation=activation) for units in head_units]
    # Linear, because steering is a regression. With zero weights, an untrained model steers straight.
    return [*hidden_layers, keras.layers.Dense(output_size, kernel_initializer="zeros")]


def compute_huber_loss(errors: Tensor) -> Tensor:
    """Keras's Huber loss divided by its delta, so that its slope is that of the mean absolute error."""
    from steerclone.backend import ops

    return ops.where(abs(errors) < HUBER_DELTA, errors**2 / (2 * HUBER_DELTA), abs(errors) - HUBER_DELTA / 2)


#: The choices of --loss. Each maps a sample's steering error to its loss. The default is pseudo-Huber: quadratic for
#: small errors and linear for large ones, so that a few swerves do not dominate.
STEERING_LOSSES: dict[str, Callable[[Tensor], Tensor]] = {
    "pseudo-huber": lambda errors: (errors**2 + HUBER_DELTA**2) ** 0.5 - HUBER_DELTA,
    "huber": compute_huber_loss,
    "mse": lambda errors: errors**2,
    "mae": abs,
    NO_STEERING_LOSS: lambda errors: 0 * errors,  # trains only the other heads, as --preset perception does
}
OPTIMIZERS = ("muon", "adam", "adamw")  # the choices of --optimizer; the default is Muon


def create_optimizer(name: str) -> Any:
    """Return the optimizer for --optimizer. The trainer sets its learning rate at every step."""
    from steerclone.backend import keras
    from steerclone.training.muon import Muon

    if name == "adam":
        return keras.optimizers.Adam()
    if name == "adamw":
        return keras.optimizers.AdamW(weight_decay=0.1)
    return Muon()  # a momentum optimizer that reaches Adam's loss in about half the samples


def train_model(
    dataset: Dataset,
    config: TrainConfig | None = None,
    callbacks: Sequence[Callback] = (),
    stop_event: threading.Event | None = None,
    *,
    keras_model: Any = None,
    checkpoint_path: Path | str | None = None,
) -> TrainResult:
    """Train the network that `config` selects, or else `keras_model`. Writes no file other than `checkpoint_path`.

    Args:
        dataset: From `load_dataset`, with the same `config`.
        config: The settings (default: those of `python model.py`).
        callbacks: Plain functions, which are called with the `EpochMetrics` after every epoch.
        stop_event: Calling its `set` method ends training early, with the best weights so far.
        keras_model: Your own model, from a raw RGB frame to one steering value. It is trained in place.
        checkpoint_path: An `.npz` file that gets the training state after every epoch, and is resumed if it exists.

    Raises:
        UserError: The data is incompatible with `config`, or training diverged.
    """
    config = resolve_config(config or TrainConfig(), dataset)  # fills in the defaults that depend on the data
    config.validate_choices(optimizer=OPTIMIZERS, loss=STEERING_LOSSES)
    network_name = str(config.pretrained) if config.pretrained else getattr(keras_model, "name", config.net)
    logger.info(
        f"Training {network_name} on "
        f"{format_count(len(dataset.training_rows), 'row')}, with {len(dataset.validation_rows):,} for validation: "
        f"{format_count(config.epochs, 'epoch')} of {config.samples_per_epoch:,} samples."
    )

    # Each step samples a batch of rows, augments their images, and minimizes the steering error. After each epoch the
    # validation loss is measured, and the weights are kept from the last epoch that is within 15% of the lowest.
    functions = TrainingFunctions(
        preprocessing=preprocess.PREPROCESSING_LAYERS,
        build_head_layers=build_head_layers,
        create_augmenter=augment.create_augmenter,
        compute_steering_loss=STEERING_LOSSES[config.loss],
    )
    trainer = Trainer(dataset, config, functions, keras_model)
    history = trainer.fit(create_optimizer(config.optimizer), callbacks, stop_event, checkpoint_path)
    if warning := format_overfitting_warning(history, dataset, config):
        logger.warning(warning)
    return trainer.build_result(history)


def main() -> None:
    choices = {"augment": list(augment.AUGMENTATIONS), "optimizer": list(OPTIMIZERS), "loss": list(STEERING_LOSSES)}
    args = parse_train_arguments(**choices)
    if args.is_conversion:  # --from with no training: saves that model in the format of --out
        run_conversion(args, preprocess.load_dataset)
        return

    dataset = preprocess.load_dataset(args.data, args.config, ray_address=args.ray_address)
    with open_run(args, dataset) as run:  # a directory in saved_models, with the checkpoint, the logs and the report
        with handle_stop_signals() as stop_event:  # Ctrl-C sets it
            callbacks = [run.tensorboard.log_epoch]
            result = train_model(dataset, run.config, callbacks, stop_event, checkpoint_path=run.checkpoint_path)
            save_run(run, result)
        finish_run(run, result, augment.create_augmenter)  # scores the model, and writes the report and its figures


if __name__ == "__main__":
    run_command(main)
