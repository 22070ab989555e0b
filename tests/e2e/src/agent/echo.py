"""An echo server that first says how it sees the connection, and the clients that talk to it."""

import errno
import json
import os
import select
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

SO_NETNS_COOKIE = 71
NAME = socket.gethostname()

Report = dict[str, Any]
listeners: dict[int, tuple[socket.socket, socket.socket, threading.Thread]] = {}
# A connection whose first word is a key here is handed over, with the rest of that message.
takeovers: dict[bytes, Callable[[socket.socket, str], None]] = {}
arrivals: list[None] = []


def namespace_of(connection: socket.socket) -> bytes:
    return connection.getsockopt(socket.SOL_SOCKET, SO_NETNS_COOKIE, 8)


with socket.socket(type=socket.SOCK_DGRAM) as _own:
    POD_NAMESPACE = namespace_of(_own)


def background(function: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def error_name(error: OSError) -> str:
    return errno.errorcode.get(error.errno or errno.ETIMEDOUT, str(error))


def text(address: tuple[Any, ...]) -> str:
    host = address[0].removeprefix("::ffff:")
    return f"[{host}]:{address[1]}" if ":" in host else f"{host}:{address[1]}"


def describe(connection: socket.socket, peer: tuple[Any, ...]) -> Report:
    foreign = namespace_of(connection) != POD_NAMESPACE
    return {
        "pod": NAME,
        "host_socket": foreign,
        "local": text(connection.getsockname()),
        "peer": text(peer),
    }


def greeting(connection: socket.socket, peer: tuple[Any, ...]) -> bytes:
    arrivals.append(None)
    return json.dumps(describe(connection, peer)).encode() + b"\n"


def count_arrivals() -> int:
    """Connections and datagrams."""
    return len(arrivals)


def converse(connection: socket.socket, peer: tuple[Any, ...]) -> None:
    with connection:
        try:
            connection.sendall(greeting(connection, peer))
            data = connection.recv(1 << 16)
            word, _, rest = data.partition(b" ")
            if word in takeovers:
                takeovers[word](connection, rest.decode())
                return
            while data:
                connection.sendall(data)
                data = connection.recv(1 << 16)
        except OSError:
            pass


def waiter(listener: socket.socket, accept: str) -> Callable[[], object]:
    listener.setblocking(accept == "blocking")
    if accept == "blocking":
        return lambda: None
    if accept == "select":
        return lambda: select.select([listener], [], [])
    poller = select.epoll() if accept == "epoll" else select.poll()
    poller.register(listener, select.POLLIN)
    return poller.poll


def accept_all(listener: socket.socket, wait: Callable[[], object]) -> None:
    while True:
        try:
            wait()
            background(converse, *listener.accept())
        except (BlockingIOError, ConnectionAbortedError):
            continue
        except OSError:
            return


def answer_datagrams(receiver: socket.socket) -> None:
    while peer := receiver.recvfrom(64)[1]:
        receiver.sendto(greeting(receiver, peer), peer)


def bind(kind: socket.SocketKind, host: str, port: int) -> socket.socket:
    bound = socket.socket(family_of(host), kind)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    bound.bind((host, port))
    return bound


def serve(host: str, port: int, accept: str) -> None:
    listener, receiver = (
        bind(socket.SOCK_STREAM, host, port),
        bind(socket.SOCK_DGRAM, host, port),
    )
    listener.listen(1024)
    background(answer_datagrams, receiver)
    listeners[port] = (
        listener,
        receiver,
        background(accept_all, listener, waiter(listener, accept)),
    )


def serve_inherited(descriptor: int) -> None:
    listener = socket.socket(fileno=descriptor)
    background(accept_all, listener, waiter(listener, "blocking"))


def stop(port: int) -> None:
    listener, receiver, acceptor = listeners.pop(port)
    listener.shutdown(socket.SHUT_RDWR)
    acceptor.join()
    listener.close()
    try:
        receiver.shutdown(socket.SHUT_RDWR)
    except OSError:
        pass  # Linux wakes the reader, then complains that the socket is not connected.
    receiver.close()


def family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def dial(
    host: str, port: int, seconds: float, udp: bool = False, blocking: bool = False
) -> tuple[socket.socket, Report]:
    """Returns an open connection to the echo server, and how each end sees it."""
    connection = socket.socket(
        family_of(host), socket.SOCK_DGRAM if udp else socket.SOCK_STREAM
    )
    try:
        connection.settimeout(None if blocking else seconds)
        connection.connect((host, port))
        connection.settimeout(seconds)
        if udp:
            connection.send(b"?")
        line = connection.recv(512)
        if not line:
            raise OSError(errno.EPIPE, "closed before the greeting")
        return connection, {
            "client": describe(connection, connection.getpeername()),
            "server": json.loads(line),
        }
    except OSError:
        connection.close()
        raise


def attempt(**target: Any) -> Report:
    try:
        connection, ends = dial(**target)
    except OSError as error:
        return {"Err": error_name(error)}
    connection.close()
    return {"Ok": ends}


def probe(targets: list[Report]) -> list[Report]:
    """Tries all targets at once."""
    outcomes: list[Report] = [{} for _ in targets]

    def fill(index: int) -> None:
        outcomes[index] = attempt(**targets[index])

    for thread in [background(fill, index) for index in range(len(targets))]:
        thread.join()
    return outcomes


def repeat(target: Report, count: int) -> list[Report]:
    """Tries one target again and again, up to the first failure."""
    outcomes = [attempt(**target)]
    while len(outcomes) < count and "Ok" in outcomes[-1]:
        outcomes.append(attempt(**target))
    return outcomes


def transfer(target: Report, size: int) -> Report:
    """Sends random bytes, half-closes, and checks that the same bytes come back."""
    connection, ends = dial(**target)
    payload, received = b"-" + os.urandom(size - 1), bytearray()

    def send() -> None:
        connection.sendall(payload)
        connection.shutdown(socket.SHUT_WR)

    with connection:
        sender = background(send)
        while data := connection.recv(1 << 16):
            received += data
        sender.join()
    if received != payload:
        raise ValueError(
            f"sent {size} bytes, and the {len(received)} that came back differ"
        )
    return ends


def wait_for(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True
