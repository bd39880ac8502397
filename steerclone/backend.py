"""The only importer of Keras, TensorFlow and JAX.

The import takes seconds, so it happens at the first `from steerclone.backend import keras`. Write that line inside the
function that needs it.
"""

import contextlib
import functools
import gc
import importlib
import importlib.util
import logging
import os
import random
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

from steerclone.core.arrays import FloatArray
from steerclone.utils.logs import suppress_native_stderr

_BACKEND_VARIABLE = "STEERCLONE_BACKEND"
#: Set by `configure_backend`. It is in the environment so that worker processes inherit it.
_CONFIGURED_VARIABLE = "_STEERCLONE_OWNS_PROCESS"


def configure_backend() -> None:
    """Tune this process for training speed. The commands call this; library calls never do.

    It selects JAX if that has a GPU and TensorFlow otherwise (`STEERCLONE_BACKEND` overrides the choice), sets
    TensorFlow's thread counts and log level, and exempts the imported modules from garbage collection. Call it before
    Keras is imported.
    """
    os.environ[_CONFIGURED_VARIABLE] = "1"
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # 1.5 times as fast, but off by default on some processors
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or one run would take the whole GPU


def __getattr__(name: str) -> Any:
    """Provide `keras`, `ops`, `tf`, `jax` and `HAS_GPU`, importing them at the first use."""
    if name == "jax":
        return importlib.import_module("jax")
    if name not in ("keras", "ops", "tf", "HAS_GPU"):
        raise AttributeError(name)
    return getattr(_load_backend(), name)


@contextlib.contextmanager
def seed_keras(seed: int) -> Iterator[None]:
    """Seed the layers that are created in this block, and then restore the global random generators."""
    keras = _load_backend().keras
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    keras.utils.set_random_seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def make_gradient_function(function: Callable[[Any], Any]) -> Callable[[FloatArray], tuple[FloatArray, FloatArray]]:
    """Compile a function that returns `function`'s value for each sample of a batch, and the batch's gradient."""
    backend = _load_backend()

    def evaluate_on_tensorflow(batch: Any) -> tuple[Any, Any]:
        with backend.tf.GradientTape() as tape:
            tape.watch(batch)
            values = function(batch)
        return values, tape.gradient(values, batch, unconnected_gradients="zero")

    if backend.keras.backend.backend() == "jax":
        jax = importlib.import_module("jax")
        compute_gradient = jax.grad(lambda batch: function(batch).sum())
        compiled = jax.jit(lambda batch: (function(batch), compute_gradient(batch)))
    else:
        compiled = backend.tf.function(evaluate_on_tensorflow, autograph=False)

    def evaluate_batch(batch: FloatArray) -> tuple[FloatArray, FloatArray]:
        values, gradient = compiled(batch.astype(np.float32))
        return np.asarray(values), np.asarray(gradient)

    return evaluate_batch


@functools.cache
def _load_backend() -> SimpleNamespace:
    if _CONFIGURED_VARIABLE not in os.environ:
        return _import_keras()

    # The import creates a million objects that are never freed. Scanning them for garbage would take a second.
    gc.disable()
    os.environ["KERAS_BACKEND"] = os.environ.get(_BACKEND_VARIABLE) or ("jax" if _has_jax_gpu() else "tensorflow")
    with _block_import("scipy.signal"):  # a fifth of Keras's import time, for an optional reader of audio files
        backend = _import_keras()
    gc.freeze()
    gc.enable()
    if backend.keras.backend.backend() == "tensorflow":
        backend.tf.get_logger().setLevel(logging.ERROR)
        # Small convolutions gain little from intra-op threads. The train step gives each core a shard of the batch
        # instead, which is 1.5 times as fast and gives the same sums on any number of cores.
        with contextlib.suppress(RuntimeError):  # too late if the caller has already used TensorFlow
            backend.tf.config.threading.set_intra_op_parallelism_threads(1)
            backend.tf.config.threading.set_inter_op_parallelism_threads(os.process_cpu_count() or 1)
    logging.getLogger("absl").setLevel(logging.ERROR)  # it calls every .h5 file "legacy"
    return backend


@contextlib.contextmanager
def _block_import(module_name: str) -> Iterator[None]:
    """Make importing `module_name` raise ImportError in this block, unless it is already imported."""
    modules: dict[str, Any] = sys.modules
    modules.setdefault(module_name, None)
    try:
        yield
    finally:
        if modules[module_name] is None:
            del modules[module_name]


def _import_keras() -> SimpleNamespace:
    with suppress_native_stderr():
        keras = importlib.import_module("keras")
        # Even on JAX, Keras would import TensorFlow later, outside this block.
        tf: Any = importlib.util.find_spec("tensorflow") and importlib.import_module("tensorflow")
        is_tensorflow = keras.backend.backend() == "tensorflow"
        has_gpu = bool(tf.config.list_physical_devices("GPU")) if is_tensorflow else _has_jax_gpu()
    return SimpleNamespace(keras=keras, ops=keras.ops, tf=tf, HAS_GPU=has_gpu)


def _has_jax_gpu() -> bool:
    if not importlib.util.find_spec("jax_plugins"):  # spares everyone else the import of JAX
        return False
    with suppress_native_stderr():
        return importlib.import_module("jax").default_backend() == "gpu"
