"""A comparison of training runs: the settings that differ, the validation loss and the driving score."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from steerclone.model_io.checkpoint import read_metadata, wrap_model_errors
from steerclone.models.config import ModelConfig
from steerclone.training import config_file, run_status, runs
from steerclone.training.config import TrainConfig
from steerclone.utils.errors import UserError
from steerclone.utils.schema import read_stored_fields
from steerclone.utils.wildcards import expand_wildcards

logger = logging.getLogger(__name__)

#: The closed-loop scores of a run, as `EpisodeMetrics` names them
SCORE_NAMES = ("driving_score", "autonomy", "interventions", "km", "mean_offset_m")
#: Validation losses are comparable only between runs that agree on these
VALIDATION_SETTINGS = ("data", "lessons", "labels", "side_offset", "augment", "validation_fraction", "recurrent")
_DEFAULT_SETTINGS = {"data": None} | {field.name: field.default for field in fields(TrainConfig)}


@dataclass
class RunSummary:
    directory: Path
    state: str  #: "finished", "running" or "unfinished"
    settings: dict[str, Any]  #: `data`, and the fields of `TrainConfig`
    validation_loss: float | None = None  #: of the epoch that was kept
    evaluation_title: str | None = None
    scores: dict[str, float] = field(default_factory=dict)  #: by SCORE_NAMES


def read_runs(paths: Sequence[Path]) -> list[RunSummary]:
    """Return the training runs that `paths` are or directly contain. An unreadable one is skipped with a warning."""
    summaries = []
    for directory in dict.fromkeys(_iter_run_directories(paths)):
        try:
            summary = _read_run(directory)
        except UserError as error:
            logger.warning(f"Skipped: {error}")
            continue
        if summary:
            summaries.append(summary)
    if not summaries:
        raise UserError(
            f"there is no training run in {', '.join(map(str, paths))}. `python model.py` makes one. "
            "Runs of dagger.py are not listed: compare their --json files."
        )
    return summaries


def list_differing_settings(summaries: Sequence[RunSummary]) -> list[str]:
    first = summaries[0].settings
    return [name for name in first if any(summary.settings[name] != first[name] for summary in summaries)]


def tabulate_runs(summaries: Sequence[RunSummary]) -> list[dict[str, Any]]:
    """Return a flat row for each run. A value is None where the run has none."""
    setting_names = list_differing_settings(summaries)
    return [
        {
            "run": summary.directory.name,
            "state": summary.state,
            **{name: summary.settings[name] for name in setting_names},
            "validation_loss": summary.validation_loss,
            **{name: summary.scores.get(name) for name in SCORE_NAMES},
            "evaluation": summary.evaluation_title,
            "directory": str(summary.directory),
        }
        for summary in summaries
    ]


def _iter_run_directories(paths: Sequence[Path]) -> Iterator[Path]:
    for path in expand_wildcards(paths):
        if not path.is_dir():
            raise UserError(f"there is no directory {path}.")
        is_run = (path / run_status.FILE_NAME).is_file() or (path / "loss.csv").is_file()
        yield from [path] if is_run else sorted(filter(Path.is_dir, path.iterdir()))


def _read_run(directory: Path) -> RunSummary | None:
    status = run_status.read_status(directory)
    if status is None and not (directory / "loss.csv").is_file():  # a conversion, or a DAgger run
        return None
    summary = RunSummary(directory, "finished", dict(_DEFAULT_SETTINGS))
    if (directory / config_file.FILE_NAME).is_file():
        settings = config_file.read_config_file(directory / config_file.FILE_NAME)
        summary.settings |= {name: value for name, value in settings.items() if name in _DEFAULT_SETTINGS}
        summary.settings["data"] = [path.resolve().name for path in settings.get("data", ())] or None
    if (directory / runs.MODEL_NAME).is_file():
        _add_model_metadata(summary, directory / runs.MODEL_NAME)
    if status:
        summary.evaluation_title = status.evaluation_title
        summary.scores = status.scores or {}
        if not status.is_finished:
            summary.state = "running" if run_status.is_running(directory) else "unfinished"
    summary.settings = {name: _flatten_setting(value) for name, value in summary.settings.items()}
    return summary


def _add_model_metadata(summary: RunSummary, path: Path) -> None:
    """A run of release 0.1.0 has no config file, so all its settings come from here."""
    metadata = read_metadata(path)
    with wrap_model_errors(path):
        summary.settings |= read_stored_fields(TrainConfig, metadata["recipe"])
        summary.settings |= read_stored_fields(ModelConfig, metadata.get("method", {}))
        summary.settings["data"] = [recording["name"] for recording in metadata["data"]["recordings"]]
        summary.settings["pretrained"] = summary.settings["pretrained"] or metadata.get("started_from", {}).get("file")
        history = metadata["history"]
        _, _, summary.validation_loss = history["epochs"][history["kept_epoch"] - 1]
        if history["interrupted"]:
            summary.state = "unfinished"


def _flatten_setting(value: Any) -> Any:
    if isinstance(value, Path):
        return f"{value.parent.name}/{value.name}"
    if isinstance(value, list | tuple):
        return "+".join(map(str, value)) or None
    return value
