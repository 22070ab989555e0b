"""Stores and reads back 25 values on each of 400 connections, and prints how many came back intact."""

import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor


def store_and_read(key: int) -> int:
    intact = 0
    with socket.create_connection((sys.argv[1], 11211)) as connection, connection.makefile("rb") as answers:
        for _ in range(25):
            value = os.urandom(1024)
            connection.sendall(b"set %d 0 0 1024\r\n%b\r\nget %d\r\n" % (key, value, key))
            expected = b"STORED\r\nVALUE %d 0 1024\r\n%b\r\nEND\r\n" % (key, value)
            intact += answers.read(len(expected)) == expected
    return intact


if __name__ == "__main__":
    print(sum(ThreadPoolExecutor(8).map(store_and_read, range(400))))
