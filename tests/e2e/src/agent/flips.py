"""Clients that keep connecting to the echo server, and keep every connection until it is ended for them."""

import contextlib
import socket
import threading
import time
from typing import Any

import echo

CLIENTS = 3
MOST_OPEN = 300
# A listener whose connections all carry less may be left to the overlay for a minute.
NOT_SHORT = bytes(9000)

stopping = threading.Event()
alive: dict[socket.socket, bool] = {}
failed_at = [0.0] * CLIENTS


def await_end(connection: socket.socket) -> None:
    with connection:
        connection.settimeout(None)
        with contextlib.suppress(OSError):
            connection.sendall(NOT_SHORT)
            while connection.recv(len(NOT_SHORT)):
                pass
        del alive[connection]


def reconnect(index: int, target: dict[str, Any]) -> None:
    while not stopping.wait(0.005):
        if len(alive) < MOST_OPEN:
            began = time.monotonic()
            try:
                connection, ends = echo.dial(**target)
            except OSError:
                failed_at[index] = began
            else:
                alive[connection] = ends["client"]["host_socket"]
                echo.background(await_end, connection)


def start(target: dict[str, Any]) -> None:
    for index in range(CLIENTS):
        echo.background(reconnect, index, target)


def await_open(lane: bool, seconds: float) -> bool:
    def is_open() -> bool:
        held = dict(alive)
        # While the router is late, the overlay's connections can take all the room.
        if len(held) >= MOST_OPEN and lane not in held.values():
            for connection in held:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
        return lane in held.values()

    return echo.wait_for(is_open, seconds)


def await_shut_out(seconds: float) -> list[bool]:
    """Waits until every client has failed and nothing is open. Returns the survivors: true on the lane."""
    asked = time.monotonic()
    if (
        not echo.wait_for(lambda: min(failed_at) > asked and not alive, seconds)
        and not alive
    ):
        raise TimeoutError("nothing is open, yet a client has not failed")
    return list(alive.values())


def stop() -> None:
    stopping.set()
