"""Time one frame of a `--target donkeycar` export against Donkeycar's linear pilot, in the same interpreter.

    python benchmarks/donkeycar_latency.py car.tflite

The linear pilot has random weights and the same frame size, and is converted by TensorFlow as Donkeycar 5.4 does it.
Both run on one thread. Their calls alternate, so that other load on the machine affects them equally.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from donkeycar_baseline import build_linear_pilot

from steerclone.core.arrays import FloatArray, Image
from steerclone.model_io.donkeycar import INPUT_NAME, PIXEL_DIVISOR

WARM_UP_CALL_COUNT = 20


def convert_linear_pilot(frame_shape: tuple[int, ...]) -> bytes:
    import tensorflow as tf

    input_spec = tf.TensorSpec((1, *frame_shape), tf.float32, INPUT_NAME)
    function = tf.function(build_linear_pilot(frame_shape), input_signature=[input_spec])
    return tf.lite.TFLiteConverter.from_concrete_functions([function.get_concrete_function()], function).convert()


def create_inference_call(flatbuffer: bytes, frame: Image, *, includes_scaling: bool) -> Callable[[], object]:
    """Return a function that runs the interpreter on `frame`, optionally with Donkeycar's NumPy scaling before it."""
    interpreter = Interpreter(model_content=flatbuffer, num_threads=1)
    interpreter.allocate_tensors()
    input_index = interpreter.get_input_details()[0]["index"]
    output_indices = [details["index"] for details in interpreter.get_output_details()]
    scaled_frame = scale_frame(frame)

    def run_inference() -> object:
        interpreter.set_tensor(input_index, scale_frame(frame) if includes_scaling else scaled_frame)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in output_indices]

    return run_inference


def scale_frame(frame: Image) -> FloatArray:
    return (frame[None].astype(np.float64) * (1 / PIXEL_DIVISOR)).astype(np.float32)


def measure_median_times_ms(calls: Sequence[Callable[[], object]], call_count: int) -> list[float]:
    times_s = np.empty((WARM_UP_CALL_COUNT + call_count, len(calls)))
    for row in times_s:
        for index, call in enumerate(calls):
            start_s = time.perf_counter()
            call()
            row[index] = time.perf_counter() - start_s
    return (1000 * np.median(times_s[WARM_UP_CALL_COUNT:], axis=0)).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="A .tflite file from model.py --target donkeycar.")
    parser.add_argument("--calls", type=int, default=500, help="Time each model this many times (default: 500).")
    args = parser.parse_args()

    flatbuffer = args.model.read_bytes()
    frame_shape = tuple(Interpreter(model_content=flatbuffer).get_input_details()[0]["shape"][1:].tolist())
    flatbuffers = [flatbuffer, convert_linear_pilot(frame_shape)]
    frame = np.random.default_rng(0).integers(0, 256, frame_shape, np.uint8)
    print(f"| Frame of shape {frame_shape} | {args.model.name} | Linear pilot | Speedup |\n|---|---|---|---|")
    for title, includes_scaling in (("Interpreter", False), ("With pixel scaling", True)):
        calls = [create_inference_call(data, frame, includes_scaling=includes_scaling) for data in flatbuffers]
        model_ms, baseline_ms = measure_median_times_ms(calls, args.calls)
        print(f"| {title} | {model_ms:.3f} ms | {baseline_ms:.3f} ms | {baseline_ms / model_ms:.1f}x |")


if __name__ == "__main__":
    main()
