"""Set steerclone up in `.venv`, with nothing but Python 3.8 or later.

python quickstart.py                        # trains a model, drives a lap through the socket and writes lap.mp4
python quickstart.py test [PYTEST_ARGS]     # runs the tests
"""

from __future__ import annotations

import argparse
import hashlib
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()
RELATIVE_PYTHON_PATH = "Scripts/python.exe" if os.name == "nt" else "bin/python"
PYTHON = VENV / RELATIVE_PYTHON_PATH
DEPENDENCY_FILES = ("requirements.txt", "pyproject.toml", ".python-version")
MANUAL_INSTALL_HINT = (
    f"install Python {PYTHON_VERSION} from https://www.python.org/downloads/ and run quickstart.py again"
)


def run_python(*args: object, cwd: Path = ROOT) -> None:
    """Run the virtual environment's Python, and exit with its status if it fails."""
    status = subprocess.call([str(PYTHON), *map(str, args)], cwd=cwd)
    if status:
        sys.exit(status)


def check_platform() -> None:
    if (platform.system(), platform.machine()) == ("Darwin", "x86_64"):
        sys.exit(
            "error: TensorFlow has no build for Intel Macs, so steerclone cannot be installed. Use Linux or Windows "
            "on x86-64, or Apple silicon. If this Mac has Apple silicon, run quickstart.py with an arm64 Python."
        )
    if (platform.system(), platform.machine()) == ("Windows", "ARM64"):
        sys.exit("error: TensorFlow has no build for Windows on ARM. Run quickstart.py in WSL, where it has one.")


def is_suitable_python(command: list[str], required_module: str) -> bool:
    """Whether `command` starts Python PYTHON_VERSION, and that can import `required_module`."""
    if not shutil.which(command[0]):
        return False
    probe = f"import platform, {required_module}; print(platform.python_version())"
    result = subprocess.run([*command, "-c", probe], cwd=ROOT, capture_output=True, text=True)
    return result.stdout.startswith(f"{PYTHON_VERSION}.")


def find_python() -> list[str] | None:
    """The command of an installed Python PYTHON_VERSION that can create a virtual environment with pip."""
    commands = ([sys.executable], [f"python{PYTHON_VERSION}"], ["py", f"-{PYTHON_VERSION}"])
    return next((command for command in commands if is_suitable_python(command, "ensurepip")), None)


def download_python() -> list[str]:
    """Have uv install Python PYTHON_VERSION in its per-user directory, and return the command. PATH is not changed."""
    print(f"TensorFlow needs Python {PYTHON_VERSION}. Obtaining it with uv.", file=sys.stderr)
    with tempfile.TemporaryDirectory() as bootstrap_directory:
        uv = install_uv(Path(bootstrap_directory))
        if subprocess.call([*uv, "python", "install", "--no-bin", "--no-registry", PYTHON_VERSION]):
            sys.exit(
                f"error: uv could not download Python {PYTHON_VERSION}. Check the network connection, set "
                f"UV_PYTHON_INSTALL_MIRROR to a mirror, or {MANUAL_INSTALL_HINT}."
            )
        path = subprocess.check_output(
            [*uv, "python", "find", "--managed-python", "--system", "--no-project", PYTHON_VERSION]
        )
    return [os.fsdecode(path).strip()]


def install_uv(environment_directory: Path) -> list[str]:
    """Install uv from PyPI into a new virtual environment, and return its command."""
    if not importlib.util.find_spec("ensurepip"):
        sys.exit(
            "error: this Python has no ensurepip module, so it cannot create a virtual environment. On Debian or "
            f"Ubuntu, run `sudo apt install python3.{sys.version_info.minor}-venv`, then quickstart.py again."
        )
    subprocess.check_call([sys.executable, "-m", "venv", str(environment_directory)])
    python = str(environment_directory / RELATIVE_PYTHON_PATH)
    if subprocess.call([python, "-m", "pip", "install", "--quiet", "--only-binary", ":all:", "uv"]):
        sys.exit(f"error: pip could not install uv. Check the network connection, or {MANUAL_INSTALL_HINT}.")
    return [python, "-m", "uv"]


def install_project(extra: str = "") -> None:
    """Install the project with the optional `extra` in `.venv`, unless its dependency files are unchanged."""
    digest = hashlib.sha256(b"".join((ROOT / name).read_bytes() for name in DEPENDENCY_FILES)).hexdigest()[:12]
    marker_path = VENV / f"installed-{extra or 'base'}-{digest}"
    if marker_path.exists() or (VENV / f"installed-dev-{digest}").exists():
        return
    check_platform()
    print(f"Installing into {VENV}. The first time, this downloads about 1 GB.", file=sys.stderr)
    if not is_suitable_python([str(PYTHON)], "pip"):
        python = find_python() or download_python()
        subprocess.check_call([*python, "-m", "venv", "--clear", str(VENV)], cwd=ROOT)
    # Where the newest release has no wheel for this system, an older wheel is better than compiling the source.
    run_python("-m", "pip", "install", "--quiet", "--prefer-binary", "--editable", f".[{extra}]" if extra else ".")
    marker_path.touch()


def install_donkeycar() -> None:
    """Install Donkeycar's model loader for tests/test_donkeycar.py, off `sys.path` and without its dependencies."""
    if not (VENV / "donkeycar").is_dir():
        options = ("--quiet", "--ignore-requires-python", "--no-deps", "--target", VENV / "donkeycar")
        run_python("-m", "pip", "install", *options, "donkeycar>=5.4", "prettytable", "pyfiglet", "wcwidth")


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Set steerclone up in .venv, then train a model and record a video of a lap, or run the tests."
    )
    parser.add_argument(
        "task", nargs="?", choices=["demo", "test"], default="demo", help="run the demo or the tests (default: demo)"
    )
    parser.add_argument(
        "pytest_args", nargs=argparse.REMAINDER, metavar="PYTEST_ARGS", help="pass these arguments to pytest"
    )
    args = parser.parse_args()
    if args.task == "test":
        install_project("dev")
        install_donkeycar()
        run_python("-m", "pytest", *args.pytest_args)
        return
    install_project()
    run_python(ROOT / "model.py", cwd=Path.cwd())
    run_python(ROOT / "drive.py", "model.h5", "--sim", "lake", "--video", "lap.mp4", cwd=Path.cwd())
    activate_command = VENV / "Scripts" / "activate" if os.name == "nt" else f"source {VENV / 'bin' / 'activate'}"
    print(f"Watch lap.mp4. To run the other commands, first: {activate_command}")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
    except subprocess.CalledProcessError as error:
        sys.exit(f"error: {error}")
