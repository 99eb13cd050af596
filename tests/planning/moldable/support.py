"""Instances with a known good schedule, and a judge that shares no code with MATRIX."""

from random import Random

WINDOW_S, MB_PER_CORE, OWN_MB = 86400, 2048, 900
WIDEST_PIECE = 8


def instance(seed, tasks=128, cores=64, spare=0):
    """The rectangle of cores by time, cut into tasks, and the schedule that puts it together again.

    Memory allows a task about half of its tile's cores. `spare` more tasks compete for the room.
    """
    random = Random(seed)
    tiles = _cut(random, tasks, cores)
    tiles += [
        (width, None, random.uniform(0.7, 1.3) * min(run_s, WINDOW_S / 1.3))
        for width, _, run_s in random.choices(tiles, k=spare)
    ]
    random.shuffle(tiles)
    entries, placed = [], []
    for number, (width, start_s, run_s) in enumerate(tiles, 1):
        fraction = round(random.uniform(0.004, 0.02), 4)
        narrowest = random.randint((width + 1) // 2, width)
        entries.append(
            {
                "name": f"job-{number}",
                "serial_s": int(run_s / (fraction + (1 - fraction) / width)),
                "serial_fraction": fraction,
                "max_cores": 16,
                "memory_mb": int((narrowest - random.uniform(0, 0.3)) * (MB_PER_CORE - OWN_MB)),
                "memory_per_core_mb": OWN_MB,
            }
        )
        if start_s is not None:
            placed.append({"name": f"job-{number}", "cores": width, "start_s": start_s})
    machine = {"cores": cores, "memory_mb": cores * MB_PER_CORE, "window_s": WINDOW_S}
    return {**machine, "tasks": entries}, {"placed": placed}


def _cut(random, count, cores):
    tiles = [(cores, 0, WINDOW_S)]
    while len(tiles) < count:
        tiles.sort(key=lambda tile: tile[0] * tile[2])
        width, start_s, run_s = tiles.pop()
        if (width >= 4 and random.random() < (0.75 if width > WIDEST_PIECE else 0.3)) or width > 16:
            part = random.randint(2, width - 2)
            tiles += [(part, start_s, run_s), (width - part, start_s, run_s)]
        else:
            part = int(run_s * random.uniform(0.3, 0.7))
            tiles += [(width, start_s, part), (width, start_s + part, run_s - part)]
    return tiles


def judge(problem, schedule):
    """Asserts that the schedule breaks no rule, and gives its idle share and its loss."""
    waiting = {task["name"]: task for task in problem["tasks"]}
    changes, busy, useful = [], 0, 0
    for placement in schedule["placed"]:
        assert placement["name"] in waiting, "unknown, or placed twice"
        task, n, start_s = waiting.pop(placement["name"]), placement["cores"], placement["start_s"]
        assert isinstance(n, int) and 1 <= n <= task["max_cores"], "width"
        memory_mb = task["memory_mb"] + n * task["memory_per_core_mb"]
        assert memory_mb / n <= problem["memory_mb"] / problem["cores"], "memory"
        run_s = task["serial_s"] * (task["serial_fraction"] + (1 - task["serial_fraction"]) / n)
        assert start_s >= 0 and start_s + run_s <= problem["window_s"] + 1e-6, "window"
        changes += [(start_s, n), (start_s + run_s, -n)]
        busy += n * run_s
        useful += task["serial_s"]
    in_use = 0
    for _, change in sorted(changes):
        in_use += change
        assert in_use <= problem["cores"], "cores"
    capacity = problem["cores"] * problem["window_s"]
    return 1 - busy / capacity, 1 - useful / capacity


def task(name, serial_s, max_cores=1, fewest=1, serial_fraction=0):
    """For a `machine`, where its memory asks for `fewest` cores."""
    return {
        "name": name,
        "serial_s": serial_s,
        "serial_fraction": serial_fraction,
        "max_cores": max_cores,
        "memory_mb": fewest * MB_PER_CORE,
        "memory_per_core_mb": 0,
    }


def machine(cores, window_s, *tasks):
    memory_mb = cores * MB_PER_CORE
    return {"cores": cores, "memory_mb": memory_mb, "window_s": window_s, "tasks": list(tasks)}
