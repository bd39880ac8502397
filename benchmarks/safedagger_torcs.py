"""The experiment of Zhang and Cho (2017) in its own simulator: cloning, DAgger and SafeDAgger at equal distance.

python benchmarks/safedagger_torcs.py [DIRECTORY] [--km KM] [--rounds N] [--samples N] [--tests N] [--test-km KM]

Each round's model drives the start of some test tracks, which gives the paper's four plots. SafeDAgger's last model,
and the first cloned one with as many labels, then drive whole laps of all. Every completed stage is kept in DIRECTORY,
so the same command resumes a run.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from dagger_comparison import METHOD_COLORS, METHOD_LABELS
from harness import format_table, resolve_path

from steerclone import run_dagger
from steerclone.algorithms.dagger.collector import CollectionJob, MixingConfig, run_collection_job
from steerclone.algorithms.dagger.results import EvaluationMetrics, RoundResult
from steerclone.algorithms.dagger.torcs_task import TorcsTask
from steerclone.cli.console import run_command
from steerclone.evaluation.intervals import compute_wilson_interval
from steerclone.utils import files, parallel
from steerclone.utils.schema import read_stored_fields, to_stored
from steerclone.worlds.torcs_tracks import TEST_TRACKS

METHODS = ("safe", "dagger", "clone")
#: By field of `EvaluationMetrics`
PLOT_TITLES = {
    "steering_error": "squared steering error",
    "damage_points_per_lap": "damage per lap",
    "mean_clean_laps": "laps before leaving the road",
}
LINE_STYLES = {"traffic": "o-", "empty": "o--"}


def plot_rounds(results: dict[str, list[RoundResult]]) -> Figure:
    figure = Figure(figsize=(9, 6.5), layout="constrained")
    *metric_axes, fraction_axes = figure.subplots(2, 2, sharex=True).flat
    for method, rounds in results.items():
        style: dict[str, Any] = {"color": METHOD_COLORS[method], "markersize": 4}
        for axes, field_name in zip(metric_axes, PLOT_TITLES, strict=True):
            for test_name, line_style in LINE_STYLES.items():
                axes.plot(
                    [getattr(result.evaluations[test_name], field_name) for result in rounds], line_style, **style
                )
        fractions = [result.collection.expert_fraction for result in rounds]
        fraction_axes.plot(fractions, "o-", label=METHOD_LABELS[method], **style)
    for axes, title in zip(figure.axes, [*PLOT_TITLES.values(), "fraction driven by the expert"], strict=True):
        axes.set_title(title, loc="left", fontsize=10)
        axes.set(xticks=range(len(rounds)), ylim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("round (solid: in traffic; dashed: with no traffic)", fontsize=10)
    figure.legend(loc="outside upper center", ncols=len(results), frameon=False)
    return figure


def evaluate_whole_laps(model_path: Path, test_name: str, seed: int) -> EvaluationMetrics:
    """The result is kept beside the model, whose path identifies the settings and the code."""
    result_path = model_path.with_name(f"laps-{test_name}.json")
    if not result_path.exists():
        task = TorcsTask("torcs", seed, len(TEST_TRACKS), test_distance_m=None)
        jobs = [
            CollectionJob(spec, model_path, MixingConfig(), task.speed_mph, (seed, 0, index))
            for index, spec in enumerate(task.list_test_specs()[test_name])
        ]
        episodes = list(parallel.map_in_parallel(run_collection_job, jobs, "Whole laps"))
        failed_tracks = [name for name, episode in zip(TEST_TRACKS, episodes, strict=True) if not episode.success]
        files.write_json(result_path, to_stored(EvaluationMetrics.from_episodes(episodes)) | {"failed": failed_tracks})
    return EvaluationMetrics(**read_stored_fields(EvaluationMetrics, json.loads(result_path.read_bytes())))


def format_lap_results(metrics: EvaluationMetrics) -> str:
    success_count = round(metrics.success_rate * metrics.episode_count)
    low, high = compute_wilson_interval(success_count, metrics.episode_count)
    return (
        f"{success_count} of {metrics.episode_count} ({low:.0%} to {high:.0%}); "
        f"{metrics.failures_per_lap:.2f} failures a lap; {metrics.mean_speed_mph:.0f} mph"
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Compare cloning, DAgger and SafeDAgger in TORCS.")
    default_directory = Path("saved_models/safedagger-torcs")
    parser.add_argument("directory", type=resolve_path, nargs="?", default=default_directory, help="For the output.")
    parser.add_argument("--km", type=float, default=10.0, help="The distance of each round.")
    parser.add_argument("--rounds", type=int, default=3, help="The number of rounds after the first cloning.")
    parser.add_argument("--samples", type=int, default=40_000, help="The training samples of each round.")
    parser.add_argument("--tests", type=int, default=5, help="The number of test tracks of the plots.")
    parser.add_argument("--test-km", type=float, default=1.0, help="The length of each episode of the plots.")
    parser.add_argument("--seed", type=int, default=0, help="The seed of the training and of the opponents.")
    return parser.parse_args()


def main() -> None:
    settings = vars(parse_arguments())
    directory = settings.pop("directory")
    results = {
        method: run_dagger(directory, method=method, track="torcs", callbacks=[print], **settings) for method in METHODS
    }
    rounds_by_method = {method: [result.to_json() for result in rounds] for method, rounds in results.items()}
    with files.write_atomically(directory / "results.json", backup=False) as partial_path:
        partial_path.write_text(json.dumps(rounds_by_method, indent=2))
    with files.write_atomically(directory / "rounds.png", backup=False) as partial_path:
        plot_rounds(results).savefig(partial_path, dpi=100)

    safe_result = results["safe"][-1]
    final_results = {
        "safe": safe_result,
        "clone": next(
            result for result in results["clone"] if result.total_query_count >= safe_result.total_query_count
        ),
    }
    rows = [["Method", "Round", "Queries added", "Whole laps with no traffic", "In traffic"]]
    for method, result in final_results.items():
        added_query_count = result.total_query_count - results[method][0].total_query_count
        laps = [evaluate_whole_laps(result.model_path, name, settings["seed"]) for name in ("empty", "traffic")]
        rows.append(
            [METHOD_LABELS[method], str(result.index), f"{added_query_count:,}", *map(format_lap_results, laps)]
        )
        with files.write_atomically(directory / "table.md", backup=False) as partial_path:
            partial_path.write_text(format_table(rows))
    print(f"{format_table(rows)}\nThe table and the plots are in {directory}.")


if __name__ == "__main__":
    run_command(main)
