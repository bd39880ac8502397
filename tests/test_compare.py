"""Resumption and reporting in the comparisons of `benchmarks`. Training and evaluation have their own tests."""

import json
import re
import shutil
import threading

import compare
import dagger_comparison
import pytest
from harness import LAKE_MODEL, ProcessResult

from steerclone.evaluation import suites
from steerclone.evaluation.aggregate import aggregate_metrics
from steerclone.evaluation.config import EvalConfig
from steerclone.evaluation.sources import Baseline

JUNCTIONS = compare.COMPARISONS["junctions"]


@pytest.fixture(scope="module")
def scores():
    """The JSON of one successful episode and one failed episode."""
    spec = suites.SUITES["junctions"](0)[0]
    episodes = [suites.run_simulator_episode(policy, EvalConfig(), spec).metrics for policy in Baseline]
    return aggregate_metrics(episodes).to_json()


def test_comparison_resumes_and_discards_an_interrupted_run(tmp_path, monkeypatch, scores):
    started_scripts = []
    stop_event = threading.Event()

    def mock_time_script(script, *_, cwd, cpu_count, ray_address):
        started_scripts.append(script)
        shutil.copy(LAKE_MODEL, cwd / "model.h5")
        if len(started_scripts) == 3:  # during the second run's training
            stop_event.set()
        return ProcessResult(1.0, 0.0, json.dumps([scores]))

    monkeypatch.setattr(compare, "time_script", mock_time_script)
    runs = compare.create_runs(JUNCTIONS, tmp_path, [0, 1, 2])["Branched"]
    for run in runs:
        run.train_and_evaluate(stop_event)
    assert [bool(run.read_result()) for run in runs] == [True, False, False]

    for run in runs:
        run.train_and_evaluate(threading.Event())
    assert started_scripts.count("model.py") == 4
    assert runs[0]._replace(train_options="-n 9").read_result() is None
    assert runs[0]._replace(fingerprint="other code").read_result() is None
    results = {"Branched": [run.read_result() for run in runs]}
    table = compare.format_comparison(JUNCTIONS, results, {"Branched": [run.model_path for run in runs]})
    assert "| Branched | 50% (19% to 81%) | 50, 50, 50 |  |" in table

    started_scripts.clear()
    runs[0]._replace(evaluate_options="--routes 7").train_and_evaluate(threading.Event())
    assert started_scripts == ["evaluate.py"]


def test_each_row_is_paired_with_its_reference_by_route(scores):
    success, failure = scores["episodes"]
    results = {
        name: [{"seconds": 1.0, "scores": {"success_rate": 0.5, "episodes": episodes}}]
        for name, episodes in {
            "Branched": [success, failure] * 20,
            "No command": [success, failure] * 20,
            "Mixture": [failure, success] * 20,
        }.items()
    }
    table = compare.format_comparison(JUNCTIONS, results, dict.fromkeys(results, ()))
    assert "+0 (-7 to +7) on Branched" in table
    assert "+0 (-32 to +32) on No command" in table  # the same rate on other routes is far less certain


@pytest.mark.parametrize("name", compare.COMPARISONS)
def test_variants_name_only_references_and_demonstrations_that_exist(name):
    comparison = compare.COMPARISONS[name]
    assert {variant.reference for variant in comparison.variants.values()} <= {None, *comparison.variants}
    words = " ".join([comparison.common_options, *(variant.options for variant in comparison.variants.values())])
    option_values = {value for match in re.findall(r"--lessons((?: [a-z][a-z-]*)+)", words) for value in match.split()}
    assert option_values == set(comparison.demonstrations)


def make_dagger_rounds(successes, query_count):
    """Return the JSON of round 0 and round 1 of a `dagger.py` run, whose tests have the outcomes `successes`."""
    test = {"successes": successes, "success_rate": sum(successes) / len(successes), "damage_per_lap": 0.0}
    tests = {"traffic": test, "empty": test | {"successes": [True, False]}}
    return [
        {
            "queries": total_query_count,
            "reference_share": 0.5,
            "collected_damage": 1,
            "collected_laps": 4,
            "tests": tests,
        }
        for total_query_count in (100, 100 + query_count)
    ]


def test_dagger_methods_are_paired_by_lap():
    table = dagger_comparison.format_results(
        {
            "dagger": [make_dagger_rounds([True, False] * 10, 900)] * 2,
            "safe": [make_dagger_rounds([True, False] * 10, 300)] * 2,
            "clone": [make_dagger_rounds([False, True] * 10, 900)] * 2,
        }
    )
    assert "| SafeDAgger | 50% (35% to 65%) | 50, 50 | +0 (-7 to +7) | 2 of 4 | 0.00 | 300 | 4.0 | 0.25 |" in table
    assert "| Cloning | 50% (35% to 65%) | 50, 50 | +0 (-32 to +32) |" in table


@pytest.mark.parametrize("options", [("--seed", "5"), ("--method=safe",)])
def test_options_that_would_merge_dagger_runs_are_rejected(monkeypatch, capsys, tmp_path, options):
    monkeypatch.setattr("sys.argv", ["dagger_comparison.py", str(tmp_path), "--", *options])
    with pytest.raises(SystemExit):
        dagger_comparison.main()
    assert "this script sets it" in capsys.readouterr().err
