"""A private SLURM with two nodes, both on this machine. It runs as the present user, from a folder of its own."""

import getpass
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.helpers import free_port, wait_for

NODES = "127.0.0.1", "127.0.0.2"  # names that resolve without a name server
CONFIG = """
ClusterName=private
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={port}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/linear
SlurmdParameters=config_overrides
LaunchParameters=use_interactive_step
MpiDefault=none
ReturnToService=2
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def program(name):
    found = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    return found or pytest.fail(f"{name} is missing. Install the packages slurm-wlm, munge and openmpi-bin.")


@pytest.fixture(scope="session")
def slurm():
    """Gives the environment in which SLURM's commands reach it."""
    with ExitStack() as stack:
        folder, host = Path(stack.enter_context(tempfile.TemporaryDirectory())), socket.gethostname().partition(".")[0]
        nodes = [f"NodeName={node} NodeHostname={host} NodeAddr={node} Port={free_port()} CPUs=2\n" for node in NODES]
        config = CONFIG.format(host=host, port=free_port(), user=getpass.getuser(), folder=folder)
        (folder / "slurm.conf").write_text("".join(nodes) + config)
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        environment = {"SLURM_CONF": str(folder / "slurm.conf")}
        log = stack.enter_context(open(folder / "daemons.log", "w"))

        def start(name, *arguments):
            daemon = subprocess.Popen([program(name), *arguments], env=os.environ | environment, stdout=log, stderr=log)
            stack.enter_context(daemon)
            stack.callback(daemon.terminate)

        def output(*command):
            return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True).stdout

        files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        start("munged", "--foreground", "--force", *(f"--{flag}={folder}/munge.{end}" for flag, end in files.items()))
        wait_for((folder / "munge.socket").exists)
        start("slurmctld", "-D")
        for node in NODES:
            start("slurmd", "-D", "-N", node)
        try:
            wait_for(lambda: output("sinfo", "-h", "-o", "%D %t").split() == ["2", "idle"], 60, 0.5)
        except AssertionError:
            pytest.fail(f"SLURM did not start:\n{(folder / 'daemons.log').read_text()[-3000:]}")
        yield environment
        output("scancel", "--signal=KILL", "--full", "--partition=all")
        wait_for(lambda: not output("squeue", "-h"), 60, 0.5)
