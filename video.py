"""Encode a directory of frames, or a recording, as an MP4.

python video.py run1       # writes run1.mp4, which plays in real time
python video.py run1 --model model.h5      # with the model's saliency and predicted path
python video.py TUB        # a tub or any other recording, with its logged steering
"""

if __name__ == "__main__":  # before the slow imports, so that Ctrl-C during them gives no traceback
    from steerclone.cli.process import prepare_startup

    prepare_startup()

import argparse
import os
from pathlib import Path

from steerclone.cli.console import run_command
from steerclone.cli.options import add_camera_option, add_plugin_option, make_range_parser
from steerclone.cli.outputs import validate_output
from steerclone.datasets.archives import is_archive
from steerclone.datasets.discovery import find_own_log, is_image_directory, probe_logs
from steerclone.datasets.importers.formats import find_logged_videos, find_options_file, find_unpaired_files
from steerclone.datasets.layout import LOG_NAME, is_video
from steerclone.model_io.preprocessing import RECIPE_HELP
from steerclone.reporting.frames_video import SUFFIXES, find_frames, list_images, write_frames_video
from steerclone.utils.text import format_count
from steerclone.visualization.video import VideoWriter


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Encode a directory of frames, or a recording, as SOURCE.mp4.")
    parser.add_argument(
        "source",
        type=Path,
        metavar="SOURCE",
        help="A directory of frames, or a recording (a directory, log, zip file or tub), whose steering is drawn.",
    )
    parser.add_argument(
        "--fps",
        type=make_range_parser(float, 0.1, 1000),
        metavar="N",
        help="Play this many frames per second (default: real time, from the timestamps in the log or the file names).",
    )
    parser.add_argument(
        "--out",
        type=Path,
        metavar="FILE",
        help="Write the video to this file (default: SOURCE.mp4, or SOURCE-saliency.mp4 with --model).",
    )
    parser.add_argument(
        "--model",
        type=Path,
        help="Overlay the steering and predicted path of this model file or FILE.py:NAME, and the saliency of a Keras "
        "model (default: no model).",
    )
    parser.add_argument(
        "--recipe",
        metavar="STEPS",
        help=f"Apply this preprocessing, for a model that does not contain its own: {RECIPE_HELP}",
    )
    add_camera_option(parser, "a recording")
    add_plugin_option(parser)
    args = parser.parse_args()
    args.source = normalize_source(args.source)
    if args.recipe and not args.model:
        parser.error("--recipe needs --model")
    if args.camera and not is_recording(args.source):
        parser.error("--camera needs a recording; a directory of frames is drawn with the camera of --model")
    return args


def normalize_source(source: Path) -> Path:
    """Resolve `.` and `..`, and replace the image directory of a tub or an imported log by its recording.

    The IMG directory of a `driving_log.csv` stays a directory of frames, because its file names have the timestamps.
    """
    if source.name in ("", ".."):
        source = source.resolve()
    if source.is_dir() and is_image_directory(source) and not find_own_log(source):
        log_path = find_own_log(source.parent)
        if log_path and log_path.name.lower() != LOG_NAME:
            return normalize_source(source.parent)
    return source


def is_recording(source: Path) -> bool:
    if source.is_dir():
        if find_own_log(source):
            return True
        if list_images(source):
            return False
        unpaired_videos, _ = find_unpaired_files(source)
        return bool(probe_logs(source) or find_logged_videos(source) or unpaired_videos)
    if is_video(source) and source.is_file():  # without a log, it is an earlier output that was named by mistake
        unpaired_videos, _ = find_unpaired_files(source.parent)
        may_have_log = source in unpaired_videos and not source.with_suffix("").is_dir()
        return bool(may_have_log or source in find_logged_videos(source.parent) or find_options_file(source))
    return source.is_file() and source.suffix.lower() not in SUFFIXES


def select_output(args: argparse.Namespace, stem: Path, imported_path: Path | None = None) -> Path:
    """Return the validated `--out`, or else the default name that begins with `stem`."""
    output_path: Path = args.out or stem.with_name(stem.name + ("-saliency.mp4" if args.model else ".mp4"))
    validate_output(output_path, ".mp4", inputs=[args.model, args.source, imported_path])
    return output_path


def encode_frames(args: argparse.Namespace, directory: Path) -> tuple[Path, VideoWriter]:
    frames = find_frames(directory)
    # The video of a recording's IMG directory is written outside the recording.
    stem = Path(directory.absolute().parent.name) if is_image_directory(directory) else directory
    output_path = select_output(args, stem)
    return output_path, write_frames_video(frames, output_path, args.fps, args.model, args.recipe)


def encode_recording(args: argparse.Namespace, source: Path) -> tuple[Path, VideoWriter]:
    from steerclone.datasets.recording import load_recording  # with pandas, which a directory of frames does not need
    from steerclone.reporting.recording_video import write_recording_video

    recording = load_recording(source, camera=args.camera)
    if source.is_dir():
        stem = source
    elif is_archive(source.name):
        stem = source.with_suffix("")
    else:  # the output is beside the recording's directory, whichever of its files is named
        stem = Path(os.path.abspath(source)).parent  # noqa: PTH100, since `resolve` would follow links
    has_own_name = recording.name != recording.log_path.absolute().parent.name  # a directory may have several
    if has_own_name and not is_archive(source.name):
        stem = stem.with_name(f"{stem.name}-{recording.name}")
    if recording.imported_path and is_video(recording.imported_path):  # which may have the default name
        stem = stem.with_name(f"{stem.name}-steering")
    output_path = select_output(args, stem, recording.imported_path)
    return output_path, write_recording_video(recording, output_path, args.fps, args.model, args.recipe)


def main() -> None:
    args = parse_arguments()
    source = args.source
    output_path, writer = encode_recording(args, source) if is_recording(source) else encode_frames(args, source)
    print(f"{output_path}: {format_count(writer.frame_count, 'frame')}, {writer.duration_s:.1f} s")


if __name__ == "__main__":
    run_command(main)
