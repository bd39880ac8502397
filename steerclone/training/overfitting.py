"""Detects a model that fits its training rows much better than the rest of the road."""

from steerclone.datasets.dataset import Dataset
from steerclone.training.config import TrainConfig
from steerclone.training.progress import History

MIN_VALIDATION_ROWS = 30  # with fewer, the validation loss is too noisy to warn about
MAX_LOSS_RATIO = 4.0  # of the validation loss to the training loss
#: Of the loss of predicting the mean. Below it, a model is accurate however low its training loss is.
MIN_BASELINE_FRACTION = 0.15


def format_overfitting_warning(history: History, dataset: Dataset, config: TrainConfig) -> str | None:
    """Return a warning with remedies if the epoch that was kept is overfitted, and otherwise None."""
    if not history.best_epoch or len(dataset.validation_rows) < MIN_VALIDATION_ROWS:
        return None
    _, training_loss, validation_loss, *_ = history.epochs[history.best_epoch - 1]
    max_loss = max(MAX_LOSS_RATIO * training_loss, MIN_BASELINE_FRACTION * (history.baseline_error or 0))
    if validation_loss is None or validation_loss <= max_loss:
        return None

    remedies = ["record more laps", "train on fewer samples (--samples-per-epoch)"]
    if not dataset.rig.vehicle:
        remedies.insert(0, "give the camera and the vehicle with --camera, which enables viewpoint augmentation")
    elif config.augment in ("none", "light", "cil"):
        remedies.insert(0, "use --augment full")
    return (
        f"the model is overfitted: its validation loss is {validation_loss:.5f}, against {training_loss:.5f} in "
        f"training. To reduce that, {'; or '.join(remedies)}. `python preprocess.py DATA --audit` finds bad rows, "
        "which have the same effect."
    )
