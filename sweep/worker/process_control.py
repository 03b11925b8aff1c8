"""Linux's `prctl` settings for this process. Elsewhere they do nothing."""

import ctypes
import signal
import sys

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else lambda *_: 0


def adopt_orphans(*, is_enabled: bool = True) -> None:
    """Set whether each descendant whose parent exits becomes a child of this process."""
    _prctl(_PR_SET_CHILD_SUBREAPER, int(is_enabled), 0, 0, 0)


def die_with_parent() -> None:
    """Have this process killed when its parent exits."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
