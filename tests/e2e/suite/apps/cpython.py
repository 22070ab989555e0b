"""Runs tests of CPython's own suite, and lists their outcomes."""

import subprocess
import tempfile
from xml.etree import ElementTree


def run(names: list[str]) -> dict[str, str]:
    """A name is `test.SUITE`, or that of one test in a suite."""
    suites = sorted({name.split(".")[1] for name in names})
    filters = [f"--match={name}" for name in names if name.count(".") > 1]
    with tempfile.NamedTemporaryFile() as report:
        command = ["python3", "-m", "test", f"--junit-xml={report.name}", *filters, *suites]
        subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, cwd="/tmp")
        cases = ElementTree.parse(report.name).iter("testcase")
        return {case.attrib["name"]: outcome(case) for case in cases if "name" in case.attrib}


def outcome(case: ElementTree.Element) -> str:
    return next((kind for kind in ("skipped", "failure", "error") if case.find(kind) is not None), "passed")
