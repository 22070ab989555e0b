"""One flow to the echo server, of a small message every few milliseconds, whether or not it is answered."""

import contextlib
import select
import threading
import time
from typing import Any

import echo

LONGEST_RUN = 3600


class Chatter:
    def __init__(self, target: dict[str, Any], pause: float) -> None:
        self.connection, self.ends = echo.dial(**target)
        self.connection.setblocking(False)
        self.answers, self.answered = 0, time.time()
        self.stopping = threading.Event()
        echo.background(self.run, pause)

    def run(self, pause: float) -> None:
        deadline = time.monotonic() + LONGEST_RUN
        with self.connection:
            while not self.stopping.wait(pause) and time.monotonic() < deadline:
                with contextlib.suppress(OSError):
                    self.connection.send(b".")
                    select.select([self.connection], [], [], pause)
                    while self.connection.recv(512):
                        self.answers, self.answered = self.answers + 1, time.time()


running: list[Chatter] = []


def start(target: dict[str, Any], pause: float) -> tuple[int, echo.Report]:
    running.append(Chatter(target, pause))
    return len(running) - 1, running[-1].ends


def read(index: int) -> tuple[int, float, float]:
    """The answers so far, the time of the last, and the time now."""
    return running[index].answers, running[index].answered, time.time()


def stop(index: int) -> None:
    running[index].stopping.set()
