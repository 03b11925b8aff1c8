"""Keep a command's script from loading a checkpoint that all trials save under the same path."""

import functools
import os
import re
import time
from types import FrameType
from typing import Any

from sweep.store.usage import SAVED_AGAIN, search_records
from sweep.worker.file_usage import FileUsage, get_change_time
from sweep.worker.usage_hooks import UsageHooks

COMMAND_VARIABLE = "FSAUG_IN_COMMAND"
"""Set for the processes of a stage's `command`."""
_CHECKPOINT_NAME = re.compile(
    r"checkpoint|ckpt|/(best|last|latest|model)[^/]*\.(pth?|bin|pkl|npz|h5|keras|safetensors|tar)$",
    re.IGNORECASE,
)


def refuse_shared_checkpoints(usage: FileUsage, hooks: UsageHooks) -> None:
    """In a command, refuse to read a checkpoint that a trial has saved in the project.

    It has a checkpoint's name, or one process has saved it repeatedly. Any other file may be a data
    set that the first trial has downloaded.
    """
    if COMMAND_VARIABLE not in os.environ:
        return
    handle_open, launch_time = hooks.handlers["open"], os.stat(usage.scope.snapshot).st_mtime

    def check_open(frame: FrameType | None, file: Any, mode: Any, flags: int) -> None:
        if not isinstance(file, int) and flags & os.O_ACCMODE == os.O_RDONLY:
            check_file(os.path.abspath(os.fsdecode(file)))
        handle_open(frame, file, mode, flags)

    @functools.lru_cache(maxsize=1)
    def list_resaved_keys(_second: int) -> set[str]:
        return {record.key for record in search_records(usage.scope.run_path, SAVED_AGAIN)}

    def check_file(path: str) -> None:
        key = (usage.find_key(path) or ["/"])[0]
        if key.startswith("/") or not os.path.isfile(path):
            return
        has_changed = get_change_time(path) > launch_time
        if _CHECKPOINT_NAME.search(key):
            is_shared = (has_changed and not usage.manifest.get_hash(key)) or usage.is_output(key)
        else:
            is_shared = has_changed and key in list_resaved_keys(int(time.monotonic()))
        if is_shared:
            usage.refuse(
                f"{key.partition('/')[2]} may be another trial's, since all of them save it in the "
                "project; pass the script {dir} to save in, or start the script in that directory: "
                'cd {dir} && python "$OLDPWD/SCRIPT"'
            )

    hooks.handlers["open"] = check_open
