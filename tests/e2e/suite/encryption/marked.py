"""Flows that keep sending a marker to the echo server, and dial again every few seconds."""

import contextlib
import time
from typing import Any

import echo

PAUSE = 0.4
# A fault may send a connection to the overlay, and only a new one returns to the lane.
MESSAGES_PER_CONNECTION = 10
LONGEST_RUN = 3600

# By marker: how each end saw the connection that last got an answer.
answered: dict[str, echo.Report] = {}


def run(target: dict[str, Any], marker: str) -> None:
    deadline = time.monotonic() + LONGEST_RUN
    while time.monotonic() < deadline:
        time.sleep(PAUSE)
        with contextlib.suppress(OSError):
            connection, ends = echo.dial(**target)
            with connection:
                for _ in range(MESSAGES_PER_CONNECTION):
                    connection.send(marker.encode())
                    if not connection.recv(512):
                        break
                    answered[marker] = ends
                    time.sleep(PAUSE)


def start(target: dict[str, Any], marker: str) -> None:
    echo.background(run, target, marker)


def take_answer(marker: str) -> echo.Report | None:
    return answered.pop(marker, None)
