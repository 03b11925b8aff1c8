"""The connections between the supervisors of one job's ranks, and the variables of `torchrun`."""

import contextlib
import os
import secrets
import socket
import time
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import NamedTuple

from slurm.process_group import get_rank_variables, open_listener, resolve_master_host
from slurm.task import StopRequest, TaskEnvironment
from sweep.atomic_write import write_file
from sweep.file_system import read_file
from sweep.store.job_config import JobConfig
from sweep.store.job_directory import JobDirectory
from sweep.worker.file_retries import wait_for_file

_TIMEOUT_SECONDS = 600


class RankConnections(NamedTuple):
    """Rank 0 has one connection of each kind to each other rank. The others have one to rank 0."""

    assignments: list[Connection]
    collectives: list[Connection]
    stream: list[Connection]


def _wrap_socket(peer: socket.socket) -> Connection:
    peer.settimeout(None)
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Connection(peer.detach())


def _reserve_port(family: socket.AddressFamily) -> int:
    """Return a port that no other job is given, and that a trial's process can still listen on."""
    reservation = socket.socket(family)
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("", 0))
    port: int = reservation.getsockname()[1]
    reservation.detach()  # It stays bound until this process exits.
    return port


def _accept_ranks(
    listener: socket.socket, key: bytes, peer_count: int, stop_request: StopRequest
) -> RankConnections:
    connections, deadline = RankConnections([], [], []), time.monotonic() + _TIMEOUT_SECONDS
    listener.settimeout(0.5)
    while any(len(group) < peer_count for group in connections):
        if stop_request.is_final or time.monotonic() > deadline:
            raise TimeoutError(
                f"only {len(connections.stream)} of {peer_count} ranks reached rank 0"
            )
        with contextlib.suppress(OSError, EOFError, AuthenticationError):
            connection = _wrap_socket(listener.accept()[0])
            if connection.poll(10):  # A port scanner may connect and send nothing.
                kind = connection.recv_bytes(1)
                deliver_challenge(connection, key)
                connections[kind[0]].append(connection)
    return connections


def _connect_to_first_rank(host: str, port: int, key: bytes) -> RankConnections:
    connections = RankConnections([], [], [])
    for kind, group in enumerate(connections):
        group.append(_wrap_socket(socket.create_connection((host, port), _TIMEOUT_SECONDS)))
        group[0].send_bytes(bytes([kind]))
        answer_challenge(group[0], key)
    return connections


def connect_ranks(
    directory: JobDirectory, config: JobConfig, task: TaskEnvironment, stop_request: StopRequest
) -> RankConnections:
    """Connect this task to the job's other ranks, if any, and set the variables of `torchrun`."""
    resources, path = config.resources, directory.path / f"{task.restart}.address"
    if resources.ranks == 1:
        return RankConnections([], [], [])
    if task.rank == 0:
        listener, host = open_listener(task, resources)
        key, store_port = secrets.token_hex(), str(_reserve_port(listener.family))
        with listener:
            write_file(path, f"{host} {listener.getsockname()[1]} {store_port} {key}")
            connections = _accept_ranks(listener, key.encode(), resources.ranks - 1, stop_request)
    else:
        address = read_file(wait_for_file(path, _TIMEOUT_SECONDS, config.tick)).decode()
        host, port, store_port, key = address.split()
        connections = _connect_to_first_rank(resolve_master_host(host), int(port), key.encode())
    variables = get_rank_variables(task, resources) | {
        "ROLE_RANK": task.rank,
        "ROLE_WORLD_SIZE": resources.ranks,
        "GROUP_WORLD_SIZE": resources.nodes,
        "ROLE_NAME": "default",
        "MASTER_ADDR": resolve_master_host(host),
        "MASTER_PORT": store_port,
        "TORCHELASTIC_RUN_ID": f"{config.name}-{directory.path.name}",
        "TORCHELASTIC_RESTART_COUNT": task.restart,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "TORCHELASTIC_USE_AGENT_STORE": False,
    }
    os.environ.update({name: str(value) for name, value in variables.items()})
    return connections
