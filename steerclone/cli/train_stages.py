"""The stages of `model.py` that write files and print results."""

import contextlib
import logging
import shlex
import shutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from steerclone.cli.process import INTERRUPTED_STATUS
from steerclone.cli.train_options import TrainArguments
from steerclone.datasets.dataset import Dataset, DatasetOptions
from steerclone.model_io.graph import Json
from steerclone.training import config_file, runs
from steerclone.training.config import TrainConfig
from steerclone.training.conversion import convert_model
from steerclone.training.donkeycar_export import validate_donkeycar_config
from steerclone.training.export import ExportError
from steerclone.training.resolution import resolve_config
from steerclone.training.result import TrainResult
from steerclone.training.run_status import RunStatus, lock_run, read_status, write_status
from steerclone.training.run_table import SCORE_NAMES
from steerclone.training.run_target import read_run_target, write_run_target
from steerclone.training.selection import find_default_data, select_training_data
from steerclone.training.sources import copy_sources, write_sources
from steerclone.training.tensorboard import TensorBoardLog
from steerclone.training.trainer import AugmenterFactory
from steerclone.utils.errors import UserError

logger = logging.getLogger(__name__)


@dataclass
class Run:
    """A training run that this process holds."""

    directory: Path
    status: RunStatus
    config: TrainConfig  #: resolved
    dataset: Dataset
    output_path: Path
    tensorboard: TensorBoardLog
    target: str | None = None  #: the program that will load `output_path`
    export_error: ExportError | None = None  #: raised after the report, so that the run is still complete

    @property
    def checkpoint_path(self) -> Path:
        return self.directory / runs.CHECKPOINT_NAME


@contextlib.contextmanager
def open_run(args: TrainArguments, dataset: Dataset) -> Iterator[Run]:
    """Create a run directory with all that resuming needs, or reopen that of `--resume`."""
    config = resolve_config(args.config, dataset)
    target = args.target
    if not target and args.resumed_run and args.output_path.suffix.lower() == ".tflite":
        target = read_run_target(args.resumed_run)
    if target:
        validate_donkeycar_config(config.model_config)
    directory = args.resumed_run or runs.create_run_directory(runs.select_runs_directory(args.output_path), args.name)
    if args.name and not args.resumed_run and directory.name != args.name:
        logger.info(f"There is already a run {args.name!r}, so this one is {directory}. --resume continues a run.")
    try:
        with lock_run(directory), contextlib.ExitStack() as exit_stack:
            _remove_reports(directory)
            status = read_status(directory) or _initialize_run(directory, args, config, dataset)
            tensorboard = exit_stack.enter_context(contextlib.closing(TensorBoardLog(directory, config.schedule)))
            yield Run(directory, status, config, dataset, args.output_path, tensorboard, target)
    except Exception:
        has_weights = any((directory / name).exists() for name in (runs.CHECKPOINT_NAME, runs.MODEL_NAME))
        if not args.resumed_run and not has_weights:  # resuming it would only repeat the error
            shutil.rmtree(directory, ignore_errors=True)
        raise


def _remove_reports(directory: Path) -> None:
    """Those of an interrupted run would otherwise be kept as backups when it finishes. Its model is kept."""
    for name in ("loss.csv", "loss.png", "summary.txt", "report.html", runs.CALIBRATION_FIGURE_NAME):
        (directory / name).unlink(missing_ok=True)


def _initialize_run(directory: Path, args: TrainArguments, config: TrainConfig, dataset: Dataset) -> RunStatus:
    checkpoint = config.pretrained_checkpoint
    if checkpoint and checkpoint.preprocessing and not checkpoint.metadata:  # its recipe may have come from a file
        config = replace(config, recipe=checkpoint.preprocessing.text)
    if config.pretrained and args.output_path.exists() and args.output_path.samefile(config.pretrained):
        config = replace(config, pretrained=runs.keep_backup(args.output_path, directory))  # the run will replace it
    config_file.write_config_file(directory / config_file.FILE_NAME, config, args.data or find_default_data(config))
    write_sources(directory, dataset.recordings)
    if args.target:
        write_run_target(directory, args.target)
    status = RunStatus(datetime.now(UTC).isoformat(), str(args.output_path.absolute()), args.name)
    write_status(directory, status)
    return status


def save_run(run: Run, result: TrainResult) -> None:
    """Write the model and its losses to the run's directory, and copy or export the model to `--out`."""
    from steerclone.reporting.training_report import write_losses

    result.save_checkpoint(run.directory / runs.MODEL_NAME)
    write_losses(run.directory, result.history)
    if result.history.interrupted and run.output_path.exists():
        print(f"{run.output_path} is unchanged. The unfinished model is {run.directory / runs.MODEL_NAME}.")
        return
    try:
        runs.publish_model(run.directory, run.output_path, result.sample_frames, target=run.target)
    except ExportError as error:
        run.export_error = error
    else:
        print(f"Wrote {run.output_path}. The run is kept in {run.directory}.")


def _print_donkeycar_steps(output_path: Path, metadata: Json) -> None:
    height, width, _ = metadata["frame_shape"]
    print(
        f"Copy {output_path} to the car's models directory. Its myconfig.py needs IMAGE_W = {width}, "
        f"IMAGE_H = {height}, IMAGE_DEPTH = 3, and no TRANSFORMATIONS or POST_TRANSFORMATIONS. Then, on the car:\n"
        f"    python manage.py drive --model {shlex.quote(f'models/{output_path.name}')} --type tflite_linear"
    )
    vehicle = metadata.get("vehicle")
    if vehicle and vehicle["steering_gain_per_m"] < 0:
        logger.warning(
            "positive steering turns left in the training images, so the car must use the log's sign. On a car "
            "that turns right for positive steering, this model steers the wrong way."
        )


def _print_donkeycar_export_hint(run: Run) -> None:
    """Print the command that converts a model that was trained on a tub, if Donkeycar can drive that model."""
    try:
        validate_donkeycar_config(run.config.model_config)
    except UserError:
        return
    model_path = shlex.quote(str(run.directory / runs.MODEL_NAME))
    print(f"To drive it on a Donkeycar: python model.py --from {model_path} -n 0 --out car.tflite --target donkeycar")
    if run.config.model_config.pedals != "throttle":
        print("That file only steers. To learn the throttle too, train with --out car.tflite --target donkeycar.")


def finish_run(run: Run, result: TrainResult, create_augmenter: AugmenterFactory) -> None:
    """Evaluate on the validation set, write the report, and mark the run as finished. Exits if it was interrupted."""
    from steerclone.reporting.training_report import write_training_report

    history = result.history
    if history.interrupted:
        omission = ", with no safety alarm" if result.config.safety else ""
        print(f"Interrupted. Kept the best model so far, from epoch {history.best_epoch}{omission}.")
    summary = write_training_report(run.directory, Path(run.output_path.name), run.dataset, result, create_augmenter)
    print(summary.text)
    if summary.calibration_path:
        print(f"The calibration is drawn in {summary.calibration_path}.")
    print(f"The report is {run.directory / 'report.html'}.")
    if history.interrupted:
        logger.info(f"To finish the training: python model.py --resume {run.directory}")
        sys.exit(INTERRUPTED_STATUS)

    scores = {name: getattr(summary.metrics, name) for name in SCORE_NAMES} if summary.metrics else {}
    run.tensorboard.log_scores(scores)
    write_status(run.directory, replace(run.status, is_finished=True, evaluation_title=summary.title, scores=scores))
    run.checkpoint_path.unlink(missing_ok=True)
    if run.export_error:
        raise run.export_error
    if run.target:
        _print_donkeycar_steps(run.output_path, result.metadata)
    elif run.dataset.recordings[0].is_tub:
        _print_donkeycar_export_hint(run)


def run_conversion(args: TrainArguments, load_dataset: Callable[[list[Path], DatasetOptions], Dataset]) -> None:
    """Save the `--from` model with no training. Data is loaded only if it is named, or if `--novelty` needs it."""
    config = args.config
    assert config.pretrained is not None
    if args.target:
        validate_donkeycar_config(config.model_config)
    dataset = None
    if args.data or config.novelty:
        dataset = load_dataset(args.data or select_training_data([], config, args.ray_address), config.dataset_options)
    model = convert_model(config, dataset, args.output_path)
    run_directory = runs.create_run_directory(runs.select_runs_directory(args.output_path), args.name)
    model.save_checkpoint(run_directory / runs.MODEL_NAME)
    copy_sources(config.pretrained, run_directory)
    runs.publish_model(run_directory, args.output_path, model.sample_frames, target=args.target)
    print(f"Converted {config.pretrained} to {args.output_path}, with no training. The run is kept in {run_directory}.")
    if args.target:
        _print_donkeycar_steps(args.output_path, model.metadata)
