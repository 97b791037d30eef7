"""A server that imports the libraries once and forks a process for each job.

Importing torch and transformers takes longer than training BERT-tiny on the demo, so this speeds
up workflows with many small jobs. The process that Snakemake starts becomes a client that proxies
the forked job: it forwards SIGTERM and exits with the job's status, and if it is killed, the job
is killed too. If no server responds, the client runs the job itself.
"""

import gc
import importlib
import json
import os
import select
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NoReturn

SOCKET_ENV_VAR = "CFDEBIAS_WARM_SOCKET"
ACCEPTED_RESPONSE = b"+"
# Modules that the libraries import only on first use.
LAZILY_IMPORTED_MODULES = (
    "transformers.models.bert.modeling_bert",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.auto.modeling_auto",
    "sklearn.linear_model",
    "pyarrow.parquet",
)
# Runs a job, given its command-line arguments, and returns the exit status.
JobRunner = Callable[[list[str]], int]


def start_server() -> Callable[[], object]:
    """Start the server, and export its socket path to child processes as `SOCKET_ENV_VAR`.

    Returns:
        A function that stops the server. It does nothing if no socket could be created.
    """
    import subprocess
    import tempfile

    directory = tempfile.mkdtemp(prefix="cfdebias-")  # accessible to this user only
    socket_path = os.path.join(directory, "jobs")
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            listener.bind(socket_path)
        except OSError:  # for example, the path is too long for a Unix socket
            os.rmdir(directory)
            return lambda: None
        listener.listen(1024)  # jobs queue here while the server imports the libraries
        process = subprocess.Popen(
            [sys.executable, "-m", "cfdebias.experiment.job", str(listener.fileno())],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
            pass_fds=[listener.fileno()],
        )
    os.environ[SOCKET_ENV_VAR] = socket_path
    return process.communicate


def delegate_job(argv: list[str]) -> int | None:
    """Run a job on the server, and wait for it to finish.

    Args:
        argv: The arguments after `cfdebias step`.

    Returns:
        The job's exit status, or None if no server started it and the caller must run it.
    """
    if SOCKET_ENV_VAR not in os.environ:
        return None
    was_terminated = False

    def forward_signal(signal_number: int, _frame: object) -> None:
        nonlocal was_terminated
        was_terminated = True
        with suppress(OSError):
            connection.send(bytes([signal_number]))

    with socket.socket(socket.AF_UNIX) as connection:
        try:
            connection.connect(os.environ[SOCKET_ENV_VAR])
            socket.send_fds(connection, [b"\n"], [sys.stderr.fileno()])
            connection.sendall(json.dumps([argv, os.getcwd(), dict(os.environ)]).encode() + b"\n")
            if connection.recv(1) != ACCEPTED_RESPONSE:
                return None
        except OSError:
            return None
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the job receives Ctrl-C directly
        signal.signal(signal.SIGTERM, forward_signal)
        with suppress(OSError):
            if response := connection.recv(1):
                return response[0]
    if was_terminated:  # only training handles SIGTERM, so other jobs die without a response
        return 128 + signal.SIGTERM
    print(
        "Error: a job was killed, possibly by running out of memory. See its log.", file=sys.stderr
    )
    return 128 + signal.SIGKILL


def serve_jobs(listener_fd: int, module_names: Iterable[str], run_job: JobRunner) -> NoReturn:
    """Serve jobs until standard input is closed, then remove the socket and exit.

    Args:
        listener_fd: File descriptor of the listening socket.
        module_names: Modules to import before the first fork.
        run_job: Called in a forked process for each job.
    """
    with socket.socket(fileno=listener_fd) as listener:
        try:
            for name in (*module_names, *LAZILY_IMPORTED_MODULES):
                importlib.import_module(name)
            _accept_jobs(listener, run_job)
        finally:
            os.unlink(listener.getsockname())
            os.rmdir(os.path.dirname(listener.getsockname()))
            os._exit(0)


def _accept_jobs(listener: socket.socket, run_job: JobRunner) -> None:
    # Otherwise each job's garbage collector would trigger copy-on-write of every page it visits.
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the server never waits for its children
    # Standard input is closed when the workflow ends, even if the workflow is killed.
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as connection:
            if os.fork() == 0:
                listener.close()
                _run_forked_job(connection, run_job)


def _run_forked_job(connection: socket.socket, run_job: JobRunner) -> NoReturn:
    """Adopt the client's stderr, directory and environment, run its job, and send the status."""
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        client_fds = socket.recv_fds(connection, 1, 1)[1]
        os.dup2(client_fds[0], sys.stderr.fileno())
        argv, working_directory, environment = json.loads(connection.makefile("rb").readline())
        os.chdir(working_directory)
        os.environ.update(environment)
        connection.sendall(ACCEPTED_RESPONSE)
        threading.Thread(target=_forward_signals, args=[connection], daemon=True).start()
        connection.sendall(bytes([run_job(argv)]))
    finally:
        os._exit(0)


def _forward_signals(connection: socket.socket) -> None:
    """Raise each signal that the client sends on `connection`, and SIGKILL when it disconnects."""
    with suppress(OSError):
        while message := connection.recv(1):
            os.kill(os.getpid(), message[0])
    os.kill(os.getpid(), signal.SIGKILL)
