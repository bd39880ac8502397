"""Fixtures. Nothing here needs real recordings; the tests that do skip where `../shared` is absent."""

import importlib.util
import os
import pickle
import shutil
import sys
from collections import Counter

import pytest
from filelock import FileLock
from helpers import SHARED, ServerProcess, draw_recording, run_script, write_constant_model
from hypothesis import HealthCheck, settings
from playwright.sync_api import sync_playwright

from steerclone.backend import configure_backend

configure_backend()  # in-process training is as fast as the commands
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of the many subprocesses would compile the package again
# Inherited by xdist's workers and by subprocesses. OpenBLAS's idle threads spin, and would take other tests' cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Run the files with the most slow tests first, so that xdist's workers finish at about the same time."""
    slow_test_counts = Counter(item.path for item in items if item.get_closest_marker("slow"))
    items.sort(key=lambda item: -slow_test_counts[item.path])


def build_once(tmp_path_factory, name, build):
    """Return `build(directory)` for a new directory. One xdist worker calls it, and the others load the result."""
    run_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        run_directory = run_directory.parent
    result_path = run_directory / f"{name}.pickle"
    with FileLock(run_directory / f"{name}.lock"):
        if not result_path.exists():
            result_path.write_bytes(pickle.dumps(build(tmp_path_factory.mktemp(name))))
        return pickle.loads(result_path.read_bytes())


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the real recordings and logs in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def unity(shared):
    """The outside emulation of Unity's network side."""
    spec = importlib.util.spec_from_file_location("unity_client", shared / "unity_client.py")
    module = sys.modules["unity_client"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="session")
def road(tmp_path_factory):
    """A recording of a winding road. Read it; never change it."""
    return build_once(tmp_path_factory, "data", lambda directory: draw_recording(directory / "road", rows=500))


@pytest.fixture(scope="session")
def town(tmp_path_factory):
    """A recording with per-pixel ground truth. Read it; never change it."""

    def record_town(directory):
        options = ("--track", "town-1", "--traffic", "none", "--laps", 0.2, "--truth", "--out", "town")
        run_script("simulate.py", "record", *options, cwd=directory, new_interpreter=True)
        return directory / "town"

    return build_once(tmp_path_factory, "ground_truth", record_town)


@pytest.fixture(scope="session")
def trained(road, tmp_path_factory):
    """The directory and the output of one run of model.py. Read them; never change them."""

    def train_model(directory):
        return directory, run_script("model.py", road, "-n", 3, "-s", 5000, cwd=directory, new_interpreter=True)

    return build_once(tmp_path_factory, "trained", train_model)


@pytest.fixture(scope="session")
def constant_model(tmp_path_factory):
    """A model that always predicts -0.04."""
    return write_constant_model(tmp_path_factory.mktemp("models") / "constant.h5", -0.04)


@pytest.fixture
def serve(tmp_path):
    servers = []

    def start(*args, **options):
        servers.append(ServerProcess(args, tmp_path, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.process.kill()
        server.process.wait()


@pytest.fixture(scope="session")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    """Fails the test if the page throws, or requests anything that is not on this computer."""
    page = browser.new_page()
    errors = []
    page.on("pageerror", errors.append)
    page.on(
        "request",
        lambda request: request.url.startswith(("data:", "file:", "http://127.0.0.1:")) or errors.append(request),
    )
    yield page
    page.close()
    assert not errors
