"""`python -m bench [NAME...]`: all the benchmarks, or those named."""

import sys

from bench import (
    comparisons,
    costs,
    fabric,
    faults,
    functions,
    graphs,
    growth,
    moldable,
    ranks,
    table,
)

BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (
        *(comparisons.spawn, comparisons.one, comparisons.balance, comparisons.wide),
        *(functions.functions, functions.spread, table.table),
        *(fabric.submit, fabric.start, fabric.memory),
        *(growth.nodes, growth.cores, growth.tasks, growth.lines),
        *(faults.failover, faults.patience, ranks.mixed, ranks.many),
        *(graphs.layered, graphs.chain, graphs.fan_in),
        *(costs.costs, costs.predicted, moldable.moldable),
    )
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - BENCHMARKS.keys():
        sys.exit(f"there is no benchmark {unknown.pop()}. There are: {', '.join(BENCHMARKS)}")
    for name in sys.argv[1:] or BENCHMARKS:
        print(f"{name}: {BENCHMARKS[name].__doc__}", flush=True)
        BENCHMARKS[name]()
