"""Real tubs: `model.py --target donkeycar` against Donkeycar's default recipe.

    python benchmarks/tubs.py TUB... [--json FILE|-]      # about 20 minutes for each 15,000 records

Both train on the first four fifths of each version 2 tub, as whole processes with empty caches. Both are scored on the
last fifth of every tub that is named, by the steering RMSE and in replay.
"""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path

from harness import Row, resolve_path, run_benchmark, time_script

import steerclone as sc
from steerclone.cli.console import run_command

TRAINING_FRACTION = 0.8


def split_tub(tub: Path, directory: Path) -> tuple[Path, Path]:
    """Write the training records and the test records as two tubs, which link to the original images."""
    catalogs = sorted(tub.glob("catalog_*.catalog"), key=lambda path: int(path.stem.removeprefix("catalog_")))
    lines = [line for path in catalogs for line in path.read_text().splitlines(keepends=True)]
    split_index = round(TRAINING_FRACTION * len(lines))
    for name, part in (("train", lines[:split_index]), ("test", lines[split_index:])):
        (directory / name).mkdir(parents=True)
        (directory / name / "images").symlink_to(tub / "images")
        (directory / name / "catalog_0.catalog").write_text("".join(part))
    return directory / "train", directory / "test"


def score_model(model_path: Path, test_tub: Path, recipe: str | None) -> Row:
    """Return the RMSE and the interventions on the recorded line."""
    options = ("--recipe", recipe) if recipe else ()
    open_loop = time_script(
        "evaluate.py", model_path, "--open-loop", test_tub, *options, "--json", "-", cwd=test_tub.parent
    )
    frame_shape = sc.load_recording(test_tub).frame_shape
    policy = sc.load_policy(model_path, recipe=recipe, frame_shape=frame_shape)
    metrics = sc.compute_metrics(sc.run_episode(policy, sc.make_replay_env(test_tub)))
    return {"rmse": open_loop.parse_json()[0]["rmse"], "interventions": metrics.interventions}


def compare_trainers(args: argparse.Namespace, work_directory: Path) -> Iterator[Row]:
    os.environ["XDG_CACHE_HOME"] = str(work_directory / "cache")
    splits = {tub: split_tub(tub, work_directory / str(index)) for index, tub in enumerate(args.tubs)}
    for tub, (train_tub, _) in splits.items():
        directory = train_tub.parent
        trainers = {
            "steerclone": (("model.py", "--target", "donkeycar"), directory / "car.tflite", None),
            "donkeycar": (("benchmarks/donkeycar_baseline.py",), directory / "linear.keras", "scale:255"),
        }
        for name in args.only or trainers:
            (script, *options), model_path, recipe = trainers[name]
            seconds = time_script(script, train_tub, *options, "--out", model_path, cwd=directory).seconds
            for other_tub, (_, test_tub) in splits.items():
                names = {"trainer": name, "train": str(tub), "test": str(other_tub), "seconds": seconds}
                yield names | score_model(model_path, test_tub, recipe)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tubs", type=resolve_path, nargs="+", metavar="TUB", help="Tubs of the same track and car.")
    parser.add_argument("--only", nargs="+", choices=("steerclone", "donkeycar"), help="Run only these trainers.")
    run_benchmark(parser, compare_trainers)


if __name__ == "__main__":
    run_command(main)
