"""The command line and the printed scores of `autoencoder.py`."""

import argparse
from pathlib import Path

from steerclone.algorithms.autoencoder.classes import CLASS_SOURCES, DEFAULT_CLASS_SOURCE
from steerclone.algorithms.autoencoder.evaluation import AutoencoderScores
from steerclone.algorithms.autoencoder.image_grids import DEFAULT_SAMPLE_COUNT
from steerclone.algorithms.autoencoder.inference import MODEL_FILE_NAME
from steerclone.cli.options import add_camera_option, make_range_parser, parse_seed
from steerclone.models.autoencoders import DEFAULT_KL_WEIGHTS, MODEL_TYPES, VARIATIONAL_TYPES
from steerclone.utils.errors import UserError

_SEED_HELP = "The random seed (default: %(default)s)."


def parse_autoencoder_arguments() -> argparse.Namespace:
    """Parse the command line. Raises UserError if an option does not apply to the model type."""
    parser = argparse.ArgumentParser(description="Train an autoencoder on a recording's images, or sample from one.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    summary = "Train an autoencoder, and write the model, its scores and three image grids."
    _add_train_options(commands.add_parser("train", help=summary, description=summary))
    summary = "Generate images by decoding random latents."
    _add_sample_options(commands.add_parser("sample", help=summary, description=summary))
    args = parser.parse_args()

    if args.command == "train" and args.model_type not in VARIATIONAL_TYPES:
        for flag, value in (("--beta", args.kl_weight), ("--by", args.class_source)):
            if value is not None:
                raise UserError(f"{flag} applies only to --kind vae and --kind cvae, not to --kind {args.model_type}.")
    return args


def print_scores(scores: AutoencoderScores) -> None:
    rows = {
        "Pixel error": scores.pixel_error,
        "Pixel error of the mean image": scores.baseline_pixel_error,
        "Mean IoU": scores.mean_iou,
        "Mean IoU of the mean image": scores.baseline_mean_iou,
        "Class accuracy of samples": scores.sample_accuracy,
        "Class accuracy of real images": scores.classifier_accuracy,
    }
    for label, value in rows.items():
        if value is not None:
            print(f"{label:<34}{value:.3f}")
    if not scores.beats_baseline:
        print("Warning: the model is no better than the mean image, so its scores are unreliable. Increase --samples.")


def _add_train_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data", nargs="+", type=Path, metavar="DATA", help="The recordings or Donkeycar tubs to train on."
    )
    add_camera_option(parser)
    parser.add_argument(
        "--kind",
        dest="model_type",
        choices=MODEL_TYPES,
        default="vae",
        help="The type of autoencoder (default: %(default)s).",
    )
    parser.add_argument(
        "--by",
        dest="class_source",
        choices=CLASS_SOURCES,
        help="The scene classes that condition a CVAE and score a VAE's samples: left, straight and right (bend), or "
        f"the recordings' directory names (recording). Only for vae and cvae (default: {DEFAULT_CLASS_SOURCE}).",
    )
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="The output directory to create (default: the value of --kind)."
    )
    parser.add_argument(
        "--latent",
        dest="latent_size",
        type=make_range_parser(int, 2, 256),
        default=32,
        metavar="N",
        help="The number of latent dimensions (default: %(default)s).",
    )
    parser.add_argument(
        "--beta",
        dest="kl_weight",
        type=make_range_parser(float, 1e-3, 1e4),
        metavar="WEIGHT",
        help="The weight of the KL divergence in the loss. Only for vae "
        f"(default: {DEFAULT_KL_WEIGHTS['vae']:g}) and cvae (default: {DEFAULT_KL_WEIGHTS['cvae']:g}).",
    )
    parser.add_argument(
        "-s",
        "--samples",
        dest="sample_count",
        type=make_range_parser(int, 1, 10**9),
        default=50_000,
        metavar="N",
        help="The total number of training samples (default: %(default)s).",
    )
    # The classifier uses the next seed, which must also fit in 32 bits.
    parser.add_argument("--seed", type=make_range_parser(int, 0, 2**32 - 2), default=0, metavar="N", help=_SEED_HELP)


def _add_sample_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", type=Path, metavar="MODEL", help=f"The output directory of `train`, or the {MODEL_FILE_NAME} in it."
    )
    parser.add_argument(
        "--class",
        dest="class_name",
        metavar="NAME",
        help="The scene class to generate. Only for a CVAE (default: all of its classes).",
    )
    parser.add_argument(
        "-n",
        "--count",
        dest="sample_count",
        type=make_range_parser(int, 1, 1000),
        default=DEFAULT_SAMPLE_COUNT,
        metavar="N",
        help="The number of images, rounded to whole rows if several classes are shown (default: %(default)s).",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("samples.png"),
        metavar="FILE",
        help="The .png or .jpg file to write (default: %(default)s).",
    )
    parser.add_argument("--seed", type=parse_seed, default=0, metavar="N", help=_SEED_HELP)
