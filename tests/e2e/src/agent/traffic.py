"""Steady traffic to an echo server: a few long connections, and one short connection after another."""

import socket
import threading
import time
from typing import Any

import echo

LONGEST_RUN = 3600


class Traffic:
    def __init__(self, target: dict[str, Any], long: int, pause: float) -> None:
        self.target, self.pause = target, pause
        self.stopping = threading.Event()
        self.deadline = time.monotonic() + LONGEST_RUN
        self.report: echo.Report = {
            "lane": 0,
            "overlay": 0,
            "failed": [],
            "broken": [],
            "outage": 0.0,
        }
        self.long = [echo.dial(**target) for _ in range(long)]
        self.threads = [
            echo.background(self.chat, connection) for connection, _ in self.long
        ]
        self.threads.append(echo.background(self.reconnect))

    def goes_on(self) -> bool:
        return not self.stopping.wait(self.pause) and time.monotonic() < self.deadline

    def chat(self, connection: socket.socket) -> None:
        connection.settimeout(60)
        with connection:
            try:
                going = True
                while going:
                    going = self.goes_on()
                    connection.sendall(b".")
                    if connection.recv(1) != b".":
                        raise BrokenPipeError(32, "closed")
            except OSError as error:
                self.report["broken"].append(echo.error_name(error))

    def reconnect(self) -> None:
        failing_since = None
        while self.goes_on():
            began = time.monotonic()
            outcome = echo.attempt(**self.target)
            if "Ok" in outcome:
                self.report[
                    "lane" if outcome["Ok"]["client"]["host_socket"] else "overlay"
                ] += 1
                failing_since = None
            else:
                failing_since = failing_since or began
                self.report["failed"].append(
                    f"{time.strftime('%T', time.gmtime())} {outcome['Err']}"
                )
                self.report["outage"] = max(
                    self.report["outage"], began - failing_since
                )


running: list[Traffic] = []


def start(
    target: dict[str, Any], long: int, pause: float
) -> tuple[int, list[echo.Report]]:
    running.append(Traffic(target, long, pause))
    return len(running) - 1, [ends for _, ends in running[-1].long]


def stop(index: int) -> echo.Report:
    traffic = running[index]
    traffic.stopping.set()
    for thread in traffic.threads:
        thread.join()
    return traffic.report
