"""The command line of `model.py`."""

import argparse
import filecmp
import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from steerclone.cli.options import (
    add_camera_option,
    add_plugin_option,
    add_ray_option,
    load_plugins_early,
    make_range_parser,
)
from steerclone.cli.outputs import validate_output
from steerclone.model_io.preprocessing import RECIPE_HELP
from steerclone.models import resnet
from steerclone.models.config import OPTION_COMPONENTS
from steerclone.models.registry import BACKBONES, HEADS, INPUTS
from steerclone.training import config_file, runs
from steerclone.training.config import CHOICES, RANGES, TrainConfig
from steerclone.training.config_file import read_config_file
from steerclone.training.export import EXPORT_SUFFIXES, EXPORT_TARGETS, validate_export_format
from steerclone.training.presets import PRESETS, expand_preset
from steerclone.training.run_status import find_unfinished_run
from steerclone.training.selection import validate_data_source
from steerclone.utils.errors import UserError
from steerclone.worlds.scenario import DEMONSTRATION_NAMES

logger = logging.getLogger(__name__)

DEFAULT_OUTPUT_PATH = Path("model.h5")
_FIELD_NAMES = {field.name for field in fields(TrainConfig)}
#: Settings that also apply when a model is only converted
_CONVERSION_SETTINGS = {"pretrained", "recipe", "novelty", "safety", "camera"}

_SWITCHES = {
    "mixture": "Predict a mixture distribution over the steering, and commit to one mode.",
    "desire": "Change lanes when the turn signal is switched on.",
    "lane_tracking": "With --desire, carry the offset from the target lane from frame to frame, and not the distance "
    "since the request (default: yes).",
    "speed_head": "Also predict the speed from the image, which reduces stalling.",
    "speed_dropout": "Set the speed input to 0 in a quarter of the samples. In the built-in towns, this adds stalls.",
    "history": "Also take the frame from 0.2 s earlier as input.",
    "sides": "Also take the left and right cameras as input. With Unity, they are synthesized from the center one.",
    "auxiliary": "Also predict the neighboring lanes, the vehicles ahead and the position in the lane.",
    "decoders": "With --net wayve, also predict segmentation, depth and optical flow (default: if the data has them).",
    "cvae": "Train as a conditional variational autoencoder.",
    "recurrent": "Pass the image features through a GRU, whose state is carried from frame to frame.",
    "novelty": "Store a detector of out-of-distribution scenes (default: yes; with --from, if the model has one).",
    "safety": "Also train SafeDAgger's classifier, which predicts large errors and raises an alarm.",
}


@dataclass(frozen=True)
class TrainArguments:
    config: TrainConfig
    data: list[Path]
    output_path: Path
    ray_address: str | None
    name: str | None = None  #: of the run
    resumed_run: Path | None = None
    target: str | None = None  #: one of EXPORT_TARGETS: the program that will load `output_path`

    @property
    def is_conversion(self) -> bool:
        """Whether the `--from` model is saved with no training."""
        return self.config.epochs == 0


def parse_train_arguments(**choices: Collection[str]) -> TrainArguments:
    """Parse the command line, combine it with any preset and config file, and validate the output path.

    `choices` has the values of `augment`, `optimizer` and `loss`, which the flat scripts define.
    """
    load_plugins_early()
    args = _create_parser(choices).parse_intermixed_args()
    if args.name is not None:
        runs.validate_run_name(args.name)
    arguments = _parse_new_run(args) if args.resume is None else _parse_resumed_run(args)
    if arguments.target and arguments.output_path.suffix.lower() != ".tflite":
        raise UserError(f"--target {arguments.target} needs an --out that ends in .tflite, such as --out car.tflite.")
    validate_output(arguments.output_path, *EXPORT_SUFFIXES)  # it may be the --from model, which is then kept in a run
    validate_export_format(arguments.output_path)
    runs.select_runs_directory(arguments.output_path)  # fails now rather than after training
    if not arguments.is_conversion:
        arguments.config.validate_choices(**choices)
    return arguments


def _read_settings(args: argparse.Namespace) -> dict[str, Any]:
    """Return the settings that the config file and the flags give explicitly."""
    settings = read_config_file(args.config) if args.config else {}
    return settings | {name: value for name, value in vars(args).items() if name in _FIELD_NAMES and value is not None}


def _parse_resumed_run(args: argparse.Namespace) -> TrainArguments:
    """The run has its own settings. They may be repeated, so that --resume can be added to the original command."""
    runs_directory = runs.select_runs_directory(args.out or DEFAULT_OUTPUT_PATH)
    directory, status = find_unfinished_run(runs_directory, Path(args.resume) if args.resume else None, args.name)
    stored_settings = read_config_file(directory / config_file.FILE_NAME)
    data = stored_settings.pop("data", [])
    if stored_settings.get("desire"):  # a run of release 0.4 has no such key
        stored_settings.setdefault("lane_tracking", False)
    config = TrainConfig.from_preset(**stored_settings)

    settings = _read_settings(args)
    file_data = settings.pop("data", [])
    given_data = [*args.data, *args.more_data] or file_data
    file_preset = settings.pop("preset", "default")
    if given_data:
        settings.setdefault("lessons", ())
    if (args.preset or file_preset) != "default":
        preset_settings = expand_preset(args.preset or file_preset, settings)
        settings = {name: value for name, value in preset_settings.items() if value is not None}
    conflicts = []
    if given_data and [path.resolve() for path in given_data] != [path.resolve() for path in data]:
        conflicts.append(f"DATA {' '.join(map(str, data)) or 'none'}")
    for name in ("pretrained", "weights", "camera"):  # the run may name a copy of the file, or another path to it
        paths = [Path(settings.get(name) or ""), Path(getattr(config, name) or "")]
        if all(map(Path.is_file, paths)) and filecmp.cmp(paths[0], paths[1], shallow=False):
            del settings[name]
    if config.recipe and Path(settings.get("recipe", "")).is_file():  # the run has the file's text
        del settings["recipe"]
    for name, value in settings.items():
        stored_value = getattr(config, name, None)
        if stored_value != (tuple(value) if isinstance(value, list) else value):
            conflicts.append(f"{name}={stored_value!r}")
    if conflicts:
        raise UserError(f"{directory} was started with {', '.join(conflicts)}, which --resume cannot change.")
    logger.info(f"Resuming {directory}.")
    output_path = args.out or Path(status.output_path)
    return TrainArguments(config, data, output_path, args.ray, status.name, directory, args.target)


def _parse_new_run(args: argparse.Namespace) -> TrainArguments:
    output_path = args.out or DEFAULT_OUTPUT_PATH
    settings = _read_settings(args)
    file_data = settings.pop("data", [])
    data = [*args.data, *args.more_data]
    if data and not args.lessons:  # DATA is a flag, so it overrides the lessons of a preset or a file
        settings["lessons"] = ()
    elif not args.lessons:
        data = file_data
    file_preset = settings.pop("preset", "default")
    preset = args.preset or file_preset
    is_wayve = preset == "wayve" or (preset == "default" and settings.get("net") == "wayve")
    if is_wayve and not data and "pretrained" not in settings:
        preset = "wayve-urban"
    if args.target and not settings.get("pretrained"):  # the car takes its throttle from the model
        settings.setdefault("pedals", "throttle")
    config = TrainConfig.from_preset(preset, **settings)
    if args.plugin and not config.pretrained and not settings.keys() & {"net", "heads", "inputs"}:
        logger.warning("--plugin only registers components. Select them with --net, --head or --input.")
    validate_data_source(data, config)
    if _is_conversion(config, settings, data, output_path):
        config = replace(config, epochs=0)
    return TrainArguments(config, data, output_path, args.ray, args.name, target=args.target)


def _is_conversion(config: TrainConfig, settings: dict[str, Any], data: list[Path], output_path: Path) -> bool:
    """Whether `--from` only converts: with `-n 0`, or if there is something to convert and no training option."""
    checkpoint = config.pretrained_checkpoint
    training_settings = settings.keys() - _CONVERSION_SETTINGS
    if config.epochs == 0:
        unused = sorted(training_settings - ({"epochs", "lessons"} if config.novelty or data else {"epochs"}))
        if unused:
            logger.warning(f"epochs=0 only converts the model, so it is not trained with {', '.join(unused)}.")
        return True
    if not checkpoint or data or training_settings or config.safety:
        return False
    return not checkpoint.metadata or output_path.suffix.lower() != ".h5"


def add_label_options(parser: argparse.ArgumentParser | argparse._ArgumentGroup) -> None:
    parser.add_argument(
        "--labels",
        choices=CHOICES["labels"],
        help="Label each image with the steering toward the driven path (default), or with the logged steering plus a "
        "side-camera offset.",
    )
    _add_number(parser, "--side-offset", "STEERING", "That offset, for --labels offset and for logs with no path")


def _add_number(parser: Any, flags: str, metavar: str, description: str, default: str | None = None) -> None:
    name = flags.split()[-1].removeprefix("--").replace("-", "_")
    parser.add_argument(
        *flags.split(),
        type=make_range_parser(*RANGES[name]),
        metavar=metavar,
        help=f"{description} (default: {default or getattr(TrainConfig, name)}).",
    )


def _create_parser(choices: Mapping[str, Collection[str]]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Train a network to steer as the driver in a recording did.")
    parser.add_argument(
        "data",
        nargs="*",
        type=Path,
        metavar="DATA",
        help="The recordings, zip files, Donkeycar tubs, logs to import or videos with a CSV to train on (default: the "
        "directory data; if that is empty, the training data of --from, or else the built-in expert's demonstrations).",
    )
    parser.add_argument(
        "-d",
        "--data",
        dest="more_data",
        action="append",
        default=[],
        type=Path,
        metavar="DATA",
        help="Add one more DATA.",
    )
    parser.add_argument(
        "--out", type=Path, help=f"The {', '.join(EXPORT_SUFFIXES)} file to write (default: {DEFAULT_OUTPUT_PATH})."
    )
    parser.add_argument(
        "--target",
        choices=EXPORT_TARGETS,
        help="Write a .tflite file that Donkeycar drives with --type tflite_linear. A new model then also learns the "
        "logged throttle (default: this project's own signature).",
    )
    parser.add_argument("--name", help="The name of the run's directory in saved_models (default: the date and time).")
    parser.add_argument(
        "--resume",
        nargs="?",
        const="",
        metavar="RUN",
        help="Continue this run from its last complete epoch, with its own data, settings and --out "
        "(default RUN: the latest unfinished one).",
    )
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="Read settings from this TOML file. Options override them."
    )
    presets = parser.add_mutually_exclusive_group()
    presets.add_argument(
        "--preset", choices=PRESETS, help="Start from these settings. A file and options override them."
    )
    presets.add_argument(
        "--town",
        dest="preset",
        action="store_const",
        const="town",
        help="Use the preset for driving in towns and on highways.",
    )
    add_plugin_option(parser)
    add_ray_option(parser)
    _add_network_options(parser.add_argument_group("network"))
    _add_data_options(parser.add_argument_group("data"), choices["augment"])
    _add_optimization_options(parser.add_argument_group("optimization"), choices)
    _add_method_options(parser.add_argument_group("methods"))
    return parser


def _add_network_options(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--net", metavar="NAME", help=f"The backbone: {', '.join(BACKBONES)} (default: {TrainConfig.net})."
    )
    group.add_argument(
        "--weights",
        metavar="SOURCE",
        help="The backbone's initial weights, or none. For --net town and wayve, a model file, or by default "
        "perception, the shipped encoder. For generalist, a model file or pretrained. For resnet18, a name on the "
        f"Hugging Face Hub or a .safetensors file (default: {resnet.DEFAULT_WEIGHTS}).",
    )
    group.add_argument(
        "--freeze-encoder",
        action=argparse.BooleanOptionalAction,
        help="With --net town or wayve, keep the encoder's initial weights, which trains faster.",
    )
    _add_number(group, "-k --dropout", "RATE", "The dropout rate")
    group.add_argument(
        "--from",
        dest="pretrained",
        type=Path,
        metavar="MODEL",
        help="Fine-tune this model, or with `pretrained` the shipped generalist. With -n 0 it is only converted, as "
        "is a third-party model or an export when no data or training option is given.",
    )
    group.add_argument(
        "--recipe", metavar="STEPS", help=f"The preprocessing that a third-party --from model expects: {RECIPE_HELP}."
    )


def _add_data_options(group: argparse._ArgumentGroup, augmentation_names: Collection[str]) -> None:
    group.add_argument(
        "--lessons",
        nargs="+",
        choices=DEMONSTRATION_NAMES,
        metavar="NAME",
        help="Train on these demonstrations of the built-in expert, in place of DATA: %(choices)s.",
    )
    add_camera_option(group)
    add_label_options(group)
    group.add_argument(
        "--augment", choices=augmentation_names, help=f"The augmentation (default: {TrainConfig.augment})."
    )
    group.add_argument(
        "--mirror",
        action=argparse.BooleanOptionalAction,
        help="Flip half of the images (default: unless the data has commands or known oncoming traffic).",
    )
    group.add_argument(
        "--balance",
        choices=CHOICES["balance"],
        help=f"What to balance the samples by (default: {TrainConfig.balance}).",
    )
    _add_number(group, "-t --validation-fraction", "FRACTION", "The fraction of the road that is used for validation")


def _add_optimization_options(group: argparse._ArgumentGroup, choices: Mapping[str, Collection[str]]) -> None:
    group.add_argument(
        "--optimizer", choices=choices["optimizer"], help=f"The optimizer (default: {TrainConfig.optimizer})."
    )
    group.add_argument(
        "--loss", choices=choices["loss"], help=f"The loss of the steering error (default: {TrainConfig.loss})."
    )
    _add_number(group, "-n --epochs", "N", "The number of epochs")
    _add_number(group, "-s --samples-per-epoch", "N", "The number of samples in an epoch", "estimated from the data")
    _add_number(group, "-b --batch-size", "N", "The number of samples in a batch")
    _add_number(group, "-l --learning-rate", "RATE", "The peak learning rate", "0.006, or less for trained weights")
    _add_number(group, "--seed", "N", "The random seed. The same seed and data give the same model")


def _add_method_options(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--command",
        choices=CHOICES["command"],
        help="How the network uses the navigation command (default: branched if the data has commands).",
    )
    group.add_argument(
        "--pedals", choices=CHOICES["pedals"], help="The head that controls the throttle and brake (default: none)."
    )
    for name, description in _SWITCHES.items():
        group.add_argument(f"--{name.replace('_', '-')}", action=argparse.BooleanOptionalAction, help=description)
    for type_name, registry in (("input", INPUTS), ("head", HEADS)):
        group.add_argument(
            f"--{type_name}",
            dest=f"{type_name}s",
            action="append",
            metavar="NAME",
            help=f"Add a registered {type_name}, such as one from --plugin: "
            f"{', '.join(name for name in registry if name not in OPTION_COMPONENTS) or 'none is loaded'}.",
        )
