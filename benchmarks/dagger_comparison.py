"""Compare behavioral cloning, DAgger, DART and SafeDAgger.

python benchmarks/dagger_comparison.py [DIRECTORY] [--seeds 31 32 33] [-- OPTIONS of dagger.py]

`dagger.py` keeps each completed stage in DIRECTORY, so an interrupted comparison resumes. The table and the plots are
written there too.
"""

import argparse
import logging
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from harness import Row, format_difference, format_success_rate, format_table, select_worker_count, time_script

from steerclone.cli.console import run_command
from steerclone.cli.options import add_ray_option, parse_seed
from steerclone.core.arrays import FloatArray
from steerclone.evaluation.intervals import compute_paired_interval
from steerclone.reporting.plots import BLUE, ORANGE, RED
from steerclone.utils import files

logger = logging.getLogger(__name__)

type RunResult = list[Row]  #: by round
type Results = dict[str, list[RunResult]]  #: by method and seed

METHOD_LABELS = {"safe": "SafeDAgger", "dagger": "DAgger", "dart": "DART", "clone": "Cloning"}
METHOD_COLORS = {"safe": BLUE, "dagger": RED, "dart": ORANGE, "clone": "gray"}
#: By key of `dagger.py --json`
PLOT_TITLES = {
    "success_rate": "success rate without intervention",
    "laps": "fraction of a lap before leaving the road",
    "damage_per_lap": "collisions and departures per lap",
    "steering_error": "squared steering error",
    "reference_share": "fraction driven by the expert",
}
TABLE_HEADER = [
    "Method",
    "Success in traffic",
    "By seed",
    "Paired difference from DAgger, in points",
    "With no traffic",
    "Collisions and departures per lap",
    "Queries added",
    "Laps collected",
    "Collisions and departures per collected lap",
    "Expert in control, by round",
]
#: Options of dagger.py that this script sets, or that do not apply to all four methods
RESERVED_OPTIONS = {"--method", "--seed", "--out", "--json", "--mixing", "--replay"}
REFERENCE_METHOD = "dagger"
DEFAULT_SEEDS = [31, 32, 33]  # the settings were chosen on lower seeds, and on 100


def get_metric(runs: list[RunResult], key: str, test_name: str = "traffic") -> FloatArray:
    """Return a value of each round, or of its test `test_name`, with shape (seeds, rounds)."""
    return np.array([[(row | row["tests"][test_name])[key] for row in rounds] for rounds in runs], float)


def get_final_successes(runs: list[RunResult], test_name: str = "traffic") -> FloatArray:
    """Return the outcome of each test episode after the last round, for all seeds. Every method has the same ones."""
    return np.concatenate([rounds[-1]["tests"][test_name]["successes"] for rounds in runs], dtype=float)


def format_results(results: Results) -> str:
    rows = [TABLE_HEADER]
    for method, runs in results.items():
        successes = get_final_successes(runs)
        empty_successes = get_final_successes(runs, "empty")
        differences = successes - get_final_successes(results[REFERENCE_METHOD])
        interval = np.clip(compute_paired_interval(differences, min_padding=1), -1, 1).tolist()
        difference = format_difference(differences.mean(), interval)
        query_counts = get_metric(runs, "queries")
        expert_fractions = get_metric(runs, "reference_share")[:, 1:].mean(axis=0)
        collected_laps = get_metric(runs, "collected_laps")[:, 1:].sum()  # a collision ends an episode early
        rows.append(
            [
                METHOD_LABELS[method],
                format_success_rate(round(successes.sum()), len(successes)),
                ", ".join(f"{100 * rate:.0f}" for rate in get_metric(runs, "success_rate")[:, -1]),
                "" if method == REFERENCE_METHOD else difference,
                f"{empty_successes.sum():.0f} of {len(empty_successes)}",
                f"{get_metric(runs, 'damage_per_lap')[:, -1].mean():.2f}",
                f"{np.mean(query_counts[:, -1] - query_counts[:, 0]):,.0f}",
                f"{collected_laps / len(runs):.1f}",
                f"{get_metric(runs, 'collected_damage')[:, 1:].sum() / collected_laps:.2f}",
                ", ".join(f"{fraction:.1%}" for fraction in expert_fractions),
            ]
        )
    return format_table(rows)


def plot_learning_curves(results: Results) -> Figure:
    """Plot the mean over seeds, with the range shaded. A dashed line is the same test with no traffic."""
    figure = Figure(figsize=(9, 11), layout="constrained")
    grid = figure.subplots(len(PLOT_TITLES), 2, sharex="col", sharey="row")
    for axes_row, (key, title) in zip(grid, PLOT_TITLES.items(), strict=True):
        axes_row[0].set_title(title, loc="left", fontsize=10)
        for axes, x_key in zip(axes_row, ("round", "queries"), strict=True):
            for method, runs in results.items():
                x = get_metric(runs, x_key).mean(axis=0)
                y = get_metric(runs, key)
                color = METHOD_COLORS[method]
                axes.plot(x, y.mean(axis=0), "o-", color=color, label=METHOD_LABELS[method], markersize=4)
                axes.fill_between(x, y.min(axis=0), y.max(axis=0), color=color, alpha=0.1, linewidth=0)
                if key != "reference_share":
                    axes.plot(x, get_metric(runs, key, "empty").mean(axis=0), "--", color=color, linewidth=0.8)
            axes.spines[["top", "right"]].set_visible(False)
    grid[-1, 0].set(xlabel="round", xticks=get_metric(results["safe"], "round")[0])
    grid[-1, 1].set(xlabel="cumulative expert queries")
    grid[-1, 1].xaxis.set_major_formatter(EngFormatter(sep=""))
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    return figure


def run_methods(directory: Path, seeds: list[int], dagger_options: list[str], ray_address: str | None) -> Results:
    def run_method(method: str, seed: int) -> RunResult:
        arguments = ("--method", method, "--seed", seed, "--out", f"{method}-{seed}.h5", "--json", "-", *dagger_options)
        result = time_script("dagger.py", *arguments, cwd=directory, cpu_count=1, ray_address=ray_address)
        rounds = result.parse_json()["rounds"]
        logger.info(f"{METHOD_LABELS[method]}, seed {seed}: {rounds[-1]['success_rate']:.0%} in {result.seconds:.0f} s")
        return rounds

    pool = ThreadPoolExecutor(select_worker_count(ray_address))
    try:
        # The methods of one seed share round 0, and would wait for each other if they started together.
        futures = {(method, seed): pool.submit(run_method, method, seed) for method in METHOD_LABELS for seed in seeds}
        return {method: [futures[method, seed].result() for seed in seeds] for method in METHOD_LABELS}
    finally:
        pool.shutdown(cancel_futures=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Compare behavioral cloning, DAgger, DART and SafeDAgger.",
        epilog="Arguments after -- are passed to dagger.py.",
    )
    parser.add_argument(
        "directory",
        type=Path,
        nargs="?",
        default=Path("saved_models/compare-rounds"),
        help="The output directory (default: %(default)s).",
    )
    parser.add_argument(
        "--seeds",
        type=parse_seed,
        nargs="+",
        default=DEFAULT_SEEDS,
        metavar="N",
        help="Run each method with each seed.",
    )
    add_ray_option(parser)
    separator_index = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args = parser.parse_args(sys.argv[1:separator_index])
    dagger_options = sys.argv[separator_index + 1 :]
    for option in RESERVED_OPTIONS.intersection(argument.partition("=")[0] for argument in dagger_options):
        parser.error(f"{option} cannot follow --: this script sets it, or it does not apply to every method.")
    files.validate_output_file(args.directory / "table.md", ".md")
    args.directory.mkdir(parents=True, exist_ok=True)

    results = run_methods(args.directory, list(dict.fromkeys(args.seeds)), dagger_options, args.ray)
    files.write_json(args.directory / "results.json", results)
    table = format_results(results)
    files.write_text(args.directory / "table.md", table)
    with files.write_atomically(args.directory / "rounds.png") as partial_path:
        plot_learning_curves(results).savefig(partial_path, dpi=100)
    print(f"{table}\nThe table and plots are in {args.directory}.")


if __name__ == "__main__":
    run_command(main)
