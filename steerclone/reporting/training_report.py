"""The summary, loss curve and report of a training run, with a short evaluation on roads outside the training set."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from steerclone.datasets.calibration.camera_file import format_camera_file
from steerclone.datasets.calibration.result import CalibrationSource
from steerclone.datasets.dataset import Dataset
from steerclone.datasets.layout import CAMERA_FILE_NAME
from steerclone.datasets.recording import Recording
from steerclone.datasets.rigs import find_largest_recording
from steerclone.evaluation.config import EvalConfig
from steerclone.evaluation.diagnostics import Diagnostics, EpisodeResult
from steerclone.evaluation.metrics import EpisodeMetrics, format_metrics
from steerclone.evaluation.replay import evaluate_replay
from steerclone.evaluation.results import EvalResult
from steerclone.model_io.checkpoint import read_checkpoint
from steerclone.model_io.summary import summarize_model
from steerclone.policies.neural import NeuralPolicy
from steerclone.reporting.calibration_figure import write_calibration_figure
from steerclone.reporting.plots import plot_loss_curve
from steerclone.reporting.report import write_report
from steerclone.reporting.writeup import write_writeup
from steerclone.training import runs
from steerclone.training.overfitting import MIN_VALIDATION_ROWS
from steerclone.training.progress import History
from steerclone.training.result import TrainResult
from steerclone.training.trainer import AugmenterFactory
from steerclone.utils import files
from steerclone.worlds.replay import find_replay_segments, truncate_route
from steerclone.worlds.scenario import Scenario, Track

logger = logging.getLogger(__name__)

MAX_REPLAY_M = 400.0  # keeps the evaluation to a few seconds
MAX_LOSS_RATIO = 0.9  # to the loss of predicting the mean


@dataclass(frozen=True)
class TrainingSummary:
    text: str  #: the contents of summary.txt
    title: str  #: of the closed-loop episode, or the reason why there was none
    metrics: EpisodeMetrics | None  #: of that episode
    calibration_path: Path | None  #: the figure; None for Unity's preset, or if the camera is unknown


def write_training_report(
    run_directory: Path,
    model_name: Path,
    dataset: Dataset,
    result: TrainResult,
    create_augmenter: AugmenterFactory,
) -> TrainingSummary:
    """Evaluate the model in `run_directory`, and write summary.txt, report.html and the write-up's figures there.

    Args:
        run_directory: It has the model, and the files of `write_losses`.
        model_name: What the report calls the model.
        dataset: What the model was trained on.
        result: From `train_model`.
        create_augmenter: The function of `augment.py`, with which the write-up's examples are made.
    """
    history = result.history
    checkpoint = read_checkpoint(run_directory / runs.MODEL_NAME)
    policy = NeuralPolicy(checkpoint, frame_shape=dataset.frames.frame_shape)
    eval_result = EvalResult(
        model_name,
        preprocessing=checkpoint.preprocessing.text if checkpoint.preprocessing else None,
        summary=summarize_model(checkpoint),
    )
    metrics = None
    if not any(mask.any() for mask in dataset.get_validation_masks()):
        title = "There is no validation set, so there is no score"
        outcome = f"{title}."
    elif not result.config.trains_steering:
        title = "The steering was not trained, so there is no score"
        outcome = f"{title}."
    elif not history.interrupted and (evaluation := _evaluate_closed_loop(policy, dataset)):
        title, episode = evaluation
        outcome = f"{title}: {format_metrics(episode.metrics)}"
        metrics = episode.metrics
        eval_result.metrics = metrics
        eval_result.diagnostics = [(title, episode.diagnostics)] if episode.diagnostics else []
    else:
        title, diagnostics = _evaluate_open_loop(policy, dataset, history)
        outcome = f"{title}."
        eval_result.diagnostics = [(title, diagnostics)]

    loss_lines = _describe_losses(dataset, history) if result.config.trains_steering else []
    summary = "\n".join([*loss_lines, outcome])
    calibration_path = None
    appendix = None
    try:
        calibration_path = write_calibration_files(run_directory, find_largest_recording(dataset.recordings))
        appendix = write_writeup(run_directory, checkpoint, dataset, result, create_augmenter)
    except Exception as error:  # it runs edited code with unusual arguments, and must not prevent the report
        logger.warning(f"The figures for the write-up are incomplete: {error!r:.200}")
    write_report(run_directory / "report.html", eval_result, title, appendix=appendix)
    files.write_text(run_directory / "summary.txt", summary + "\n")
    return TrainingSummary(summary, title, metrics, calibration_path)


def write_calibration_files(run_directory: Path, recording: Recording) -> Path | None:
    """Write the camera file and the figure of a calibration other than the preset, and return the figure's path."""
    calibration = recording.calibration
    if calibration.source == CalibrationSource.PRESET or not calibration.camera:
        return None
    camera_path = run_directory / CAMERA_FILE_NAME
    if not camera_path.exists():  # in a resumed run, the user may have edited it
        files.write_text(camera_path, format_camera_file(calibration.camera, calibration.vehicle))
    figure_path = run_directory / runs.CALIBRATION_FIGURE_NAME
    write_calibration_figure(figure_path, recording)
    return figure_path


def _describe_losses(dataset: Dataset, history: History) -> list[str]:
    loss = history.epochs[history.best_epoch - 1].validation_loss
    if loss is None:
        return []
    views = "augmented views" if any(rig.vehicle for rig in dataset.labels.rigs) else "recorded frames"
    lines = [
        f"Validation loss {loss:.5f} on {views}; "
        f"always predicting the mean of their labels has {history.baseline_error:.5f}.",
        f"In the log, steering is exactly zero in {np.mean(dataset.labels.logged == 0):.0%} of rows.",
    ]
    if loss > MAX_LOSS_RATIO * (history.baseline_error or 0) and len(dataset.validation_rows) >= MIN_VALIDATION_ROWS:
        lines.append("Warning: the model is no better than the mean. Train it for longer, or check the data.")
    return lines


def _evaluate_closed_loop(policy: NeuralPolicy, dataset: Dataset) -> tuple[str, EpisodeResult] | None:
    """Return the title and result of the episode that suits the model, or None if no environment does."""
    config = EvalConfig()
    has_commands = dataset.signals.command.any()
    if dataset.recordings[0].has_poses and (policy.config.desire or has_commands):
        from steerclone.evaluation.suites import SUITES, run_simulator_episode  # imports numba

        if not has_commands:
            suite = "lane-change"
        elif policy.config.pedals == "none":
            suite = "junctions"
        else:
            suite = "traffic"
        episode = run_simulator_episode(policy.checkpoint.path, config, SUITES[suite](0)[0], with_diagnostics=True)
        return f"One route of the {suite} suite", episode

    route = [
        segment
        for recording, mask in zip(dataset.recordings, dataset.get_validation_masks(), strict=True)
        if mask.any()
        for segment in find_replay_segments(recording, mask)
    ]
    if route:
        episode = evaluate_replay(policy, truncate_route(route, MAX_REPLAY_M), config, with_diagnostics=True)
        return "Replay of the validation set", episode

    if dataset.labels.displaced.all():
        from steerclone.evaluation.suites import EpisodeSpec, run_simulator_episode

        spec = EpisodeSpec(Scenario(Track.from_name("mountain")), laps=0.5)
        episode = run_simulator_episode(policy.checkpoint.path, config, spec, with_diagnostics=True)
        return "Half a lap of the built-in mountain, which it was not trained on", episode
    return None


def _evaluate_open_loop(policy: NeuralPolicy, dataset: Dataset, history: History) -> tuple[str, Diagnostics]:
    """Return a title and the diagnostics on the validation rows of the first recording that has any."""
    pairs = zip(dataset.recordings, dataset.get_validation_masks(), strict=True)
    recording, mask = next((recording, mask) for recording, mask in pairs if mask.any())
    diagnostics = Diagnostics()
    diagnostics.add_open_loop_result(policy, recording, np.flatnonzero(mask))
    reason = "training was interrupted" if history.interrupted else "it is too short"
    return f"The validation set was not replayed, because {recording.no_trajectory_reason or reason}", diagnostics


def write_losses(run_directory: Path, history: History) -> None:
    """Write loss.csv and loss.png into `run_directory`."""
    rows = [
        (number, epoch.steps, epoch.training_loss, epoch.validation_loss)
        for number, epoch in enumerate(history.epochs, 1)
    ]
    files.write_csv(run_directory / "loss.csv", ("epoch", "steps", "training_loss", "validation_loss"), rows)
    with files.write_atomically(run_directory / "loss.png") as partial_path:
        plot_loss_curve(history.to_metadata()).savefig(partial_path)
