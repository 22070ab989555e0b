"""Flows that keep sending a marker to the echo server, and dial again when they fail."""

import contextlib
import time
from typing import Any

import echo

PAUSE = 0.4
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
                while time.monotonic() < deadline:
                    connection.send(marker.encode())
                    if not connection.recv(512):
                        break
                    answered[marker] = ends
                    time.sleep(PAUSE)


def start(target: dict[str, Any], marker: str) -> None:
    echo.background(run, target, marker)


def take_answer(marker: str) -> echo.Report | None:
    return answered.pop(marker, None)
