"""The project as something that is installed and started."""

import json
import os
import subprocess
import sys
import zipfile

import pytest
from helpers import ROOT, build_command, run_script

from steerclone.__main__ import COMMANDS

SCRIPTS = [f"{module}.py" for module, _ in COMMANDS.values()]


def list_imports(*arguments, cwd):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *build_command(*arguments)[1:]], cwd=cwd, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-2000:]
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()}


@pytest.mark.parametrize("script", SCRIPTS)
def test_help_needs_no_tensorflow(script, tmp_path):
    assert not list_imports(script, "--help", cwd=tmp_path) & {"tensorflow", "keras"}


def test_the_installed_command_is_named_in_messages(tmp_path):
    arguments = [sys.executable, "-m", "steerclone", "video", "run1"]
    result = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)
    assert "`steerclone drive model.h5 run1`" in result.stderr


def test_help_offers_every_suite_and_demonstration():
    from steerclone.evaluation.options import SUITE_NAMES
    from steerclone.evaluation.suites import SUITES
    from steerclone.worlds.demonstration_episodes import DEMONSTRATIONS
    from steerclone.worlds.scenario import DEMONSTRATION_NAMES

    assert set(SUITE_NAMES) == set(SUITES)
    assert set(DEMONSTRATION_NAMES) == {"circuits", "varied", *DEMONSTRATIONS}


@pytest.mark.slow
def test_driving_needs_no_tensorflow(road, tmp_path):
    assert not list_imports("drive.py", ROOT / "saved_models/lake.h5", "--replay", road, cwd=tmp_path) & {
        "tensorflow",
        "keras",
    }


@pytest.mark.slow
def test_the_wheel_gives_the_commands_and_the_api_in_an_empty_directory(road, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT], check=True, capture_output=True
    )
    site = tmp_path / "site"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"steerclone"}
    assert {path.name for path in (site / "steerclone" / "scripts").iterdir()} == {*SCRIPTS, "__init__.py"}
    assert (site / "steerclone/py.typed").exists()
    assert (site / "steerclone/worlds/torcs/bridge.c").exists()
    assert (site / "steerclone/server/static/dashboard.js").exists()

    empty = tmp_path / "empty"
    empty.mkdir()
    for arguments in (
        ["train", road, "--from", "pretrained", "-n1", "-s500"],
        ["drive", "model.h5", "run1", "--replay", road],
        ["video", "run1"],
    ):
        environment = {**os.environ, "PYTHONPATH": str(site)}
        subprocess.run([sys.executable, "-m", "steerclone", *arguments], cwd=empty, env=environment, check=True)
    assert (empty / "run1.mp4").stat().st_size > 10_000

    (empty / "model.py").write_text("raise SystemExit('the script of the user was imported')")
    program = "import inspect, steerclone; print(inspect.getfile(steerclone.train_model))"
    output = subprocess.check_output([sys.executable, "-c", program], cwd=empty, env=environment, text=True)
    assert output.strip() == str(site / "steerclone/scripts/model.py")


def test_the_shipped_lake_model_drives_another_drivers_lap(shared, tmp_path):
    arguments = (ROOT / "saved_models/lake.h5", "--replay", shared / "data/lake-keyboard", "--json", "-")
    (scores,) = json.loads(run_script("evaluate.py", *arguments, cwd=tmp_path).stdout)
    assert scores["interventions"] <= 3
    assert scores["wobble"] < 0.008
