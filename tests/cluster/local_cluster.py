"""A real three-node SLURM cluster on this machine, in a namespace that has only loopback."""

import contextlib
import os
import shutil
import stat
import subprocess
import tempfile
from pathlib import Path

import psutil

from tests.harness.workspace import wait_until

NODES = ("n1", "n2", "n3")
PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "unshare", "nsenter", "ip")
ACCOUNTING_PROGRAMS = ("slurmdbd", "mariadbd", "mariadb-install-db")

SUBMIT_FILTER = """
function refuse(message) slurm.log_user(message) return slurm.ERROR end
function slurm_job_modify() return slurm.SUCCESS end
function slurm_job_submit(job)
{}
return slurm.SUCCESS
end
"""


def get_skip_reason(accounting=False):
    missing = [p for p in PROGRAMS + ACCOUNTING_PROGRAMS * accounting if not shutil.which(p)]
    if missing:
        return f"a test cluster needs {', '.join(missing)}; .ci/run lists the packages"
    if os.geteuid() or subprocess.run(["unshare", "-nm", "true"], capture_output=True).returncode:
        return "a test cluster needs root, with the right to make namespaces"
    return None


def _format_settings(settings):
    return "".join(f"{key}={value}\n" for key, value in settings.items())


class LocalSlurmCluster:
    """A cluster in which partition `urgent` preempts `work`. Each node has two fake GPUs.

    `partitions` are further lines of slurm.conf, and `submit_filter` is the Lua body of
    `slurm_job_submit(job)`, in which `return refuse(MESSAGE)` rejects the job.
    """

    def __init__(self, accounting=False, partitions=(), submit_filter="", **settings):
        self.accounting, self.settings = accounting, settings
        self.partitions, self.submit_filter = partitions, submit_filter
        self.directory = Path(tempfile.mkdtemp(prefix="slurm"))  # Short: it holds sockets.
        self.directory.chmod(0o755)
        self.daemons = {}

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _start(self):
        directory = self.directory
        (directory / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        # SLURM resolves addresses only where an interface has one other than 127.0.0.1.
        script = (
            "ip link set lo up && ip addr add 127.0.0.2/8 dev lo"
            ' && mount --bind "$0" /etc/resolv.conf && echo up && exec cat'
        )
        self.namespace_process = subprocess.Popen(
            ["unshare", "--net", "--mount", "sh", "-c", script, directory / "resolv.conf"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self.namespace_process.stdout.readline() == b"up\n"
        self.network = Path(f"/proc/{self.namespace_process.pid}/ns/net").readlink()
        self.version = tuple(map(int, self.call("slurmd", "-V").split()[1].split(".")[:2]))
        self._configure()
        files = {"socket": "munge", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        self.start("munged", "munged", "-Ff", *(f"--{k}={directory / v}" for k, v in files.items()))
        wait_until((directory / "munge").exists)
        if self.accounting:
            self._start_accounting()
        self.start("slurmctld", "slurmctld", "-D")
        wait_until(lambda: "UP" in self.call("scontrol", "ping", check=False))
        for node in NODES:
            self.start(node, "slurmd", "-D", "-N", node)
        wait_until(lambda: self.call("sinfo", "-hp", "work", "-t", "idle", "-o", "%D") == "3")

    def _configure(self):
        directory = self.directory
        for name in ("state", *NODES):
            (directory / name).mkdir()
        (directory / "key").touch(0o600)
        (directory / "key").write_bytes(os.urandom(128))
        for gpu in ("gpu0", "gpu1"):
            os.mknod(directory / gpu, stat.S_IFCHR | 0o600, os.makedev(1, 3))
        (directory / "gres.conf").write_text(f"Name=gpu Type=fake File={directory}/gpu[0-1]\n")
        if self.version >= (24, 11):  # These versions would use this machine's control groups.
            (directory / "cgroup.conf").write_text("CgroupPlugin=disabled\n")
        settings = {
            "ClusterName": "test",
            "SlurmctldHost": "localhost(127.0.0.1)",
            "SlurmUser": "root",
            "AuthInfo": f"socket={directory}/munge,cred_expire=5",
            "StateSaveLocation": directory / "state",
            "SlurmdSpoolDir": directory / "%n",
            "SlurmctldPidFile": directory / "slurmctld.pid",
            "SlurmdPidFile": directory / "%n.pid",
            "ProctrackType": "proctrack/linuxproc",
            "TaskPlugin": "task/none",
            "MailProg": "/bin/true",
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_CPU_Memory",
            "DefMemPerCPU": 100,
            "SlurmdParameters": "config_overrides",
            "GresTypes": "gpu",
            "PreemptType": "preempt/partition_prio",
            "PreemptMode": "REQUEUE",
            "SchedulerParameters": "sched_interval=1,bf_interval=1,batch_sched_delay=0",
            "KillWait": 5,
            "SlurmdTimeout": 20,
            "ReturnToService": 2,
        }
        if self.accounting:
            settings |= {
                "AccountingStorageType": "accounting_storage/slurmdbd",
                "AccountingStorageHost": "127.0.0.1",
                "AccountingStoragePass": directory / "munge",
                "MinJobAge": 10,
            }
        if self.submit_filter:
            settings["JobSubmitPlugins"] = "lua"
            (directory / "job_submit.lua").write_text(SUBMIT_FILTER.format(self.submit_filter))
        (directory / "slurm.conf").write_text(
            _format_settings(settings | self.settings)
            + "NodeName=n[1-3] NodeHostname=localhost NodeAddr=127.0.0.1 Port=[7001-7003]"
            " CPUs=8 RealMemory=64000 Gres=gpu:fake:2\n"
            "PartitionName=work Nodes=ALL Default=YES PriorityTier=1 MaxTime=1-0\n"
            "PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF\n"
            + "".join(f"PartitionName={line}\n" for line in self.partitions)
        )

    def _start_accounting(self):
        directory = self.directory
        database = [
            "--no-defaults",
            "--user=root",
            f"--datadir={directory}/db",
            f"--tmpdir={directory}",
        ]
        database.append("--innodb-log-file-size=8M")
        self.call("mariadb-install-db", *database, "--auth-root-authentication-method=normal")
        self.start("mariadb", "mariadbd", *database, f"--socket={directory}/db.sock")
        wait_until((directory / "db.sock").exists)
        (directory / "slurmdbd.conf").touch(0o600)
        (directory / "slurmdbd.conf").write_text(
            _format_settings(
                {
                    "AuthInfo": f"socket={directory}/munge",
                    "DbdHost": "localhost",
                    "SlurmUser": "root",
                    "PidFile": directory / "slurmdbd.pid",
                    "StorageType": "accounting_storage/mysql",
                    "StorageHost": "127.0.0.1",
                    "StorageUser": "root",
                }
            )
        )
        self.start("slurmdbd", "slurmdbd", "-D")
        wait_until(lambda: "Cluster" in self.call("sacctmgr", "list", "cluster", check=False))

    def get_command_prefix(self, cwd=None):
        """Return the arguments that run a command on the cluster's login node."""
        enter = ["nsenter", "-t", str(self.namespace_process.pid), "--net", "--mount"]
        return [
            *enter,
            "env",
            "-C",
            str(cwd or self.directory),
            f"SLURM_CONF={self.directory}/slurm.conf",
        ]

    def call(self, *command, check=True):
        process = subprocess.run(
            [*self.get_command_prefix(), *map(str, command)], capture_output=True, text=True
        )
        assert not (check and process.returncode), process.stderr
        return process.stdout.strip()

    def start(self, name, *command):
        with (self.directory / f"{name}.log").open("ab") as log:
            self.daemons[name] = subprocess.Popen(
                [*self.get_command_prefix(), *command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def stop(self, name, *, kill=False):
        daemon = self.daemons.pop(name)
        daemon.kill() if kill else daemon.terminate()
        daemon.wait()

    def read_queue(self, fields="%i", *filters):
        return self.call("squeue", "-hr", "-o", fields, *filters).split()

    def preempt(self):
        """Preempt all jobs, by briefly allocating every node in `urgent`."""
        self.call("srun", "-p", "urgent", "-N3", "--exclusive", "true")

    def iter_processes(self):
        """Yield the processes in the cluster's network namespace, which this object started."""
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                if Path(f"/proc/{process.pid}/ns/net").readlink() == self.network:
                    yield process

    def __exit__(self, *_):
        while hasattr(self, "network") and (remaining := list(self.iter_processes())):
            for process in remaining:
                with contextlib.suppress(psutil.Error):
                    process.kill()
        for daemon in self.daemons.values():
            daemon.wait()
        self.namespace_process.communicate()
        shutil.rmtree(self.directory, ignore_errors=True)
