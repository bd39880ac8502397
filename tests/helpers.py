"""Synthetic recordings and models, and running the scripts as a user would."""

import base64
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import h5py
import numpy as np
from forked_scripts import IS_FORK_SAFE, run_forked

from steerclone.core import geometry
from steerclone.core.camera import UNITY_CAMERA
from steerclone.core.images import encode_jpeg
from steerclone.core.types import Action
from steerclone.core.vehicle import BicycleModel
from steerclone.datasets.timestamps import format_timestamp

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"
SCRIPT_TIMEOUT_S = 400
START_MS = 1_600_000_000_000
GRAY_JPEG = encode_jpeg(np.full(geometry.FRAME_SHAPE, 120, np.uint8))


def build_command(script, *args):
    return [sys.executable, str(ROOT / script), *map(str, args)]


def run_script(script, *args, cwd, ok=True, new_interpreter=False):
    """Run a script in another process. forked_scripts.py says which tests need `new_interpreter`, which is slower."""
    command = build_command(script, *args)
    if new_interpreter or not IS_FORK_SAFE:
        result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=SCRIPT_TIMEOUT_S)
    else:
        result = run_forked(command, cwd, SCRIPT_TIMEOUT_S)
    assert "Traceback" not in result.stderr, result.stderr
    assert (result.returncode == 0) == ok, result.stderr
    return result


def run_expecting_error(script, *args, cwd, new_interpreter=False):
    """Return the one line that a command fails with."""
    (line,) = run_script(script, *args, cwd=cwd, ok=False, new_interpreter=new_interpreter).stderr.splitlines()
    return line


def read_python_examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def wait_until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition was not met before the timeout"
        time.sleep(0.02)
    return result


class ServerProcess:
    """A script that listens on a free loopback port."""

    def __init__(self, args, directory, script="drive.py"):
        self._log = directory / f"drive-{time.monotonic_ns()}.log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(build_command(script, *args, "--port", 0), cwd=directory, stderr=log)
        wait_until(lambda: "http://" in self.stderr or self.process.poll() is not None)
        assert "http://" in self.stderr, self.stderr
        self.port = int(re.search(r"127.0.0.1:(\d+)", self.stderr)[1])

    @property
    def stderr(self):
        return self._log.read_text()

    def interrupt(self):
        self.process.send_signal(signal.SIGINT)
        assert self.process.wait(30) == 0
        assert "Traceback" not in self.stderr


class ScriptedPolicy:
    def __init__(self, steer, throttle=0.0):
        self.steer = steer
        self.throttle = throttle

    def reset(self):
        pass

    def select_action(self, observation):
        return Action(self.steer(observation), self.throttle)


def get_image_names(row, step_ms=100):
    return [f"{camera}_{format_timestamp(START_MS + row * step_ms)}.jpg" for camera in geometry.CAMERAS]


def write_recording(directory, controls, rows=None):
    """Gray images with a log of these (steering, throttle, brake, speed). `rows` says when each was taken."""
    (directory / "IMG").mkdir(parents=True)
    lines = []
    for row, values in zip(rows or range(len(controls)), controls, strict=True):
        for name in get_image_names(row):
            (directory / "IMG" / name).write_bytes(GRAY_JPEG)
        lines.append(",".join([*(f"C:\\data\\IMG\\{name}" for name in get_image_names(row)), *map(str, values)]))
    (directory / "driving_log.csv").write_text("\n".join(lines) + "\n")
    return directory


def render_ground(get_ground_color, x_m, z_m, heading_rad):
    """An exact image of flat ground, whose color is `get_ground_color(x, z)`, from a camera at this pose."""
    rows, columns = np.mgrid[: geometry.FRAME_HEIGHT, : geometry.FRAME_WIDTH]
    to_world = (
        geometry.make_rotation(heading_rad) @ UNITY_CAMERA.make_rotation() @ np.linalg.inv(UNITY_CAMERA.intrinsics)
    )
    rays = (np.stack([columns, rows, np.ones_like(rows)], -1) @ to_world.T).astype(np.float32)
    distance_m = geometry.CAMERA_HEIGHT_M / np.maximum(rays[..., 1], 0.01)
    image = get_ground_color(np.float32(x_m) + distance_m * rays[..., 0], np.float32(z_m) + distance_m * rays[..., 2])
    image[rays[..., 1] < 0.01] = (150, 180, 230)
    return image.astype(np.uint8)


def draw_recording(directory, rows, phase=0.0):
    """A drive at 20 mph along a winding gray road on grass, seen by all three cameras."""

    def get_center_x_m(z_m):
        return 7 * np.sin(z_m / 19 + phase) + 1.5 * np.sin(z_m / 8.3)

    def get_ground_color(x_m, z_m):
        palette = np.array([(110, 110, 115), (235, 220, 90), (70, 130, 50)], np.uint8)
        return palette[np.digitize(np.abs(x_m - get_center_x_m(z_m)), (3.4, 3.8))]

    car = BicycleModel(
        get_center_x_m(0), 0, np.arctan(get_center_x_m(1) - get_center_x_m(0)), 20 * geometry.MPS_PER_MPH
    )
    controls = []
    images = {}
    for row in range(rows):
        steering = float(
            geometry.compute_pursuit_steering(
                *geometry.transform_to_vehicle_frame(car.heading_rad, get_center_x_m(car.z_m + 5) - car.x_m, 5.0)
            )
        )
        controls.append((round(steering, 5), 0.2, 0, 20))
        x_m, z_m = car.get_camera_position_m()
        for name, right_m in zip(get_image_names(row), geometry.CAMERA_RIGHT_M, strict=True):
            position_m = (x_m + right_m * np.cos(car.heading_rad), z_m - right_m * np.sin(car.heading_rad))
            images[name] = encode_jpeg(render_ground(get_ground_color, *position_m, car.heading_rad))
        car.integrate_pose(steering, 0.1)
    write_recording(directory, controls)
    for name, jpeg in images.items():
        (directory / "IMG" / name).write_bytes(jpeg)
    return directory


def write_constant_model(path, steering, before=(), shape=geometry.FRAME_SHAPE):
    """Saved the way that anyone else would save it: compiled, and with none of our metadata."""
    from steerclone.backend import keras

    constant = keras.initializers.Constant(steering)
    output_layer = keras.layers.Dense(1, kernel_initializer="zeros", bias_initializer=constant)
    model = keras.Sequential([keras.Input(shape), *before, keras.layers.GlobalAveragePooling2D(), output_layer])
    model.compile("adam", "mse")
    model.save(path)
    return path


def write_keras_1_model(path, lambda_base64, shape=(66, 200, 3), *, declared=True):
    """As Keras 1.2 laid a model out: a Lambda, a 6x8 convolution that tiles the image, and one dense layer."""
    code = base64.b64decode(lambda_base64).decode("raw_unicode_escape")
    scaling = {"name": "l", "function": [code, None, None], "batch_input_shape": [None, *shape] if declared else None}
    convolution = {"nb_filter": 4, "nb_row": 6, "nb_col": 8, "subsample": [6, 8], "border_mode": "valid", "bias": True}
    layers = [
        ("Lambda", scaling),
        (
            "Convolution2D",
            {"name": "c", **convolution, "dim_ordering": "tf", "activation": "relu", "W_regularizer": None},
        ),
        ("Dropout", {"name": "o", "p": 0.5}),
        ("Flatten", {"name": "f"}),
        ("Dense", {"name": "d", "output_dim": 1, "init": "glorot_uniform", "input_dim": None, "activation": "linear"}),
    ]
    rng = np.random.default_rng(0)
    features = (shape[0] // 6) * (shape[1] // 8) * 4
    with h5py.File(path, "w") as file:
        layer_configs = [{"class_name": class_name, "config": config} for class_name, config in layers]
        file.attrs["model_config"] = json.dumps({"class_name": "Sequential", "config": layer_configs})
        for name, size in (("c", (6, 8, shape[2], 4)), ("d", (features, 1))):
            group = file.create_group(f"model_weights/{name}")
            group.attrs["weight_names"] = np.array([f"{name}_W:0", f"{name}_b:0"], "S")
            group[f"{name}_W:0"], group[f"{name}_b:0"] = rng.normal(0, 0.03, size), np.zeros(size[-1])
    return path


def exit_on_first_call(marker_path):
    if not marker_path.exists():
        marker_path.touch()
        os._exit(1)
    return marker_path.name
