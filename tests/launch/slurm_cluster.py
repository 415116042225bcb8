"""A real two-node SLURM on this host, with its own ports, munge key and state."""

import contextlib
import os
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.launch.support import wait_until
from tests.support.ranks import free_port

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser=root
# A requeued job waits for its credential to expire: two minutes, by default.
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ReturnToService=2
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=4
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=4
PartitionName=main Nodes=n1,n2 Default=YES MaxTime=INFINITE State=UP
"""


class Slurm:
    def __init__(self, config):
        self.config = config

    def __call__(self, *words):
        environment = os.environ | {"SLURM_CONF": str(self.config)}
        return subprocess.run(words, env=environment, capture_output=True, text=True).stdout

    def field(self, job, name):
        return self("squeue", "-h", "-t", "all", "-j", job, "-O", f"{name}:500").strip()

    def wait_for_end(self, job):
        ends = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL")
        wait_until(lambda: self.field(job, "State") in ends, seconds=900, pause=0.5)
        return self.field(job, "State")


@contextlib.contextmanager
def running_slurm():
    with contextlib.ExitStack() as stack:
        # pytest's folders are too long for a socket's name, and closed to others.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        folder.chmod(0o755)
        output = stack.enter_context((folder / "daemons.log").open("w"))

        def daemon(*words):
            process = subprocess.Popen(words, stdout=output, stderr=output)
            stack.callback(process.wait)
            stack.callback(process.terminate)

        key = folder / "munge.key"
        key.touch(0o600)
        key.write_bytes(os.urandom(128))
        files = {name: f"{folder}/munge.{name}" for name in ("key", "pid", "seed", "log")}
        paths = [f"--{name}-file={path}" for name, path in files.items()]
        daemon("munged", "--foreground", f"--socket={folder}/munge.socket", *paths)
        wait_until((folder / "munge.socket").exists, seconds=30)

        config = folder / "slurm.conf"
        host = socket.gethostname().partition(".")[0]
        ports = [free_port() for _ in range(3)]
        config.write_text(CONFIG.format(host=host, ports=ports, folder=folder))
        daemon("slurmctld", "-D", "-f", config)
        slurm = Slurm(config)
        wait_until(lambda: "UP" in slurm("scontrol", "ping"), seconds=90, pause=0.3)
        for node in ("n1", "n2"):
            daemon("slurmd", "-D", "-N", node, "-f", config)
        try:
            wait_until(lambda: slurm("sinfo", "-h", "-o", "%D %t") == "2 idle\n", 90, pause=0.3)
            yield slurm
        finally:
            print((folder / "daemons.log").read_text()[-1500:])
            slurm("scancel", "--partition=main")
            wait_until(lambda: not slurm("squeue", "-h"), seconds=90, pause=0.3)
