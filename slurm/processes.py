"""Process names that stay unique when a process id is reused."""

import contextlib
import re
import socket

import psutil


def get_process_name(pid: int) -> str:
    """Return `HOST:PID:START`. START counts from boot, so setting the clock does not change it."""
    start_time = psutil.Process(pid).create_time() - psutil.boot_time()
    return f"{socket.gethostname()}:{pid}:{start_time:.2f}"


def is_local(name: str) -> bool:
    """Return whether the process name `name` refers to this host. A damaged one does not."""
    return bool(re.fullmatch(rf"{re.escape(socket.gethostname())}:\d+:-?\d+\.\d\d", name))


def find_process(name: str) -> psutil.Process | None:
    """Return the live process called `name` on this host, or None."""
    _, pid, start_time = name.rsplit(":", 2)
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(int(pid))
        is_same = abs(process.create_time() - psutil.boot_time() - float(start_time)) < 1.5
        if is_local(name) and is_same and process.status() != psutil.STATUS_ZOMBIE:
            return process
    return None


def kill_process_tree(pid: int) -> None:
    """Send SIGKILL to process `pid` and all of its descendants."""
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                process.kill()
