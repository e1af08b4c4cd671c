"""Opens and closes the node's port, so that a connection is either answered or refused, and never lost."""

import ctypes
import errno
import os
import select
import socket
import struct
import sys
import time
from contextlib import ExitStack, suppress

from whicharm.problems import Problem

# Linux's SO_ATTACH_FILTER, and a classic BPF program for it that drops the packets that open a connection.
_ATTACH_FILTER = 26
_DROP_SYN = (
    (0x30, 0, 0, 13),  # load the TCP flags
    (0x45, 0, 1, 0x02),  # if SYN is set:
    (0x06, 0, 0, 0),  # drop the packet
    (0x06, 0, 0, 0xFFFFFFFF),  # else keep it whole
)
# Time for a handshake that has begun to finish, from a proxy on the same network.
_HANDSHAKE_SECONDS = 0.01
_ACCEPT_SECONDS = 3


def reserve(host: str, port: int, patience_seconds: float = 0) -> socket.socket:
    """Binds the port, retrying for `patience_seconds` if it is in use. The web server calls listen later."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with ExitStack() as on_error:
            bound = on_error.enter_context(socket.socket(family))
            if family == socket.AF_INET6:
                bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
            address = socket.getaddrinfo(host.strip("[]"), port, family, socket.SOCK_STREAM)[0][4]
            try:
                bound.bind(address)  # without SO_REUSEADDR, which would let a second node bind it too
            except OSError:  # the last node's connections may linger
                bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                bound.bind(address)
            on_error.pop_all()
        return bound
    except (socket.gaierror, UnicodeError):
        detail = f"--host {host!r} is not a known name or address."
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            detail = f"Cannot listen on {host}, port {port}: {os.strerror(error.errno or 0)}."
        elif patience_seconds > 0:
            time.sleep(0.2)
            return reserve(host, port, patience_seconds - 0.2)
        else:
            detail = f"Port {port} on {host} is already in use. Stop what uses it, or choose another --port."
    raise Problem(409, "cannot_listen", detail)


def release(listener: socket.socket) -> None:
    """Closes the listener. On Linux, first blocks new connections and waits for queued ones to be accepted.

    Closing at once would reset the queued connections, and a proxy cannot safely repeat a POST after a reset.
    New connections are blocked by dropping their SYN, so the peer resends the SYN and is then refused.
    """
    with listener, suppress(OSError):  # a sandbox may not offer the filter
        if sys.platform == "linux" and listener.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in _DROP_SYN))
            pointer = struct.pack("HP", len(_DROP_SYN), ctypes.addressof(program))
            listener.setsockopt(socket.SOL_SOCKET, _ATTACH_FILTER, pointer)
            deadline = time.monotonic() + _ACCEPT_SECONDS
            time.sleep(_HANDSHAKE_SECONDS)
            while select.select([listener], [], [], 0)[0] and time.monotonic() < deadline:
                time.sleep(_HANDSHAKE_SECONDS)
