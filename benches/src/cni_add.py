"""Prints the seconds that each CNI ADD takes, for hostlane and ptp in turns. Runs on a lab node."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path


def time_add(program: str, configuration: str, number: int) -> float:
    name = f"bench-{os.getpid()}-{number}"
    environment = os.environ | {
        "CNI_CONTAINERID": name,
        "CNI_NETNS": f"/run/netns/{name}",
        "CNI_IFNAME": "eth0",
        "CNI_PATH": os.path.dirname(program),
        "CNI_ARGS": sys.argv[2],
    }

    def call(command: str) -> float:
        began = time.perf_counter()
        settings = environment | {"CNI_COMMAND": command}
        subprocess.run(
            [program],
            input=configuration.encode(),
            env=settings,
            stdout=subprocess.PIPE,
            check=True,
        )
        return time.perf_counter() - began

    subprocess.run(["ip", "netns", "add", name], check=True)
    try:
        return call("ADD")
    finally:
        call("DEL")
        subprocess.run(["ip", "netns", "delete", name], check=True)


def main() -> None:
    chain = json.loads(Path("/etc/cni/net.d/10-hostlane.conflist").read_text())
    ours = json.dumps(
        chain["plugins"][0] | {"name": chain["name"], "cniVersion": chain["cniVersion"]}
    )
    plugins = [
        ("/opt/cni/bin/hostlane", ours),
        (shutil.which("ptp") or "ptp", sys.argv[1]),
    ]
    print(
        json.dumps(
            [[time_add(*plugin, number) for plugin in plugins] for number in range(60)]
        )
    )


if __name__ == "__main__":
    main()
