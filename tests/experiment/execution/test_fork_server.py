"""A job that the server forks behaves like the process that Snakemake started."""

import os
import signal
import sys
import time
from subprocess import PIPE

import psutil
import pytest
from filelock import FileLock

from cfdebias.experiment.execution import fork_server

pytestmark = [
    pytest.mark.xdist_group("fork_server"),
    pytest.mark.skipif(sys.platform != "linux", reason="jobs are forked on Linux only"),
]


def start_server():
    """Return a new server's process, its socket path, and the function that stops it."""
    existing_children = set(psutil.Process().children())
    stop_server = fork_server.start_server()
    (process,) = set(psutil.Process().children()) - existing_children
    return process, os.environ.pop(fork_server.SOCKET_ENV_VAR), stop_server


@pytest.fixture(scope="module")
def server():
    process, socket_path, stop_server = start_server()
    yield process, socket_path
    stop_server()
    assert not os.path.exists(os.path.dirname(socket_path))


def start_job(directory, socket_path, step_args=("fetch_model", "--name", "."), threads="1"):
    command = [sys.executable, "-m", "cfdebias", "step", *step_args, "-o", "done"]
    popen_options = {
        "env": {**os.environ, fork_server.SOCKET_ENV_VAR: socket_path},
        "stderr": PIPE,
        "text": True,
    }
    return psutil.Popen(
        [*command, "--log", "job.log", "--threads", threads], cwd=directory, **popen_options
    )


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def blocked_job(server, tmp_path):
    """A job that is blocked on its lock: the client, the forked process, and the lock."""
    with FileLock(tmp_path / "job.lock") as lock:
        client = start_job(tmp_path, server[1])

        def list_forks():
            return [child for child in server[0].children() if child.cwd() == str(tmp_path)]

        wait_until(list_forks)
        wait_until(lambda: list_forks()[0].num_threads() > 1)  # its signal thread has started
        (fork,) = list_forks()
        yield client, fork, lock
        client.communicate()


def test_forked_job_runs_in_client_directory(blocked_job, tmp_path):
    client, _, lock = blocked_job
    lock.release()
    assert client.wait(60) == 0
    assert (tmp_path / "done").exists()


def test_forked_job_error_reaches_client_stderr_and_status(server, tmp_path):
    client = start_job(tmp_path, server[1], ["report", "--directory", "nowhere"])
    assert "Error in report: Cannot read nowhere/scores.csv" in client.communicate()[1]
    assert client.returncode == 1


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_signal_to_client_ends_forked_job(blocked_job, tmp_path, signal_number):
    client, fork, _ = blocked_job
    client.send_signal(signal_number)
    wait_until(lambda: not fork.is_running())
    assert client.wait(60) != 0
    assert client.stderr.read() == ""
    assert not (tmp_path / "done").exists()


def test_client_reports_killed_job(blocked_job):
    client, fork, _ = blocked_job
    fork.kill()
    assert client.wait(60) == 137
    assert "was killed" in client.stderr.read()


def test_multithreaded_job_is_not_forked(server, tmp_path):
    server[0].suspend()
    try:
        client = start_job(tmp_path, server[1], threads="2")
        client.communicate(timeout=120)
    finally:
        server[0].resume()
    assert (client.returncode, (tmp_path / "done").exists()) == (0, True)


def test_client_runs_job_itself_if_server_dies(tmp_path):
    process, socket_path, stop_server = start_server()
    process.suspend()
    client = start_job(tmp_path, socket_path)
    wait_until(lambda: client.net_connections("unix"))
    process.kill()
    stop_server()
    assert client.communicate()[1] == ""
    assert (client.returncode, (tmp_path / "done").exists()) == (0, True)
    os.unlink(socket_path)
    os.rmdir(os.path.dirname(socket_path))
