"""A trial process's end of the pipe to its supervisor."""

from multiprocessing.connection import Connection

from slurm.task import StopRequest
from sweep.store.messages import RunnerMessage, StopDecision, SupervisorMessage


class SupervisorChannel:
    """Sends messages to the supervisor, and keeps the state that its messages set."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe, self.stop_request = pipe, StopRequest()
        self.stop_decision: StopDecision | None = None
        """The scheduler's latest decision."""

    def send(self, message: RunnerMessage) -> None:
        """Send `message` to the supervisor."""
        self._pipe.send(message)

    def receive(self, timeout: float = 0) -> None:
        """Handle all available messages, waiting up to `timeout` seconds for the first."""
        while self._pipe.poll(timeout):
            message: SupervisorMessage = self._pipe.recv()
            timeout = 0
            if message["e"] == "interrupt":
                self.stop_request.set(is_final=False)
            else:
                self.stop_decision = message
