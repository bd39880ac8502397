"""Two Ray nodes on this computer, bound to loopback."""

import json
import os
import subprocess
import sys

import psutil
import pytest
from helpers import ROOT, build_command, run_expecting_error, run_script, wait_until

pytest.importorskip("ray")
CLUSTER_SCRIPT = """
import sys
from ray._private.node import Node
from ray.cluster_utils import Cluster

# Even with no dashboard and no usage reports, this server would ask the cloud providers' metadata addresses.
assert Node.start_api_server
Node.start_api_server = lambda *_, **__: None
options = {"num_cpus": 1, "object_store_memory": 80_000_000, "node_ip_address": "127.0.0.1"}
cluster = Cluster(initialize_head=True, head_node_args={**options, "include_dashboard": False})
cluster.add_node(**options)
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.rglob("*.*")}


@pytest.fixture(scope="module")
def cluster():
    """The address of the cluster, and the process that owns it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # which keeps every one of Ray's servers on loopback
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with psutil.Popen([sys.executable, "-c", CLUSTER_SCRIPT], env=os.environ, **pipes) as nodes:
            yield nodes.stdout.readline().strip(), nodes


@pytest.mark.slow
def test_cluster_scores_equal_local_scores(cluster, tmp_path):
    (tmp_path / "broken.h5").write_text("no model")
    options = (ROOT / "saved_models/simulator.h5", "broken.h5", "straight", "--suite", "recovery", "--routes", 2)
    address, cluster_process = cluster
    remote_result = run_script(
        "evaluate.py", *options, "--json", "-", "--ray", address, cwd=tmp_path, new_interpreter=True
    )
    local_result = run_script("evaluate.py", *options, "--json", "-", cwd=tmp_path)
    assert json.loads(remote_result.stdout) == json.loads(local_result.stdout)
    listening_hosts = {
        connection.laddr.ip.removeprefix("::ffff:")
        for child in cluster_process.children(recursive=True)
        for connection in child.net_connections()
        if connection.status == "LISTEN"
    }
    assert listening_hosts == {"127.0.0.1"}


@pytest.mark.slow
def test_recording_is_identical_after_its_worker_is_killed(cluster, tmp_path):
    address, cluster_process = cluster
    options = ("simulate.py", "record", "--laps", 0.15, "--track", "gentle-1")
    with subprocess.Popen(
        build_command(*options, "gentle-2", "--out", "remote", "--ray", address), cwd=tmp_path
    ) as recording:
        wait_until(lambda: any(tmp_path.glob("remote/gentle-1.partial-*/IMG/*")), 200)
        for worker in cluster_process.children(recursive=True):
            if any("gentle-1" in file.path for file in worker.open_files()):
                worker.kill()
    assert recording.returncode == 0
    assert len(list(tmp_path.glob("remote/gentle-1.partial-*"))) == 1
    run_script(*options, "--out", "local", cwd=tmp_path)
    assert read_files(tmp_path / "remote/gentle-1") == read_files(tmp_path / "local")


def test_unreachable_address_is_a_one_line_error(tmp_path):
    from harness import find_free_port

    assert "no Ray cluster answers" in run_expecting_error(
        "evaluate.py", "expert", "--ray", f"127.0.0.1:{find_free_port()}", cwd=tmp_path
    )
