"""The third-party imports of the fork server in forked_scripts.py. Nothing of steerclone may be imported here."""

import gc
import importlib
import os

MODULE_NAMES = (
    "keras",
    "tensorflow",
    "ai_edge_litert.interpreter",
    "av",
    "cv2",
    "eventlet",
    "flask",
    "gymnasium",
    "h5py",
    "matplotlib.backends.backend_agg",
    "matplotlib.figure",
    "pandas",
    "pebble",
    "scipy.interpolate",
    "scipy.ndimage",
    "scipy.signal",
    "scipy.spatial",
    "socketio",
    "tensorboardX",
)

# The commands set these before their own imports.
os.environ["KERAS_BACKEND"] = os.environ.get("STEERCLONE_BACKEND") or "tensorflow"
os.environ["MPLBACKEND"] = "agg"

gc.disable()
for module_name in MODULE_NAMES:
    importlib.import_module(module_name)
importlib.import_module("numba").njit(lambda: 0)()  # the first call of any kernel loads the compiler's registries
gc.freeze()  # or each child's collections would copy the pages that it shares with the server
gc.enable()
