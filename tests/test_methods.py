"""Conditional imitation, mixture density, lane changes and longitudinal control: their inputs, heads and balancing."""

import json
import pickle
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import requests
from helpers import ROOT, run_expecting_error, run_script, wait_until, write_recording
from test_drive import GRAY_BASE64, LegacyClient

from steerclone.backend import keras, tf
from steerclone.core.geometry import FRAME_SHAPE
from steerclone.core.images import read_image
from steerclone.core.types import Command, Observation, Prediction
from steerclone.datasets.balancing import TrainingRows, balance_braking, balance_commands
from steerclone.datasets.recording import Recording
from steerclone.datasets.signals import Signals
from steerclone.datasets.timestamps import parse_timestamp
from steerclone.model_io.checkpoint import read_checkpoint, write_checkpoint
from steerclone.model_io.litert import to_litert
from steerclone.models import desire, mixture
from steerclone.models.build import build_network
from steerclone.models.conditional import CommandInput
from steerclone.models.config import ModelConfig, read_model_config
from steerclone.models.decoding import decode_outputs
from steerclone.models.desire import LaneChangeState, LaneChangeStateMachine
from steerclone.models.interfaces import PolicyState
from steerclone.models.registry import BACKBONES
from steerclone.policies.neural import NeuralPolicy
from steerclone.policies.saliency import VisualBackProp
from steerclone.reporting.frames_video import create_annotator, find_frames
from steerclone.scripts import augment, model, preprocess
from steerclone.utils.errors import UserError

TOWN_MODEL = ROOT / "saved_models" / "town.h5"
MODEL_CONFIGS = [
    ModelConfig(command="input", pedals="separate", speed_head=True),
    ModelConfig(command="branched", desire=True, pedals="speed"),
    ModelConfig(mixture=True, pedals="combined", history=True),
    ModelConfig(desire=True, lane_tracking=True, pedals="combined", speed_dropout=True),
]
FIRST_RIGHT_BIN = desire.BIN_COUNT  # the element of the desire input that is 1 just after a pulse to the right


def build_random_model(model_config):
    """Return the default backbone with these inputs and heads. Its weights are random, so no output is constant."""
    defaults = model.TrainConfig()
    keras_model = build_network(
        defaults.net,
        model_config,
        preprocess.PREPROCESSING_LAYERS,
        model.build_head_layers,
        crop=BACKBONES[defaults.net].crop,
        frame_shape=FRAME_SHAPE,
        dropout=defaults.dropout,
    ).model
    shapes = [weights.shape for weights in keras_model.get_weights()]
    keras_model.set_weights([np.random.default_rng(0).normal(0, 0.05, shape) for shape in shapes])
    return keras_model


def write_recording_with_commands(directory, rows):
    """Write uniformly gray images, so that only the command column predicts the steering."""
    log_path = write_recording(directory, rows) / "driving_log.csv"
    log_path.write_text("center,left,right,steering,throttle,brake,speed,Command\n" + log_path.read_text())
    return directory


def make_sample_batch(is_flipped, **signals):
    """Return a stub of `SampleBatch` that has one row for each element of `is_flipped`, and only these signals."""
    return SimpleNamespace(
        rows=np.arange(len(is_flipped)), is_flipped=np.array(is_flipped), signals=SimpleNamespace(**signals)
    )


def make_training_rows(row_count, **signals):
    """Return equally weighted rows that have only these signals."""
    return TrainingRows(np.arange(row_count), np.zeros(row_count), np.ones(row_count), SimpleNamespace(**signals))


def find_rising_edges(values):
    return np.flatnonzero(np.diff(values, prepend=0) > 0)


@pytest.mark.parametrize("model_config", MODEL_CONFIGS)
def test_model_loads_in_stock_keras_and_policy_matches_its_outputs(tmp_path, model_config):
    path = tmp_path / "model.h5"
    write_checkpoint(path, build_random_model(model_config), {"method": model_config.to_metadata()})
    policy = NeuralPolicy.from_file(path)
    frame = np.random.default_rng(0).integers(0, 255, FRAME_SHAPE, np.uint8)
    observation = Observation(frame, 12.0, 0.0, Command.RIGHT)

    keras_state = PolicyState(speed_mph=observation.speed_mph)
    inputs = [np.float32(value)[None] for value in policy.encode_observation(observation, keras_state)]
    outputs = [output.numpy()[0] for output in keras.models.load_model(path)(inputs)]
    expected = decode_outputs(model_config.create_control_heads(), outputs, keras_state)

    prediction = policy.compute_prediction(observation, policy.create_state())
    assert expected.acceleration is not None
    assert prediction.steering == pytest.approx(expected.steering, abs=1e-4)
    assert prediction.acceleration == pytest.approx(expected.acceleration, abs=1e-4)
    assert to_litert(policy.checkpoint.graph)
    assert VisualBackProp.from_policy(policy).compute_mask(frame).max() == 1


def test_only_the_commanded_branch_gets_a_gradient():
    keras_model = build_random_model(ModelConfig(command="branched"))
    frames = np.ones((1, *FRAME_SHAPE), np.float32)
    speeds = np.ones((1, 1), np.float32)
    commands = CommandInput().make_batch(make_sample_batch([False], command=np.array([Command.LEFT])))
    with tf.GradientTape() as tape:
        steering = keras_model([frames, speeds, commands])
    output_biases = [variable for variable in keras_model.trainable_variables if variable.shape == (1,)]
    assert [float(gradient[0]) for gradient in tape.gradient(steering, output_biases)] == [0, 1, 0, 0]


def test_flip_swaps_left_and_right_commands():
    commands = CommandInput().make_batch(make_sample_batch([True] * 4, command=np.arange(4)))
    assert commands.argmax(axis=1).tolist() == [Command.FOLLOW, Command.RIGHT, Command.LEFT, Command.STRAIGHT]


def test_flip_swaps_left_and_right_desires():
    batch = make_sample_batch([True, False], pulse_direction=np.array([-1, 1]), since_pulse_m=np.array([0.7, 0.7]))
    flipped_left, unflipped_right = desire.DesireInput().make_batch(batch)
    assert np.array_equal(flipped_left, unflipped_right)
    assert np.flatnonzero(flipped_left).tolist() == [FIRST_RIGHT_BIN]


@pytest.mark.slow
def test_model_trained_on_commands_follows_them_from_telemetry_and_dashboard(tmp_path, serve):
    left_rows = [(-0.4, 1, 0, 9, "left")] * 12
    right_rows = [(0.4, 1, 0, 9, "Right")] * 12
    data_directory = write_recording_with_commands(tmp_path / "data", (left_rows + right_rows) * 4)
    options = ("--labels", "offset", "--side-offset", 0, "-n", 1, "-s", 12_000)
    stderr = run_script("model.py", data_directory, *options, cwd=tmp_path).stderr
    assert "the model will take them" in stderr
    assert "no row has the command follow or straight" in stderr

    server = serve(tmp_path / "model.h5")
    client = LegacyClient(server.port)
    client.send_telemetry({"speed": "9", "image": GRAY_BASE64, "command": "left"})
    assert client.receive_action()[0] == pytest.approx(-0.4, abs=0.1)
    requests.post(f"http://127.0.0.1:{server.port}/controls", json={"command": "right"})
    assert wait_until(lambda: client.request_action("9")[0]) == pytest.approx(0.4, abs=0.1)


def test_numeric_commands_are_rejected(tmp_path):
    data_directory = write_recording_with_commands(tmp_path / "data", [(0, 1, 0, 9, 2)] * 3)
    assert "not follow, left" in run_expecting_error("preprocess.py", data_directory, cwd=tmp_path)


def test_desire_is_rejected_for_data_without_lane_changes(road, tmp_path):
    assert "needs lane changes" in run_script("model.py", road, "--desire", cwd=tmp_path, ok=False).stderr


def test_command_balancing_gives_each_command_equal_probability():
    commands = np.repeat([Command.FOLLOW, Command.LEFT, Command.STRAIGHT], [90, 9, 1])
    probabilities = balance_commands(make_training_rows(100, command=commands))
    assert np.bincount(commands, probabilities) == pytest.approx([1, 1, 0, 1])


def test_brake_balancing_gives_half_to_braking_and_a_tenth_to_pulling_away():
    acceleration, speed_mph = np.repeat([(-0.5, 0), (0.5, 0), (0.2, 15)], [5, 1, 94], axis=0).T
    probabilities = balance_braking(make_training_rows(100, acceleration=acceleration, speed_mph=speed_mph))
    assert np.add.reduceat(probabilities, [0, 5, 6]) == pytest.approx([0.5, 0.1, 0.4])


def test_mixture_fits_both_modes_and_sampling_takes_each():
    head = mixture.MixtureHead()
    output = tf.Variable(np.float32([mixture.INITIAL_OUTPUT]))
    targets = {"steering": np.float32([-0.5, 0.5])}
    optimizer = keras.optimizers.Adam(0.05)

    @tf.function
    def run_train_step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(head.compute_loss(tf.tile(output, [2, 1]), targets))
        optimizer.apply([tape.gradient(loss, output)], [output])

    for _ in range(200):
        run_train_step()

    steering = [
        select_mixture_steering(output.numpy()[0], PolicyState(rng=np.random.default_rng(seed))) for seed in range(200)
    ]
    assert np.abs(steering) == pytest.approx(0.5, abs=0.05)
    assert np.mean(np.greater(steering, 0)) == pytest.approx(0.5, abs=0.1)


def select_mixture_steering(output, state):
    prediction = Prediction()
    mixture.MixtureHead().update_prediction(output, prediction, state)
    return prediction.steering


def make_mixture_output(probabilities, means):
    return np.concatenate([np.log(probabilities), means, np.zeros(3)])


def test_mixture_keeps_to_an_arm_until_the_fork_ends_even_if_its_modes_swap():
    state = PolicyState()
    steps = [
        ((0.55, 0.44, 0.01), (-0.3, 0.3, 0.0), -0.3),
        ((0.6, 0.39, 0.01), (0.4, -0.4, 0.0), -0.4),  # the other arm is now the more probable, and has the index 0
        ((0.02, 0.97, 0.01), (-0.4, 0.0, 0.5), 0.0),  # the fork has ended, and a rare mode is no arm
        ((0.39, 0.6, 0.01), (-0.3, 0.3, 0.0), 0.3),
    ]
    for probabilities, means, expected_steering in steps:
        assert select_mixture_steering(make_mixture_output(probabilities, means), state) == expected_steering


def test_sampling_is_seeded_survives_pickling_and_needs_a_mixture(tmp_path):
    model_config = ModelConfig(mixture=True)
    write_checkpoint(tmp_path / "model.h5", build_random_model(model_config), {"method": model_config.to_metadata()})
    policy = NeuralPolicy.from_file(tmp_path / "model.h5")
    assert policy.create_state().rng is None
    policy.enable_sampling(5)
    assert pickle.loads(pickle.dumps(policy)).create_state().rng.random() == np.random.default_rng(5).random()
    assert "Train with --mixture" in run_expecting_error("drive.py", TOWN_MODEL, "--sample", 1, cwd=tmp_path)


def test_speed_dropout_zeroes_a_quarter_of_the_training_speeds_and_none_while_driving():
    (speed_input,) = ModelConfig(pedals="combined", speed_dropout=True).create_inputs()
    speeds = speed_input.make_batch(make_sample_batch([False] * 4000, speed_mph=np.full(4000, 15.0)))
    assert speed_input.name == "speed"
    assert set(speeds.ravel()) == {0, 0.5}
    assert np.mean(speeds == 0) == pytest.approx(0.25, abs=0.03)
    assert speed_input.encode_observation(Observation(None, 15.0, 0.0), PolicyState()) == [0.5]
    with pytest.raises(UserError, match="--speed-dropout needs --pedals separate or combined"):
        model.TrainConfig(pedals="speed", speed_dropout=True)


@pytest.mark.parametrize(
    ("turn_signal", "speed_mph", "expected_pulse_count", "expected_states"),
    [
        (1, 20, 1, [LaneChangeState.PENDING, LaneChangeState.STARTING, LaneChangeState.FINISHING, LaneChangeState.OFF]),
        (0, 20, 0, [LaneChangeState.OFF]),
        (1, 3, 0, [LaneChangeState.OFF]),
    ],
    ids=["signal-on", "signal-off", "below-minimum-speed"],
)
def test_constant_turn_signal_gives_at_most_one_pulse(turn_signal, speed_mph, expected_pulse_count, expected_states):
    state_machine = LaneChangeStateMachine()
    pulse_values = []
    states = []
    for time_s in np.arange(0, 20, 0.1):
        change_probability = float(time_s < 3)
        pulse_values.append(state_machine.step(turn_signal, speed_mph, change_probability, time_s)[FIRST_RIGHT_BIN])
        states.append(state_machine.state)
    assert len(find_rising_edges(pulse_values)) == expected_pulse_count
    assert list(dict.fromkeys(states)) == expected_states


def test_request_during_a_lane_change_is_queued_until_it_ends():
    state_machine = LaneChangeStateMachine()
    times_s = np.arange(0, 20, 0.1)
    pulse_values = []
    for time_s in times_s:
        turn_signal = int(time_s < 1 or 5 < time_s < 6)
        change_probability = float(time_s < 8)
        pulse_values.append(state_machine.step(turn_signal, 20, change_probability, time_s)[FIRST_RIGHT_BIN])
    assert times_s[find_rising_edges(pulse_values)] == pytest.approx([0.1, 9.2], abs=0.25)


@pytest.mark.parametrize(
    ("augmentation", "expected_fraction"),
    [(augment.AugmentationConfig(), 0), (augment.AugmentationConfig(flip_any_road=True), 0.5)],
)
def test_recording_with_commands_is_flipped_only_on_request(tmp_path, augmentation, expected_fraction):
    data_directory = write_recording_with_commands(tmp_path / "data", [(0.3, 1, 0, 9, "right")] * 20)
    dataset = preprocess.load_dataset(data_directory, model.TrainConfig(labels="offset"))
    poses = augment.sample_viewpoints(np.random.default_rng(0), dataset.labels, np.zeros(1000, int), augmentation)
    assert poses.is_flipped.mean() == pytest.approx(expected_fraction, abs=0.1 * expected_fraction)


def test_model_with_throttle_control_is_replayed_at_the_median_training_speed(tmp_path):
    model_config = MODEL_CONFIGS[0]
    metadata = {"method": model_config.to_metadata(), "data": {"median_speed_mph": 12}}
    write_checkpoint(tmp_path / "model.h5", build_random_model(model_config), metadata)
    policy = NeuralPolicy.from_file(tmp_path / "model.h5")
    assert policy.cruise_speed_mph == 12
    assert policy.speed_controller.target_mph == 30


@pytest.mark.slow
def test_lane_changes_are_labeled_from_a_highway_recording(tmp_path):
    run_script("simulate.py", "record", "--track", "highway-1", "--laps", 0.2, "--out", "highway", cwd=tmp_path)
    recording = Recording.from_log(tmp_path / "highway" / "driving_log.csv")
    signals = Signals.from_recordings([recording])
    pulse_rows = np.flatnonzero(signals.since_pulse_m == 0)
    # The offset is measured from the target lane, so it jumps when a lane change is requested.
    request_rows = np.flatnonzero(np.abs(np.diff(recording.get_column("offset_m"))) > 2) + 1
    assert len(pulse_rows) >= 1
    assert pulse_rows == pytest.approx(request_rows[: len(pulse_rows)], abs=1)

    lanes = recording.get_column("lane")
    first_row = pulse_rows[0]
    assert lanes[first_row + 70] - lanes[first_row] == pytest.approx(signals.pulse_direction[first_row], abs=0.2)


@pytest.mark.slow
def test_town_recording_has_commands_and_lights_and_fine_tuning_keeps_the_model_config(tmp_path):
    run_script("simulate.py", "record", "--track", "town-3", "--laps", 0.25, "--out", "town", cwd=tmp_path)
    recording = Recording.from_log(tmp_path / "town" / "driving_log.csv")
    assert {len(line.split(",")) for line in recording.log_path.read_text().splitlines()} == {7}
    assert recording.get_column("command").any()
    assert recording.get_column("brake").any()
    command_lines = (tmp_path / "town" / "commands.csv").read_text().splitlines()[1:]
    assert {"none", "green"} <= {line.split(",")[3] for line in command_lines}

    method_options = ("--pedals", "combined", "--history", "--balance", "brake", "--augment", "cil")
    run_script("model.py", "town", *method_options, "-n1", "-s256", cwd=tmp_path)
    run_script("model.py", "town", "--from", "model.h5", "-n1", "-s256", cwd=tmp_path)
    expected_config = ModelConfig(command="branched", pedals="combined", history=True)
    assert read_model_config(read_checkpoint(tmp_path / "model.h5")) == expected_config


@pytest.mark.slow
def test_video_of_a_lane_change_shows_the_steering_that_was_sent(tmp_path, monkeypatch):
    run_script("drive.py", TOWN_MODEL, "run1", "--sim", "highway-1", "--laps", 0.12, cwd=tmp_path)
    telemetry = pd.read_csv(tmp_path / "run1.telemetry.csv")
    assert telemetry["indicator"].any()

    def return_steering(image, steering, *args, **kwargs):
        return steering

    monkeypatch.setattr("steerclone.visualization.overlay.annotate_frame", return_steering)
    frame_paths = find_frames(tmp_path / "run1")
    annotate_image = create_annotator(TOWN_MODEL, None, frame_paths, FRAME_SHAPE)
    displayed_steering = [annotate_image(read_image(path), path, parse_timestamp(path.name)) for path in frame_paths]
    assert np.abs(displayed_steering - telemetry["steering"]).mean() < 0.002


@pytest.mark.slow
@pytest.mark.parametrize(("track", "laps"), [("town-1", 0.3), ("highway-1", 0.2)])
def test_bundled_town_model_turns_stops_and_changes_lane(tmp_path, track, laps):
    result = run_script("evaluate.py", TOWN_MODEL, "--track", track, "--laps", laps, "--json", "-", cwd=tmp_path)
    (scores,) = json.loads(result.stdout)
    assert scores["success_rate"] == 1
    assert scores["red_lights"] == 0
