"""The job script for a site's settings and the user's variables, and what SLURM's output means."""

import os
import re
import subprocess

import pytest
from pydantic import ValidationError

from slurm import client
from slurm.backend import Batch, JobRejectedError, SlurmUnreachableError, SubmissionDeferredError
from slurm.gpus import select_visible_gpus
from slurm.job_request import JobRequest
from slurm.job_script import format_job_script
from slurm.process_group import get_slot_variables, resolve_master_host
from slurm.resources import Resources
from slurm.site import Site
from slurm.variables import get_sbatch_environment, resolve_cluster

TWO_RANKS = {"gpus": 1, "ranks": 2, "cpus": 2, "memory": "1G"}


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("SBATCH", "SUBMITIT", "SLURM"))]:
        monkeypatch.delenv(name)


@pytest.fixture
def read_flags(tmp_path, monkeypatch):
    """A function that returns the `#SBATCH` flags of the script for a site and resources."""
    (tmp_path / "srun").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    def read(settings, resources, is_controller=False, excluded_nodes=()):
        site = resolve_cluster(Site(**settings))
        fitted = JobRequest(site, Resources(**resources)).fit_resources()
        batch = Batch("name", fitted, "a:b", ["c"], tmp_path, tmp_path, tmp_path, excluded_nodes)
        script = format_job_script(site, batch, is_controller=is_controller)
        return dict(re.findall(r"^#SBATCH --([\w-]+)=?(.*)", script, re.MULTILINE))

    return read


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, {"gres": "gpu:a100:2", "mem": "2048M", "time": "60", "signal": "USR2@120"}),
        ({"gres": "scratch:10"}, {"gres": "gpu:a100:2,scratch:10"}),
        ({"gres": "gpu:v100:4,tmp:1"}, {"gres": "gpu:v100:4,tmp:1"}),
        ({"gres": "tmp:1", "gpus": True}, {"gres": "tmp:1", "gpus": "a100:2"}),
        ({"gpus-per-task": True}, {"gres": None, "gpus-per-task": "a100:1"}),
        ({"gpus-per-node": 4}, {"gres": None, "gpus-per-node": "4"}),
        ({"mem-per-cpu": True}, {"mem": None, "mem-per-cpu": "512M"}),
        ({"mem-per-gpu": "9G"}, {"mem": None, "mem-per-gpu": "9G"}),
        ({"cpus-per-gpu": True}, {"cpus-per-task": None, "cpus-per-gpu": "2"}),
        ({"ntasks-per-node": False}, {"ntasks-per-node": None, "ntasks": "2"}),
        ({"time": "2h", "exclusive": True}, {"time": "120", "exclusive": ""}),
        (["--mem=0", "--no-requeue"], {"mem": "0", "no-requeue": ""}),
    ],
)
def test_site_flag_replaces_conflicting_flag(read_flags, flags, expected):
    actual = read_flags({"gpu_type": "a100", "flags": flags}, TWO_RANKS)
    assert {name: actual.get(name) for name in expected} == expected


def test_job_without_gpu_keeps_memory_request_beside_memory_per_gpu(read_flags):
    flags = read_flags({"flags": {"mem-per-gpu": "9G"}}, {})
    assert (flags["mem"], flags.get("mem-per-gpu")) == ("2048M", None)


def test_false_leaves_out_each_generated_flag(read_flags):
    generated = read_flags({}, TWO_RANKS).keys() - {"job-name", "output"}
    assert len(generated) == 9
    for name in generated:
        assert name not in read_flags({"flags": {name: False}}, TWO_RANKS)


def test_cpu_and_controller_settings_override_top_level(read_flags, monkeypatch):
    monkeypatch.setenv("SBATCH_RESERVATION", "mine")
    monkeypatch.setenv("SBATCH_GPUS_PER_NODE", "2")
    site = {
        "partition": "gpu",
        "constraint": "a100",
        "account": "lab",
        "flags": {"mem": False, "exclusive": True, "exclude": "n9"},
        "cpu": {"partition": "cpu"},
        "controller": {"qos": "long"},
    }
    names = "partition", "constraint", "account", "qos", "mem", "gpus-per-node", "reservation"
    gpu, cpu = read_flags(site, TWO_RANKS, excluded_nodes=["n1"]), read_flags(site, {})
    controller = read_flags(site, {}, is_controller=True)
    assert [[flags.get(name) for name in names] for flags in (gpu, cpu, controller)] == [
        ["gpu", "a100", "lab", None, None, "2", "mine"],
        ["cpu", None, "lab", None, None, None, "mine"],
        ["cpu", None, "lab", "long", None, None, "mine"],
    ]
    assert gpu["exclude"] == "n9,n1"
    assert "exclusive" not in cpu | controller


@pytest.mark.parametrize(
    "site", [{"node_gpus": 4}, {"flags": {"gres": "gpu:a100:4"}}, {"flags": {"gpus-per-node": 4}}]
)
def test_packed_trials_cover_all_gpus_of_job(site, monkeypatch):
    job = JobRequest(Site(**site), Resources(gpus=2, pack=2)).fit_resources()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    devices = [get_slot_variables(index, job)["CUDA_VISIBLE_DEVICES"] for index in range(job.pack)]
    assert devices == ["4,5", "6,7", "4,5", "6,7"]


@pytest.mark.parametrize("flags", [{"gpus-per-node": 1}, {"gres": "gpu"}, {"ntasks": 1}])
def test_site_flag_below_trial_requirement_is_rejected(flags):
    with pytest.raises(JobRejectedError, match="a trial needs"):
        JobRequest(Site(flags=flags), Resources(**TWO_RANKS)).fit_resources()


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"flags": {"array": "0-3"}}, "--array cannot be set"),
        ({"flags": {"mem": "1G", "mem-per-cpu": "1G"}}, "exclude each other"),
        ({"flags": {"signal": "KILL@9"}}, "USR1 or USR2"),
        ({"cluster": "a,b"}, "one cluster"),
        ({"cpu": {"flags": {"clusters": "b"}}}, "one cluster"),
        ({"srun_flags": {"ntasks": 2}}, "srun's --ntasks"),
    ],
)
def test_unusable_site_is_rejected(settings, expected_message):
    with pytest.raises(ValidationError, match=expected_message):
        Site(**settings)


def test_variables_become_flags_or_stay_in_sbatch_environment(read_flags, monkeypatch):
    kept = {"SBATCH_NO_REQUEUE": "1", "SUBMITIT_PREEMPT_SIGNAL": "USR1", "SLURM_CONF": "/conf"}
    converted = {"SBATCH_MEM_PER_CPU": "3G", "SBATCH_TIMELIMIT": "5", "SLURM_CLUSTERS": "far"}
    enclosing = {"SLURM_MEM_PER_NODE": "1", "CUDA_VISIBLE_DEVICES": "", "RANK": "3"}
    for name, value in (variables := kept | converted | enclosing).items():
        monkeypatch.setenv(name, value)
    flags = read_flags({}, {})
    names = "mem", "mem-per-cpu", "time", "clusters", "signal"
    assert [flags.get(name) for name in names] == [None, "3G", "5", "far", "USR1@50"]
    assert get_sbatch_environment().keys() & variables == kept.keys()
    assert resolve_cluster(Site()).cluster == "far"


@pytest.mark.parametrize(
    "variable",
    [
        *("SBATCH_JOB_NAME=a", "SBATCH_OUTPUT=a", "SBATCH_ARRAY_INX=1", "SBATCH_WAIT="),
        *("SBATCH_ACCOUNT=other", "SBATCH_MEM_PER_NODE=1G", "SBATCH_SIGNAL=HUP@9"),
        *(
            "SBATCH_EXPORT=ALL",
            "SLURM_CLUSTERS=all",
            "SBATCH_CLUSTERS=far",
            "SUBMITIT_PREEMPT_SIGNAL=HUP",
        ),
    ],
)
def test_variable_that_cannot_be_obeyed_is_refused_by_name(variable, monkeypatch):
    monkeypatch.setenv(*variable.split("="))
    site = Site(account="lab", flags={"mem-per-cpu": True, "export": "NONE"})
    with pytest.raises(JobRejectedError, match=variable):
        JobRequest(site, Resources())


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Required partition not available (inactive or drain)", SubmissionDeferredError),
        ("System submissions disabled", SubmissionDeferredError),
        ("Protocol authentication error", SubmissionDeferredError),
        ("Invalid user id", SubmissionDeferredError),
        ("Rate limit exceeded, please retry later", SubmissionDeferredError),
        ("Slurm backup controller in standby mode", SubmissionDeferredError),
        ("Message receive failure", SlurmUnreachableError),
        ("Socket timed out on send/recv operation", SlurmUnreachableError),
        ("Invalid account or account/partition combination specified", JobRejectedError),
    ],
)
def test_sbatch_error_is_classified_on_either_stream(message, expected):
    for output in [(message, ""), ("Test your connection at the portal", message)]:
        error = client.classify_sbatch_error(subprocess.CompletedProcess([], 1, *output))
        assert type(error) is expected
        assert message in str(error)


def test_squeue_line_gives_phase_and_schedulability():
    def parse(fields):
        _, status = client.parse_squeue_line(f"7|{fields}||name")
        return status.phase, status.is_unschedulable

    assert parse("PENDING|PartitionTimeLimit|a") == ("pending", True)
    assert parse("PENDING|PartitionTimeLimit|a,b") == ("pending", False)
    assert parse("PENDING|JobHeldAdmin|a") == ("pending", False)
    assert parse("PENDING|JobHoldMaxRequeue|a") == ("ended", False)
    assert parse("SUSPENDED|None|a") == ("running", False)
    assert client.parse_squeue_line("CLUSTER: far") is None


def test_loopback_host_of_first_rank_is_replaced_on_other_node(monkeypatch):
    monkeypatch.setenv("FSAUG_SCRIPT_NODE", "n1")
    monkeypatch.setenv("SLURM_LAUNCH_NODE_IPADDR", "192.0.2.1")
    for node, expected in [("n1", "127.0.1.1"), ("n2", "192.0.2.1")]:
        monkeypatch.setenv("SLURMD_NODENAME", node)
        assert resolve_master_host("127.0.1.1") == expected


GPU_LISTING = """\
GPU 0: NVIDIA A100 (UUID: GPU-aa11)
GPU 1: NVIDIA A100 (UUID: GPU-aa22)
GPU 2: NVIDIA A100 (UUID: GPU-bb33)
  MIG 3g.20gb     Device  0: (UUID: MIG-cc44)
  MIG 3g.20gb     Device  1: (UUID: MIG-dd55)
"""


@pytest.mark.parametrize(
    ("variable", "expected"),
    [
        (None, "GPU-aa11 GPU-aa22 MIG-cc44 MIG-dd55"),
        *[(text, "") for text in ("", "-1", "NoDevFiles", "9,0", "0,0", "GPU-aa", "MIG-ee")],
        ("1, 0", "1 0"),
        *[(text, "0") for text in ("0,-1,1", "0,7,1", "0,,1", "0gpu", "0,GPU-aa22")],
        ("GPU-aa2,GPU-aa11,0", "GPU-aa22 GPU-aa11"),
        ("2", "MIG-cc44 MIG-dd55"),
        ("MIG-dd55", "MIG-dd55"),
        ("MIG-GPU-bb33/1/0", "MIG-GPU-bb33/1/0"),
    ],
)
def test_visible_gpus_follow_cuda_rules(variable, expected):
    assert select_visible_gpus(GPU_LISTING, variable) == expected.split()
