"""The devices, the variables and torch's process group of the ranks of one job."""

import os
import socket
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING

from slurm.resources import Resources
from slurm.task import TaskEnvironment

if TYPE_CHECKING:
    import torch

_DEFAULT_STALL_SECONDS = 3600
_TIMEOUT_MARGIN_SECONDS = 1800
"""Added to `stall`, so that the supervisor reports a hung rank before its peers time out."""


def _list_visible_devices() -> list[str]:
    """Return this task's GPUs. SLURM names them only where the job has requested them."""
    if (names := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return list(map(str, range(int(os.environ.get("FSAUG_NODE_GPUS", 0)))))
    return list(filter(None, names.split(",")))


def get_slot_variables(slot_index: int, resources: Resources) -> dict[str, str]:
    """Return the variables that give the packed trial `slot_index` its share of the job's GPUs."""
    devices, count = _list_visible_devices(), resources.gpu_count
    if resources.ranks > 1 or not count or len(devices) <= count:
        return {}
    start = slot_index % (len(devices) // count) * count
    return {"CUDA_VISIBLE_DEVICES": ",".join(devices[start : start + count])}


def _get_device_index(task: TaskEnvironment, resources: Resources) -> int:
    """Return the index of the first GPU of `task`, which sees its node's GPUs or only its own."""
    index, device_count = task.local_rank * resources.gpu_count, len(_list_visible_devices())
    return index % device_count if device_count else index


def get_rank_variables(task: TaskEnvironment, resources: Resources) -> dict[str, str]:
    """Return torchrun's variables for `task`. With GPUs, LOCAL_RANK is its device's index."""
    node_ranks = resources.ranks // resources.nodes
    variables = {
        "RANK": task.rank,
        "LOCAL_RANK": _get_device_index(task, resources)
        if resources.gpu_count
        else task.local_rank,
        "WORLD_SIZE": resources.ranks,
        "LOCAL_WORLD_SIZE": node_ranks,
        "GROUP_RANK": task.rank // node_ranks,
    }
    is_bound = resources.gpu_count and 0 < len(_list_visible_devices()) < node_ranks
    if is_bound and "NCCL_P2P_DISABLE" not in os.environ:
        variables["NCCL_P2P_DISABLE"] = 1  # That transport cannot open a peer's hidden GPU.
    return {name: str(value) for name, value in variables.items()}


def open_listener(task: TaskEnvironment, resources: Resources) -> tuple[socket.socket, str]:
    """Return a socket that listens on a free port, and the host at which other ranks reach it.

    SLURM gives each task the address of srun, which runs on rank 0's node unless a site moves the
    script. That address needs neither name resolution nor `scontrol show node`.
    """
    if resources.nodes == 1 or not task.node:
        return socket.create_server(("127.0.0.1", 0)), "127.0.0.1"
    is_script_node = os.environ.get("FSAUG_SCRIPT_NODE") == task.node
    host = os.environ["SLURM_LAUNCH_NODE_IPADDR"] if is_script_node else socket.gethostname()
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server(("", 0), family=family), host


def resolve_master_host(host: str) -> str:
    """Return the address at which this task reaches the `host` that `open_listener` returned.

    Rank 0 knows only a loopback address if its node's name resolves to that on the node itself.
    """
    is_loopback = host.startswith("127.") or host == "::1"
    is_other_node = os.environ.get("FSAUG_SCRIPT_NODE") != os.environ.get("SLURMD_NODENAME")
    is_remote = is_loopback and is_other_node and "FSAUG_LOCAL_RANK" not in os.environ
    return os.environ["SLURM_LAUNCH_NODE_IPADDR"] if is_remote else host


def select_device(task: TaskEnvironment, resources: Resources) -> torch.device:
    """Return the device of `task`, and make it the current CUDA device if it is a GPU."""
    import torch

    if not resources.gpu_count:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise RuntimeError(
            "the stage asks for a GPU, but torch finds none on this node; check the driver "
            "and torch's build, or set resources.gpus to 0"
        )
    index = _get_device_index(task, resources) % torch.cuda.device_count()
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def use_new_stream(task: TaskEnvironment, resources: Resources) -> None:
    """If `task` has a GPU, queue this thread's further kernels on a CUDA stream of its own."""
    if resources.gpu_count:
        import torch

        if torch.cuda.is_available():  # If not, `trial.device` raises the error.
            torch.cuda.set_stream(torch.cuda.Stream(select_device(task, resources)))


def init_process_group(
    task: TaskEnvironment,
    resources: Resources,
    publish_address: Callable[[str], None],
    read_address: Callable[[], str],
    stall_seconds: float | None = None,
) -> None:
    """Initialise the default group: NCCL for CUDA tensors, gloo for all others.

    Rank 0 binds a free port, so that jobs on one node cannot collide, and calls `publish_address`.
    The other ranks get that address from `read_address`. A collective may wait for longer than
    `stall_seconds`, or without it for longer than the job's time limit.
    """
    import torch.distributed as dist

    if resources.nodes == 1:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    listener = None
    if task.rank == 0:
        listener, host = open_listener(task, resources)
        port = str(listener.getsockname()[1])
        publish_address(f"{host} {port}")
    else:
        host, port = read_address().split()
    store = dist.TCPStore(
        resolve_master_host(host),
        int(port),
        resources.ranks,
        is_master=listener is not None,
        timeout=timedelta(minutes=10),
        master_listen_fd=listener.detach() if listener else None,
    )
    backend = "cpu:gloo,cuda:nccl" if select_device(task, resources).type == "cuda" else "gloo"
    seconds = stall_seconds or max(_DEFAULT_STALL_SECONDS, resources.time)
    timeout = timedelta(seconds=seconds + _TIMEOUT_MARGIN_SECONDS)
    os.environ.update(get_rank_variables(task, resources))
    dist.init_process_group(
        backend, timeout=timeout, store=store, rank=task.rank, world_size=resources.ranks
    )
