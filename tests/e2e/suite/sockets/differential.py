"""Makes a seeded random sequence of socket calls, and records what each returned.

Whatever goes to the network is waited for, so that the record depends on the seed alone.
"""

import errno
import fcntl
import json
import os
import random
import resource
import select
import socket
import struct
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from socket import IPPROTO_IP, IPPROTO_TCP, SOL_SOCKET

from partner import CONTROL_PORT, ECHO_PORT

CLOSED_PORT = 7002
SO_COOKIE, SO_NETNS_COOKIE = 57, 71
TIMEOUT = 10_000
ESTABLISHED, CLOSED, LISTENING = 1, 7, 10

# Each with the values to try, bad ones among them. Those with none are only read.
OPTIONS: dict[str, tuple[int, list[int]]] = {
    "TCP_NODELAY": (IPPROTO_TCP, [0, 1]),
    "TCP_KEEPIDLE": (IPPROTO_TCP, [0, 30, 600]),
    "TCP_KEEPINTVL": (IPPROTO_TCP, [5, 1 << 20]),
    "TCP_KEEPCNT": (IPPROTO_TCP, [3, 500]),
    "TCP_SYNCNT": (IPPROTO_TCP, [0, 4]),
    "TCP_USER_TIMEOUT": (IPPROTO_TCP, [-1, 0, 60_000]),
    "TCP_NOTSENT_LOWAT": (IPPROTO_TCP, [16384]),
    "SO_KEEPALIVE": (SOL_SOCKET, [0, 1]),
    "SO_OOBINLINE": (SOL_SOCKET, [0, 1]),
    "SO_REUSEADDR": (SOL_SOCKET, [0, 1]),
    "SO_REUSEPORT": (SOL_SOCKET, [0, 1]),
    "SO_PRIORITY": (SOL_SOCKET, [0, 3]),
    "SO_BROADCAST": (SOL_SOCKET, [1]),
    "SO_RCVBUF": (SOL_SOCKET, [0, 65536]),
    "SO_SNDBUF": (SOL_SOCKET, [8192, 65536]),
    "IP_TOS": (IPPROTO_IP, [0, 0x10, 0x28]),
    "IP_TTL": (IPPROTO_IP, [0, 33]),
    "SO_ERROR": (SOL_SOCKET, []),
    "SO_ACCEPTCONN": (SOL_SOCKET, []),
}
# Until a program sets them, the kernel tunes these to the path.
TUNED = ("SO_RCVBUF", "SO_SNDBUF")
EVENTS = [
    select.EPOLLIN,
    select.EPOLLIN,
    select.EPOLLIN | select.EPOLLOUT,
    select.EPOLLIN | select.EPOLLEXCLUSIVE,
    select.EPOLLOUT | select.EPOLLONESHOT,
]


@contextmanager
def borrowed(fd: int) -> Iterator[socket.socket]:
    wrapper = socket.socket(fileno=fd)
    try:
        yield wrapper
    finally:
        wrapper.detach()


def wait(fd: int, events: int) -> int:
    poller = select.poll()
    poller.register(fd, events)
    poller.poll(TIMEOUT)
    # A reset shows its error before its hang-up. This call waits for the socket's lock, and so for both.
    with borrowed(fd) as it:
        state(it)
    return sum(seen for _, seen in poller.poll(0))


def state(it: socket.socket) -> int:
    return it.getsockopt(IPPROTO_TCP, socket.TCP_INFO, 1)[0]


class Sequence:
    """A step takes one of the open sockets, and returns what the program saw."""

    def __init__(self, seed: int, own: str, partner: str) -> None:
        self.random = random.Random(seed)
        self.names = {own: "own", partner: "partner"}
        self.partner = partner
        self.family = socket.AF_INET6 if ":" in partner else socket.AF_INET
        self.epolls = [select.epoll(), select.epoll()]
        self.fds: list[int] = []
        self.record: list[str] = []
        self.host_sockets = 0
        self.connections: set[bytes] = set()
        with socket.socket(self.family, socket.SOCK_DGRAM) as it:
            self.namespace = it.getsockopt(SOL_SOCKET, SO_NETNS_COOKIE, 8)

    def run(self, steps: int, without: list[str]) -> None:
        weights: dict[Callable[[socket.socket], object], int] = {
            self.create: 8, self.connect: 8, self.listen: 2, self.accept: 6, self.exchange: 4, self.bind: 1,
            self.set_option: 8, self.get_options: 4, self.set_flags: 3, self.describe: 4, self.shutdown: 1,
            self.close: 4, self.duplicate: 2, self.watch: 5, self.events: 3, self.fork: 1, self.squeeze: 1,
        }  # fmt: skip
        weights = {step: weights[step] for step in weights if step.__name__ not in without}
        for _ in range(steps):
            if not self.fds:
                self.fds.append(socket.socket(self.family).detach())
            self.perform(self.random.choices(list(weights), list(weights.values()))[0])

    def perform(self, step: Callable[[socket.socket], object]) -> None:
        # The newest socket is the likeliest, so that it gets a history before it connects.
        fd = self.random.choice([self.fds[-1], self.random.choice(self.fds)])
        try:
            with borrowed(fd) as it:
                result = step(it)
        except OSError as error:
            result = errno.errorcode[error.errno or 0]
        self.record.append(f"{step.__name__}({fd}) = {result}")

    def keep(self, fd: int) -> int:
        if fd not in self.fds:
            self.fds.append(fd)
        return fd

    def is_spent(self, it: socket.socket) -> bool:
        """A known difference: a host socket whose connection has ended cannot bind or listen."""
        return state(it) == CLOSED and it.getsockopt(SOL_SOCKET, SO_COOKIE, 8) in self.connections

    def note_path(self, it: socket.socket) -> None:
        self.connections.add(it.getsockopt(SOL_SOCKET, SO_COOKIE, 8))
        self.host_sockets += it.getsockopt(SOL_SOCKET, SO_NETNS_COOKIE, 8) != self.namespace

    def create(self, _: socket.socket) -> int:
        flags = self.random.choice([0, socket.SOCK_NONBLOCK])
        return self.keep(socket.socket(self.family, socket.SOCK_STREAM | flags).detach())

    def connect(self, it: socket.socket) -> object:
        port = self.random.choice([ECHO_PORT] * 5 + [CLOSED_PORT])
        result = it.connect_ex((self.partner, port))
        events = wait(it.fileno(), select.POLLOUT) if result == errno.EINPROGRESS else None
        self.note_path(it)
        return port, errno.errorcode.get(result), events

    def bind(self, it: socket.socket) -> None:
        if not self.is_spent(it):
            it.bind(("", 0))

    def listen(self, it: socket.socket) -> None:
        if not self.is_spent(it):
            it.listen(16)

    def accept(self, it: socket.socket) -> object:
        listeners = [fd for fd in self.fds if self.state_of(fd) == LISTENING]
        if not listeners:
            return it.accept()
        with borrowed(self.random.choice(listeners)) as listener:
            with socket.create_connection((self.partner, CONTROL_PORT)) as control:
                control.send(listener.getsockname()[1].to_bytes(2))
                if refusal := control.recv(1)[0]:
                    return errno.errorcode[refusal]
            while True:
                select.select([listener, *self.epolls], [], [], TIMEOUT / 1000)
                try:
                    connection, peer = listener.accept()
                except BlockingIOError:
                    continue
                self.note_path(connection)
                return listener.fileno(), self.keep(connection.detach()), self.names.get(peer[0])

    def state_of(self, fd: int) -> int:
        with borrowed(fd) as it:
            return state(it)

    def exchange(self, it: socket.socket) -> object:
        it.send(b"hello", socket.MSG_NOSIGNAL)
        wait(it.fileno(), select.POLLIN)
        return it.recv(16)

    def set_option(self, it: socket.socket) -> object:
        name = self.random.choice([name for name in OPTIONS if OPTIONS[name][1]])
        level, values = OPTIONS[name]
        value = self.random.choice(values)
        self.record.append(f"{name} to {value}")
        it.setsockopt(level, getattr(socket, name), value)
        return it.getsockopt(level, getattr(socket, name))

    def get_options(self, it: socket.socket) -> object:
        names = [name for name in OPTIONS if name not in TUNED]
        return {name: it.getsockopt(OPTIONS[name][0], getattr(socket, name)) for name in names}

    def set_flags(self, it: socket.socket) -> object:
        change = self.random.choice([os.set_blocking, os.set_inheritable])
        change(it.fileno(), value := self.random.random() < 0.5)
        return change.__name__, value

    def describe(self, it: socket.socket) -> object:
        seen: list[object] = [fcntl.fcntl(it, fcntl.F_GETFL), fcntl.fcntl(it, fcntl.F_GETFD), state(it)]
        if state(it) == ESTABLISHED:
            own, peer = it.getsockname(), it.getpeername()
            seen += [self.names.get(own[0]), self.names.get(peer[0]), peer[1] == ECHO_PORT]
        return seen

    def shutdown(self, it: socket.socket) -> object:
        if state(it) == CLOSED:
            # This fails, and yet it takes effect on the next connection.
            with suppress(OSError):
                it.shutdown(socket.SHUT_WR)
            return self.connect(it)
        connected = state(it) == ESTABLISHED
        if connected and self.random.random() < 0.5:
            it.send(b"!", socket.MSG_NOSIGNAL)
        else:
            it.shutdown(socket.SHUT_WR)
        return connected and wait(it.fileno(), select.POLLIN)

    def close(self, it: socket.socket) -> object:
        if linger := self.random.random() < 0.3:
            it.setsockopt(SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.fds.remove(fd := it.fileno())
        if self.random.random() < 0.7:
            os.close(fd)
        else:
            os.closerange(fd, fd + 1)
        return linger

    def duplicate(self, it: socket.socket) -> int:
        if self.random.random() < 0.5:
            return self.keep(os.dup(it.fileno()))
        return os.dup2(it.fileno(), self.random.choice(self.fds))

    def watch(self, it: socket.socket) -> object:
        index, events = self.random.choice([0, 0, 0, 1]), self.random.choice(EVENTS)
        action = self.random.choice(["register"] * 3 + ["modify", "unregister"])
        self.record.append(f"{action} in set {index} for {events:#x}")
        return getattr(self.epolls[index], action)(it, *([] if action == "unregister" else [events]))

    def events(self, _: socket.socket) -> object:
        return [sorted(epoll.poll(0)) for epoll in self.epolls]

    def fork(self, _: socket.socket) -> object:
        """A child makes a few calls on the shared sockets, then lists those that survive `exec`."""

        def child() -> object:
            self.record = []
            for step in self.random.choices([self.connect, self.set_option, self.exchange, self.accept], k=3):
                self.perform(step)
            script = f"for fd in {' '.join(map(str, self.fds))}; do test -S /proc/$$/fd/$fd && echo $fd; done"
            listing = subprocess.run(["sh", "-c", script], close_fds=False, capture_output=True, text=True)
            return self.record, listing.stdout.split()

        return in_child(child)

    def squeeze(self, it: socket.socket) -> object:
        """Connects with next to no descriptors left."""
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        os.close(lowest := os.dup(it.fileno()))
        resource.setrlimit(resource.RLIMIT_NOFILE, (lowest + self.random.randrange(3), limits[1]))
        try:
            with borrowed(self.create(it)) as fresh:
                return self.connect(fresh)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def in_child(work: Callable[[], object]) -> object:
    with open(os.memfd_create("result"), "w+") as result:
        if (child := os.fork()) == 0:
            try:
                json.dump(work(), result)
            except BaseException as error:
                json.dump(repr(error), result)
            finally:
                result.flush()
                os._exit(0)
        os.waitpid(child, 0)
        result.seek(0)
        return json.load(result)


def trace(seed: int, steps: int, own: str, partner: str, without: list[str]) -> object:
    """The record, and how many of the sockets in it were the node's."""

    def work() -> object:
        sequence = Sequence(seed, own, partner)
        sequence.run(steps, without)
        return sequence.record, sequence.host_sockets

    return in_child(work)
