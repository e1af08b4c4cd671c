"""A web server for the pages of an in-process service."""

import threading
from contextlib import contextmanager

from werkzeug.serving import make_server


@contextmanager
def shown(service):
    """Gives the URL of the service's pages."""
    server = make_server("127.0.0.1", 0, service.app, threaded=True)
    threading.Thread(target=server.serve_forever).start()
    try:
        yield f"http://127.0.0.1:{server.port}"
    finally:
        server.shutdown()
        server.server_close()
