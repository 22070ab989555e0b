"""Serves /tmp/body by WSGI or asyncio, or fetches it 200 times from the host that is named."""

import asyncio
import os
import sys
from collections.abc import Callable
from pathlib import Path

BODY = Path("/tmp/body")
HEAD = b"HTTP/1.0 200 OK\r\n\r\n"


def application(_: object, start_response: Callable[[str, list[tuple[str, str]]], object]) -> list[bytes]:
    body = BODY.read_bytes()
    start_response("200 OK", [("Content-Length", str(len(body)))])
    return [body]


async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    if await reader.read(4096):
        writer.write(HEAD + BODY.read_bytes())
    writer.close()


async def serve() -> None:
    await (await asyncio.start_server(answer, os.environ["HOST"], 80)).serve_forever()


async def fetch(host: str, times: int) -> int:
    total = 0
    for _ in range(times):
        reader, writer = await asyncio.open_connection(host, 80)
        writer.write(b"GET /body HTTP/1.0\r\n\r\n")
        total += len(await reader.read()) - len(HEAD)
        writer.close()
    return total


async def fetch_all(host: str) -> None:
    print(sum(await asyncio.gather(*(fetch(host, 25) for _ in range(8)))))


if __name__ == "__main__":
    asyncio.run(fetch_all(sys.argv[1]) if sys.argv[1:] else serve())
