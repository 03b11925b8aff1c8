"""Opens the debugger at an uncaught exception, in any Python that `fsaug try --pdb` starts."""

import sys


def _debug_exception(kind, error, traceback):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
    import pdb

    sys.__excepthook__(kind, error, traceback)
    if traceback and isinstance(error, Exception):
        pdb.post_mortem(traceback)


sys.excepthook = _debug_exception
