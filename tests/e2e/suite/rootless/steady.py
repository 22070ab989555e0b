"""Usage: steady.py serve PORT, or steady.py load HOST PORT.

The load keeps long connections busy and makes short ones, until the file /tmp/stop exists.
It fails if a long one breaks, and prints how many short ones worked and how many did not.
"""

import contextlib
import socket
import socketserver
import sys
from pathlib import Path

BLOCK = b"x" * 16384


class Echo(socketserver.BaseRequestHandler):
    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):
            while data := self.request.recv(65536):
                self.request.sendall(data)


def exchange(connection: socket.socket, message: bytes) -> None:
    connection.sendall(message)
    if connection.recv(len(message), socket.MSG_WAITALL) != message:
        raise ConnectionError("the echo is cut short")


def load(address: tuple[str, int]) -> None:
    long = [socket.create_connection(address) for _ in range(8)]
    names = [(each.getsockname(), each.getpeername()) for each in long]
    outcomes = [0, 0]
    while not Path("/tmp/stop").exists():
        for each in long:
            exchange(each, BLOCK)
        Path("/tmp/started").touch()
        try:
            with socket.create_connection(address) as short:
                exchange(short, b"x")
            outcomes[0] += 1
        except OSError:
            outcomes[1] += 1
    assert names == [(each.getsockname(), each.getpeername()) for each in long]
    print(*outcomes)


if sys.argv[1] == "serve":
    socketserver.ThreadingTCPServer.request_queue_size = 128
    socketserver.ThreadingTCPServer(("0.0.0.0", int(sys.argv[2])), Echo).serve_forever()
load((sys.argv[2], int(sys.argv[3])))
