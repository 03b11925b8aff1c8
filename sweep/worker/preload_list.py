"""The supervisor's list of the libraries that one fork server imports."""

from sweep.store.messages import PreloadRequest


class PreloadList:
    """The modules to preload, in order, and the `refused` ones that each trial imports itself."""

    def __init__(self) -> None:
        self.requests: list[PreloadRequest] = []
        self.refused: list[str] = []
        self._conflicts: set[str] = set()

    def add_requests(self, requests: list[PreloadRequest]) -> None:
        """Append `requests`. A repeated one is refused, because preloading it had no effect."""
        known = {request["module"] for request in self.requests}
        self.refused += [request["module"] for request in requests if request["module"] in known]
        self.requests += [request for request in requests if request["module"] not in known]

    def refuse_module(self, module: str) -> None:
        """Drop the request for `module` and all later ones, which may have needed it."""
        self.refused.append(module)
        del self.requests[[request["module"] for request in self.requests].index(module) :]

    def record_conflict(self, module: str) -> None:
        """Drop all requests, because `module` was preloaded under conditions that a trial changes.

        A top-level package is refused at its second conflict, and a submodule at its first.
        """
        if module in self._conflicts or "." in module:
            self.refused.append(module)
        self._conflicts.add(module)
        self.requests.clear()
