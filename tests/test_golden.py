"""What scripts and spreadsheets depend on, pinned through the command line: keys, headers, weights and episodes."""

import json
import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import requests
from helpers import ROOT, get_image_names, run_script

GOLDEN_PATH = Path(__file__).with_name("fixtures") / "golden.json"
LAKE_MODEL = ROOT / "saved_models/lake.h5"
EPISODE_METRICS = ("km", "seconds", "interventions", "mean_offset_m", "wobble", "mean_speed_mph", "driving_score")


def load_expected(name, actual):
    """Return the pinned value. With UPDATE_GOLDEN set, `actual` is pinned first."""
    golden = json.loads(GOLDEN_PATH.read_text())
    if os.environ.get("UPDATE_GOLDEN"):
        golden[name] = actual
        lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in sorted(golden.items())]
        GOLDEN_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    return golden[name]


def list_key_paths(value, prefix=""):
    if isinstance(value, list):
        return sorted({path for item in value for path in list_key_paths(item, prefix)})
    if not isinstance(value, dict):
        return []
    nested = (path for key, item in value.items() for path in list_key_paths(item, f"{prefix}{key}."))
    return sorted({*(prefix + key for key in value), *nested})


def assert_keys_unchanged(name, value):
    key_paths = list_key_paths(value)
    assert key_paths == load_expected(f"keys: {name}", key_paths)


def assert_header_unchanged(path):
    header = path.read_text().partition("\n")[0]
    assert header == load_expected(f"header: {path.name}", header)


def compute_weight_projections(path):
    """One number for each weight array, which changes with any of its elements."""
    projections = []
    with h5py.File(path) as file:
        for layer_name in file["model_weights"].attrs["layer_names"]:
            group = file["model_weights"][layer_name]
            for weights in (np.ravel(group[name]) for name in group.attrs["weight_names"]):
                direction = np.random.default_rng(0).normal(size=weights.size) / np.sqrt(weights.size)
                projections.append(round(float(weights @ direction), 5))
    return projections


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("replay", (LAKE_MODEL, "--replay", "ROAD", "--laps", 0.3)),
        ("town", ("expert", "--track", "town-1", "--laps", 0.1)),
        ("highway", ("expert", "--track", "highway-1", "--traffic", "light", "--laps", 0.1)),
        ("suite", ("straight", "--suite", "recovery", "--routes", 2)),
        ("robustness", ("straight", "--suite", "robustness", "--track", "mountain", "--laps", 0.02)),
    ],
)
def test_evaluation_keys_and_episodes(road, tmp_path, name, arguments):
    arguments = [road if argument == "ROAD" else argument for argument in arguments]
    (row,) = json.loads(run_script("evaluate.py", *arguments, "--json", "-", "--csv", "marks.csv", cwd=tmp_path).stdout)
    assert_keys_unchanged(f"evaluate {name}", row)
    assert_header_unchanged(tmp_path / "marks.csv")
    metrics = [round(row[key], 5) for key in EPISODE_METRICS]
    assert metrics == pytest.approx(load_expected(f"episode: {name}", metrics), rel=0.01, abs=1e-4)


def test_summary_keys(road, tmp_path):
    result = run_script(
        "preprocess.py", road, "--audit", "--json", "-", "--csv", "rows.csv", cwd=tmp_path, new_interpreter=True
    )
    assert_keys_unchanged("preprocess", json.loads(result.stdout))
    assert_header_unchanged(tmp_path / "rows.csv")


def test_sidecar_headers(tmp_path):
    run_script("simulate.py", "record", "--traffic", "light", "--laps", 0.01, "--out", "lap", cwd=tmp_path)
    run_script("drive.py", LAKE_MODEL, "frames", "--sim", "lake", "--laps", 0.01, cwd=tmp_path, new_interpreter=True)
    for name in ("lap/poses.csv", "lap/surroundings.csv", "lap/commands.csv", "frames.telemetry.csv"):
        assert_header_unchanged(tmp_path / name)


def test_status_keys(serve):
    assert_keys_unchanged("status", requests.get(f"http://127.0.0.1:{serve(LAKE_MODEL).port}/status.json").json())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("default", ""),
        ("heads", "--net town --command branched --pedals separate --mixture --cvae --speed-head --augment cil"),
        ("wayve", "--net wayve --sides"),
    ],
)
def test_seeded_weights_and_model_metadata(road, tmp_path, name, options):
    data = shutil.copytree(road, tmp_path / "road")
    if options:
        rows = [f"1,{get_image_names(row)[0]},{('follow', 'left', 'right')[row // 50 % 3]},none" for row in range(500)]
        (data / "commands.csv").write_text("\n".join(["format,center,command,light", *rows]))
    run_script("model.py", data, *options.split(), "--seed", 3, "-n", 1, "-s", 96, "-b", 32, cwd=tmp_path)

    projections = compute_weight_projections(tmp_path / "model.h5")
    assert projections == pytest.approx(load_expected(f"weights: {name}", projections), abs=5e-4)
    with h5py.File(tmp_path / "model.h5") as file:
        metadata = json.loads(file.attrs["steerclone"])
        assert_keys_unchanged("novelty", json.loads(file["steerclone_parts/novelty"].attrs["part"]))
    recipe = {key: value for key, value in metadata["recipe"].items() if key != "weights"}  # an optional key
    assert_keys_unchanged("model", metadata | {"recipe": recipe})
    settings = {key: metadata[key] for key in ("format", "frame_shape", "recipe", "method")}
    assert settings == load_expected(f"settings: {name}", settings)
    assert_header_unchanged(next(tmp_path.glob("saved_models/*/loss.csv")))
    assert_keys_unchanged("sources", json.loads(next(tmp_path.glob("saved_models/*/sources.json")).read_text()))
