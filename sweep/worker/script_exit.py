"""The steps of a script's exit, for a forked process that ends with `os._exit`.

The interpreter's own exit would also free every preloaded module, which takes longer than a fork.
"""

import atexit
import contextlib
import ctypes
import gc
import io
import sys
import threading
import weakref
from collections.abc import Collection
from typing import Any

from sweep.worker.preload import is_user_module

_STREAM_BASE: Any = io.IOBase.__base__  # A check against the abstract class is much slower.
_FILE_TYPES = (io.FileIO, io.BufferedWriter, io.BufferedRandom)
_flush_c_streams = ctypes.CDLL(None).fflush


def run_exit_handlers() -> None:
    """Join the non-daemon threads, then call the `atexit` functions, as `multiprocessing` does."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()


def _list_output_streams() -> list[Any]:
    """Return the open, writable streams made since `gc.freeze`, each before the one it wraps."""
    streams = []
    for candidate in gc.get_objects():
        if issubclass(type(candidate), _STREAM_BASE):
            with contextlib.suppress(Exception):
                if not candidate.closed and candidate.writable():
                    streams.append(candidate)
    return sorted(
        streams,
        key=lambda s: (
            not isinstance(s, io.TextIOBase),
            type(s) in _FILE_TYPES,
            type(s) is io.FileIO,
        ),
    )


def _finalise_modules(names: Collection[str]) -> None:
    """Free the globals of the user's modules among `names`, so that their `__del__` methods run."""
    user_names = [name for name in names if is_user_module(sys.modules[name])]
    references = [weakref.ref(sys.modules.pop(name).__spec__) for name in user_names]
    gc.collect()
    # A library's cache may still hold a function, and through that its module's globals.
    if specs := [spec for reference in references if (spec := reference())]:
        for referrer in gc.get_referrers(*specs):
            if type(referrer) is dict and "__spec__" in referrer:
                for name in reversed(list(referrer)):
                    referrer[name] = referrer[name] if name.startswith("__") else None
        gc.collect()


def close_files(module_names: Collection[str]) -> None:
    """Finalise the objects of the user's modules, and close every file that is still open.

    Args:
        module_names: The names of the modules that were imported after the fork.

    Raises:
        OSError: Buffered data could not be written to a file.
    """
    streams = _list_output_streams()  # Held, so that a finaliser can still write to its file.
    _finalise_modules(module_names)
    _flush_c_streams(None)
    for stream in streams:
        with contextlib.suppress(ValueError, ConnectionError):  # Its file or its reader is gone.
            stream.close()
