"""Web servers on loopback, which stand for other people's."""

import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer


@contextmanager
def web_server(handler, host="127.0.0.1", **state):
    """The handler finds `state` on its `self.server`."""
    with ThreadingHTTPServer((host, 0), handler) as server:
        vars(server).update(state, url=f"http://{host}:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()
