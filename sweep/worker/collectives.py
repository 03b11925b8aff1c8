"""The harness's own collective operations between the ranks of one job."""

from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any


def _receive_value(connection: Connection) -> Any:
    try:
        return connection.recv()
    except EOFError:
        raise ConnectionResetError("Connection closed by peer: another rank has exited") from None


def _send_value(connections: Sequence[Connection], value: Any) -> None:
    try:
        for connection in connections:
            connection.send(value)
    except BrokenPipeError:
        raise ConnectionResetError("Connection closed by peer: another rank has exited") from None


class Collectives:
    """Operations on the job's own sockets, so that they never mix with a trial's collectives.

    Args:
        rank: This process's rank.
        peers: On rank 0 a connection to each other rank, and on those the one to rank 0.
        stream_peers: Like `peers`, for `send_integers` and `receive_integers`.
    """

    def __init__(
        self, rank: int, peers: Sequence[Connection], stream_peers: Sequence[Connection]
    ) -> None:
        self._rank, self._peers, self._stream_peers = rank, peers, stream_peers

    def broadcast_value[Value](self, value: Value) -> Value:
        """Return rank 0's `value` on every rank."""
        if self._rank:
            value = _receive_value(self._peers[0])
        else:
            _send_value(self._peers, value)
        return value

    def merge_flags(self, *flags: bool) -> list[bool]:
        """Return for each of `flags` whether any rank has set it. This is also a barrier."""
        if self._rank:
            _send_value(self._peers, flags)
            return self.broadcast_value([])
        rows = [flags, *map(_receive_value, self._peers)]
        return self.broadcast_value([any(column) for column in zip(*rows, strict=True)])

    def send_integers(self, values: list[int]) -> None:
        """On rank 0, queue `values` for `receive_integers` on all other ranks."""
        _send_value(self._stream_peers, tuple(map(int, values)))

    def receive_integers(self) -> tuple[int, ...]:
        """Wait for the values of rank 0's next `send_integers`, and return them."""
        values: tuple[int, ...] = _receive_value(self._stream_peers[0])
        return values
