"""A durable graph with large values: `graph.py NAME STARTS`. It prints a claim for each result."""

import hashlib
import os
import random
import sys
import time
from concurrent.futures import as_completed

import matrix

WIDTH, DEPTH, VALUE_BYTES = 6, 4, 2_000_000
KEYS = [f"{level}.{column}" for level in range(DEPTH) for column in range(WIDTH)]

Value = tuple[str, list[str], bytes]
"""An attempt's claim, those of the values that it read, and bytes that follow from them all."""


def bytes_of(claim: str, inputs: list[bytes]) -> bytes:
    seed = hashlib.sha256(b"".join([claim.encode(), *inputs])).digest()
    return random.Random(seed).randbytes(VALUE_BYTES)


def step(starts: str, key: str, *parents: Value) -> Value:
    claim = f"{key} {os.urandom(4).hex()}"
    with open(starts, "a") as file:
        file.write(f"{claim}\n")
    time.sleep(1.5)
    return claim, [one[0] for one in parents], bytes_of(claim, [one[2] for one in parents])


def main(name: str, starts: str) -> None:
    with matrix.Executor(name=name, resume=True) as pool:
        parents_of, above = {}, []
        for level in range(DEPTH):
            row = []
            for column in range(WIDTH):
                parents = [above[column], above[column - 1]] if above else []
                row.append(pool.submit(step, starts, f"{level}.{column}", *parents))
                parents_of[row[-1]] = parents
            above = row
        for future in as_completed(parents_of):
            claim, read, data = future.result()
            sys.stdout.write("".join(f"{one}\n" for one in (claim, *read)))
            sys.stdout.flush()
            if data != bytes_of(claim, [parent.result()[2] for parent in parents_of[future]]):
                sys.exit(f"the value of {claim} is wrong")


if __name__ == "__main__":
    main(*sys.argv[1:])
