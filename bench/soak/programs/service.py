"""One executor that lives long: `service.py STOP`. It prints how many results it has checked.

Until the file STOP exists, it makes small calls, passes on a large value, and gives calls up.
"""

import operator
import os
import sys
import time

import matrix

CALLS, GIVEN_UP = 100, 20


def main(stop: str) -> None:
    checked = 0
    with matrix.Executor(name="service") as pool:
        urgent = pool.options(priority=1)
        while not os.path.exists(stop):
            numbers = range(checked, checked + CALLS)
            squares = [urgent.submit(operator.mul, n, n) for n in numbers]
            large = urgent.submit(operator.mul, checked.to_bytes(8), 100_000)
            count = urgent.submit(bytes.count, large, checked.to_bytes(8))
            pool.kill(*(pool.submit(time.sleep, 600) for _ in range(GIVEN_UP)))
            found = [future.result() for future in (*squares, count)]
            if found != [*(n * n for n in numbers), 100_000]:
                sys.exit(f"a result after the first {checked} is wrong")
            checked += len(found)
            time.sleep(1)
    print(checked)


if __name__ == "__main__":
    main(*sys.argv[1:])
