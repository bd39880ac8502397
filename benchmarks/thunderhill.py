"""A full-size car on a race track: train on one drive at Thunderhill, and replay the other along its GPS path.

    python benchmarks/thunderhill.py DATASETS [--reverse] [--json FILE|-]

DATASETS is a clone of teamsoulless/thunderhill_data. The lines that its authors advise against are not used.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

from harness import Row, resolve_path, run_benchmark, time_script

from steerclone.cli.console import run_command

#: The ranges of lines of each drive
DRIVES = {
    "dataset_polysync_1464466368552019": [[500, 6400]],
    "dataset_polysync_1464552951979919": [[500, 2000], [3100, 4700]],
}
#: The options of model.py, by the name of the model
MODELS = {"default": (), "no viewpoint augmentation": ("--augment", "light")}


def compare_models(args: argparse.Namespace, work_directory: Path) -> Iterator[Row]:
    drives = []
    for name, lines in DRIVES.items():
        drives.append(work_directory / f"{name}.toml")
        drives[-1].write_text(f"log = {json.dumps(str(args.datasets / name / 'output.txt'))}\nlines = {lines}\n")
    train_path, test_path = reversed(drives) if args.reverse else drives

    (work_directory / "zero.py").write_text("def steer(observation):\n    return 0.0\n")
    for name, options in (MODELS | {"zero steering": None}).items():
        if options is not None:
            time_script("model.py", train_path, *options, "--seed", args.seed, cwd=work_directory)
        policy = "zero.py:steer" if options is None else "model.h5"
        result = time_script("evaluate.py", policy, "--replay", test_path, "--json", "-", cwd=work_directory)
        scores = result.parse_json()[0]
        yield {"model": name, "km": scores["km"], **scores["on_recorded_line"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("datasets", type=resolve_path, metavar="DATASETS", help="The directory of the two drives.")
    parser.add_argument("--reverse", action="store_true", help="Train on the second drive, and replay the first.")
    parser.add_argument("--seed", type=int, default=0, help="The seed of training.")
    run_benchmark(parser, compare_models)


if __name__ == "__main__":
    run_command(main)
