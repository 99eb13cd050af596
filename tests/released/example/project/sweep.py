"""A durable job. Each call notes in `calls` that it has run."""

import os
import sys
import time
from dataclasses import dataclass

import helpers

import matrix


@dataclass
class Score:
    value: int


def note(name):
    with open("calls", "a") as calls:
        print(name, file=calls)


def zeros(size):
    note("zeros")
    return bytes(size)


def child(number):
    note("child")
    return helpers.scaled(number)


def parent():
    note("parent")
    return Score(sum(matrix.current_executor().map(child, [1, 2])))


def fragile():
    if not os.path.exists("go"):
        raise ValueError("too early")
    note("fragile")
    return "mended"


def late(first, second, argument):
    while not os.path.exists("go"):
        time.sleep(0.1)
    note("late")
    return Score(helpers.scaled(len(first) + len(second) + len(argument)))


def last(score):
    note("last")
    return score.value + 1


if __name__ == "__main__":
    helpers.FACTOR = 10
    pool = matrix.Executor(name="sweep", resume=True)
    in_file, in_table = pool.submit(zeros, 300_000), pool.submit(zeros, 20_000)
    command = pool.shell("echo shell >> calls; cp ant.txt copy", inputs="ant.txt", outputs="copy")
    family, failure = pool.submit(parent), pool.submit(fragile)
    end = pool.submit(last, pool.submit(late, in_file, in_table, b"\1" * 400_000))
    for future in (in_file, in_table, command, family, failure):
        future.exception()
    if sys.argv[1:] == ["leave"]:
        pool.shutdown(wait=False)
    else:
        print(len(in_file.result()), family.result(), failure.result(), end.result())
        pool.shutdown()
