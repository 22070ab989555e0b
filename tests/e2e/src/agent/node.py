"""What hostlane holds on a node, as the kernel tells it. Runs in a privileged hostPID pod."""

import ctypes
import os
import platform
import struct
import subprocess
from pathlib import Path

ROOT = Path("/proc/1/root")
LANE = ROOT / "run/hostlane/lane.netns"
SYS_BPF = {"x86_64": 321, "aarch64": 280}[platform.machine()]
MAP_UPDATE_ELEM, MAP_DELETE_ELEM, MAP_GET_NEXT_KEY, OBJ_GET = 2, 3, 4, 7
HASH_MAPS = {1, 5, 9, 10, 11, 13, 18}
libc = ctypes.CDLL(None)


def bpf(command: int, attributes: bytes) -> int:
    return int(libc.syscall(SYS_BPF, command, attributes, len(attributes)))


def open_pin(pin: Path) -> int:
    path = ctypes.create_string_buffer(bytes(pin))
    return bpf(OBJ_GET, struct.pack("QII", ctypes.addressof(path), 0, 0))


def stuff(name: str, full: bool) -> int:
    """Fills one of the guard's maps with entries that mean nothing, or takes them out."""
    descriptor = open_pin(next(ROOT.glob(f"sys/fs/bpf/hostlane/v1/**/{name}")))
    key, value = ctypes.create_string_buffer(512), ctypes.create_string_buffer(512)
    pointers = ctypes.addressof(key), ctypes.addressof(value) if full else 0
    request, count = struct.pack("QQQQ", descriptor, *pointers, 0), 0
    with open(descriptor, "rb"):
        while True:
            key.raw = struct.pack("II", count, 0xFFFF_FFFF)
            if bpf(MAP_UPDATE_ELEM if full else MAP_DELETE_ELEM, request) != 0:
                return count
            count += 1


def count_entries(pin: Path) -> int | None:
    """None for whatever is not a map whose entries come and go."""
    descriptor = open_pin(pin)
    with open(descriptor, "rb"):
        lines = Path(f"/proc/self/fdinfo/{descriptor}").read_text().splitlines()
        if (
            int(dict(line.split(":", 1) for line in lines).get("map_type", 0))
            not in HASH_MAPS
        ):
            return None
        key = ctypes.create_string_buffer(512)
        previous, count = 0, 0
        while (
            bpf(
                MAP_GET_NEXT_KEY,
                struct.pack("QQQ", descriptor, previous, ctypes.addressof(key)),
            )
            == 0
        ):
            previous, count = ctypes.addressof(key), count + 1
        return count


def processes(program: str) -> list[int]:
    """The processes of a program, by its path."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            path = (process / "cmdline").read_text().partition("\0")[0]
            if os.path.basename(path) == program:
                found.append(int(process.name))
        except (OSError, ValueError):
            continue
    return found


def count_lines(*argv: str) -> int:
    return subprocess.run(argv, check=True, capture_output=True).stdout.count(b"\n")


def inventory() -> dict[str, int]:
    counts = {
        "links": count_lines("ip", "-oneline", "link"),
        "routes": sum(count_lines("ip", family, "route") for family in ("-4", "-6")),
        "neighbours": count_lines("ip", "neighbour", "show", "nud", "permanent"),
        "listeners": count_lines("nsenter", f"--net={LANE}", "ss", "-Hltn"),
        "nftables lines": count_lines("nft", "list", "table", "inet", "hostlane"),
    }
    for folder in "records", "pods":
        counts[folder] = len(list(ROOT.glob(f"var/lib/hostlane/{folder}/[!.]*")))
    for pin in ROOT.glob("sys/fs/bpf/hostlane*/**/*"):
        if pin.is_file() and (entries := count_entries(pin)) is not None:
            counts[f"map {pin.name}"] = entries
    for program in "hostlane-router", "hostlane-keeper":
        counts[f"{program} descriptors"] = sum(
            len(os.listdir(f"/proc/{pid}/fd")) for pid in processes(program)
        )
    return counts


def usage(program: str) -> dict[str, float]:
    """Memory that is the program's own, and CPU time so far."""
    memory, seconds = 0, 0.0
    for pid in processes(program):
        memory += (
            int(
                Path(f"/proc/{pid}/smaps_rollup")
                .read_text()
                .split("\nPss:")[1]
                .split()[0]
            )
            << 10
        )
        ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]
        seconds += sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
    return {"memory": memory, "seconds": seconds}
