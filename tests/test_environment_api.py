"""The functions that create environments and recordings from Python."""

import math

import pytest
from helpers import run_script

from steerclone.core.control import DEFAULT_SPEED_MPH
from steerclone.core.rollout import run_episode
from steerclone.core.types import Action
from steerclone.datasets.recording import Recording
from steerclone.utils.errors import UserError
from steerclone.worlds.expert import ExpertPolicy
from steerclone.worlds.factory import make_env
from steerclone.worlds.recording_job import record_demonstrations
from steerclone.worlds.replay import make_replay_env
from steerclone.worlds.scenario import Scenario

RECORDED_LAPS = 0.05


@pytest.fixture(scope="module")
def recording_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("demonstrations") / "lake"
    # Integers must give the same image names as the command's floats.
    assert record_demonstrations(str(directory), laps=RECORDED_LAPS, speed_mph=20, noise=0) == directory
    return directory


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "lake, noon"),
        ({"track": "town", "seed": 7}, "town-7, noon, light traffic"),
        ({"track": "town-2", "seed": 7, "traffic": "none"}, "town-2, noon"),
        ({"track": "unseen-highway", "weather": "fog", "reverse": True}, "unseen-highway-0 reversed, fog"),
    ],
)
def test_scenario_defaults_depend_on_the_track(options, expected):
    assert str(Scenario.from_names(**options)) == expected


def test_make_env_builds_the_named_scenario_and_the_expert_completes_it():
    env = make_env("town", weather="fog", reverse=True, seed=4, laps=0.01)
    assert str(env.scene.scenario) == "town-4 reversed, fog, light traffic"
    assert env.route_m == pytest.approx(0.01 * env.scene.road.length_m)
    episode = run_episode(ExpertPolicy(env, DEFAULT_SPEED_MPH), env)
    assert episode.transitions[-1].info.is_finished


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"track": "moon"}, "track 'moon'"),
        ({"weather": "snow"}, "weather 'snow'"),
        ({"traffic": "heavy"}, "traffic 'heavy'"),
        ({"seed": -1}, "seed=-1"),
        ({"laps": 0}, "laps=0"),
        ({"laps": math.nan}, "laps=nan"),
    ],
)
def test_invalid_arguments_are_rejected_before_anything_is_written(options, message, tmp_path):
    with pytest.raises(UserError, match=message):
        make_env(**options)
    with pytest.raises(UserError, match=message):
        record_demonstrations(tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_record_demonstrations_matches_the_command(recording_directory, tmp_path):
    run_script("simulate.py", "record", "--out", "out", "--laps", RECORDED_LAPS, cwd=tmp_path)
    for name in ("driving_log.csv", "poses.csv"):
        assert (recording_directory / name).read_bytes() == (tmp_path / "out" / name).read_bytes()


def test_record_demonstrations_never_overwrites_a_recording(recording_directory):
    with pytest.raises(UserError, match="already exists"):
        record_demonstrations(recording_directory, laps=RECORDED_LAPS)


def test_make_replay_env_accepts_a_path_or_a_recording(recording_directory):
    log_path = recording_directory / "driving_log.csv"
    route_m = make_replay_env(Recording.from_log(log_path)).route_m
    assert make_replay_env(log_path).route_m == route_m
    assert make_replay_env(str(recording_directory)).route_m == route_m
    assert make_replay_env(log_path, laps=0.5).route_m == pytest.approx(route_m / 2, rel=0.05)


@pytest.mark.parametrize(("options", "expected_mph"), [({}, DEFAULT_SPEED_MPH), ({"speed_mph": 9}, 9)])
def test_replay_holds_the_speed_whatever_the_throttle(recording_directory, options, expected_mph):
    env = make_replay_env(recording_directory, **options)
    env.reset()
    for _ in range(10):
        observation, _ = env.step(Action(0.0, -1.0))
    assert observation.speed_mph == pytest.approx(expected_mph)
