"""The pretrained encoder, and the demonstrations that the town methods are trained on."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import ROOT

from steerclone.backend import keras
from steerclone.core.geometry import FRAME_SHAPE
from steerclone.datasets.sampler import Sampler
from steerclone.model_io.checkpoint import read_checkpoint
from steerclone.model_io.keras_bridge import from_keras, to_keras
from steerclone.model_io.summary import summarize_model
from steerclone.models.build import build_network
from steerclone.models.config import ModelConfig
from steerclone.models.encoder import CROP, LATENT_LAYER
from steerclone.scripts import augment, model, preprocess
from steerclone.training.resolution import select_learning_rate
from steerclone.utils.errors import UserError
from steerclone.worlds.demonstration_episodes import DEMONSTRATIONS

ENCODER_PATH = ROOT / "saved_models" / "perception.h5"


def build_model(net, weights="perception", **methods):
    return build_network(
        net,
        ModelConfig(**methods),
        preprocess.PREPROCESSING_LAYERS,
        model.build_head_layers,
        crop=CROP,
        frame_shape=FRAME_SHAPE,
        dropout=0.0,
        weights=weights,
    ).model


def compute_latent(keras_model, frames):
    return keras.Model(keras_model.input, keras_model.get_layer(LATENT_LAYER).output)(frames).numpy()


def test_one_frame_gives_the_latent_of_a_static_pair():
    frame = np.random.default_rng(0).uniform(0, 255, (1, *FRAME_SHAPE)).astype(np.float32)
    expected = compute_latent(keras.models.load_model(ENCODER_PATH, compile=False), [frame, frame])
    assert expected.any()
    np.testing.assert_allclose(compute_latent(build_model("town"), frame), expected, atol=1e-3 * expected.max())


def test_two_frames_start_with_the_latent_of_a_model_that_took_one():
    frame = np.random.default_rng(0).uniform(0, 255, (1, *FRAME_SHAPE)).astype(np.float32)
    source = str(ROOT / "saved_models" / "town.h5")
    expected = compute_latent(build_model("town", source), frame)
    actual = compute_latent(build_model("wayve", source, history=True), [frame, frame])
    np.testing.assert_allclose(actual, expected, atol=1e-3 * expected.max())


def test_decoder_starts_from_the_pretrained_one():
    expected = read_checkpoint(ENCODER_PATH).attachments["views"].graph.layers[-1].weights[0]
    assert np.array_equal(build_model("wayve", history=True, decoders=True).get_layer("views").kernel, expected)


def test_driving_model_gives_its_whole_backbone_even_if_it_has_a_speed_input(tmp_path):
    source = build_model("town", pedals="combined")
    source.save(tmp_path / "source.h5")
    (expected,) = (weights for weights in source.get_weights() if weights.shape == (1728, 160))
    initialized = build_model("town", weights=str(tmp_path / "source.h5"))
    assert any(np.array_equal(weights, expected) for weights in initialized.get_weights())


def test_frozen_encoder_keeps_its_weights_and_is_not_saved_as_frozen(town):
    config = model.TrainConfig(net="town", freeze_encoder=True, epochs=1, samples_per_epoch=32, batch_size=16)
    trained = model.train_model(preprocess.load_dataset(town, config, quiet=True), config).keras_model
    latent_layer = trained.get_layer(LATENT_LAYER)
    assert np.array_equal(latent_layer.kernel, build_model("town").get_layer(LATENT_LAYER).kernel)
    assert latent_layer.trainable
    assert trained.get_weights()[-2].any()  # the output layer, which starts at zero


@pytest.mark.parametrize("settings", [{"net": "pilotnet-small"}, {"net": "town", "weights": "none"}])
def test_only_a_pretrained_encoder_can_be_frozen(settings):
    with pytest.raises(UserError, match="--freeze-encoder needs"):
        model.TrainConfig(freeze_encoder=True, **settings)


def test_encoder_of_a_model_to_fine_tune_is_frozen_only_if_it_has_one():
    assert model.TrainConfig(pretrained=ROOT / "saved_models/town.h5", freeze_encoder=True).freeze_encoder
    with pytest.raises(UserError, match=r"which .*lake\.h5 does not have"):
        model.TrainConfig(pretrained=ROOT / "saved_models/lake.h5", freeze_encoder=True)


@pytest.mark.parametrize(
    ("weights", "expected"),
    [("perception", 6e-3), (str(ENCODER_PATH), 6e-3), ("none", 6e-3), (str(ROOT / "saved_models/town.h5"), 2e-3)],
)
def test_learning_rate_is_lower_only_for_a_backbone_that_was_trained_to_drive(weights, expected):
    assert select_learning_rate(model.TrainConfig(net="town", weights=weights)) == expected


def test_speed_is_embedded_only_for_the_pedals_and_is_never_an_input_twice():
    steering_speed, _ = ModelConfig(command="branched").create_inputs()
    (pedal_speed,) = ModelConfig(pedals="combined", inputs=("speed",)).create_inputs()
    assert not hasattr(steering_speed, "build_features")
    assert hasattr(pedal_speed, "build_features")


def test_decoder_is_trained_on_every_fourth_batch_unless_it_is_the_only_head(town):
    config = model.TrainConfig(net="wayve", decoders=True)
    assert replace(config, loss="none").ground_truth_period == 1
    assert replace(config, decoders=False).ground_truth_period == 0
    sampler = Sampler(
        preprocess.load_dataset(town, config, quiet=True),
        CROP,
        augment.create_augmenter(config, CROP),
        seed=0,
        ground_truth_period=config.ground_truth_period,
    )
    assert [step for step in range(9) if sampler.sample_batch(step, 2).ground_truth is not None] == [0, 4, 8]
    assert next(sampler.iter_validation_batches(2)).ground_truth is not None


def test_shipped_encoder_was_not_trained_to_drive():
    metadata = read_checkpoint(ENCODER_PATH).metadata
    assert metadata["recipe"]["loss"] == metadata["method"]["pedals"] == metadata["method"]["command"] == "none"


def test_pretraining_has_no_head_that_drives():
    assert replace(model.TrainConfig.from_preset("perception"), decoders=True).model_config == ModelConfig(
        history=True, decoders=True
    )


def test_fine_tuning_the_encoder_trains_the_steering():
    config = model.TrainConfig.from_preset(pretrained=ENCODER_PATH)
    assert (config.loss, config.augment) == (model.TrainConfig.loss, model.TrainConfig.augment)


def test_no_steering_loss_needs_another_head(road):
    config = model.TrainConfig(loss="none")
    with pytest.raises(UserError, match="this model has none"):
        model.train_model(preprocess.load_dataset(road, config, quiet=True), config)


def test_weights_of_another_backbone_are_rejected():
    with pytest.raises(UserError, match="was not trained with this --net"):
        build_model("town", weights=str(ROOT / "saved_models" / "lake.h5"))


def test_obstacle_demonstrations_swerve_into_the_other_lane(tmp_path):
    (tmp_path / "IMG").mkdir()
    records = next(filter(None, (DEMONSTRATIONS["obstacles"].record_episode(tmp_path, index) for index in range(9))))
    headings_rad = np.unwrap([record.pose.heading_rad for record in records])
    assert (headings_rad - headings_rad[0]).min() < -0.1


def test_pull_away_demonstrations_accelerate_from_a_standstill_on_a_free_road(tmp_path):
    (tmp_path / "IMG").mkdir()
    config = replace(DEMONSTRATIONS["pull-away"], conditions=(("town", "none"),), distance_m=60.0, stop_probability=1.0)
    stopped_records = [record for record in config.record_episode(tmp_path, 0) if record.speed_mph < 1]
    assert len(stopped_records) > 10
    assert min(record.action.throttle for record in stopped_records) > 0.5


def test_restored_cameras_still_share_one_encoder(tmp_path):
    source = build_model("town", sides=True, history=True)
    graph = from_keras(source)
    restored = to_keras(graph)
    assert restored.count_params() == source.count_params()
    # Attachments refer to layers by name.
    assert {layer.name: layer.inputs for layer in from_keras(restored).layers} == {
        layer.name: layer.inputs for layer in graph.layers
    }

    restored.save(tmp_path / "restored.h5")
    assert summarize_model(read_checkpoint(tmp_path / "restored.h5")).parameter_count == source.count_params()
    (expected,) = (weights for weights in source.get_weights() if weights.shape == (1728, 160))
    initialized = build_model("town", weights=str(tmp_path / "restored.h5"))
    assert any(np.array_equal(weights, expected) for weights in initialized.get_weights())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"net": "town", "weights": "town"}, "there is no file town. --weights takes a model file, perception or none"),
        ({"net": "generalist", "weights": "missing.h5"}, "takes a model file, pretrained or none"),
        ({"net": "wayve", "weights": "pretrained"}, "was trained with --net generalist, and net is 'wayve'"),
        ({"weights": ENCODER_PATH}, r"can load them \(.*town.*\), and net is 'pilotnet-small'"),
        ({"pretrained": ROOT / "saved_models/town.h5", "history": True}, r"pass --net town --weights .*town\.h5"),
    ],
)
def test_unusable_weights_are_rejected_before_any_data_is_loaded(settings, message):
    with pytest.raises(UserError, match=message):
        model.TrainConfig.from_preset(**settings)


def test_weights_may_be_a_path():
    assert model.TrainConfig.from_preset(net="town", weights=ENCODER_PATH).weights == str(ENCODER_PATH)
