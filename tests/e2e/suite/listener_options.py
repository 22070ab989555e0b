"""Sets what a companion cannot copy on the echo server's listeners."""

import ctypes
import platform
import socket
import struct

import echo

TCP_MD5SIG, IP_MINTTL = 14, 21
SYS_SETSOCKOPT = {"x86_64": 54, "aarch64": 208}[platform.machine()]


def restrict(port: int, option: str, client: str, unseen: bool) -> None:
    """Each option shuts the client out. With `unseen`, the shim misses the call."""
    listener = echo.listeners[port][0]
    if listener.family == socket.AF_INET:
        peer = struct.pack("H2x4s", socket.AF_INET, socket.inet_aton(client))
    else:
        address = client if ":" in client else f"::ffff:{client}"
        peer = struct.pack(
            "H6x16s", socket.AF_INET6, socket.inet_pton(socket.AF_INET6, address)
        )
    level, name, value = {
        "key": (
            socket.IPPROTO_TCP,
            TCP_MD5SIG,
            struct.pack("128s2xHi80s", peer, 6, 0, b"secret"),
        ),
        "ttl": (socket.IPPROTO_IP, IP_MINTTL, struct.pack("i", 255)),
    }[option]
    if not unseen:
        listener.setsockopt(level, name, value)
    elif ctypes.CDLL("libc.so.6").syscall(
        SYS_SETSOCKOPT, listener.fileno(), level, name, value, len(value)
    ):
        raise OSError(f"cannot set the {option}")
