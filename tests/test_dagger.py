"""DAgger, SafeDAgger and DART: which policy is in control, which queries are counted and stored, and resuming."""

import json
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from helpers import ROOT, build_command, run_expecting_error, run_script, wait_until, write_recording
from steerclone.scripts.dagger import run_dagger, select_mixing
from test_drive import LegacyClient

from steerclone.algorithms.dagger.circuit_task import CircuitTask
from steerclone.algorithms.dagger.collector import CollectionJob, CollectionResult, MixingConfig, run_collection_job
from steerclone.algorithms.dagger.config import DAggerConfig
from steerclone.algorithms.dagger.results import CollectionMetrics, EvaluationMetrics, RoundResult
from steerclone.algorithms.dagger.store import RunStore
from steerclone.core.geometry import compute_pursuit_steering
from steerclone.datasets.recording import Recording
from steerclone.evaluation.suites import SUITES
from steerclone.model_io.attachments import Attachment
from steerclone.model_io.checkpoint import read_checkpoint, write_checkpoint
from steerclone.model_io.graph import LayerSpec, ModelGraph
from steerclone.model_io.keras_bridge import to_keras
from steerclone.policies import loading
from steerclone.policies.monitors import ALARM_HOLD_S, ThresholdMonitor
from steerclone.scripts import model  # noqa: F401 (registers the default backbone)
from steerclone.training.resolution import select_learning_rate
from steerclone.utils.errors import UserError

SIMULATOR_MODEL = ROOT / "saved_models/simulator.h5"
TOWN_MODEL = ROOT / "saved_models/town.h5"
MONITOR_SETTINGS = {"threshold": 0.0, "smoothing_s": 0.1}


def load_with_constant_classifier(path, logit):
    """Return the checkpoint at `path`, with a safety classifier whose output is always `logit`."""
    checkpoint = read_checkpoint(path)
    steering_name = checkpoint.graph.outputs[0]
    weights = [np.zeros((1, 1)), np.array([logit])]
    layer = LayerSpec("logit", "Dense", {"units": 1}, (steering_name,), weights)
    graph = ModelGraph({steering_name: (1,)}, [layer], ["logit"])
    return replace(checkpoint, attachments={"safety": Attachment(graph, MONITOR_SETTINGS)})


def collect_episode(mixing, output_directory, model_path=SIMULATOR_MODEL):
    """Run one training episode of 30 m on a gentle circuit."""
    (output_directory / "IMG").mkdir(exist_ok=True)
    (spec,) = CircuitTask("gentle", seed=0, test_count=1).sample_training_specs(round_index=1, distance_m=30.0)
    job = CollectionJob(spec, model_path, mixing, speed_mph=20.0, seed=(0, 1, 0), directory=output_directory)
    return run_collection_job(job)


def test_dagger_queries_every_state_while_the_model_is_in_control(tmp_path):
    result = collect_episode(MixingConfig(), tmp_path)
    assert result.decision_count == result.query_count == len(result.records) > 0
    assert result.expert_decision_count == 0


def test_expert_probability_sets_the_fraction_of_expert_decisions(tmp_path):
    result = collect_episode(MixingConfig(expert_probability=0.5), tmp_path)
    assert 0.3 < result.expert_decision_count / result.decision_count < 0.7


@pytest.mark.parametrize(("logit", "expert_fraction"), [(-5.0, 0), (5.0, 1)])
def test_safedagger_queries_and_stores_only_while_the_expert_is_in_control(
    tmp_path, monkeypatch, logit, expert_fraction
):
    monkeypatch.setattr(loading, "read_model_file", lambda path, recipe: load_with_constant_classifier(path, logit))
    result = collect_episode(MixingConfig(safety_threshold=0.5), tmp_path)
    expected_count = expert_fraction * result.decision_count
    assert result.query_count == result.expert_decision_count == len(result.records) == expected_count


def test_dart_noise_displaces_the_car_but_is_not_in_the_labels(tmp_path):
    noiseless_mixing = MixingConfig(expert_probability=1.0)
    noisy_mixing = MixingConfig(expert_probability=1.0, noise_covariance=[[0.02, 0], [0, 0]])
    noiseless_records = collect_episode(noiseless_mixing, tmp_path, model_path=None).records
    noisy_records = collect_episode(noisy_mixing, tmp_path, model_path=None).records

    noiseless_offset_m = max(abs(record.pose.offset_m) for record in noiseless_records)
    noisy_offset_m = max(abs(record.pose.offset_m) for record in noisy_records)
    assert noisy_offset_m > 2 * noiseless_offset_m
    for record in noisy_records:
        expected_steering = compute_pursuit_steering(record.pose.lookahead_right_m, record.pose.lookahead_ahead_m)
        assert record.action.steering == pytest.approx(expected_steering)


def test_a_collision_ends_collection_but_not_evaluation(tmp_path):
    """The generalist has no pedals, so it hits the vehicle ahead. From inside it, the expert would label full speed."""
    (tmp_path / "IMG").mkdir()
    (spec,) = CircuitTask("gentle", seed=2, test_count=1).sample_training_specs(round_index=1, distance_m=125.0)
    job = CollectionJob(spec, SIMULATOR_MODEL, MixingConfig(), speed_mph=20.0, seed=(0, 1, 0))
    evaluated = run_collection_job(job)
    collected = run_collection_job(job._replace(directory=tmp_path))
    assert collected.failure_count == 1
    assert collected.laps < evaluated.laps
    assert {record.pose.target_mph for record in collected.records if record.affordances.car_ahead_m < 6} == {0}


@pytest.mark.parametrize("track", [None, "town", "torcs"])
@pytest.mark.parametrize("round_index", [1, 10])
def test_the_safety_threshold_stays_low_in_later_rounds(track, round_index):
    assert select_mixing(DAggerConfig(method="safe", track=track), round_index, None).safety_threshold == 0.4


def test_train_and_eval_tracks_are_disjoint():
    task = CircuitTask(None, seed=0, test_count=14)
    training_specs = [spec for round_index in range(3) for spec in task.sample_training_specs(round_index, 6000)]
    assert not any(spec.scenario.track.is_unseen for spec in training_specs)
    expected_scenarios = [spec.scenario for spec in SUITES["following"](0)[:14]]
    assert [spec.scenario for spec in task.list_test_specs()["traffic"]] == expected_scenarios


def test_town_rows_have_commands_and_towns_are_not_those_of_the_tests(tmp_path):
    task = DAggerConfig(track="town", tests=5).create_task()
    assert {name: len(specs) for name, specs in task.list_test_specs().items()} == {"traffic": 5, "empty": 2}
    assert all(spec.scenario.track.is_unseen for specs in task.list_test_specs().values() for spec in specs)
    (spec,) = task.sample_training_specs(round_index=1, distance_m=90.0)
    assert not spec.scenario.track.is_unseen

    (tmp_path / "IMG").mkdir()
    result = run_collection_job(CollectionJob(spec, TOWN_MODEL, MixingConfig(), 20.0, (0, 1, 0), tmp_path))
    assert result.success
    assert result.query_count == len(result.records)
    assert len({record.command_record.command for record in result.records}) > 1


def test_naming_the_default_network_and_weights_changes_nothing():
    assert DAggerConfig(net="generalist", weights="pretrained").train_config == DAggerConfig().train_config
    assert DAggerConfig(weights="none").train_config.augment == DAggerConfig(net="generalist").train_config.augment


def test_lessons_are_rejected_outside_towns():
    with pytest.raises(UserError, match="only to --track town"):
        DAggerConfig(lessons=["traffic"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"net": "missing"}, "there is no .* 'missing'"),
        ({"pedals": "none"}, "is not one of separate"),
        ({"pedals": "throttle"}, "is not one of separate"),
        ({"replay": "road", "pedals": "speed"}, "--pedals does not apply"),
        ({"replay": "road", "method": "clone"}, "--method clone does not apply"),
        ({"replay": "road", "track": "town"}, "Pass only one"),
    ],
)
def test_invalid_settings_are_rejected_before_a_run_is_created(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        run_dagger(tmp_path, **settings)
    assert not list(tmp_path.iterdir())


def test_the_manifest_has_the_settings_of_round_0(tmp_path):
    config = DAggerConfig()
    store = RunStore(tmp_path, config.to_run_settings(config.create_task()), config.variant_name, [])
    manifest = json.loads((store.directory / "run.json").read_text())
    assert (manifest["learning_rate"], manifest["safety"]) == (6e-4, True)


def test_a_round_reports_the_episode_count_and_speed_of_each_test_set():
    episode = CollectionResult([], 10, 10, 4, 0.1, 1.0, 1.0, 0, success=True, mean_speed_mph=12.0, damage=None)
    failed_episode = episode._replace(failure_count=1, success=False, mean_speed_mph=18.0)
    evaluations = {
        "traffic": EvaluationMetrics.from_episodes([episode, failed_episode]),
        "empty": EvaluationMetrics.from_episodes([episode]),
    }
    result = RoundResult(1, 2000, CollectionMetrics.from_episodes([failed_episode]), evaluations, TOWN_MODEL, [])
    _, collection, traffic, empty = str(result).splitlines()
    assert "the expert made 40% of the decisions; 1 failure " in collection
    assert "success in 1 of 2 episodes at 15 mph, 0.50 failures a lap" in traffic
    assert "success in 1 of 1 episode at 12 mph" in empty
    assert result.to_json()["mean_speed_mph"] == 15


def test_train_and_eval_rows_of_a_replay_are_disjoint(road):
    task = DAggerConfig(replay=road).create_task()
    training_rows = {row for spec in task.sample_training_specs(1, 1e9) for row in spec.segment.rows}
    test_rows = {row for spec in task.list_test_specs()["held-out"] for row in spec.segment.rows}
    assert training_rows
    assert test_rows
    assert training_rows.isdisjoint(test_rows)


def test_alarm_is_debounced():
    monitor = ThresholdMonitor(Attachment(ModelGraph(), MONITOR_SETTINGS))
    scores = [-3, 9, -9, -9, 9] + [-9] * 10
    is_active = [monitor.update_alarm(score, time_s=step / 10) for step, score in enumerate(scores)]
    hold_step_count = round(10 * ALARM_HOLD_S)
    assert is_active[: 4 + hold_step_count] == [False] + [True] * (3 + hold_step_count)
    assert not is_active[-1]


@pytest.mark.parametrize("arguments", [("--track", "town-1"), ("--replay", "stationary")])
def test_environment_without_an_expert_is_rejected_with_the_list_of_experts(tmp_path, arguments):
    write_recording(tmp_path / "stationary", [(0, 0, 0, 0)] * 20)
    assert "The experts are" in run_expecting_error("dagger.py", *arguments, cwd=tmp_path)


@pytest.mark.slow
def test_killed_run_resumes_with_no_lost_or_duplicated_row(tmp_path):
    options = ("--method", "dart", "--rounds", 1, "--km", 0.25, "--tests", 1, "-s", 500, "--track", "gentle")
    with subprocess.Popen(build_command("dagger.py", *options), cwd=tmp_path, stderr=subprocess.DEVNULL) as process:
        wait_until(lambda: any(tmp_path.glob("saved_models/*/dart/round-1/recording.partial/IMG/*")), 150)
        process.kill()
    rounds = json.loads(run_script("dagger.py", *options, "--json", "-", cwd=tmp_path).stdout)["rounds"]

    recordings = [Recording.from_log(path) for path in sorted(tmp_path.glob("saved_models/**/driving_log.csv"))]
    image_names = [paths[0].rpartition("IMG")[2] for recording in recordings for paths in recording.image_paths]
    image_file_count = len(list(tmp_path.rglob("IMG/*")))
    assert len(set(image_names)) == len(image_names) == rounds[-1]["queries"] == image_file_count
    assert not list(tmp_path.rglob("*partial*"))
    assert read_checkpoint(tmp_path / "model.h5").attachments["safety"].settings["tau"] > 0


@pytest.fixture
def always_alarmed_model(tmp_path):
    """The path of a model whose safety alarm is always active."""
    checkpoint = load_with_constant_classifier(SIMULATOR_MODEL, logit=5.0)
    path = tmp_path / "alarmed.h5"
    write_checkpoint(path, to_keras(checkpoint.graph), checkpoint.metadata, checkpoint.attachments)
    return path


def test_safety_alarm_gives_control_to_the_expert_in_the_built_in_simulator(always_alarmed_model, tmp_path):
    stdout = run_script("drive.py", always_alarmed_model, "--sim", "mountain", "--laps", 0.03, cwd=tmp_path).stdout
    assert "The expert drove 100.0% of the time, so this is not the model's own score" in stdout


def test_safety_alarm_slows_the_car_in_unity(always_alarmed_model, serve):
    server_with_alarms = serve(always_alarmed_model, "--speed", 20)
    server_without_alarms = serve(always_alarmed_model, "--speed", 20, "--no-alarms")
    _, throttle_with_alarms = LegacyClient(server_with_alarms.port).request_action("13")
    _, throttle_without_alarms = LegacyClient(server_without_alarms.port).request_action("13")
    assert throttle_with_alarms < 0 < throttle_without_alarms


@pytest.mark.parametrize(
    ("weights", "message"), [("missing.h5", "there is no file missing.h5"), ("model.h5", "is an input of this command")]
)
def test_unusable_weights_are_rejected_before_a_run_is_created(tmp_path, weights, message):
    shutil.copy(TOWN_MODEL, tmp_path / "model.h5")
    assert message in run_expecting_error("dagger.py", "--track", "town", "--weights", weights, cwd=tmp_path)
    assert not list(tmp_path.glob("saved_models/dagger-*"))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, 6e-4), ({"pedals": "combined"}, 1.5e-3), ({"pedals": "plan"}, 1.5e-3), ({"weights": "none"}, 6e-3)],
)
def test_learning_rate_is_lower_only_with_the_weights_of_the_generalist(settings, expected):
    assert select_learning_rate(DAggerConfig(**settings).train_config) == expected
