"""The three stages of a DAgger round. Each is stored when it completes, and is not repeated on resuming."""

import contextlib
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from steerclone.algorithms.dagger.collector import CollectionJob, CollectionResult, MixingConfig, run_collection_job
from steerclone.algorithms.dagger.config import DAggerConfig
from steerclone.algorithms.dagger.results import CollectionMetrics, EvaluationMetrics, format_evaluations
from steerclone.algorithms.dagger.store import RunStore
from steerclone.algorithms.dagger.tasks import CollectionSpec, Task
from steerclone.datasets.calibration.camera_file import format_camera_file
from steerclone.datasets.dataset import Dataset
from steerclone.datasets.frame_cache import FrameCache
from steerclone.datasets.layout import CAMERA_FILE_NAME, LOG_NAME
from steerclone.datasets.recording import Recording
from steerclone.datasets.writer import LogWriter
from steerclone.training.config import TrainConfig
from steerclone.training.resolution import estimate_sample_count, select_learning_rate
from steerclone.training.result import TrainResult
from steerclone.training.runs import MODEL_NAME
from steerclone.utils import files
from steerclone.utils.parallel import WorkerPool
from steerclone.utils.schema import read_stored_fields, to_stored

logger = logging.getLogger(__name__)

FIRST_ROUND_FACTOR = 2  # round 0 drives and trains this many times as much as a later round
LATER_LEARNING_RATE = 4e-3


@dataclass(frozen=True)
class DAggerTrainer:
    config: DAggerConfig
    task: Task
    store: RunStore
    workers: WorkerPool
    load_dataset: Callable[..., Dataset]  #: `preprocess.load_dataset`
    train_model: Callable[[Dataset, TrainConfig], TrainResult]  #: `model.train_model`

    def collect_data(self, round_index: int, mixing: MixingConfig) -> CollectionMetrics:
        """Drive with the previous round's model, and record the states that the expert labels."""

        def run_stage(directory: Path) -> dict[str, Any]:
            if round_index == 0 and self.task.initial_logs:
                return to_stored(CollectionMetrics())
            distance_m = 1000 * self.config.km * (1 if round_index else FIRST_ROUND_FACTOR)
            specs = self.task.sample_training_specs(round_index, distance_m)
            model_path = self.get_model_path(round_index - 1) if mixing.expert_probability < 1 else None
            episodes = []
            with contextlib.closing(LogWriter(directory, is_corrections=model_path is not None)) as log:
                for episode in self._run_episodes("collecting", round_index, specs, model_path, mixing, directory):
                    for record in episode.records:
                        log.add_record(record)
                    episodes.append(episode._replace(records=[]))
            geometry = self.task.geometry
            if not geometry.is_unity:  # for other commands that read these rows, such as `model.py --from`
                text = format_camera_file(geometry.camera, geometry.vehicle, has_nominal_speed=True)
                files.write_text(directory / CAMERA_FILE_NAME, text)
            metrics = CollectionMetrics.from_episodes(episodes)
            if not metrics.query_count:
                logger.info(
                    f"Round {round_index}: the safety alarm never started, so there are no new rows. Try a larger -s."
                )
            return to_stored(metrics)

        stored = self.store.run_stage(round_index, "recording", run_stage)
        return CollectionMetrics(**read_stored_fields(CollectionMetrics, stored))

    def train_policy(self, round_index: int) -> list[list[float]] | None:
        """Train on all the data so far, from the previous round's weights.

        Returns:
            The covariance of the model's validation errors of steering and acceleration, if they were measured.
        """

        def run_stage(directory: Path) -> dict[str, Any]:
            config = self._make_train_config(round_index)
            dataset = self._load_aggregated_dataset(round_index, config)
            if self.config.replay:  # the collected rows show only road that is trained on
                is_original = dataset.validation_rows < len(dataset.recordings[0].table)
                dataset = replace(dataset, validation_rows=dataset.validation_rows[is_original])
            sample_count = config.samples_per_epoch or math.ceil(estimate_sample_count(dataset) / FIRST_ROUND_FACTOR)
            if round_index == 0:
                sample_count *= FIRST_ROUND_FACTOR

            logger.info(f"Round {round_index}: training.")
            result = self.train_model(dataset, replace(config, samples_per_epoch=sample_count))
            result.save_checkpoint(directory / MODEL_NAME)
            errors = result.validation_errors
            return {} if errors is None else {"error_covariance": (errors.T @ errors / len(errors)).tolist()}

        return self.store.run_stage(round_index, "model", run_stage).get("error_covariance")

    def evaluate_policy(self, round_index: int) -> dict[str, EvaluationMetrics]:
        """Let the model drive alone. The expert only measures its steering error, and nothing is trained on that."""

        def run_stage(_: Path) -> dict[str, Any]:
            test_sets = self.task.list_test_specs()
            all_specs = [spec for specs in test_sets.values() for spec in specs]
            model_path = self.get_model_path(round_index)
            episodes = self._run_episodes("evaluating", round_index, all_specs, model_path, MixingConfig())
            evaluations = {
                name: EvaluationMetrics.from_episodes([next(episodes) for _ in specs])
                for name, specs in test_sets.items()
            }
            if self.config.replay:  # the model does not set its speed, which may also be only nominal
                evaluations = {name: replace(metrics, mean_speed_mph=None) for name, metrics in evaluations.items()}
            return format_evaluations(evaluations)

        stored_sets = self.store.run_stage(round_index, "test", run_stage)["tests"]
        return {
            name: EvaluationMetrics(**read_stored_fields(EvaluationMetrics, stored))
            for name, stored in stored_sets.items()
        }

    def list_logs(self, round_index: int) -> list[Path]:
        """Return the aggregated data: that of every round up to and including `round_index`."""
        logs = [self.store.get_round_directory(index) / "recording" / LOG_NAME for index in range(round_index + 1)]
        return [*self.task.initial_logs, *filter(Path.exists, logs)]  # a round with no query has no log

    def get_model_path(self, round_index: int) -> Path:
        return self.store.get_round_directory(round_index) / "model" / MODEL_NAME

    def _load_aggregated_dataset(self, round_index: int, config: TrainConfig) -> Dataset:
        logs = self.list_logs(round_index)
        if self.task.geometry.is_unity or round_index == 0:
            return self.load_dataset(logs, config.dataset_options, quiet=round_index > 0)
        # The collected frames were synthesized with the replay's calibration, so they need none of their own.
        original = self.load_dataset(logs[:1], config.dataset_options, quiet=True)
        collected = [Recording.from_log(log) for log in logs[1:]]
        for recording in collected:
            recording.calibration = replace(original.recordings[0].calibration, speed_mps=None)
        recordings = [*original.recordings, *collected]
        frames = FrameCache(recordings, original.frames.downscale, original.options.cache_bytes)
        return Dataset.from_recordings(recordings, frames, original.options)

    def _make_train_config(self, round_index: int) -> TrainConfig:
        config = self.config.train_config
        if round_index == 0:
            return config
        return replace(
            config,
            pretrained=self.get_model_path(round_index - 1),
            learning_rate=min(select_learning_rate(config), LATER_LEARNING_RATE),
            safety=self.config.method in ("safe", "dart"),
            seed=(config.seed + 1000 * round_index) % 2**32,
        )

    def _run_episodes(
        self,
        activity: str,
        round_index: int,
        specs: Sequence[CollectionSpec],
        model_path: Path | None,
        mixing: MixingConfig,
        directory: Path | None = None,
    ) -> Iterator[CollectionResult]:
        jobs = [
            CollectionJob(
                spec, model_path, mixing, self.task.speed_mph, (self.config.seed, round_index, index), directory
            )
            for index, spec in enumerate(specs)
        ]
        return self.workers.map_jobs(run_collection_job, jobs, f"Round {round_index}: {activity}")
