"""Thousands of idle connections, with no thread for each."""

import resource
import select
import socket
import time

import echo

members: dict[int, socket.socket] = {}
watcher = select.epoll()
resource.setrlimit(
    resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2
)


def admit(connection: socket.socket) -> None:
    members[connection.fileno()] = connection
    watcher.register(connection, select.EPOLLRDHUP)


def welcome(listener: socket.socket) -> None:
    wait = echo.waiter(listener, "epoll")
    while True:
        wait()
        try:
            connection, _ = listener.accept()
        except BlockingIOError:
            continue
        admit(connection)
        connection.send(b"!")


def serve(host: str, port: int) -> None:
    listener = echo.bind(socket.SOCK_STREAM, host, port)
    listener.listen(1024)
    echo.background(welcome, listener)


def gather(host: str, port: int, count: int) -> None:
    for _ in range(count):
        connection = socket.create_connection((host, port), 10)
        connection.recv(1)
        admit(connection)


def count_host_sockets() -> int:
    return sum(
        echo.namespace_of(connection) != echo.POD_NAMESPACE
        for connection in members.values()
    )


def await_deaths(seconds: float) -> int:
    """Returns how many are still alive."""
    alive, deadline = len(members), time.monotonic() + seconds
    while alive and (left := deadline - time.monotonic()) > 0:
        for descriptor, _ in watcher.poll(left):
            watcher.unregister(descriptor)
            alive -= 1
    return alive


def disperse() -> None:
    while members:
        members.popitem()[1].close()
