"""Takes some of hostlane's filters off a node's links, and puts them back. Runs in a privileged pod."""

import ctypes
import json
import os
import struct
import subprocess

import node

OBJ_PIN, PROG_GET_FD_BY_ID = 6, 13
PINS = "/tmp/filters"
# The program at that place of each link's hook.
filters: dict[str, int] = {}


def tc(commands: list[str]) -> None:
    script = "\n".join(commands).encode()
    subprocess.run(["tc", "-batch", "-"], input=script, check=True)


def find(at: str) -> None:
    os.mkdir(PINS)
    # The image has no `mount`.
    assert ctypes.CDLL(None).mount(b"bpf", PINS.encode(), b"bpf", ctypes.c_ulong(0), None) == 0
    for link in os.listdir("/sys/class/net"):
        for hook in f"dev {link} ingress", f"dev {link} egress":
            listing = subprocess.check_output(f"tc -j filter show {hook} {at.partition(' handle')[0]}".split())
            found = [it["options"] for it in json.loads(listing) if "options" in it]
            filters.update((f"{hook} {at}", it["prog"]["id"]) for it in found if at.endswith(it["handle"]))
    for program in set(filters.values()):
        descriptor = node.bpf(PROG_GET_FD_BY_ID, struct.pack("III", program, 0, 0))
        path = ctypes.create_string_buffer(f"{PINS}/{program}".encode())
        node.bpf(OBJ_PIN, struct.pack("QII", ctypes.addressof(path), descriptor, 0))


def switch(on: bool) -> None:
    # The router may have put them back meanwhile.
    tc([f"filter replace {hook} bpf da pinned {PINS}/{it}" for hook, it in filters.items()])
    if not on:
        tc([f"filter del {hook} bpf" for hook in filters])
