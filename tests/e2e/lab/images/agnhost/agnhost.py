#!/usr/bin/python3 -S
"""Stands in for Kubernetes' agnhost, as far as the policy conformance suite uses it.

The real one is written in Go, and so would test only the overlay. Not every kernel has SCTP sockets, so an
association is an INIT and its INIT ACK, on raw sockets. All of it is IPv4.
"""

import argparse
import os
import signal
import socket
import struct
import sys
import time

INIT, INIT_ACK = 1, 2
SERVED = "SERVE_SCTP_PORT_"


def sctp_packet(source: int, destination: int, tag: int, kind: int, own_tag: int) -> bytes:
    chunk = struct.pack("!BBHIIHHI", kind, 0, 20, own_tag, 65536, 1, 1, 1)
    header, crc = struct.pack("!HHI", source, destination, tag), 0xFFFFFFFF
    for byte in header + bytes(4) + chunk:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return header + struct.pack("<I", crc ^ 0xFFFFFFFF) + chunk


def receive_sctp(raw: socket.socket, port: int, kind: int) -> tuple[str, int, int]:
    """Waits for a chunk of this kind, and returns its sender's address, port and tag."""
    while True:
        packet, (sender, _) = raw.recvfrom(1500)
        source, destination, found, tag = struct.unpack_from("!HH8xB3xI", packet, (packet[0] & 15) * 4)
        if (destination, found) == (port, kind):
            return sender, source, tag


def serve(protocol: str, port: int) -> None:
    name = socket.gethostname().encode()
    if protocol == "tcp":
        listener = socket.create_server(("", port))
        while True:
            listener.accept()[0].close()
    elif protocol == "udp":
        inbox = socket.socket(type=socket.SOCK_DGRAM)
        inbox.bind((os.environ.get("HOST_IP", ""), port))
        while True:
            inbox.sendto(name, inbox.recvfrom(1500)[1])
    else:
        raw = socket.socket(type=socket.SOCK_RAW, proto=socket.IPPROTO_SCTP)
        while True:
            sender, source, tag = receive_sctp(raw, port, INIT)
            raw.sendto(sctp_packet(port, source, tag, INIT_ACK, tag), (sender, 0))


def active_opens() -> int:
    """The kernel's count of TCP connections begun in this pod's own network namespace."""
    with open("/proc/net/snmp") as table:
        return int([row for row in table if row.startswith("Tcp:")][1].split()[5])


def connect(protocol: str, host: str, port: int, seconds: float) -> None:
    socket.setdefaulttimeout(seconds)
    if protocol == "tcp":
        before = active_opens()
        with socket.socket() as stream:
            stream.connect((host, port))
        with open("/tmp/connections", "a") as record:
            print(f"{host}:{port}", active_opens() - before, file=record)
    elif protocol == "udp":
        with socket.socket(type=socket.SOCK_DGRAM) as datagrams:
            datagrams.connect((host, port))
            datagrams.send(b"hostname")
            datagrams.recv(1500)
    else:
        with socket.socket(type=socket.SOCK_RAW, proto=socket.IPPROTO_SCTP) as raw:
            own = 32768 + time.monotonic_ns() // 1000 % 28000
            raw.sendto(sctp_packet(own, port, 0, INIT, own), (host, 0))
            receive_sctp(raw, own, INIT_ACK)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("command", choices=["serve-hostname", "netexec", "porter", "connect"])
    parser.add_argument("address", nargs="?")
    parser.add_argument("--tcp", dest="protocol", action="store_const", const="tcp")
    parser.add_argument("--udp", dest="protocol", action="store_const", const="udp")
    parser.add_argument("--port", "--udp-port", type=int)
    for option in ["--protocol", "--timeout", "--http", "--http-port", "--udp-listen-addresses"]:
        parser.add_argument(option)
    arguments = parser.parse_intermixed_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    if arguments.command == "porter":
        serve("sctp", next(int(name.removeprefix(SERVED)) for name in os.environ if name.startswith(SERVED)))
    elif arguments.command == "connect":
        host, port = arguments.address.split(":")
        try:
            connect(arguments.protocol, host, int(port), float(arguments.timeout.removesuffix("s")))
        except TimeoutError:
            sys.exit("TIMEOUT")
    else:
        serve(arguments.protocol or "udp", arguments.port)


main()
