"""Train on the model's own mistakes. Behavior cloning never shows a model the states that its errors lead to.

    python dagger.py --method dagger      # the model drives, and the expert labels every state (Ross et al. 2011)
    python dagger.py --method safe        # the expert drives and labels only where it must (Zhang and Cho 2017)
    python dagger.py --method dart        # the expert drives, with noise like the model's errors (Laskey et al. 2017)
    python dagger.py --method safe --track torcs      # in the SafeDAgger paper's own simulator
    python dagger.py --method safe --replay DATA      # the expert is the path in a recording

Each round collects labeled states, adds them to the data, trains, and evaluates the model on unseen roads.
"""

if __name__ == "__main__":  # before the slow imports, so that Ctrl-C during them gives no traceback
    from steerclone.cli.process import prepare_startup

    prepare_startup()

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from steerclone.algorithms.dagger.collector import MixingConfig
from steerclone.algorithms.dagger.config import DAggerConfig
from steerclone.algorithms.dagger.results import RoundResult
from steerclone.algorithms.dagger.store import RunStore
from steerclone.algorithms.dagger.trainer import DAggerTrainer
from steerclone.cli.console import run_command
from steerclone.cli.dagger_command import parse_dagger_arguments, save_results
from steerclone.scripts import augment, model, preprocess
from steerclone.training.runs import select_runs_directory
from steerclone.utils.parallel import WorkerPool, get_cpu_count

logger = logging.getLogger(__name__)

#: While SafeDAgger collects data, the expert takes control above this probability of an error.
SAFETY_THRESHOLD = 0.4


def select_mixing(config: DAggerConfig, round_index: int, error_covariance: list[list[float]] | None) -> MixingConfig:
    """Return how the model and the expert share control, which is what distinguishes the methods."""
    if round_index == 0 or config.method == "clone":
        return MixingConfig(expert_probability=1.0)
    if config.method == "dart":
        return MixingConfig(expert_probability=1.0, noise_covariance=error_covariance)
    if config.method == "safe":
        return MixingConfig(safety_threshold=SAFETY_THRESHOLD)
    return MixingConfig(expert_probability=(config.mixing or 0.0) ** round_index)


def run_dagger(
    runs_directory: Path | str,
    *,
    callbacks: Sequence[Callable[[RoundResult], object]] = (),
    ray_address: str | None = None,
    **settings: Any,
) -> list[RoundResult]:
    """Run every round, or resume a run that has the same settings and code.

    Args:
        runs_directory: The run is kept in a directory under this one.
        callbacks: Each is called with the result of every round.
        ray_address: A Ray cluster to drive the episodes on (default: this computer's cores).
        settings: The fields of `DAggerConfig`, such as `method="safe"` and `rounds=2`.

    Returns:
        The result of each round. The final model is at `results[-1].model_path`.
    """
    config = DAggerConfig(**settings)
    task = config.create_task(ray_address)
    scripts = [Path(path) for path in (__file__, model.__file__, augment.__file__, preprocess.__file__)]
    store = RunStore(Path(runs_directory), config.to_run_settings(task), config.variant_name, scripts)
    logger.info(f"The run is kept in {store.directory}. If it is interrupted, the same command resumes it.")

    results = []
    query_count = 0
    error_covariance = None
    with WorkerPool(get_cpu_count(), ray_address=ray_address) as workers:
        trainer = DAggerTrainer(config, task, store, workers, preprocess.load_dataset, model.train_model)
        for index in range(config.rounds + 1):
            with store.lock_round(index):
                collection = trainer.collect_data(index, select_mixing(config, index, error_covariance))
                error_covariance = trainer.train_policy(index)  # on the data of all rounds so far
                evaluations = trainer.evaluate_policy(index)
            query_count += collection.query_count
            model_path = trainer.get_model_path(index)
            results.append(
                RoundResult(index, query_count, collection, evaluations, model_path, trainer.list_logs(index))
            )
            for callback in callbacks:
                callback(results[-1])
    return results


def main() -> None:
    args, settings = parse_dagger_arguments()
    show_round: Callable[[RoundResult], None] = logger.info if args.json == "-" else print
    results = run_dagger(select_runs_directory(args.out), callbacks=[show_round], ray_address=args.ray, **settings)
    save_results(args, results)


if __name__ == "__main__":
    run_command(main)
