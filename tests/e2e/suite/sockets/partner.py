"""The other end of the socket cases and of the differential test. It never speaks first."""

import socket
import struct
import threading
from collections.abc import Callable

ECHO_PORT = 7000
CONTROL_PORT = 7001


def echo(connection: socket.socket) -> None:
    """Echoes until the end, or resets the connection on a `!`."""
    with connection:
        try:
            while data := connection.recv(4096):
                if data == b"!":
                    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                    return
                connection.sendall(data)
        except OSError:
            pass


def call_back(control: socket.socket) -> None:
    """Connects to the port that the caller names, and tells it the errno."""
    connection = socket.socket(control.family)
    with control:
        port = int.from_bytes(control.recv(2, socket.MSG_WAITALL))
        control.send(bytes([connection.connect_ex((control.getpeername()[0], port))]))
    echo(connection)


def accept_all(listener: socket.socket, handle: Callable[[socket.socket], None]) -> None:
    while True:
        threading.Thread(target=handle, args=(listener.accept()[0],), daemon=True).start()


def serve(host: str) -> None:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for port, handle in ((ECHO_PORT, echo), (CONTROL_PORT, call_back)):
        listener = socket.create_server((host, port), family=family, backlog=1024)
        threading.Thread(target=accept_all, args=(listener, handle), daemon=True).start()
