"""Tasks that run until a test lets them go."""

import time
from contextlib import contextmanager


def block(gate, name="task"):
    (gate / f"started-{name}").touch()
    while not (gate / "open").exists():
        time.sleep(0.01)
    return name


def started(gate):
    return len(list(gate.glob("started-*")))


@contextmanager
def occupied(pool, gate, count=2):
    """Futures that keep this many cores busy."""
    from tests.conftest import until  # Workers import this module, and need no pytest.

    try:
        futures = [pool.submit(block, gate, name) for name in range(count)]
        until(lambda: started(gate) == count)
        yield futures
    finally:
        (gate / "open").touch()
