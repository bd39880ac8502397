"""Lane changes by the recurrent offset from the target lane."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from steerclone.core.types import Observation, Prediction
from steerclone.core.warp import CameraPoses
from steerclone.models.interfaces import PolicyState
from steerclone.models.lane_tracking import (
    KNOTS_M,
    LANE_WIDTH_M,
    LaneOffsetHead,
    LaneOffsetInput,
    encode_offsets,
)
from steerclone.training.config import TrainConfig


def make_batch(offsets_m, *, right_m=0.0, is_flipped=False):
    return SimpleNamespace(
        rows=np.arange(len(offsets_m)),
        is_flipped=np.broadcast_to(is_flipped, len(offsets_m)),
        poses=CameraPoses(right_m, yaw_rad=0.0),
        signals=SimpleNamespace(lane_offset_m=np.array(offsets_m)),
    )


def drive_lanes(turn_signals, step_m, speed_mph=20.0):
    """Return the final lane of a car whose network sees only the position within a lane, as a frame shows it."""
    state = PolicyState()
    position_m = 0.0
    for step_index, turn_signal in enumerate(turn_signals):
        observation = Observation(None, speed_mph, step_index / 30, turn_signal=turn_signal)
        hint_m = LaneOffsetInput().encode_observation(observation, state) @ KNOTS_M
        offset_m = position_m + LANE_WIDTH_M * round((hint_m - position_m) / LANE_WIDTH_M)
        LaneOffsetHead().update_prediction(np.array([offset_m]), Prediction(), state)
        position_m -= np.clip(offset_m, -step_m, step_m)
    return position_m / LANE_WIDTH_M


@given(st.floats(KNOTS_M[0], KNOTS_M[-1]))
def test_encoding_preserves_the_offset(offset_m):
    assert encode_offsets(np.array([offset_m]))[0] @ KNOTS_M == pytest.approx(offset_m, abs=1e-5)


@pytest.mark.parametrize("step_m", [0.02, 0.3], ids=["slow", "fast"])
@pytest.mark.parametrize(
    ("turn_signals", "expected_lane"),
    [([0], 0), ([1] * 900, 1), ([-1], -1), ([1, 0, 1], 2), ([1, 0, -1], 0)],
    ids=["none", "held", "tapped", "queued", "reversed"],
)
def test_each_request_moves_one_lane_at_any_lateral_speed(turn_signals, expected_lane, step_m):
    assert drive_lanes([*turn_signals, *[0] * 900], step_m) == pytest.approx(expected_lane, abs=1e-4)


def test_request_is_ignored_below_the_minimum_speed():
    assert drive_lanes([1, *[0] * 100], step_m=0.3, speed_mph=3.0) == 0


def test_lane_change_that_makes_no_progress_is_abandoned():
    assert drive_lanes([1, *[0] * 900], step_m=0.003) == pytest.approx(0, abs=1e-4)


def test_target_follows_the_shift_and_the_flip_of_the_sample():
    batch = make_batch([-3.0, -3.0, np.nan], right_m=0.5, is_flipped=[False, True, False])
    assert LaneOffsetHead().make_targets(batch)["offset_m"].tolist() == [-2.5, 2.5, 0]


def test_training_input_identifies_the_lane_but_not_the_position():
    errors_m = LaneOffsetInput().make_batch(make_batch([-2.0] * 2000)) @ KNOTS_M + 2
    assert np.abs(errors_m).max() < LANE_WIDTH_M / 2
    assert errors_m.std() > 0.5


def test_desire_tracks_the_lane_unless_that_is_disabled():
    assert TrainConfig(desire=True).model_config.input_names == ["frame", "lane_offset"]
    assert TrainConfig(desire=True, lane_tracking=False).model_config.input_names == ["frame", "desire"]
    assert "lane_tracking" not in TrainConfig().model_config.to_metadata()
