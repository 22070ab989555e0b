"""Runs the tests of CPython's own suite that the argument names, and writes their outcomes as JSON."""

import importlib
import json
import sys
import unittest
from pathlib import Path


class Outcomes(unittest.TestResult):
    def __init__(self) -> None:
        super().__init__()
        self.by_name: dict[str, str] = {}

    def startTest(self, test: unittest.TestCase) -> None:
        self.by_name[test.id()] = "failed"

    def addSuccess(self, test: unittest.TestCase) -> None:
        self.by_name[test.id()] = "passed"

    def addSkip(self, test: unittest.TestCase, reason: str) -> None:
        self.by_name[test.id()] = "skipped"


if __name__ == "__main__":
    # As `python -m test` has it: no test may use the Internet.
    vars(importlib.import_module("test.support"))["use_resources"] = []
    outcomes = Outcomes()
    unittest.defaultTestLoader.loadTestsFromName(sys.argv[1]).run(outcomes)
    Path("/tmp/outcomes.json").write_text(json.dumps(outcomes.by_name))
