"""The site's `on_end` command."""

import os
import subprocess
import sys
from typing import Literal

from sweep.store.run_directory import RunDirectory
from sweep.store.study_plan import Launch

type EndState = Literal["finished", "failed", "stopped"]

_TIMEOUT_SECONDS = 300


def run_end_command(run: RunDirectory, launch: Launch, state: EndState, note: str) -> str:
    """Run the `on_end` command of `launch`, if any. Return why it failed; empty if it did not."""
    if not launch.site.on_end:
        return ""
    variables = {
        "FSAUG_NAME": launch.plan.name,
        "FSAUG_RUN_DIR": str(run.path),
        "FSAUG_STATE": state,
        "FSAUG_NOTE": note,
    }
    try:
        exit_status = subprocess.call(
            ["bash", "-c", launch.site.on_end],
            stdin=subprocess.DEVNULL,
            stdout=sys.__stderr__,
            env=os.environ | variables,
            timeout=_TIMEOUT_SECONDS,
        )
    except (subprocess.TimeoutExpired, OSError, ValueError) as error:
        return f"on_end failed: {error}"
    return f"on_end exited with status {exit_status}" if exit_status else ""
