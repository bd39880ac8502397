"""One TrainConfig for flags, TOML files and Python."""

import shutil
from pathlib import Path

import pytest
from helpers import ROOT

import steerclone as sc
from steerclone.cli.train_options import parse_train_arguments
from steerclone.scripts import augment, model
from steerclone.training.config_file import read_config_file, write_config_file
from steerclone.training.presets import PRESETS


@pytest.fixture
def parse_config(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def parse_arguments(*arguments):
        monkeypatch.setattr("sys.argv", ["model.py", *map(str, arguments)])
        return parse_train_arguments(
            augment=augment.AUGMENTATIONS, optimizer=model.OPTIMIZERS, loss=model.STEERING_LOSSES
        ).config

    return parse_arguments


def test_command_and_api_have_the_same_defaults(parse_config):
    assert parse_config() == sc.TrainConfig() == sc.TrainConfig.from_preset("default")
    assert parse_config("--town") == sc.TrainConfig.from_preset("town")


def test_long_options_equal_short_ones(parse_config):
    long_options = (
        "--epochs 2 --batch-size 8 --learning-rate 0.1 --dropout 0.3 --validation-fraction 0.2 --samples-per-epoch 9"
    )
    config = parse_config(*long_options.split())
    assert config == parse_config("-n2", "-b8", "-l0.1", "-k0.3", "-t0.2", "-s9")
    assert (config.epochs, config.dropout, config.samples_per_epoch) == (2, 0.3, 9)


def test_precedence_is_pretrained_then_preset_then_file_then_flags(parse_config, tmp_path):
    (tmp_path / "run.toml").write_text('preset = "town"\nbatch_size = 32\nepochs = 2\n')
    config = parse_config("--config", "run.toml", "--epochs", 5)
    assert (config.net, config.batch_size, config.epochs) == ("town", 32, 5)

    (tmp_path / "tune.toml").write_text('balance = "none"')
    config = parse_config("data", "--from", ROOT / "saved_models/town.h5", "--config", "tune.toml")
    assert (config.augment, config.balance) == ("town", "none")


@pytest.mark.parametrize("name", PRESETS)
def test_saved_config_reads_back_equal(name, tmp_path):
    config = sc.TrainConfig.from_preset(name, learning_rate=1e-5, inputs=["speed"])
    write_config_file(tmp_path / "config.toml", config)
    assert sc.TrainConfig.from_preset(**read_config_file(tmp_path / "config.toml")) == config


def test_file_saved_by_notepad_is_read(parse_config, tmp_path):
    (tmp_path / "run.toml").write_bytes(b"\xef\xbb\xbfbatch-size = 32\r\n")
    assert parse_config("--config", "run.toml").batch_size == 32


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch = 3", "Did you mean epochs"),
        ('epochs = "3"', "epochs='3' is not"),
        ("epochs = true", "epochs=True is not"),
        ("dropout = nan", "dropout=nan is not"),
        ('mixture = "false"', "true or false"),
        ("net = tiny", "not valid TOML"),
        ("preset = [1]", "no preset"),
        ('heads = ["views"]', "option of its own"),
        ('lessons = 1\nnet = "wayve"', "lessons=1 is not"),
        ('out = "model.keras"', "Pass it as --out"),
        (r'data = ["C:\Users"]', "forward slashes"),
        ("format = 2", "has format 2"),
        ("decoders = true", "needs --net wayve"),
    ],
)
def test_invalid_file_is_rejected_by_cause(parse_config, tmp_path, text, message):
    (tmp_path / "run.toml").write_text(text)
    with pytest.raises(sc.UserError, match=message):
        parse_config("--config", "run.toml")


def test_data_on_the_command_line_overrides_a_preset_and_a_file(monkeypatch, tmp_path):
    (tmp_path / "run.toml").write_text('data = ["lake"]\nepochs = 2')
    monkeypatch.chdir(tmp_path.parent)

    def parse_arguments(*arguments):
        monkeypatch.setattr("sys.argv", ["model.py", *map(str, arguments)])
        return parse_train_arguments(
            augment=augment.AUGMENTATIONS, optimizer=model.OPTIMIZERS, loss=model.STEERING_LOSSES
        )

    assert parse_arguments("--config", tmp_path / "run.toml").data == [tmp_path / "lake"]
    assert [path.name for path in parse_arguments("--config", tmp_path / "run.toml", "jungle").data] == ["jungle"]
    config = parse_arguments("--preset", "town", "mine").config
    assert (config.net, config.lessons) == ("town", ())


def test_wayve_presets_agree(parse_config):
    assert (
        parse_config("--net", "wayve") == parse_config("--preset", "wayve") == parse_config("--preset", "wayve-urban")
    )
    assert parse_config("--town", "--net", "wayve").command == "branched"


def test_constructor_cannot_change_the_methods_of_a_pretrained_model(road):
    config = sc.TrainConfig(pretrained=ROOT / "saved_models/lake.h5", mixture=True)
    with pytest.raises(sc.UserError, match="mixture cannot be True"):
        sc.train_model(sc.load_dataset(road, config), config)


def test_weights_in_a_config_file_are_relative_to_that_file(parse_config, tmp_path):
    directory = tmp_path / "experiment"
    directory.mkdir()
    shutil.copyfile(ROOT / "saved_models/town.h5", directory / "start.h5")
    (directory / "town.toml").write_text('preset = "town"\nweights = "start.h5"\n')
    assert Path(parse_config("--config", "experiment/town.toml").weights).samefile(directory / "start.h5")
    (directory / "town.toml").write_text('preset = "town"\nweights = "perception"\n')
    assert parse_config("--config", "experiment/town.toml").weights == "perception"
