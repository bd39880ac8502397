"""The probability with which each training row is sampled."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from steerclone.core.arrays import BoolArray, FloatArray, IntArray
from steerclone.core.types import Command
from steerclone.datasets.recording import Recording
from steerclone.datasets.signals import Signals

CORRECTIONS_FRACTION = 0.4  # of the samples, at most
MAX_CORRECTIONS_FACTOR = 20.0
BRAKING_THRESHOLD = 0.05  # of normalized acceleration
PULLING_AWAY_MPH = 2.0

_STEERING_MAGNITUDE_BINS = np.linspace(-1, 1, 41)
_SITUATION_SPEED_BINS_MPS = np.array([0.0, 2.0, 5.0, 8.0], np.float32) + 0.3
_GRID_STEERING_BINS = (-0.25, -0.06, 0.06, 0.25)
_GRID_SPEED_BINS_MPS = (0.5, 3.0, 6.0)


@dataclass(frozen=True)
class TrainingRows:
    """What a balancing strategy takes as input."""

    rows: IntArray  #: indices into `signals`
    steering: FloatArray  #: the label of each of `rows`, relative to the steering that drives straight
    weights: FloatArray  #: the sample weight of each of `rows`
    signals: Signals


def compute_sample_weights(recording: Recording, *, keep_stationary: bool = False) -> FloatArray:
    """Return a weight from 0 to 1 for each row.

    Reversing and excluded rows have weight 0. So has standing still, and slow rows are reduced because they repeat the
    same image, unless `keep_stationary` is set for a model that must learn to stop.
    """
    speed_mph = recording.speed_mph
    is_moving = speed_mph > recording.moving_threshold_mph
    weights = np.where(recording.table["excluded"], 0.0, 1.0)
    if not is_moving.any() or (keep_stationary and recording.has_poses):
        return weights
    if not keep_stationary:
        weights *= np.nan_to_num(np.minimum(1, speed_mph / (0.5 * np.median(speed_mph[is_moving]))), nan=1.0)
        weights[speed_mph <= recording.moving_threshold_mph] = 0
    if recording.trajectories:
        forward_rows = np.concatenate([trajectory.rows for trajectory in recording.trajectories])
        weights[np.setdiff1d(np.arange(len(weights)), forward_rows)] = 0
    return weights


def upweight_rare_bins(bins: IntArray, weights: FloatArray, max_factor: float) -> FloatArray:
    """Return probabilities that raise each bin halfway to the largest on a log scale, by `max_factor` at most."""
    bin_weights = np.bincount(bins, weights)
    factors = np.sqrt(bin_weights.max() / np.maximum(bin_weights[bins], 1e-9))
    probabilities = weights * np.minimum(factors, max_factor)
    return probabilities / probabilities.sum()


def upweight_corrections(probabilities: FloatArray, is_correction: BoolArray) -> FloatArray:
    """Raise corrections toward CORRECTIONS_FRACTION: they are few, and show exactly where the model fails."""
    fraction = float(probabilities[is_correction].sum())
    if not 0 < fraction < CORRECTIONS_FRACTION:
        return probabilities
    factor = min(CORRECTIONS_FRACTION / (1 - CORRECTIONS_FRACTION) * (1 - fraction) / fraction, MAX_CORRECTIONS_FACTOR)
    probabilities = np.where(is_correction, factor, 1) * probabilities
    return probabilities / probabilities.sum()


def balance_steering(data: TrainingRows) -> FloatArray:
    """Upweight rare steering magnitudes."""
    return upweight_rare_bins(np.digitize(np.abs(data.steering), _STEERING_MAGNITUDE_BINS), data.weights, 5.0)


def balance_commands(data: TrainingRows) -> FloatArray:
    """Give each command that occurs the same fraction of the samples (Codevilla et al. 2018)."""
    commands = data.signals.command[data.rows]
    return data.weights / np.maximum(np.bincount(commands, data.weights), 1e-9)[commands]


def balance_braking(data: TrainingRows) -> FloatArray:
    """Make half of the samples brake, and a tenth pull away, which keeps a model from stalling."""
    acceleration = data.signals.acceleration[data.rows]
    is_braking = acceleration < -BRAKING_THRESHOLD
    is_pulling_away = (acceleration > 0) & (data.signals.speed_mph[data.rows] < PULLING_AWAY_MPH)
    groups = np.select([is_braking, is_pulling_away], [0, 1], 2)
    group_factors = np.array([0.5, 0.1, 0.4]) / np.maximum(np.bincount(groups, data.weights, 3), 1e-9)
    return data.weights * group_factors[groups]


def balance_situations(data: TrainingRows) -> FloatArray:
    """Upweight rare combinations of target speed, command and lane change."""
    signals = data.signals
    speed_bins = np.digitize(signals.target_mps[data.rows], _SITUATION_SPEED_BINS_MPS)
    bins = (speed_bins * len(Command) + signals.command[data.rows]) * 2 + signals.is_changing_lane[data.rows]
    return upweight_rare_bins(bins, data.weights, 3.0)


def balance_grid(data: TrainingRows) -> FloatArray:
    """Upweight rare combinations of steering and target speed (Hawke et al. 2020)."""
    speed_bins = np.digitize(np.nan_to_num(data.signals.target_mps[data.rows]), _GRID_SPEED_BINS_MPS)
    bins = np.digitize(data.steering, _GRID_STEERING_BINS) * (len(_GRID_SPEED_BINS_MPS) + 1) + speed_bins
    return upweight_rare_bins(bins, data.weights, 5.0)


#: By the value of `--balance`. Each returns a relative probability for each row.
BALANCING_STRATEGIES: dict[str, Callable[[TrainingRows], FloatArray]] = {
    "steering": balance_steering,
    "command": balance_commands,
    "brake": balance_braking,
    "situation": balance_situations,
    "grid": balance_grid,
    "none": lambda data: data.weights,
}
