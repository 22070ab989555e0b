"""Runs programs, and reads and writes files."""

import os
import signal
import subprocess
from pathlib import Path
from typing import Any

started: dict[int, tuple["subprocess.Popen[bytes]", int, int]] = {}


def start(argv: list[str]) -> int:
    stdout, stderr = os.memfd_create("stdout"), os.memfd_create("stderr")
    child = subprocess.Popen(
        argv,
        stdin=subprocess.DEVNULL,
        stdout=stdout,
        stderr=stderr,
        start_new_session=True,
    )
    started[child.pid] = child, stdout, stderr
    return child.pid


def drain(descriptor: int) -> str:
    with open(descriptor, errors="replace") as file:
        file.seek(0)
        return file.read()


def finish(pid: int, seconds: float) -> dict[str, Any]:
    child, stdout, stderr = started.pop(pid)
    try:
        child.wait(seconds)
    except subprocess.TimeoutExpired:
        os.killpg(pid, signal.SIGKILL)
    return {"status": child.wait(), "stdout": drain(stdout), "stderr": drain(stderr)}


def send_signal(pid: int, name: str) -> None:
    started[pid][0].send_signal(signal.Signals["SIG" + name])


def read(path: str) -> str:
    return Path(path).read_text()


def write(path: str, hexadecimal: str) -> None:
    file = Path(path)
    file.parent.mkdir(parents=True, exist_ok=True)
    # In one step, since something may be waiting to run it.
    draft = file.with_name(file.name + ".draft")
    draft.write_bytes(bytes.fromhex(hexadecimal))
    draft.chmod(0o755)
    draft.rename(file)
