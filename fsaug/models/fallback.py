"""The warning that an optional speed-up has failed, and that training continues eagerly."""

import logging


def warn_of_fallback(feature: str, error: BaseException) -> None:
    """Log that `feature` is off from now on, with the first line of `error`."""
    cause = str(error).strip().partition("\n")[0]
    logging.getLogger(__name__).warning("Continuing without %s: %s", feature, cause)
