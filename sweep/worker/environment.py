"""The host and the device of a trial's process."""

import platform
import sys

from slurm.task import TaskEnvironment


def describe_environment(task: TaskEnvironment) -> dict[str, str]:
    """Return the host, device and Python version, but no variables, which may hold secrets."""
    torch = sys.modules.get("torch")
    device = torch.cuda.get_device_name() if torch and torch.cuda.is_initialized() else "cpu"
    host = task.node or platform.node()
    return {"host": host, "device": device, "python": platform.python_version()}
