"""`python -m bench [NAME...]`: all the benchmarks, or those named."""

import sys

from bench.allocations import queue
from bench.allocations_simulated import held
from bench.arrays import (
    array_chain,
    array_tree,
    call_chain,
    dask_array,
    dask_shuffle,
    dask_tiny,
    grid_search,
    unasked,
)
from bench.auto_memory import auto_memory, auto_memory_uniform
from bench.campaigns import differing, stale
from bench.client import client
from bench.commands import commands
from bench.comparisons import balance, limit, one, spawn, wide
from bench.costs import costs, predicted
from bench.durable import durable, nested
from bench.engines import engines
from bench.fabric import memory, start, submit
from bench.faults import eviction, patience
from bench.filesystem import chatter, efficiency, files, hung, outlive, slow
from bench.fill import fill, fill_alike
from bench.footprint import disk, disk_tenfold
from bench.functions import functions, spread
from bench.graphs import chain, fan_in, layered
from bench.growth import cores, items, lines, nodes, tasks
from bench.history import history
from bench.losses import losses
from bench.moldable import moldable
from bench.ordering import by_size, paper
from bench.parsl_apps import parsl_apps
from bench.quotes import quotes
from bench.ranks import many, mixed
from bench.release import release
from bench.reports import million
from bench.snakefile import snakefile
from bench.starts import ready, ready_128, start_costs
from bench.table import table
from bench.values_simulated import moved, survived
from bench.watching import tail

BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (
        *(spawn, limit, functions, one, balance, wide, table, engines, release, commands),
        *(array_chain, array_tree, dask_array, dask_shuffle, dask_tiny, grid_search),
        *(call_chain, unasked, disk, disk_tenfold),
        *(start, ready, submit, lines, nodes, cores, items, tasks, memory, spread),
        *(ready_128, start_costs),
        *(layered, chain, fan_in, eviction, losses, patience, mixed, many),
        *(by_size, paper, million, moldable, costs, predicted),
        *(slow, efficiency, hung, outlive, chatter, files, history),
        *(queue, held, stale, differing, tail),
        *(fill, fill_alike, auto_memory, auto_memory_uniform, quotes),
        *(moved, survived, durable, nested, client, parsl_apps, snakefile),
    )
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - BENCHMARKS.keys():
        sys.exit(f"there is no benchmark {unknown.pop()}. There are: {', '.join(BENCHMARKS)}")
    for name in sys.argv[1:] or BENCHMARKS:
        print(f"{name}: {BENCHMARKS[name].__doc__}", flush=True)
        BENCHMARKS[name]()
