"""Reads what an srun command asks for, as far as that decides where its step may run."""

import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

_SHORT = {
    "N": "nodes",
    "n": "ntasks",
    "c": "cpus-per-task",
    "G": "gpus",
    "m": "distribution",
    "w": "nodelist",
    "x": "exclude",
    "r": "relative",
    "F": "nodefile",
    "Z": "no-allocate",
    "B": "extra-node-info",
    "D": "chdir",
    "i": "input",
    "o": "output",
    "e": "error",
    "l": "label",
}
_SHORT_WITH_VALUE = "AbBcCdDeFGiJLmMnNopqrStTwWx"
_SHORT_WITH_ATTACHED_VALUE = "IkK"
_WITHOUT_VALUE = {
    *("bcast", "compress", "contiguous", "disable-status", "exact", "exclusive"),
    *("external-launcher", "help", "hold", "immediate", "interactive", "kill-on-bad-exit"),
    *("label", "multi-prog", "nice", "no-allocate", "no-kill", "oom-kill-step", "overcommit"),
    *("overlap", "oversubscribe", "preserve-env", "propagate", "pty", "quiet", "quit-on-interrupt"),
    *("reboot", "resv-ports", "send-libs", "spread-job", "stepmgr", "test-only", "unbuffered"),
    *("usage", "use-min-nodes", "verbose", "version", "whole", "x11"),
}
"""These take a value only after `=`. The other long options that we know take the next word."""

_PLACING = {
    *("exclude", "relative", "nodefile", "no-allocate", "clusters", "het-group", "pack-group"),
    "external-launcher",
}
_SIZING = {"nodes", "ntasks", "ntasks-per-node", "tasks-per-node", "cpus-per-task"}
_OF_GPUS = {"gres", "gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task", "tres-per-task"}
_BINDING_GPUS = {"ntasks-per-gpu", "gpu-bind", "tres-bind"}
_BINDING = {
    *("exclusive", "exact", "cpu-bind", "cpu_bind", "hint", "distribution", "threads-per-core"),
    *("ntasks-per-core", "ntasks-per-socket", "extra-node-info", "sockets-per-node"),
    *("cores-per-socket", "cpus-per-gpu", "mem-per-cpu", "mem-per-gpu"),
}
_REPLACED = _SIZING | _OF_GPUS | _BINDING_GPUS | _BINDING | {"nodelist", "task-prolog"}
"""Slurm would choose CPUs and GPUs by these options, but the task has its own already."""
_OF_CONTAINERS = {"container", "container-image", "container-name", "environment"}
"""Slurm's own options for containers, and those of the plugin Pyxis."""
_OTHERS_WITH_VALUE = {
    *("accel-bind", "account", "acctg-freq", "bcast-exclude", "chdir", "comment", "constraint"),
    *("container-mounts", "container-workdir", "cpu-freq", "epilog", "error", "export", "gpu-freq"),
    *("gres-flags", "input", "job-name", "jobid", "mem", "mem-bind", "mpi", "msg-timeout"),
    *("network", "open-mode", "output", "partition", "profile", "prolog", "qos", "reservation"),
    *("signal", "task-epilog", "threads", "time", "wait"),
}
_KNOWN = _WITHOUT_VALUE | _PLACING | _REPLACED | _OF_CONTAINERS | _OTHERS_WITH_VALUE

_COUNT = re.compile(r"([1-9][0-9]{0,8})(?:-([1-9][0-9]{0,8}))?")
_GPU_COUNT = re.compile(r"(?:^|[:=])([0-9]{1,9})(?:,|$)")


class SrunRequest(NamedTuple):
    """What an srun command asks for. A number is 0 if it was not given."""

    min_nodes: int = 0
    max_nodes: int = 0
    ranks: int = 0
    ranks_per_node: int = 0
    cpus: int = 0
    """For each rank."""
    gpus: int = 0
    gpus_per_node: int = 0
    gpus_per_rank: int = 0
    splits_gpus: bool = False
    is_exclusive: bool = False
    is_placed: bool = False
    """The command says where its step runs, by other means than `nodelist` and `job`."""
    nodelist: str = ""
    job: str = ""
    is_in_container: bool = False
    prolog: str = ""
    other_options: tuple[str, ...] = ()
    option_words: int = 0
    """How many arguments come before the program."""
    others: Mapping[str, str] = {}
    """The values of `other_options`, by name."""

    @property
    def is_sized(self) -> bool:
        return bool(self.min_nodes or self.ranks or self.ranks_per_node)

    def with_gpus_per_rank(self, of_job: int) -> "SrunRequest":
        """A step that names no GPUs inherits its job's --gpus-per-task."""
        if not of_job or self.gpus or self.gpus_per_node or self.splits_gpus:
            return self
        return self._replace(gpus_per_rank=of_job, splits_gpus=True)


def read_request(words: Sequence[str]) -> SrunRequest | None:
    """Reads srun's arguments. Returns None if they start no program, or srun will refuse them."""
    given: dict[str, str] = {}
    others: list[str] = []
    rest = deque(words)
    while rest and rest[0].startswith("-") and not _ends_options(rest):
        for name, value, spelling in _options(rest.popleft(), rest):
            given[name] = value
            if name not in _REPLACED or (name == "gres" and "gpu" not in value):
                others += spelling
    if not rest:
        return None
    if cpus := re.search(r"\bcpu[:=](\w+)", given.get("tres-per-task", "")):
        given.setdefault("cpus-per-task", cpus[1])
    counts = {name: _COUNT.fullmatch(given[name]) for name in _SIZING & given.keys()}
    spans = {name: (int(m[1]), int(m[2] or m[1])) for name, m in counts.items() if m}
    if len(spans) < len(counts):
        return None
    size = {name: span[0] for name, span in spans.items()}
    gpus = {name: _gpus(name, given[name]) for name in _OF_GPUS & given.keys()}
    per_rank = gpus.get("gpus-per-task") or gpus.get("tres-per-task", 0)
    bindings = (given[name] for name in _BINDING_GPUS & given.keys())
    return SrunRequest(
        *spans.get("nodes", (0, 0)),
        ranks=size.get("ntasks", 0),
        ranks_per_node=size.get("ntasks-per-node") or size.get("tasks-per-node", 0),
        cpus=size.get("cpus-per-task", 0),
        gpus=gpus.get("gpus", 0),
        gpus_per_node=max(gpus.get(n, 0) for n in ("gres", "gpus-per-node", "gpus-per-socket")),
        gpus_per_rank=per_rank,
        splits_gpus=bool(per_rank) or any(not binding.endswith("none") for binding in bindings),
        is_exclusive="exclusive" in given,
        # A colon parts the components of a heterogeneous step.
        is_placed=bool(_PLACING & given.keys())
        or ":" in rest
        or given.get("distribution", "").startswith("arbitrary"),
        nodelist=given.get("nodelist", ""),
        job=given.get("jobid", ""),
        is_in_container=bool(_OF_CONTAINERS & given.keys()),
        prolog=given.get("task-prolog", ""),
        other_options=tuple(others),
        option_words=len(words) - len(rest),
        others={name: value for name, value in given.items() if name not in _REPLACED},
    )


def _ends_options(rest: deque[str]) -> bool:
    """A plugin's option may or may not take the next word, so what follows it is left as it is."""
    word = rest[0]
    is_unknown = word.startswith("--") and "=" not in word and _long_name(word[2:]) not in _KNOWN
    return word == "--" or (is_unknown and len(rest) > 1 and not rest[1].startswith("-"))


def _long_name(typed: str) -> str:
    longer = (name for name in sorted(_KNOWN) if name.startswith(typed))
    return typed if typed in _KNOWN else next(longer, typed)


def _options(word: str, rest: deque[str]) -> Iterator[tuple[str, str, list[str]]]:
    """Reads a word as getopt_long does. Yields each option's name, value and spelling.

    The name is the long one, if we know the option.
    """

    def next_word() -> str:
        return rest.popleft() if rest else ""

    if word.startswith("--"):
        typed, sign, value = word[2:].partition("=")
        name = _long_name(typed)
        if sign or name in _WITHOUT_VALUE or name not in _KNOWN:
            yield name, value, [word]
        else:
            yield name, (value := next_word()), [word, value]
        return
    for after, letter in enumerate(word[1:], 2):
        name, attached = _SHORT.get(letter, letter), word[after:]
        if letter in _SHORT_WITH_VALUE:
            yield name, (value := attached or next_word()), [f"-{letter}", value]
            return
        if letter in _SHORT_WITH_ATTACHED_VALUE:
            yield name, attached, [f"-{letter}{attached}"]
            return
        yield name, "", [f"-{letter}"]


def _gpus(option: str, value: str) -> int:
    """Counts the GPUs in `2`, `a100:2`, `gpu:a100:2,nic:1` or `gres/gpu=2`. No number means 1."""
    items = [item for item in value.split(",") if "gpu" in item or option.startswith("gpus")]
    return sum(int(match[1]) if (match := _GPU_COUNT.search(item)) else 1 for item in items)
