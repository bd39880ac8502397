"""Recording an operator's interventions, and training on them."""

import contextlib
import logging

import numpy as np
import pytest
from helpers import GRAY_JPEG, START_MS

from steerclone.core.types import Action, NavigationInput
from steerclone.datasets.balancing import CORRECTIONS_FRACTION
from steerclone.datasets.corrections import LEAD_UP_S, CorrectionWriter, TelemetryFrame
from steerclone.datasets.dataset import DatasetOptions
from steerclone.datasets.recording import Recording
from steerclone.scripts import preprocess

FRAMES_PER_S = 10
RESET = None


def record_corrections(directory, segments, *, speed_mph=20.0, is_pressing_pedal=False):
    """Each segment is RESET or (controller, steering, duration_s)."""
    frame_count = 0
    with contextlib.closing(CorrectionWriter(directory)) as writer:
        for segment in segments:
            if segment is RESET:
                writer.discard_run_up(START_MS / 1000 + frame_count / FRAMES_PER_S)
                continue
            controller, steering, duration_s = segment
            action = Action(steering, 0.2)
            for _ in range(round(FRAMES_PER_S * duration_s)):
                frame_count += 1
                time_s = START_MS / 1000 + frame_count / FRAMES_PER_S
                writer.add_frame(
                    TelemetryFrame(
                        GRAY_JPEG, time_s, speed_mph, action, NavigationInput(), controller, is_pressing_pedal
                    )
                )
    return directory


def read_steering(directory):
    return Recording.from_log(directory / "driving_log.csv").get_column("steering").tolist()


def test_nothing_is_written_without_an_intervention(tmp_path):
    assert not record_corrections(tmp_path / "out", [("model", 0.1, 10)]).exists()


def test_intervention_that_only_brakes_is_kept(tmp_path):
    segments = [("model", 0.1, 5), ("person", 0, 1), ("model", 0.1, 5)]
    directory = record_corrections(tmp_path / "out", segments, is_pressing_pedal=True)
    assert len(read_steering(directory)) == 10


def test_intervention_is_kept_without_its_lead_up_or_trailing_idle_rows(tmp_path):
    segments = [
        ("model", 0.1, 20),
        ("model", 0.9, LEAD_UP_S - 0.2),
        ("person", -0.4, 2),
        ("person", 0, 1),
        ("model", 0.1, 20),
    ]
    directory = record_corrections(tmp_path / "out", segments)
    assert read_steering(directory) == [-0.4] * 20

    dataset = preprocess.load_dataset([directory], DatasetOptions())
    logged_steering = dataset.labels.logged[dataset.training_rows]
    assert set(logged_steering) == {-0.4, 0.1}
    assert np.sum(dataset.probabilities[logged_steering == -0.4]) == pytest.approx(CORRECTIONS_FRACTION)


def test_failed_intervention_is_skipped_and_recovery_is_kept(tmp_path):
    failure = [("model", 0.1, 10), ("model", 0.8, 2.8), ("person", 0.9, 2), RESET]
    recovery = [("model", 0.1, 10), ("person", -0.4, 2), ("model", 0.1, 10)]
    model_failure = [("model", 0.7, 2.8), RESET, ("model", 0.1, 10)]
    record_corrections(tmp_path / "out", failure + recovery + model_failure)
    assert read_steering(tmp_path / "out") == [-0.4] * 20
    assert set(read_steering(tmp_path / "out" / "unaided")) == {0.1}


@pytest.mark.parametrize(
    ("segments", "speed_mph"),
    [
        ([("model", 0.1, 10), ("person", 0.9, 2), RESET, ("model", 0.1, 10)], 20),
        ([("person", 0.9, 6), RESET], 6),
        ([("person", 0.9, 2), RESET, ("person", 0.9, 2), RESET, ("person", 0.9, 1)], 20),
    ],
)
def test_nothing_is_written_if_every_intervention_fails(segments, speed_mph, tmp_path):
    record_corrections(tmp_path / "out", segments, speed_mph=speed_mph)
    assert not (tmp_path / "out").exists()


def test_rows_after_consecutive_resets_are_counted_as_skipped(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    record_corrections(tmp_path / "out", [("person", 0.9, 2), RESET, ("person", 0.9, 2), RESET, ("person", 0.9, 1)])
    assert "Skipped 50 rows" in caplog.text


@pytest.mark.parametrize(
    ("after_reset", "expected"),
    [
        ([("person", 0.9, 0.5), ("person", -0.2, 1)], [-0.2] * 10),
        ([("person", 0.9, 0.5), ("model", 0.1, 0.1), ("person", 0.2, 0.5)], [0.2] * 5),
        ([("person", 0.3, 2.4)], [0.3] * 10),
    ],
)
def test_steering_that_is_held_through_a_reset_is_skipped(tmp_path, after_reset, expected):
    assert read_steering(record_corrections(tmp_path / "out", [("person", 0.9, 2), RESET, *after_reset])) == expected
