"""`python -m bench [NAME...]`: all the benchmarks, or those named."""

import sys

from bench import fabric, faults, functions, graphs, ranks

BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (
        *(fabric.spawn, fabric.balance, fabric.submit, fabric.start, fabric.memory),
        *(faults.failover, faults.patience),
        *(ranks.wide, ranks.mixed, ranks.many),
        *(functions.functions, functions.spread, graphs.layered, graphs.chain, graphs.fan_in),
    )
}

if unknown := set(sys.argv[1:]) - BENCHMARKS.keys():
    sys.exit(f"there is no benchmark {unknown.pop()}. There are: {', '.join(BENCHMARKS)}")
for name in sys.argv[1:] or BENCHMARKS:
    print(f"{name}: {BENCHMARKS[name].__doc__}", flush=True)
    BENCHMARKS[name]()
