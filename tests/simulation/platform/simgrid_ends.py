"""Under Debian's python3: prints when SimGrid ends each parallel task given on standard input."""

import json
import sys

import simgrid

engine = simgrid.Engine(["simgrid", "--cfg=host/model:ptask_L07", "--log=root.thres:error"])
engine.load_platform(sys.argv[1])
tasks = json.load(sys.stdin)
ends = [None] * len(tasks)


def perform(place, start, names, flops, matrix):
    simgrid.this_actor.sleep_for(start)
    simgrid.this_actor.parallel_execute(list(map(simgrid.Host.by_name, names)), flops, matrix)
    ends[place] = simgrid.Engine.clock


for place, task in enumerate(tasks):
    simgrid.Actor.create("task", simgrid.Host.by_name(task[1][0]), perform, place, *task)
engine.run()
print(json.dumps(ends))
