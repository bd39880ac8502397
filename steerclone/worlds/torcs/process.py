"""Starts TORCS on a virtual display of its own. Both end with this process, even if it is killed."""

import contextlib
import os
import select
import socket
import subprocess
import tempfile
import weakref
from pathlib import Path

from steerclone.core.geometry import FRAME_WIDTH
from steerclone.utils.errors import UserError
from steerclone.worlds.torcs.compiler import get_bridge_library
from steerclone.worlds.torcs.configuration import RACE_FILE_NAME, WINDOW_HEIGHT, write_configuration
from steerclone.worlds.torcs_installation import DATA_DIRECTORY, EXECUTABLE_PATH, LIBRARY_DIRECTORY, find_track_category

LOG_NAME = "log.txt"
REPLY_TIMEOUT_S = 120.0  # far longer than the largest track takes to load
_REPORTED_LOG_LINE_COUNT = 3
#: Runs Xvfb, which prints its display number. The kernel closes the script's input however its parent ends, and the
#: script then stops Xvfb and deletes the directory in $0.
_DISPLAY_SCRIPT = f"""
Xvfb -displayfd 1 -nolisten tcp -screen 0 {FRAME_WIDTH}x{WINDOW_HEIGHT}x24 &
exec >&-
read -r unused
kill $!
wait
rm -rf "$0"
"""


class TorcsProcess:
    """A running race.

    Attributes:
        connection: The socket to bridge.c. TORCS exits when it is closed.
    """

    def __init__(self, track_name: str, car_count: int) -> None:
        """Start the processes, without waiting for the track to load.

        Raises:
            UserError: TORCS or the track is not installed, or the display did not start.
        """
        category = find_track_category(track_name)
        bridge_path = get_bridge_library()
        self._resources = contextlib.ExitStack()
        self._finalizer = weakref.finalize(self, self._resources.close)
        self._directory = Path(tempfile.mkdtemp(prefix="steerclone-torcs-"))
        self._log = self._resources.enter_context((self._directory / LOG_NAME).open("ab"))
        display_process = self._start_display()
        write_configuration(self._directory, category, track_name, car_count, bridge_path)
        assert display_process.stdout is not None
        has_output = select.select([display_process.stdout], [], [], REPLY_TIMEOUT_S)[0]
        display_number = has_output and display_process.stdout.readline().strip()
        if not display_number:
            raise self.create_failure_error("Xvfb did not start")
        self.connection = self._start_torcs(f":{display_number}", bridge_path)

    @property
    def is_open(self) -> bool:
        return self._finalizer.alive

    def close(self) -> None:
        """End the processes, and delete their files. This also happens when the object is garbage collected."""
        self._finalizer()

    def create_failure_error(self, summary: str) -> UserError:
        """Close the processes, and return an error that quotes the end of their output."""
        log_lines = (self._directory / LOG_NAME).read_text(errors="replace").strip().splitlines()
        self.close()
        return UserError(f"{summary}. Its last output: {' / '.join(log_lines[-_REPORTED_LOG_LINE_COUNT:]) or 'none'}")

    def _start_display(self) -> subprocess.Popen[str]:
        # Each process has a session of its own, so that Ctrl-C reaches only Python, which can then end the episode.
        display_process = subprocess.Popen(
            ["sh", "-c", _DISPLAY_SCRIPT, self._directory],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            start_new_session=True,
        )
        return self._resources.enter_context(display_process)

    def _start_torcs(self, display_name: str, bridge_path: Path) -> socket.socket:
        connection, child_connection = map(self._resources.enter_context, socket.socketpair())
        connection.settimeout(REPLY_TIMEOUT_S)
        bridge = self._resources.enter_context(bridge_path.open("rb"))
        environment = {
            **os.environ,
            "DISPLAY": display_name,
            "LD_LIBRARY_PATH": str(LIBRARY_DIRECTORY / "lib"),
            # By descriptor, because the loader splits this variable at any space or colon in a path.
            "LD_PRELOAD": f"/proc/self/fd/{bridge.fileno()}",
            "LIBGL_ALWAYS_SOFTWARE": "1",
            "LP_NUM_THREADS": "0",  # Mesa renders in the calling thread, so that each race takes one core
            "STEERCLONE_SOCKET": str(child_connection.fileno()),
            "STEERCLONE_RACE": str(self._directory / RACE_FILE_NAME),
        }
        torcs_process = subprocess.Popen(
            [EXECUTABLE_PATH, "-l", self._directory, "-L", self._directory, "-D", DATA_DIRECTORY],
            cwd=DATA_DIRECTORY,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=self._log,
            pass_fds=[child_connection.fileno(), bridge.fileno()],
            start_new_session=True,
        )
        self._resources.enter_context(torcs_process)
        self._resources.callback(torcs_process.kill)
        child_connection.close()  # so that `connection` reaches its end if TORCS exits
        return connection
