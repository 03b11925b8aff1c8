"""An HTTP server on the loopback interface, which replaces the download hosts in tests."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


@contextlib.contextmanager
def serve_files(monkeypatch):
    """Yield a namespace with `url`, `files` (name to bytes), `requests` and `truncate`.

    While `truncate` is true, only the first half of each response body is sent.
    """
    host = SimpleNamespace(files={}, requests=[], truncate=False)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            host.requests.append(self.path)
            if (content := host.files.get(self.path[1:])) is None:
                self.send_error(404)
                return
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            with contextlib.suppress(ConnectionError):  # torchvision's first request reads nothing
                self.wfile.write(content[: len(content) // 2] if host.truncate else content)

        def log_message(self, *arguments):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        host.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield host
        finally:
            server.shutdown()
