"""Train an autoencoder on a recording's images, or generate images with one.

    python autoencoder.py train DATA --kind cvae      # writes cvae/, with the model, its scores and three image grids
    python autoencoder.py sample cvae --class left    # writes samples.png

`steerclone/models/autoencoders.py` compares the five types, and has their networks and losses.
"""

if __name__ == "__main__":  # before the slow imports, so that Ctrl-C during them gives no traceback
    from steerclone.cli.process import prepare_startup

    prepare_startup()

import argparse
from dataclasses import replace
from pathlib import Path

from steerclone.algorithms.autoencoder import image_grids
from steerclone.algorithms.autoencoder.dataset import DATASET_OPTIONS, prepare_dataset
from steerclone.algorithms.autoencoder.evaluation import compute_scores, reconstruct_validation_set
from steerclone.algorithms.autoencoder.inference import MODEL_FILE_NAME, AutoencoderRunner
from steerclone.algorithms.autoencoder.training import train_autoencoder
from steerclone.cli.autoencoder_command import parse_autoencoder_arguments, print_scores
from steerclone.cli.console import run_command
from steerclone.cli.outputs import validate_output
from steerclone.core.warp import InputCrop
from steerclone.models.autoencoders import DEFAULT_KL_WEIGHTS, AutoencoderConfig
from steerclone.scripts import augment, preprocess
from steerclone.training.config import TrainConfig
from steerclone.utils import files
from steerclone.utils.errors import UserError


def create_augmenter(crop: InputCrop, seed: int, *, flip: bool, distort: bool) -> augment.Augmenter:
    """Keep the recorded pose and lighting. The model does not drive, so even a keep-right road can be flipped."""
    config = replace(
        augment.AUGMENTATIONS["none"], flip_probability=0.5 if flip else 0.0, flip_any_road=True, distort=distort
    )
    return augment.Augmenter(config, crop, seed, TrainConfig.side_offset)


def run_training(args: argparse.Namespace) -> None:
    output_directory = args.out or Path(args.model_type)
    files.validate_new_directory(output_directory)

    kl_weight = args.kl_weight or DEFAULT_KL_WEIGHTS.get(args.model_type, 0.0)
    config = AutoencoderConfig(args.model_type, args.latent_size, kl_weight)
    dataset = preprocess.load_dataset(args.data, replace(DATASET_OPTIONS, camera=args.camera))
    data = prepare_dataset(dataset, config, args.class_source, create_augmenter, args.seed)

    with files.create_directory_atomically(output_directory) as partial_directory:
        model_path = partial_directory / MODEL_FILE_NAME
        train_autoencoder(data, args.sample_count, model_path)

        runner = AutoencoderRunner(model_path)  # evaluates the saved file, as `sample` will run it
        reconstructions = reconstruct_validation_set(data, runner)
        image_grids.write_reconstruction_grid(partial_directory / "reconstructions.png", reconstructions)
        image_grids.write_interpolation_grid(partial_directory / "walks.png", runner, reconstructions)
        image_grids.write_sample_grid(partial_directory / "samples.png", runner)

        scores = compute_scores(data, runner, reconstructions)
        files.write_json(partial_directory / "scores.json", scores.to_json())

    print_scores(scores)
    print(f"Wrote {output_directory / MODEL_FILE_NAME}, with reconstructions.png, samples.png and walks.png.")


def run_sampling(args: argparse.Namespace) -> None:
    validate_output(args.out, ".png", ".jpg", inputs=[args.model])
    runner = AutoencoderRunner(args.model / MODEL_FILE_NAME if args.model.is_dir() else args.model)

    class_names = runner.config.class_names
    if args.class_name is not None and not class_names:
        raise UserError(f"--class applies only to a CVAE, but {args.model} has --kind {runner.config.model_type}.")
    if args.class_name is not None and args.class_name not in class_names:
        raise UserError(f"there is no class {args.class_name!r}: {args.model} has {', '.join(class_names)}.")

    image_grids.write_sample_grid(args.out, runner, args.class_name, args.sample_count, args.seed)
    print(args.out)


def main() -> None:
    args = parse_autoencoder_arguments()
    if args.command == "train":
        run_training(args)
    else:
        run_sampling(args)


if __name__ == "__main__":
    run_command(main)
