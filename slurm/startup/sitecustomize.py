"""Run by every Python interpreter in a job, because this directory is on the job's PYTHONPATH.

It puts the job's code on `sys.path`, and calls the function that FSAUG_STARTUP names. A trial may
start any version of Python, so this file uses only old syntax.
"""

import importlib
import os
import sys


def _replace_path_entry() -> None:
    """Replace this directory in `sys.path` by FSAUG_CODE_DIRECTORY, which may contain a colon."""
    suffix = f"{os.sep}slurm{os.sep}startup"
    index = next(index for index, entry in enumerate(sys.path) if entry.endswith(suffix))
    sys.path[:] = [entry for entry in sys.path if not entry.endswith(suffix)]
    if "FSAUG_CODE_DIRECTORY" in os.environ:
        sys.path.insert(index, os.environ["FSAUG_CODE_DIRECTORY"])


def _import_hidden_module() -> None:
    """Import the installation's own `sitecustomize`, which this module hides."""
    this_module = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this_module)


def _call_startup_function() -> None:
    """Call FSAUG_STARTUP, given as `CACHE_TAG:module:function`, if the tag is this Python's."""
    tag, *names = os.environ.get("FSAUG_STARTUP", "").split(":")
    if tag == sys.implementation.cache_tag:
        getattr(importlib.import_module(names[0]), names[1])()


_replace_path_entry()
_call_startup_function()
_import_hidden_module()
