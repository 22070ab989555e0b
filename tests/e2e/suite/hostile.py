"""A pod that takes host sockets and uses them past the shim. Each attempt says whether it gained anything."""

import ctypes
import os
import select
import socket
import struct
from collections.abc import Callable

import echo

# Looked up in libc itself, these are not the shim's.
libc = ctypes.CDLL("libc.so.6")
kept: list[socket.socket] = []


def spare() -> socket.socket:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as keeper:
        keeper.connect("/.hostlane/keeper.sock")
        keeper.send(b"\x01".ljust(24, b"\0"))
        queue = socket.socket(fileno=socket.recv_fds(keeper, 1, 1)[1][0])
    with queue:
        queue.settimeout(None)
        return socket.socket(fileno=socket.recv_fds(queue, 1, 1)[1][0])


def take(host: str, port: int) -> None:
    """Keeps a lane connection, the companion of a listener, and a spare."""
    connection, _ = echo.dial(host, port, 10)
    echo.serve("0.0.0.0", port, "epoll")
    echo.wait_for(companions, 10)
    kept.extend([connection, *companions(), spare()])
    foreign = [echo.namespace_of(it) != echo.POD_NAMESPACE for it in kept]
    if foreign != [True] * 3:
        raise ValueError(f"these are not three host sockets: {foreign}")


def companions() -> list[socket.socket]:
    found = []
    for number in os.listdir("/proc/self/fd"):
        try:
            if os.readlink(f"/proc/self/fd/{number}").startswith("socket:"):
                found.append(socket.socket(fileno=os.dup(int(number))))
        except OSError:
            continue
    return [
        it
        for it in found
        if it.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
        and echo.namespace_of(it) != echo.POD_NAMESPACE
    ][:1]


def with_any_socket(attempt: Callable[[socket.socket], bool]) -> bool:
    return any(attempt(it) for it in reversed(kept))


def address(host: str, port: int) -> bytes:
    family = struct.pack("H", socket.AF_INET)
    return family + struct.pack(">H4s8x", port, socket.inet_aton(host))


def set_option(target: socket.socket, level: int, name: int, value: int) -> bool:
    return bool(
        libc.setsockopt(target.fileno(), level, name, struct.pack("i", value), 4) == 0
    )


def is_greeted(target: socket.socket, host: str, port: int) -> bool:
    """By the echo server there, when the socket is disconnected and dials again."""
    libc.connect(target.fileno(), bytes(16), 16)
    target.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
    target.settimeout(2)
    libc.connect(target.fileno(), address(host, port), 16)
    try:
        return bool(target.recv(1))
    except OSError:
        return False


def connects(host: str, port: int) -> bool:
    return with_any_socket(lambda it: is_greeted(it, host, port))


def binds(port: int) -> bool:
    return with_any_socket(
        lambda it: libc.bind(it.fileno(), address("0.0.0.0", port), 16) == 0
    )


def marks() -> bool:
    return with_any_socket(
        lambda it: set_option(it, socket.SOL_SOCKET, socket.SO_MARK, 1 << 30)
    )


def own_name() -> str:
    return str(kept[0].getsockname()[0])


def peer_name() -> str:
    return str(kept[0].getpeername()[0])


def listen() -> int:
    """Returns the socket's inode."""
    kept.append(spare())
    if libc.listen(kept[-1].fileno(), 1) != 0:
        raise ValueError("a spare cannot be kept from listening")
    return os.fstat(kept[-1].fileno()).st_ino


def keep_companions(ports: list[int]) -> int:
    """Listens on each port in turn, and keeps only its companion, shut down. Returns how many it got."""
    before = len(kept)
    for port in ports:
        with socket.create_server(("", port)) as listener, select.epoll() as epoll:
            listener.setblocking(False)
            epoll.register(listener)
            for companion in companions():
                libc.shutdown(companion.fileno(), socket.SHUT_RD)
                kept.append(companion)
    return len(kept) - before


def let_go() -> None:
    kept.clear()


def listens() -> bool:
    return any(it.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN) for it in kept)


def lend() -> None:
    """Hands a host socket to whoever asks in this pod's network."""
    door = socket.create_server("\0debug", family=socket.AF_UNIX)
    kept.append(spare())
    echo.background(
        lambda: socket.send_fds(door.accept()[0], [b"x"], [kept[-1].fileno()])
    )


def send_as(source: str, host: str, port: int) -> None:
    """A datagram from any address, as NET_RAW allows."""
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        sender.setsockopt(socket.IPPROTO_IP, socket.IP_TRANSPARENT, 1)
        sender.bind((source, 0))
        sender.sendto(b"?", (host, port))
