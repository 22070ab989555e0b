"""Calls Python functions in a pod for the tests: one JSON request per line in, one reply per line out."""

import json
import os
import sys
import types
from typing import Any


def load(name: str, source: str) -> None:
    module = sys.modules[name] = types.ModuleType(name)
    exec(compile(source, f"{name}.py", "exec"), module.__dict__)


def answer(request: dict[str, Any]) -> Any:
    for name, source in request["load"]:
        load(name, source)
    return getattr(sys.modules[request["module"]], request["function"])(
        **request["arguments"]
    )


def main() -> None:
    for line in sys.stdin:
        try:
            reply = {"Ok": answer(json.loads(line))}
        except Exception:
            import traceback

            reply = {"Err": traceback.format_exc()}
        print(json.dumps(reply), flush=True)
    # Threads may still be blocked on sockets.
    os._exit(0)


if __name__ == "__main__":
    main()
