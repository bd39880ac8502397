"""Test whether this project's own measures rank models as TORCS does.

python benchmarks/metric_validity.py DIRECTORY [--json FILE|-]

Nine models of varying quality are trained in the built-in simulator, and three shipped ones are added. TORCS's
development tracks give the reference ranking. Models and scores are kept in DIRECTORY, so an interrupted run resumes.
"""

import argparse
import functools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from scipy.stats import rankdata, spearmanr

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from harness import MODELS_DIRECTORY, Row, resolve_path, run_benchmark

import steerclone as sc
from steerclone.backend import configure_backend
from steerclone.cli.console import run_command
from steerclone.evaluation.config import EvalConfig
from steerclone.evaluation.metrics import EpisodeMetrics
from steerclone.evaluation.replay import evaluate_replay
from steerclone.evaluation.suites import SUITES, EpisodeSpec, run_simulator_episode
from steerclone.model_io.checkpoint import read_checkpoint
from steerclone.utils import files, parallel
from steerclone.utils.fingerprints import compute_fingerprint, find_dependencies
from steerclone.worlds.replay import build_route
from steerclone.worlds.scenario import Scenario
from steerclone.worlds.torcs_tracks import DEVELOPMENT_TRACKS

SPEED_MPH = 30.0
#: The sample count and the augmentation of each model
TRAIN_SETTINGS = [
    *((sample_count, "full") for sample_count in (1000, 2000, 4000, 8000, 20_000, 60_000)),
    *((sample_count, "none") for sample_count in (4000, 20_000, 60_000)),
]
SHIPPED_MODELS = ("lake.h5", "jungle.h5", "simulator.h5")
REPLAYED_TRACK = "g-track-1"
TORCS_TRACKS = [name for name in DEVELOPMENT_TRACKS if name != REPLAYED_TRACK]
TORCS_DISTANCE_M = 400.0
#: Their correlation, r, measures the reference's noise. No metric can expect more than sqrt(2r / (1 + r)).
TORCS_HALVES = {"TORCS, even tracks": slice(0, None, 2), "TORCS, odd tracks": slice(1, None, 2)}
CLOSED_LOOP_METRICS = ("--suite circuits", "--suite race", "replay of TORCS")
COMBINED_METRIC = "mean rank in both suites and replay"
SUITE_ROUTE_COUNT = 6
SUITE_DISTANCE_M = 350.0
REPLAYED_LAPS = 0.5


def train_models(directory: Path) -> list[Path]:
    paths = [directory / f"{augment}-{sample_count}.h5" for sample_count, augment in TRAIN_SETTINGS]
    base_config = functools.partial(sc.TrainConfig, lessons=("circuits",), epochs=1, novelty=False)
    load_dataset = functools.cache(lambda: sc.load_dataset([], base_config()))
    for seed, (path, (sample_count, augment)) in enumerate(zip(paths, TRAIN_SETTINGS, strict=True)):
        if not path.exists():
            config = base_config(samples_per_epoch=sample_count, augment=augment, seed=seed)
            sc.train_model(load_dataset(), config).save_checkpoint(path)
    return [*paths, *(MODELS_DIRECTORY / name for name in SHIPPED_MODELS)]


def compute_penalty(episodes: list[EpisodeMetrics]) -> float:
    """Return the failures per kilometer, with ties broken by the mean offset."""
    failure_count = sum(
        episode.interventions + episode.collisions + (episode.termination_reason != "finished") for episode in episodes
    )
    mean_offset_m = sum(episode.mean_offset_m for episode in episodes) / len(episodes)
    return failure_count / sum(episode.km for episode in episodes) + mean_offset_m / 100


def score_model(directory: Path, model_path: Path) -> dict[str, float]:
    """Return each metric's score, which is better when lower."""
    fingerprint = compute_fingerprint([model_path, *find_dependencies(Path(__file__))])
    scores_path = directory / f"{model_path.stem}-{fingerprint}.json"
    if not scores_path.exists():
        config = EvalConfig(speed_mph=SPEED_MPH)
        specs_by_metric = {
            "TORCS": [
                EpisodeSpec(Scenario.from_names(f"torcs:{name}"), distance_m=TORCS_DISTANCE_M) for name in TORCS_TRACKS
            ],
            **{
                f"--suite {name}": [
                    EpisodeSpec(spec.scenario, distance_m=SUITE_DISTANCE_M)
                    for spec in SUITES[name](0)[:SUITE_ROUTE_COUNT]
                ]
                for name in ("circuits", "race")
            },
        }
        episodes = {
            metric: [run_simulator_episode(model_path, config, spec).metrics for spec in specs]
            for metric, specs in specs_by_metric.items()
        }
        episodes |= {name: episodes["TORCS"][half] for name, half in TORCS_HALVES.items()}
        scores = {metric: compute_penalty(episodes[metric]) for metric in episodes}
        policy = sc.load_policy(model_path, speed_mph=SPEED_MPH)
        route = build_route(sc.load_recording(directory / "recording"))
        scores["replay of TORCS"] = compute_penalty([evaluate_replay(policy, route, config).metrics])
        scores["validation loss"] = read_checkpoint(model_path).metadata["history"]["epochs"][-1][2]
        files.write_json(scores_path, scores)
    return dict(json.loads(scores_path.read_bytes()))


def measure_rank_correlations(directory: Path) -> Iterator[Row]:
    directory.mkdir(parents=True, exist_ok=True)
    if not (directory / "recording").exists():
        with files.create_directory_atomically(directory / "recording") as partial_directory:
            sc.record_demonstrations(
                partial_directory, f"torcs:{REPLAYED_TRACK}", laps=REPLAYED_LAPS, speed_mph=SPEED_MPH
            )
    model_paths = train_models(directory)
    results = list(parallel.map_in_parallel(functools.partial(score_model, directory), model_paths, "Scoring"))
    for model_path, scores in zip(model_paths, results, strict=True):
        yield {"model": model_path.stem, **scores}

    scores_by_metric: dict[str, Any] = {metric: [scores[metric] for scores in results] for metric in results[0]}
    # The suites show only the built-in renderer, and replay only one track, so their errors may cancel.
    scores_by_metric[COMBINED_METRIC] = sum(rankdata(scores_by_metric[metric]) for metric in CLOSED_LOOP_METRICS)
    trained_count = len(TRAIN_SETTINGS)
    comparisons = [(metric, "TORCS") for metric in (*CLOSED_LOOP_METRICS, COMBINED_METRIC, "validation loss")]
    even_tracks, odd_tracks = TORCS_HALVES
    for metric, reference in (*comparisons, (even_tracks, odd_tracks)):
        values = scores_by_metric[metric]
        reference_values = scores_by_metric[reference]
        yield {
            "metric": metric,
            "reference": reference,
            "rank_correlation": spearmanr(values, reference_values)[0],
            "of_models_with_the_same_data": spearmanr(values[:trained_count], reference_values[:trained_count])[0],
        }


def main() -> None:
    configure_backend()
    parser = argparse.ArgumentParser(description="Compare this project's rankings of models with that of TORCS.")
    parser.add_argument("directory", type=resolve_path, help="The directory that keeps the models and their scores.")
    run_benchmark(parser, lambda args, _: measure_rank_correlations(args.directory))


if __name__ == "__main__":
    run_command(main)
