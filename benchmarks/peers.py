"""NVIDIA's PilotNet in plain PyTorch and in plain JAX, trained with Adam on one constant batch.

python benchmarks/peers.py torch|jax BATCH_SIZE     # prints the samples per second

Nothing here uses steerclone. No image is read or augmented, so each rate is an upper bound for a real training script.
"""

import argparse
import itertools
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

IMAGE_SHAPE = (66, 200, 3)
CONVOLUTIONS = ((3, 24, 5, 2), (24, 36, 5, 2), (36, 48, 5, 2), (48, 64, 3, 1), (64, 64, 3, 1))  # in, out, size, stride
DENSE_SIZES = (1152, 100, 50, 10, 1)
WARMUP_STEP_COUNT = 3
DURATION_S = 10.0

type StepFunction = Callable[[], float]  #: trains on one batch, and returns its loss


def create_torch_step(images: Any, steering: Any) -> StepFunction:
    import torch
    from torch import nn

    layers = [layer for arguments in CONVOLUTIONS for layer in (nn.Conv2d(*arguments), nn.ELU())]
    layers.append(nn.Flatten())
    layers += [layer for sizes in itertools.pairwise(DENSE_SIZES) for layer in (nn.Linear(*sizes), nn.ELU())]
    model = nn.Sequential(*layers[:-1]).to(memory_format=torch.channels_last)  # the faster layout on a CPU
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    inputs = torch.from_numpy(images).permute(0, 3, 1, 2)
    targets = torch.from_numpy(steering)

    def run_step() -> float:
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        return loss.item()

    return run_step


def create_jax_step(images: Any, steering: Any) -> StepFunction:
    import jax
    import optax

    rng = np.random.default_rng(0)
    shapes = [(size, size, in_count, out_count) for in_count, out_count, size, _ in CONVOLUTIONS]
    parameters = [
        (rng.standard_normal(shape, np.float32) / math.sqrt(math.prod(shape[:-1])), np.zeros(shape[-1], np.float32))
        for shape in (*shapes, *itertools.pairwise(DENSE_SIZES))
    ]
    optimizer = optax.adam(1e-4)
    state = parameters, optimizer.init(parameters)

    def compute_loss(parameters: Any, features: Any, targets: Any) -> Any:
        for (kernel, bias), (*_, stride) in zip(parameters, CONVOLUTIONS, strict=False):
            layout = ("NHWC", "HWIO", "NHWC")
            features = jax.lax.conv_general_dilated(features, kernel, (stride, stride), "VALID", None, None, layout)
            features = jax.nn.elu(features + bias)
        features = features.reshape(len(features), -1)
        *hidden_parameters, (output_kernel, output_bias) = parameters[len(CONVOLUTIONS) :]
        for kernel, bias in hidden_parameters:
            features = jax.nn.elu(features @ kernel + bias)
        return ((features @ output_kernel + output_bias - targets) ** 2).mean()

    @jax.jit
    def update_state(state: Any, inputs: Any, targets: Any) -> Any:
        parameters, optimizer_state = state
        loss, gradients = jax.value_and_grad(compute_loss)(parameters, inputs, targets)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state)
        return (optax.apply_updates(parameters, updates), optimizer_state), loss

    def run_step() -> float:
        nonlocal state
        state, loss = update_state(state, images, steering)
        return float(loss)

    return run_step


STEP_FACTORIES = {"torch": create_torch_step, "jax": create_jax_step}


def measure_step_rate(run_step: StepFunction) -> float:
    for _ in range(WARMUP_STEP_COUNT):
        run_step()
    step_count = 0
    start_s = time.perf_counter()
    while (elapsed_s := time.perf_counter() - start_s) < DURATION_S:
        run_step()
        step_count += 1
    return step_count / elapsed_s


def main() -> None:
    parser = argparse.ArgumentParser(description="Print the training rate of PilotNet in another framework.")
    parser.add_argument("framework", choices=STEP_FACTORIES, help="The framework.")
    parser.add_argument("batch_size", type=int, help="The number of samples in a batch.")
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    images = rng.standard_normal((args.batch_size, *IMAGE_SHAPE), np.float32)
    steering = rng.standard_normal((args.batch_size, 1), np.float32)
    print(args.batch_size * measure_step_rate(STEP_FACTORIES[args.framework](images, steering)))


if __name__ == "__main__":
    main()
