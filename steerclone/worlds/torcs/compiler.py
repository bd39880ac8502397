"""Compiles bridge.c into the user's cache."""

import subprocess
from pathlib import Path

from steerclone.datasets.cache import get_cache_entry
from steerclone.utils.errors import UserError
from steerclone.worlds.torcs_installation import INSTALL_COMMAND

BRIDGE_SOURCE_PATH = Path(__file__).with_name("bridge.c")
_BRIDGE_NAME = "bridge.so"


def get_bridge_library() -> Path:
    """Return the path of the compiled bridge in the user's cache. It is compiled on first use."""

    def compile_bridge(directory: Path) -> None:
        options = ["-O2", "-fPIC", "-shared", "-pthread", "-fno-strict-aliasing", "-o", str(directory / _BRIDGE_NAME)]
        result = subprocess.run(["cc", *options, BRIDGE_SOURCE_PATH], capture_output=True, text=True, check=False)
        if result.returncode:
            raise UserError(f"the TORCS bridge did not compile. Run: {INSTALL_COMMAND}\n{result.stderr}")

    return get_cache_entry("torcs-bridge-1", BRIDGE_SOURCE_PATH.read_bytes(), compile_bridge) / _BRIDGE_NAME
