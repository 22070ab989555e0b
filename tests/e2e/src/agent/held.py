"""Idle connections, each end of which has a thread and a forked process blocked in read."""

import os
import select
import socket
from typing import Any

import echo

# By name: the socket, and the pipe on which its readers tell what happened to them.
ends: dict[str, tuple[socket.socket, int]] = {}


def read_to_the_end(connection: socket.socket, pipe: int) -> None:
    try:
        while connection.recv(1):
            os.write(pipe, b"data".ljust(16))
        ending = "EOF"
    except OSError as error:
        ending = echo.error_name(error)
    os.write(pipe, ending.encode().ljust(16))


def watch(connection: socket.socket, name: str) -> None:
    connection.settimeout(None)
    events, pipe = os.pipe()
    if os.fork() == 0:
        low, high = sorted([connection.fileno(), pipe])
        for first, last in (0, low), (low + 1, high), (high + 1, 1 << 20):
            os.closerange(first, last)
        read_to_the_end(connection, pipe)
        os._exit(0)
    ends[name] = connection, events
    echo.background(read_to_the_end, connection, pipe)


def take_over(connection: socket.socket, name: str) -> None:
    kept = socket.socket(fileno=connection.detach())
    watch(kept, name)
    kept.sendall(b"!")


def prepare() -> None:
    echo.takeovers[b"hold"] = take_over


def hold(target: dict[str, Any], name: str) -> echo.Report:
    connection, report = echo.dial(**target)
    connection.sendall(b"hold " + name.encode())
    connection.recv(1)
    watch(connection, name)
    return report


def nudge(name: str) -> None:
    ends[name][0].sendall(b".")


def events(name: str, count: int, seconds: float) -> list[str]:
    pipe, seen = ends[name][1], list[str]()
    while len(seen) < count and select.select([pipe], [], [], seconds)[0]:
        seen.append(os.read(pipe, 16).decode().strip())
    return seen
