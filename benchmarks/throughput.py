"""Each network's training rate, against the machine's matrix-multiply peak and other frameworks. `speed.py` runs it."""

import argparse
import importlib.util
import itertools
import logging
import math
import statistics
import threading
import time
import timeit
import unittest.mock
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from harness import Row, make_row, time_script
from threadpoolctl import threadpool_limits

import steerclone
from steerclone.training.prefetch import prefetch_batches
from steerclone.utils.parallel import get_cpu_count

logger = logging.getLogger(__name__)

TIMING_INTERVAL_S = 2.5
TIMING_INTERVAL_COUNT = 4
CPU_PEAK_MATRIX_SIZE = 2048
GPU_PEAK_MATRIX_SIZE = 16384
PEERS = ("torch", "jax")


class _ThroughputProbe:
    """Replaces `prefetch_batches`, and times training on prefetched batches and on one constant batch.

    The two sources alternate in short intervals, because the machine's speed drifts. The prefetcher does not slow
    the constant intervals, because it is idle once its buffer is full.
    """

    def __init__(self) -> None:
        self.stop_event = threading.Event()
        self.batch_rates: dict[str, list[float]] = {"constant": [], "prefetched": []}  #: per second, by interval

    def generate_batches(self, make_batch: Callable[[int], Any], step_count: int, *, has_gpu: bool) -> Iterator[Any]:
        sources = {
            "constant": itertools.repeat(make_batch(0)),
            "prefetched": prefetch_batches(make_batch, step_count, has_gpu=has_gpu),
        }
        for _ in range(TIMING_INTERVAL_COUNT):
            for name, batches in sources.items():
                yield from itertools.islice(batches, 2)  # warmup
                start_s = time.perf_counter()
                batch_count = 0
                while (elapsed_s := time.perf_counter() - start_s) < TIMING_INTERVAL_S:
                    yield next(batches)
                    batch_count += 1
                self.batch_rates[name].append(batch_count / elapsed_s)
        self.stop_event.set()
        yield make_batch(0)


def measure_peak_flops_per_s() -> float:
    """Return the best rate of a float32 matrix product on the GPU if training uses one, and otherwise on all cores."""
    from steerclone.backend import HAS_GPU, ops

    size = GPU_PEAK_MATRIX_SIZE if HAS_GPU else CPU_PEAK_MATRIX_SIZE
    matrix = np.random.default_rng(0).random((size, size), np.float32)
    operand = ops.convert_to_tensor(matrix) if HAS_GPU else matrix
    with threadpool_limits(get_cpu_count()):  # reading an element waits for the GPU
        return 2 * size**3 / min(timeit.repeat(lambda: float((operand @ operand)[0, 0]), number=1, repeat=10))


def count_training_flops_per_sample(model: Any) -> int | None:
    """Count the floating-point operations of each layer's output, its weights' gradient and its input's gradient.

    The first trained layer needs no gradient of its input. Returns None if a nested model hides its layers' shapes.
    """
    if any(hasattr(layer, "layers") for layer in model.layers):
        return None
    layer_flops = [
        2 * math.prod(layer.kernel.shape) * math.prod(layer.output.shape[1:-1])
        for layer in model.layers
        if layer.trainable and hasattr(layer, "kernel")
    ]
    return 3 * sum(layer_flops) - layer_flops[0]


def measure_throughput(args: argparse.Namespace, work_directory: Path) -> Iterator[Row]:
    """Measure each backbone's training rate with the real input pipeline, against a constant batch."""
    from steerclone.models.registry import BACKBONES
    from steerclone.training import loop

    for backbone_name in args.nets or BACKBONES:
        peak_flops_per_s = measure_peak_flops_per_s()
        config = steerclone.TrainConfig(
            net=backbone_name, epochs=1, samples_per_epoch=10**8, validation_fraction=0, novelty=False
        )
        dataset = steerclone.load_dataset(args.data, config, quiet=True)
        probe = _ThroughputProbe()
        with unittest.mock.patch.object(loop, "prefetch_batches", probe.generate_batches):
            result = steerclone.train_model(dataset, config, stop_event=probe.stop_event)
        rates = {name: config.batch_size * statistics.median(values) for name, values in probe.batch_rates.items()}
        row = make_row(f"feeding-{backbone_name}", rates["prefetched"], rates["constant"], "samples/s", goal=0.85)
        if flops_per_sample := count_training_flops_per_sample(result.keras_model):
            flops_per_s = rates["prefetched"] * flops_per_sample
            row |= {"peak_gflops": peak_flops_per_s / 1e9, "fraction_of_peak": flops_per_s / peak_flops_per_s}
        yield row
        if backbone_name == "pilotnet-2016":
            yield from _compare_with_peers(rates["constant"], config.batch_size, work_directory)


def _compare_with_peers(rate: float, batch_size: int, work_directory: Path) -> Iterator[Row]:
    """The peers do less work than this package: they have Adam in place of Muon, and no dropout or color layer."""
    for peer in PEERS:
        if importlib.util.find_spec(peer):
            peer_rate = float(time_script("benchmarks/peers.py", peer, batch_size, cwd=work_directory).stdout)
            yield make_row(f"pilotnet-2016-{peer}", rate, peer_rate, "samples/s", goal=1)
        else:
            logger.info(f"pilotnet-2016-{peer}: skipped, because {peer} is not installed")
