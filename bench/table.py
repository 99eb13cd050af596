"""zht on its own."""

import asyncio
import multiprocessing
import statistics
import tempfile
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path

import uvloop

import zht
from bench.harness import RUNS, report
from bench.peers import timed

OPERATIONS = 100_000
VALUE = bytes(32)


def table() -> None:
    """4 servers, 2 synced copies, values of 32 bytes, one client."""
    keys = [b"%d" % number for number in range(OPERATIONS)]
    with _table(4) as client:
        pipelined = client.pipelined
        inserts = [_rate(pipelined.insert(key, VALUE) for key in keys) for _ in range(RUNS)]
        lookups = [_rate(pipelined.lookup(key) for key in keys) for _ in range(RUNS)]
        report("pipelined inserts/s", inserts, 0)
        report("pipelined lookups/s", lookups, 0)
        for name, arguments in (("insert", (b"key", VALUE)), ("lookup", (b"key",))):
            call = getattr(client, name)
            trips = [1000 * timed(lambda: call(*arguments)) for _ in range(1000)]  # noqa: B023
            report(f"one {name}, median ms", [statistics.median(trips)])
            report(f"one {name}, 99th percentile", [statistics.quantiles(trips, n=100)[-1]])


def _rate(futures: Iterator[Future[object]]) -> float:
    return OPERATIONS / timed(lambda: [future.result() for future in list(futures)])


@contextmanager
def _table(size: int) -> Iterator[zht.Client]:
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch:
        (key := zht.Key.generate()).save(Path(scratch, "key"))
        pipes = [context.Pipe() for _ in range(size)]
        servers = [
            context.Process(target=_serve, args=(Path(scratch, str(number)), theirs))
            for number, (_, theirs) in enumerate(pipes)
        ]
        for server in servers:
            server.start()
        try:
            view = zht.first_view([ours.recv() for ours, _ in pipes])
            for ours, _ in pipes:
                ours.send(view)
            with zht.Client(view.members[0].address, key) as client:
                yield client
        finally:
            for server in servers:
                server.kill()
                server.join()


def _serve(store: Path, pipe: Connection) -> None:
    async def main() -> None:
        server = zht.Server(store, zht.Key.load(store.with_name("key")))
        pipe.send(server.member)
        await server.serve(await asyncio.to_thread(pipe.recv))

    uvloop.run(main())
