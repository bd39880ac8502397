"""Finds and checks the installed TORCS. It imports nothing slow."""

import difflib
import platform
import shutil
from pathlib import Path

from steerclone.utils.errors import UserError
from steerclone.worlds.torcs_tracks import PREFIX

VERSION = "1.3.7"
INSTALL_COMMAND = "sudo apt-get install --no-install-recommends torcs xvfb libgl1-mesa-dri gcc libc6-dev"
LIBRARY_DIRECTORY = Path("/usr/lib/x86_64-linux-gnu/torcs")
DATA_DIRECTORY = Path("/usr/share/games/torcs")
EXECUTABLE_PATH = LIBRARY_DIRECTORY / "torcs-bin"


def is_installed() -> bool:
    return EXECUTABLE_PATH.exists() and all(map(shutil.which, ("Xvfb", "cc")))


def validate_installation() -> None:
    """Raise UserError unless the version of TORCS that the bridge supports is installed."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise UserError(f"TORCS needs Debian or Ubuntu on x86-64, which can run in WSL or Docker: {INSTALL_COMMAND}")
    if not is_installed():
        raise UserError(f"TORCS, Xvfb or a C compiler is missing. Install them: {INSTALL_COMMAND}")
    # TORCS has no option that prints its version, but its splash screen holds it as a C string.
    if f"{VERSION}\0".encode() not in (LIBRARY_DIRECTORY / "lib" / "libclient.so").read_bytes():
        raise UserError(f"the TORCS in {LIBRARY_DIRECTORY} is not version {VERSION}, the only one that is supported.")


def find_track_category(track_name: str) -> str:
    """Return the category, such as "road" or "dirt", of an installed track. `track_name` has no prefix.

    Raises:
        UserError: TORCS or that track is not installed.
    """
    validate_installation()
    categories = {path.name: path.parent.name for path in sorted(DATA_DIRECTORY.glob("tracks/*/*/"))}
    if track_name not in categories:
        matches = difflib.get_close_matches(track_name.lower(), categories, 1)
        hint = f"Did you mean {PREFIX}{matches[0]}?" if matches else f"TORCS has {', '.join(sorted(categories))}."
        raise UserError(f"there is no track {PREFIX + track_name!r}. {hint}")
    return categories[track_name]
