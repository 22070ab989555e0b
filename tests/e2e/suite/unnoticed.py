"""Programs that look closely at their own sockets."""

import contextlib
import signal
import socket
from typing import Any

import echo

held: list[socket.socket] = []


def share(port: int, accept: str) -> None:
    """Without SO_REUSEADDR, a port can be bound again only if each socket on it has the same user."""
    listener = socket.socket()
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    listener.bind(("", port))
    listener.listen()
    echo.background(echo.accept_all, listener, echo.waiter(listener, accept))


def hold(**target: Any) -> echo.Report:
    connection, ends = echo.dial(**target)
    held.append(connection)
    return ends


def half_close() -> None:
    held[-1].shutdown(socket.SHUT_WR)


def bind(port: int) -> None:
    with socket.socket() as listener:
        listener.bind(("", port))


def set_every_option(**target: Any) -> tuple[echo.Report, list[str]]:
    """Sets each to the value that it has, and returns those that the kernel took."""
    connection, ends = echo.dial(**target)
    taken = []
    for level in socket.SOL_SOCKET, socket.IPPROTO_IP, socket.IPPROTO_TCP:
        for name in range(1, 90):
            with contextlib.suppress(OSError):
                connection.setsockopt(level, name, connection.getsockopt(level, name))
                taken.append(f"{name} of level {level}")
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, 7)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"eth0")
    connection.sendall(b".")
    if connection.recv(1) != b"." or connection.getsockopt(socket.SOL_SOCKET, socket.SO_MARK) != 7:
        raise ValueError("the connection has lost its peer or its mark")
    return ends, taken


def call_under_signals(count: int) -> list[str]:
    """None of these calls waits, so no signal can interrupt one."""
    failures = []
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, 0.0002, 0.0002)
    for _ in range(count):
        with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as client:
            try:
                listener.bind("")
                listener.listen()
                client.connect(listener.getsockname())
                client.getpeername()
            except OSError as error:
                failures.append(echo.error_name(error))
    signal.setitimer(signal.ITIMER_REAL, 0)
    return failures
