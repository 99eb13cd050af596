"""Functions that tell a test when they run."""

import os

import matrix
from tests.futures.gates import block


def noted(log, word, *inputs, **_):
    with open(log, "a") as file:
        print(word, file=file)
    return f"{word}({','.join(map(str, inputs))})" if inputs else word


def upper(log, word):
    return noted(log, word).upper()


def needs(log, path):
    noted(log, "needs")
    return path.read_text()


def gated(log, word):
    noted(log, word)
    return block(log.parent, word)


def draw():
    return os.urandom(8)


class Fragile:
    """It unpickles only while the marker has the text that it had."""

    def __init__(self, log, marker, size):
        noted(log, "fragile")
        self.marker, self.text, self.filling = marker, marker.read_text(), bytes(size)

    def __setstate__(self, state):
        assert state["marker"].read_text() == state["text"]
        vars(self).update(state)


def fibonacci(n):
    if n < 2:
        return n
    pool = matrix.current_executor()
    return sum(
        one.result() for one in [pool.submit(fibonacci, n - 1), pool.submit(fibonacci, n - 2)]
    )
