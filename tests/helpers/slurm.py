"""A private Slurm cluster on the loopback interface: one node with two fake GPUs.

Its partitions are `cpu`, `gpu` and `urgent`. Jobs in `urgent` preempt those in the other two.
"""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

SLURM_CLIENT_COMMANDS = ("sbatch", "srun", "squeue", "scancel", "scontrol", "sinfo")


def can_run_slurm():
    """Return whether this process is root, and Slurm and munge are installed."""
    return os.geteuid() == 0 and all(
        map(shutil.which, ("munged", "slurmctld", "slurmd", *SLURM_CLIENT_COMMANDS))
    )


def _find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def _write_cluster_config(directory):
    hostname = socket.gethostname().split(".")[0]
    options = {
        "ClusterName": "test",
        "SlurmctldHost": f"{hostname}(127.0.0.1)",
        "SlurmctldPort": _find_free_port(),
        "SlurmdPort": _find_free_port(),
        "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
        "AuthInfo": f"socket={directory}/munge",
        "StateSaveLocation": directory,
        "SlurmdSpoolDir": directory,
        "SlurmctldPidFile": directory / "controller.pid",
        "SlurmdPidFile": directory / "node.pid",
        "ProctrackType": "proctrack/linuxproc",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU_Memory",
        "SlurmdParameters": "config_overrides",  # use the node's size below, not the real one
        "MinJobAge": 3600,  # without accounting, a finished job is known only this long
        "PreemptType": "preempt/partition_prio",
        "PreemptMode": "CANCEL",  # do not requeue preempted jobs
        "GresTypes": "gpu",
        "NodeName": f"{hostname} NodeAddr=127.0.0.1 CPUs=4 RealMemory=80000 Gres=gpu:2",
    }
    lines = [f"{key}={value}" for key, value in options.items()]
    lines += ["PartitionName=cpu Nodes=ALL Default=YES", "PartitionName=gpu Nodes=ALL"]
    lines += ["PartitionName=urgent Nodes=ALL PriorityTier=2"]
    (directory / "slurm.conf").write_text("\n".join(lines) + "\n")
    (directory / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
    (directory / "key").write_bytes(os.urandom(64))
    (directory / "key").chmod(0o600)


def _wait_until(condition, log_path):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, log_path.read_text()
        time.sleep(0.2)


@contextlib.contextmanager
def run_single_node_cluster():
    """Start the cluster, and yield an environment that selects it through SLURM_CONF only."""
    with contextlib.ExitStack() as stack:
        directory = Path(
            stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        )
        directory.chmod(0o755)
        _write_cluster_config(directory)
        log_file = stack.enter_context((directory / "log").open("w"))
        environment = {**os.environ, "SLURM_CONF": f"{directory}/slurm.conf"}

        def start_daemon(*command):
            process = stack.enter_context(
                subprocess.Popen(command, env=environment, stdout=log_file, stderr=log_file)
            )
            stack.callback(process.terminate)

        munge_files = {
            "socket": "munge",
            "key-file": "key",
            "pid-file": "munge.pid",
            "seed-file": "seed",
        }
        start_daemon(
            "munged",
            "--foreground",
            "--force",
            *(f"--{option}={directory / filename}" for option, filename in munge_files.items()),
        )
        _wait_until((directory / "munge").exists, directory / "log")
        start_daemon("slurmctld", "-D")
        start_daemon("slurmd", "-D")
        sinfo_command = ["sinfo", "--noheader", "--format=%T"]
        _wait_until(
            lambda: (
                b"idle\n"
                in subprocess.run(sinfo_command, env=environment, capture_output=True).stdout
            ),
            directory / "log",
        )
        yield environment
