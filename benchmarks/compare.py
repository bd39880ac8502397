"""Compare the published methods, each on the same reduced training budget.

python benchmarks/compare.py junctions|braking|wayve [DIRECTORY] [--seeds 0 1 2]

A run is `model.py` or `dagger.py`, followed by `evaluate.py`, and each core executes one run at a time.
Completed runs are kept in DIRECTORY, so an interrupted comparison resumes. The table and the plots are written there.
"""

import argparse
import json
import logging
import os
import shlex
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import figures
from comparisons import COMPARISONS, Comparison
from harness import (
    MODELS_DIRECTORY,
    ROOT,
    Row,
    format_difference,
    format_success_rate,
    format_table,
    select_worker_count,
    time_script,
)

from steerclone import UserError, load_policy
from steerclone.cli.console import handle_stop_signals, run_command
from steerclone.cli.options import add_ray_option, parse_seed
from steerclone.evaluation.aggregate import AggregateMetrics, aggregate_metrics
from steerclone.evaluation.comparison import compute_difference
from steerclone.evaluation.metrics import EpisodeMetrics
from steerclone.utils import files
from steerclone.utils.fingerprints import compute_package_fingerprint
from steerclone.worlds.demonstrations import get_demonstrations

logger = logging.getLogger(__name__)

#: The files outside the package that a result depends on
INPUT_PATHS = (
    *(ROOT / f"{name}.py" for name in ("model", "preprocess", "augment", "dagger", "evaluate")),
    *(MODELS_DIRECTORY / f"{name}.h5" for name in ("town", "perception")),
)

COLUMNS: dict[str, Callable[[AggregateMetrics], object]] = {
    "Wrong turns": lambda metrics: metrics.wrong_turns,
    "Road departures": lambda metrics: metrics.interventions - metrics.wrong_turns,
    "Collisions": lambda metrics: metrics.collisions,
    "Red lights run": lambda metrics: f"{metrics.red_lights} of {metrics.passed_light_count}",
    "Stalls": lambda metrics: metrics.stalls + metrics.time_outs,
}


class Run(NamedTuple):
    """The training and evaluation of one variant with one seed."""

    directory: Path
    train_options: str  #: of `train_script`
    evaluate_options: str  #: of evaluate.py
    train_script: str
    fingerprint: str  #: of the code and the initial weights, so that no table mixes results from two versions

    @property
    def model_path(self) -> Path:
        return self.directory / "model.h5"

    def read_result(self) -> Row | None:
        """Return the stored result, or None unless the run was completed with the same options and code."""
        return self._read_stage("result.json", [self.train_options, self.evaluate_options])

    def train_model(self, stop_event: threading.Event, ray_address: str | None = None) -> float | None:
        """Write `model_path` unless it is up to date. Returns the training time in seconds, or None if it stopped."""
        if stage := self._read_stage("training.json", [self.train_options]):
            return stage["seconds"]
        self.directory.mkdir(parents=True, exist_ok=True)
        for name in ("training.json", "result.json"):
            (self.directory / name).unlink(missing_ok=True)
        options = shlex.split(self.train_options)
        training = time_script(self.train_script, *options, cwd=self.directory, cpu_count=1, ray_address=ray_address)
        if stop_event.is_set():  # after Ctrl-C, the saved model has had only part of the budget
            return None
        self._write_stage("training.json", [self.train_options], seconds=training.seconds)
        return training.seconds

    def train_and_evaluate(self, stop_event: threading.Event, ray_address: str | None = None) -> None:
        """Store the result, unless it is up to date or `stop_event` is set before training ends."""
        if stop_event.is_set() or self.read_result():
            return
        training_s = self.train_model(stop_event, ray_address)
        if training_s is None:
            return

        speed_mph = load_policy(self.model_path).speed_controller.target_mph  # 20 mph is too fast for a junction
        options = [*shlex.split(self.evaluate_options), "--speed", speed_mph, "--json", "-"]
        evaluation = time_script(
            "evaluate.py", self.model_path.name, *options, cwd=self.directory, cpu_count=1, ray_address=ray_address
        )
        (scores,) = evaluation.parse_json()
        total_s = training_s + evaluation.seconds
        self._write_stage("result.json", [self.train_options, self.evaluate_options], seconds=total_s, scores=scores)
        logger.info(
            f"{self.directory.parent.name}, {self.directory.name}: {scores['success_rate']:.0%} in {total_s:.0f} s"
        )

    def _read_stage(self, file_name: str, expected_options: list[str]) -> Row | None:
        path = self.directory / file_name
        if not path.exists():
            return None
        stage = json.loads(path.read_text(encoding="utf-8"))
        is_current = stage.get("options") == expected_options and stage.get("fingerprint") == self.fingerprint
        return stage if is_current else None

    def _write_stage(self, file_name: str, options: list[str], **values: object) -> None:
        files.write_json(self.directory / file_name, {"options": options, "fingerprint": self.fingerprint, **values})


def create_runs(comparison: Comparison, output_directory: Path, seeds: list[int]) -> dict[str, list[Run]]:
    """Return a run for each seed, by variant name."""
    fingerprint = compute_package_fingerprint(INPUT_PATHS)
    runs = {}
    for name, variant in comparison.variants.items():
        options = variant.options if variant.uses_dagger else f"{comparison.common_options} {variant.options}"
        runs[name] = [
            Run(
                output_directory / "-".join(name.lower().replace(",", "").split()) / f"seed-{seed}",
                f"{options} --seed {seed}",
                f"--suite {comparison.suite} --routes {comparison.route_count} --seed {seed}",
                "dagger.py" if variant.uses_dagger else "model.py",
                fingerprint,
            )
            for seed in seeds
        ]
    return runs


def execute_runs(runs: list[Run], ray_address: str | None) -> None:
    """Execute `runs` in parallel, as far as cores and memory allow. Raises UserError after Ctrl-C."""
    with handle_stop_signals() as stop_event, ThreadPoolExecutor(select_worker_count(ray_address)) as pool:
        futures = [pool.submit(run.train_and_evaluate, stop_event, ray_address) for run in runs]
    if stop_event.is_set():
        raise UserError("interrupted. Run the same command to resume.")
    for future in futures:
        future.result()


def aggregate_seed_results(seed_results: list[Row]) -> AggregateMetrics:
    episodes = [episode for result in seed_results for episode in result["scores"]["episodes"]]
    return aggregate_metrics(list(map(EpisodeMetrics.from_json, episodes)))


def format_paired_difference(metrics: AggregateMetrics, reference: AggregateMetrics, reference_name: str) -> str:
    difference = compute_difference(metrics, reference, "success_rate")
    return f"{format_difference(difference.value, difference.interval or [-1, 1])} on {reference_name}"


def format_comparison(comparison: Comparison, results: dict[str, list[Row]], model_paths: figures.ModelPaths) -> str:
    """Return a Markdown table. Its intervals are 95%, over the pooled routes of all seeds."""
    metrics_by_name = {name: aggregate_seed_results(seed_results) for name, seed_results in results.items()}
    rows = [["Method", "Success", "By seed", "Paired difference, in points", *comparison.columns, *comparison.probes]]
    for name, metrics in metrics_by_name.items():
        reference_name = comparison.variants[name].reference or next(iter(comparison.variants))
        difference = ""
        if reference_name != name and reference_name in metrics_by_name:
            difference = format_paired_difference(metrics, metrics_by_name[reference_name], reference_name)
        rows.append(
            [
                name,
                format_success_rate(sum(episode.success for episode in metrics.episodes), len(metrics.episodes)),
                ", ".join(f"{100 * result['scores']['success_rate']:.0f}" for result in results[name]),
                difference,
                *(str(COLUMNS[title](metrics)) for title in comparison.columns),
                *(probe(model_paths[name]) for probe in comparison.probes.values()),
            ]
        )
    median_s = np.median([result["seconds"] for seed_results in results.values() for result in seed_results])
    caption = (
        f"Every run had the same reduced budget: `{comparison.common_options}`, then {comparison.route_count} routes "
        f"of `--suite {comparison.suite}`. The median run took {median_s:.0f} s."
    )
    for name, variant in comparison.variants.items():
        if variant.uses_dagger and name in results:
            caption += f" {name} was trained by `dagger.py {variant.options}` instead."
    return f"{format_table(rows)}\n{caption.replace(f'{ROOT}{os.sep}', '')}\n"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train and evaluate the published methods on the same budget.")
    parser.add_argument("name", choices=COMPARISONS, help="The comparison to run.")
    parser.add_argument(
        "directory", type=Path, nargs="?", help="The output directory (default: saved_models/compare-NAME)."
    )
    parser.add_argument(
        "--seeds", type=parse_seed, nargs="+", default=[0, 1, 2], metavar="N", help="Run each method with each seed."
    )
    parser.add_argument(
        "--only", nargs="+", metavar="METHOD", help="Run only these methods, named as in comparisons.py."
    )
    add_ray_option(parser)
    args = parser.parse_args()
    variants = COMPARISONS[args.name].variants
    if unknown_names := set(args.only or ()) - variants.keys():
        parser.error(f"there is no method {min(unknown_names)!r}. Choose from: {'; '.join(variants)}")
    return args


def main() -> None:
    args = parse_arguments()
    comparison = COMPARISONS[args.name]
    output_directory = args.directory or Path("saved_models") / f"compare-{args.name}"
    files.validate_output_file(output_directory / "table.md", ".md")
    runs = create_runs(comparison, output_directory, list(dict.fromkeys(args.seeds)))
    runs = {name: runs[name] for name in args.only or runs}

    runs_by_seed = zip(*runs.values(), strict=True)
    pending_runs = [run for seed_runs in runs_by_seed for run in seed_runs if not run.read_result()]
    if pending_runs:
        for name in comparison.demonstrations:  # fill the cache once, rather than in every run concurrently
            get_demonstrations(name, args.ray)
    execute_runs(pending_runs, args.ray)

    results = {name: [run.read_result() or {} for run in variant_runs] for name, variant_runs in runs.items()}
    model_paths = {name: [run.model_path for run in variant_runs] for name, variant_runs in runs.items()}
    table = format_comparison(comparison, results, model_paths)
    files.write_text(output_directory / "table.md", table)
    plots = {"success": figures.plot_success_rates(results)}
    if comparison.plot_models:
        plots[args.name] = comparison.plot_models(model_paths)
    for name, figure in plots.items():
        with files.write_atomically(output_directory / f"{name}.png") as partial_path:
            figure.savefig(partial_path, dpi=110)
    print(f"{table}\nThe table and plots are in {output_directory}.")


if __name__ == "__main__":
    run_command(main)
