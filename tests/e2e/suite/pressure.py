"""Servers that are stuck or have very many listeners, and clients that crowd them."""

import contextlib
import ctypes
import os
import select
import signal
import socket
import threading
import time
from typing import Any

import echo

unhooked = ctypes.CDLL("libc.so.6")
resumed = threading.Event()
held: list[socket.socket] = []
listeners: list[socket.socket] = []
served: set[int] = set()
workers: dict[int, int] = {}


def listen(port: int, backlog: int = 128) -> socket.socket:
    return socket.create_server(("", port), backlog=backlog, reuse_port=True)


def serve_stuck(port: int, backlog: int, accept: str) -> None:
    """Accepts one connection, and the others only after `resume`."""
    listener = listen(port, backlog)
    wait = echo.waiter(listener, accept)

    def run() -> None:
        wait()
        echo.background(echo.converse, *listener.accept())
        resumed.wait()
        echo.accept_all(listener, wait)

    echo.background(run)


def resume() -> None:
    resumed.set()


def crowd(host: str, port: int, most: int) -> list[bool]:
    """Connects until that times out. Returns whether each connection has a host socket."""
    made: list[socket.socket] = []
    try:
        while len(made) < most:
            made.append(socket.create_connection((host, port), 0.7))
            time.sleep(0.03)
    except TimeoutError:
        pass
    held.extend(made)
    return [echo.namespace_of(it) != echo.POD_NAMESPACE for it in made]


def await_greetings() -> int:
    for connection in held:
        connection.settimeout(30)
    return sum(connection.recv(1) != b"" for connection in held)


def occupy(ports: list[int]) -> None:
    """Listens past the shim, so that these take no lane port."""
    for port in ports:
        listener = socket.socket()
        listener.bind(("", port))
        unhooked.listen(listener.fileno(), 1)
        listeners.append(listener)


def serve_many(ports: list[int]) -> None:
    """A port may be named more than once."""
    poller = select.epoll()
    by_number: dict[int, Any] = {}
    for index, port in enumerate(ports):
        listeners.append(listen(port))
        listeners[-1].setblocking(False)
        poller.register(listeners[-1], select.EPOLLIN)
        by_number[listeners[-1].fileno()] = index, listeners[-1]

    def run() -> None:
        while True:
            for number, _ in poller.poll():
                index, listener = by_number[number]
                with contextlib.suppress(OSError):
                    echo.background(echo.converse, *listener.accept())
                    served.add(index)

    echo.background(run)


def last_served() -> int:
    return max(served)


def keep_only(count: int) -> None:
    while len(listeners) > count:
        listeners.pop().close()


def replace_worker(port: int, accept: str) -> None:
    """The new process listens before the old one is killed."""
    listening, tell = os.pipe()
    if not (worker := os.fork()):
        listener = listen(port)
        wait = echo.waiter(listener, accept)
        os.close(tell)
        echo.accept_all(listener, wait)
        os._exit(1)
    os.close(tell)
    os.read(listening, 1)
    os.close(listening)
    if old := workers.get(port):
        os.kill(old, signal.SIGKILL)
        os.waitpid(old, 0)
    workers[port] = worker
