"""Connections that send as fast as they can, and what their receiver has counted."""

import socket
import time

import echo

CHUNK = bytes(1 << 16)

# By the name of the flood, one entry per connection.
received: dict[str, list[int]] = {}
senders: dict[str, list[socket.socket]] = {}


def drain(connection: socket.socket, name: str) -> None:
    counts = received.setdefault(name, [])
    index, buffer = len(counts), bytearray(1 << 20)
    counts.append(0)
    connection.sendall(b"go")
    while length := connection.recv_into(buffer, 0, socket.MSG_TRUNC):
        counts[index] += length


echo.takeovers[b"flood"] = drain


def pour(connection: socket.socket) -> None:
    connection.settimeout(None)
    try:
        while True:
            connection.sendall(CHUNK)
    except OSError:
        pass


def start(name: str, target: echo.Report, count: int) -> list[echo.Report]:
    """Returns how each connection's ends see it."""
    opened = []
    for _ in range(count):
        connection, ends = echo.dial(**target)
        connection.sendall(f"flood {name}".encode())
        if connection.recv(2) != b"go":
            raise ValueError("the server does not run in its pod's agent, and so cannot count")
        opened.append((connection, ends))
    for connection, _ in opened:
        senders.setdefault(name, []).append(connection)
        echo.background(pour, connection)
    return [ends for _, ends in opened]


def segment_size(name: str) -> int:
    return senders[name][0].getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG)


def lift_pacing(name: str) -> None:
    max_pacing_rate = 47
    for connection in senders[name]:
        connection.setsockopt(socket.SOL_SOCKET, max_pacing_rate, -1)


def stop(name: str) -> None:
    """Resets the connections, so that nothing queued goes on being sent."""
    for connection in senders.pop(name):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, bytes([1, 0, 0, 0, 0, 0, 0, 0]))
        try:
            connection.shutdown(socket.SHUT_RDWR)
        except OSError:
            pass
        connection.close()


def read() -> tuple[float, dict[str, int]]:
    """The time, and each flood's bytes so far."""
    return time.monotonic(), {name: sum(counts) for name, counts in received.items()}
