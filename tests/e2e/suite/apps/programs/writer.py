"""Writes numbered records until /tmp/stop exists, and lists those that were acknowledged as replicated."""

import os
import subprocess
import sys
from collections.abc import Callable

LONGEST_RUN = 20_000


def run(command: list[str], script: str) -> list[str]:
    try:
        return subprocess.run(command, input=script, capture_output=True, text=True, timeout=3, check=False).stdout.split()
    except subprocess.TimeoutExpired:
        return []


def postgres(number: int, hosts: list[str]) -> bool:
    where = f"host={','.join(hosts)} user=user dbname=postgres target_session_attrs=read-write connect_timeout=1"
    return run(["psql", where], f"insert into written values ({number})") == ["INSERT", "0", "1"]


def redis(number: int, hosts: list[str]) -> bool:
    answers = run(["redis-cli", "-c", "-h", hosts[number % len(hosts)]], f"set {number} 1\nwait 1 500\n")
    return answers[-2:] == ["OK", "1"]


stores: dict[str, Callable[[int, list[str]], bool]] = {"postgres": postgres, "redis": redis}
with open("/tmp/acknowledged", "w", buffering=1) as acknowledged:
    for record in range(LONGEST_RUN):
        if os.path.exists("/tmp/stop"):
            break
        if stores[sys.argv[1]](record, sys.argv[2:]):
            print(record, file=acknowledged)
