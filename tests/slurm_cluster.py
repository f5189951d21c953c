"""A real Slurm cluster with this machine as both of its nodes, on loopback, with its own key and ports."""

import getpass
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests import support

_PATH = os.environ["PATH"] + ":/usr/sbin"
_CONFIGURATION = """
ClusterName=tests
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={directory}/munge.socket,cred_expire=10
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool-%n
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
FirstJobId={ports[0]}
MailProg=/bin/true
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=2 RealMemory=16000
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=2 RealMemory=16000
PartitionName=work Nodes=ALL Default=YES MaxTime=INFINITE State=UP
"""


def get_skip_reason():
    missing = [name for name in ("munged", "slurmctld", "slurmd", "sbatch") if not shutil.which(name, path=_PATH)]
    return f"needs {', '.join(missing)}: apt install slurm-wlm" if missing else None


@contextmanager
def start_cluster():
    """Start the daemons, and yield the environment variables with which Slurm's commands reach them."""
    with ExitStack() as exit_stack:
        directory = Path(exit_stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        directory.chmod(0o755)
        environment = os.environ | {"SLURM_CONF": str(directory / "slurm.conf"), "PATH": _PATH}
        configuration = _CONFIGURATION.format(
            user=getpass.getuser(),
            host=socket.gethostname().partition(".")[0],
            ports=[support.find_free_port() for _ in range(3)],
            directory=directory,
        )
        (directory / "slurm.conf").write_text(configuration)
        (directory / "munge.key").touch(0o600)
        (directory / "munge.key").write_bytes(os.urandom(128))
        log_file = exit_stack.enter_context((directory / "log").open("w"))

        def start_daemon(*command):
            daemon = subprocess.Popen(command, env=environment, stdout=log_file, stderr=log_file)
            exit_stack.enter_context(daemon)
            exit_stack.callback(daemon.terminate)

        def is_idle():
            return subprocess.run(["sinfo", "-ho", "%t"], env=environment, capture_output=True).stdout == b"idle\n"

        munge_options = [f"--{name}-file={directory}/munge.{name}" for name in ("key", "pid", "seed")]
        start_daemon("munged", "--foreground", "--force", f"--socket={directory}/munge.socket", *munge_options)
        support.wait_until((directory / "munge.socket").exists)
        start_daemon("slurmctld", "-D")
        for node in ("n1", "n2"):
            start_daemon("slurmd", "-D", "-N", node)
        support.wait_until(is_idle, describe_failure=(directory / "log").read_text)
        exit_stack.callback(subprocess.run, ["scancel", f"--user={getpass.getuser()}"], env=environment)
        yield environment
