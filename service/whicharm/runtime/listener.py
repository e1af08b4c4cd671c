"""The service's port. It is bound before anything starts, and stays bound whatever the workers do."""

import errno
import os
import socket
import time
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException

from whicharm.problems import Problem

BACKLOG = 2048


def bind(host: str, port: int, patience_seconds: float = 0) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        address = socket.getaddrinfo(host.strip("[]"), port, family, socket.SOCK_STREAM)[0][4]
        return socket.create_server(address, family=family, backlog=BACKLOG)
    except (socket.gaierror, UnicodeError):
        detail = f"--host {host!r} is not a known name or address."
    except OSError as error:
        if error.errno == errno.EADDRINUSE and patience_seconds > 0:
            time.sleep(0.2)
            return bind(host, port, patience_seconds - 0.2)
        if error.errno == errno.EADDRINUSE:
            detail = f"Port {port} on {host} is already in use. Stop what uses it, or choose another --port."
        else:
            detail = f"Cannot listen on {host}, port {port}: {os.strerror(error.errno or 0)}."
    raise Problem(409, "cannot_listen", detail)


def authority(listener: socket.socket) -> str:
    """As a caller on this machine writes it."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def answers(listener: socket.socket) -> bool:
    connection = HTTPConnection(authority(listener), timeout=0.5)
    with closing(connection), suppress(OSError, HTTPException):
        connection.request("GET", "/healthz")
        return connection.getresponse().status == 200
    return False
