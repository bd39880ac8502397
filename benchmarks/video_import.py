"""The time and the peak memory of importing a 1080p video with its CSV, and of training on it.

python benchmarks/video_import.py [--seconds 3600] [--json FILE|-]

One second of synthetic road is encoded, and its packets are repeated, so a long video is quick to make. It has fewer
bits than a camera's, so it decodes faster. The frames are cached in a temporary directory on Linux only.
"""

import argparse
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import av
import cv2
import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from harness import Row, run_benchmark, time_script

from steerclone.cli.console import run_command
from steerclone.utils import files

FRAME_RATE_HZ = 30
LOG_RATE_HZ = 100
WIDTH = 1920
HEIGHT = 1080
GOAL_GB = 4.0  # for an hour


def write_clip(path: Path) -> None:
    """Write one second in which a texture expands from the center, as in forward motion."""
    texture = np.random.default_rng(0).integers(0, 256, (HEIGHT // 16, WIDTH // 16, 3), np.uint8)
    image = cv2.resize(texture, (WIDTH, HEIGHT))
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", FRAME_RATE_HZ, {"preset": "ultrafast"}, width=WIDTH, height=HEIGHT)
        for index in range(FRAME_RATE_HZ):
            zoom = cv2.getRotationMatrix2D((WIDTH / 2, HEIGHT / 2), 0, 1.01**index)
            pixels = cv2.warpAffine(image, zoom, (WIDTH, HEIGHT)).astype(np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())


def repeat_clip(clip_path: Path, video_path: Path, duration_s: int) -> None:
    with av.open(clip_path) as clip, av.open(video_path, "w") as video:
        stream = video.add_stream_from_template(clip.streams.video[0])
        for second in range(duration_s):
            clip.seek(0)
            for packet in clip.demux(video=0):
                if packet.pts is not None and packet.time_base:
                    packet.pts += round(second / packet.time_base)
                    packet.dts = packet.pts  # the preset has no B-frames
                    packet.stream = stream
                    video.mux(packet)


def measure_import(args: argparse.Namespace, work_directory: Path) -> Iterator[Row]:
    cache_directory = work_directory / "cache"
    os.environ["XDG_CACHE_HOME"] = str(cache_directory)
    video_path = work_directory / "drive.mp4"
    write_clip(work_directory / "clip.mp4")
    repeat_clip(work_directory / "clip.mp4", video_path, args.seconds)
    times_s = np.arange(args.seconds * LOG_RATE_HZ) / LOG_RATE_HZ
    rows = np.column_stack([times_s, np.sin(times_s) / 2, np.full(len(times_s), 10)]).tolist()
    files.write_csv(video_path.with_suffix(".csv"), ("time_s", "steering", "speed_mps"), rows)

    commands = {"import": ["preprocess.py"], "train": ["model.py", "-n", "1", "-s", str(args.samples)]}
    for name, (script, *options) in commands.items():
        if name == "train" and not args.samples:
            continue
        result = time_script(script, video_path, *options, cwd=work_directory)
        yield {
            "name": name,
            "video_s": args.seconds,
            "seconds": result.seconds,
            "peak_gb": result.peak_gb,
            "goal_gb": GOAL_GB,
            "cache_gb": sum(path.stat().st_size for path in cache_directory.rglob("*.jpg")) / 1e9,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=int, default=3600, help="The length of the video.")
    parser.add_argument("--samples", type=int, default=4096, help="The samples to train on; 0 skips training.")
    run_benchmark(parser, measure_import)


if __name__ == "__main__":
    run_command(main)
