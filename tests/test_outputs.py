"""No output destroys an input or an earlier result, whatever happens to the process."""

import json
import logging
import os
import shutil
import signal
import subprocess
import sys

import h5py
import pytest
from helpers import GRAY_JPEG, ROOT, build_command, get_image_names, run_expecting_error, run_script, write_recording

from steerclone.__main__ import COMMANDS
from steerclone.cli.outputs import validate_output
from steerclone.utils import files
from steerclone.utils.errors import UserError

LAKE_MODEL = ROOT / "saved_models/lake.h5"
posix_only = pytest.mark.skipif(sys.platform != "linux", reason="needs signals, links and /proc")


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """A working directory with a recording, a tub, and a model that is a description beside its weights."""
    write_recording(tmp_path / "recording", [(0.1, 1, 0, 20)] * 30)
    (tmp_path / "tub").mkdir()
    (tmp_path / "tub/meta.json").write_text("{}")
    (tmp_path / "tub/record_1.json").write_text(json.dumps({"cam/image_array": "1_cam.jpg", "user/angle": 0}))
    (tmp_path / "tub/1_cam.jpg").write_bytes(GRAY_JPEG)
    (tmp_path / "pair").mkdir()
    with h5py.File(shutil.copy(LAKE_MODEL, tmp_path / "pair/model.h5"), "r+") as file:
        (tmp_path / "pair/model.json").write_text(file.attrs.pop("model_config"))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def read_tree(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "destination",
    [
        "recording/driving_log.csv",
        "recording/commands.csv",
        "recording/POSES.csv",
        "recording/corrections.json",
        "pair/../recording/surroundings.csv",
        f"recording/IMG/{get_image_names(0)[0]}",
        "recording/IMG/new.png",
        "tub/meta.json",
        "tub/record_1.json",
        "tub/1_cam.jpg",
        "run1.telemetry.csv",
        "pair/model.json",
        "pair/model.h5",
    ],
)
def test_file_of_a_recording_or_model_is_rejected_as_an_output(workspace, destination):
    with pytest.raises(UserError, match="cannot be an output"):
        validate_output(destination, os.path.splitext(destination)[1])  # noqa: PTH122


@pytest.mark.parametrize("destination", ["recording/rows.csv", "recording/sheet.png", "model.json", "commands.csv"])
def test_other_files_are_valid_outputs_even_when_they_exist(workspace, destination):
    (workspace / destination).write_text("[]")
    assert validate_output(destination, ".csv", ".png", ".json") is None


@posix_only
def test_link_to_a_protected_file_is_rejected(workspace):
    (workspace / "rows.csv").symlink_to("recording/driving_log.csv")
    with pytest.raises(UserError, match="part of a recording"):
        validate_output("rows.csv", ".csv")


@pytest.mark.parametrize(
    "arguments",
    [
        ("evaluate.py", LAKE_MODEL, "--replay", "recording", "--csv", "recording/driving_log.csv"),
        ("evaluate.py", "pair/model.h5", "--json", "pair/model.json"),
        ("preprocess.py", "recording", "--csv", "recording/commands.csv"),
        ("preprocess.py", "recording/other.csv", "--csv", "recording/other.csv"),
        ("augment.py", "tub", "--out", "tub/1_cam.jpg"),
        ("autoencoder.py", "sample", "vae", "--out", f"recording/IMG/{get_image_names(0)[0]}"),
        ("dagger.py", "--json", "tub/meta.json"),
        ("model.py", "--from", "pair/model.json", "--out", "pair/model.h5"),
    ],
)
def test_every_command_validates_its_outputs(workspace, arguments):
    shutil.copy("recording/driving_log.csv", "recording/other.csv")
    contents = read_tree(workspace)
    assert "cannot be an output" in run_expecting_error(*arguments, cwd=workspace)
    assert read_tree(workspace) == contents


def test_distinct_previous_outputs_are_backed_up_and_logged(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    for text in ("first", "second", "second", "third"):
        files.write_text(tmp_path / "marks.csv", text)
    backups = sorted(tmp_path.glob("marks.backup-*.csv"))
    assert (tmp_path / "marks.csv").read_text() == "third"
    assert sorted(path.read_text() for path in backups) == ["first", "second"]
    assert all(str(path) in caplog.text for path in backups)


def test_generated_names_are_recognized(tmp_path):
    path = tmp_path / "model.h5"
    path.touch()
    partial_name = files.create_partial_path(path).name
    backup_name = files.create_backup_path(path).name
    assert files.is_partial_name(partial_name)
    assert files.is_backup_name(backup_name)
    assert files.remove_name_markers(partial_name) == files.remove_name_markers(backup_name) == "model.h5"
    with files.create_directory_atomically(tmp_path / "run") as partial_directory:
        assert files.is_partial_directory_name(partial_directory.name)


@pytest.mark.parametrize("name", ["day4.partial_cloud", "model.partial-fit.h5", "model.backup.h5"])
def test_similar_user_names_are_not_recognized(name):
    assert not files.is_partial_directory_name(name)
    assert not files.is_partial_name(name)
    assert not files.is_backup_name(name)


@posix_only
@pytest.mark.parametrize(("redirection", "status"), [("| true", 0), (">&-", 0), ("2>&- >&-", 0), (">/dev/full", 1)])
def test_files_are_written_when_stdout_is_unusable(workspace, redirection, status):
    arguments = build_command("preprocess.py", "recording", "--csv", "-", "--json", "summary.json")
    shell = ["bash", "-o", "pipefail", "-c", f'"$@" {redirection}', "bash"]
    result = subprocess.run([*shell, *arguments], capture_output=True, text=True)
    assert (result.returncode, "Traceback" in result.stderr) == (status, False)
    assert json.loads((workspace / "summary.json").read_text())["rows"] == 30


def run_with_interrupted_import(module_name, arguments, directory):
    """Send SIGINT from inside the import of `module_name`, which hides any exception as extension modules do."""
    (directory / "sitecustomize.py").write_text(
        "import signal, sys\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"  # a background job inherits SIG_IGN
        "class Finder:\n"
        "    def find_spec(self, name, *_):\n"
        f"        if name == {module_name!r}:\n"
        "            try:\n"
        "                signal.raise_signal(signal.SIGINT)\n"
        "            except BaseException:\n"
        "                raise ImportError(name)\n"
        "sys.meta_path.insert(0, Finder())\n"
    )
    environment = {**os.environ, "PYTHONPATH": str(directory)}
    return subprocess.run(arguments, cwd=directory, env=environment, capture_output=True, text=True, timeout=120)


@posix_only
@pytest.mark.parametrize("name", COMMANDS)
def test_ctrl_c_during_startup_prints_one_line(name, tmp_path):
    for arguments in (build_command(f"{COMMANDS[name][0]}.py"), [sys.executable, "-m", "steerclone", name]):
        result = run_with_interrupted_import("numpy", arguments, tmp_path)
        assert (result.returncode, result.stderr) == (130, "Interrupted.\n")


@posix_only
def test_ctrl_c_during_a_lazy_import_prints_one_line(tmp_path):
    result = run_with_interrupted_import("numba", build_command("evaluate.py", "expert", "--laps", 100), tmp_path)
    assert "Traceback" not in result.stderr
    assert result.returncode == 130


@posix_only
def test_commands_start_no_blas_threads(monkeypatch):
    monkeypatch.delenv("OPENBLAS_NUM_THREADS")
    code = (
        "from steerclone.cli.process import prepare_startup; prepare_startup(); "
        "import numpy, psutil; numpy.eye(500) @ numpy.eye(500); print(psutil.Process().num_threads())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).strip() == "1"


@posix_only
def test_clean_works_in_a_read_only_directory_under_a_notebook_backend(workspace, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "module://matplotlib_inline.backend_inline")
    run_script(
        "preprocess.py", workspace / "recording", "--clean", workspace / "clean", cwd="/proc", new_interpreter=True
    )
    assert {"driving_log.csv", "audit.html"} <= {path.name for path in (workspace / "clean").iterdir()}


@posix_only
@pytest.mark.slow
def test_interrupted_training_keeps_the_previous_model_and_fails(road, tmp_path, monkeypatch):
    """Also in a read-only working directory and under a notebook's Matplotlib backend."""
    monkeypatch.setenv("MPLBACKEND", "module://matplotlib_inline.backend_inline")
    output_path = shutil.copy(LAKE_MODEL, tmp_path / "model.h5")
    arguments = build_command("model.py", road, "-n", 1000, "-s", 128, "--out", output_path)
    with subprocess.Popen(arguments, cwd="/proc", stderr=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("Epoch 1"))
        process.send_signal(signal.SIGINT)
        stdout, _ = process.communicate(timeout=120)
    assert process.returncode == 130
    assert output_path.read_bytes() == LAKE_MODEL.read_bytes()
    (unfinished,) = tmp_path.glob("saved_models/*/model.h5")
    assert str(unfinished) in stdout
    assert unfinished.with_name("report.html").exists()


@pytest.mark.parametrize(
    "arguments",
    [
        ("simulate.py", "record", "--laps", 0.01, "--out", "recording/IMG/new"),
        ("drive.py", LAKE_MODEL, "recording/IMG/new", "--sim", "lake"),
        ("drive.py", LAKE_MODEL, "--corrections", "recording/IMG", "--sim", "lake"),
    ],
)
def test_no_output_directory_is_created_among_the_images_of_a_recording(workspace, arguments):
    before = read_tree(workspace)
    result = run_script(*arguments, cwd=workspace, ok=False)
    assert "part of a recording" in result.stderr
    assert read_tree(workspace) == before


@posix_only
def test_home_directory_is_expanded_where_the_shell_does_not(workspace, monkeypatch):
    monkeypatch.setenv("HOME", str(workspace / "recording"))
    run_script("preprocess.py", "~/", "--csv=~/rows.csv", cwd=workspace)
    assert len((workspace / "recording/rows.csv").read_text().splitlines()) == 31
    assert not (workspace / "~").exists()
