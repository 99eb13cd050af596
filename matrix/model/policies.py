"""Allocation policies, and the batch jobs that they ask for. Times are the cluster's.

The records are stored: add fields at the end, with a default.
"""

from typing import Literal

from msgspec import Struct

from matrix.model.resources import CORES, GPUS, MEMORY, Amount, Demand, Positive

MAX_POLICIES = 16
MAX_ALLOCATIONS = 1000
"""The most that one policy may have running at once."""
BY_USER = "`matrix alloc pause`"
"""The reason of a policy that the user has paused."""
MARGIN_S = 60.0
CALL_S = 30.0
"""How long an agent lets one of the batch system's commands run."""
STALE_CALL_S = 15.0
"""An agent drops a call that has taken so long to reach it, as the home may soon give it up."""

_UNKNOWN = 1 << 62


def default_margin_s(total_s: float) -> float:
    """How long before the end of an allocation its nodes leave, unless --margin says."""
    return min(MARGIN_S, total_s / 4)


class Policy(Struct, frozen=True, kw_only=True):
    """What `matrix alloc add` was told. It never changes."""

    name: str
    token: str
    """Random. It tells this policy's batch jobs from those of a namesake in any directory."""
    system: Literal["slurm", "pbs"]
    time_s: float
    max_nodes: Positive
    nodes_each: Positive = 1
    idle_s: float = 60.0
    budget_s: float | None = None
    """In node-seconds."""
    declared: Amount = Amount()
    """What --cores, --mem and --gpus say that a node has. The others are left out."""
    setup: bytes = b""
    arguments: tuple[bytes, ...] = ()
    """For sbatch or qsub."""
    python: bytes = b""
    """The interpreter that ran `matrix alloc add`. Its directory and environment follow."""
    directory: bytes = b"/"
    environment: dict[bytes, bytes] = {}

    @property
    def prefix(self) -> str:
        """What the names of its batch jobs begin with. A number follows."""
        return f"matrix-{self.name}-{self.token}-"

    def owns(self, batch_job: str | None) -> bool:
        return batch_job is not None and batch_job.startswith(self.prefix)

    @property
    def chains(self) -> int:
        return self.max_nodes // self.nodes_each

    @property
    def cost_s(self) -> float:
        """The most node-seconds that one allocation can take."""
        return self.nodes_each * self.time_s


class BatchJob(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One allocation of a policy, from before it is submitted until it is known to have ended."""

    name: str
    chain: int
    """It starts only after the chain's earlier jobs have ended, which enforces --max-nodes."""
    after: tuple[str, ...] = ()
    """The names of the jobs that it waits for."""
    id: str | None = None
    """The batch system's. None while nobody knows whether the submission went through."""
    pending_at: float
    """The latest time at which it is known not to have started."""
    made_at: float = 0.0
    started_at: float | None = None
    """No later than its start, once it has been seen to run."""
    left_at: float | None = None
    """When it was cancelled, or its nodes were found to have left, or it was seen to be ending."""
    dismissed_at: float | None = None
    """When its nodes were told to leave because they were idle."""
    pilot: str | None = None
    """The one that it has started. Another one shows that it has been requeued."""
    is_stray: bool = False
    """It has the policy's name, but the policy had given it up, or had seen it end."""
    has_results: bool = False
    is_cancelled: bool = False
    """The batch system has been told to drop it, if it is still pending."""
    why_pending: str = ""
    """The batch system's reason."""

    @property
    def has_joined(self) -> bool:
        return self.pilot is not None

    @property
    def is_pending(self) -> bool:
        return self.started_at is None and not self.is_cancelled

    @property
    def is_running(self) -> bool:
        return self.started_at is not None and self.left_at is None


class PolicyState(Struct, frozen=True, kw_only=True, omit_defaults=True):
    jobs: tuple[BatchJob, ...] = ()
    """Oldest first."""
    made: int = 0
    """How many names have been given out."""
    is_paused: bool = False
    reason: str | None = None
    """Why it is paused, or else why its last submission failed."""
    spent_s: float = 0.0
    """The node-seconds of the allocations that have ended, rounded up where they are not known."""
    failures: int = 0
    """Allocations in a row that did not start their nodes, or finished no task."""
    seen: tuple[Amount, ...] = ()
    """The sorts of node that its allocations have had."""
    listed_at: float | None = None
    """When the batch system was last asked for its jobs."""
    resumed_at: float = 0.0
    """What becomes of the jobs from before then does not pause it again."""
    are_nodes_refused: bool = False
    """The last submission from inside an allocation failed, so login nodes must queue ahead."""

    def trouble(self, policy: str) -> str | None:
        """What the user should know of it, if anything."""
        if self.is_paused:
            return f"policy {policy} is paused: {self.reason}"
        return self.reason and f"policy {policy}: {self.reason}"

    def used_s(self, policy: Policy, now: float) -> float:
        """In node-seconds, with the allocations that have yet to end."""
        spans = ((job.left_at or now) - job.started_at for job in self.jobs if job.started_at)
        seconds = sum(min(max(span, 0.0), policy.time_s) for span in spans)
        return self.spent_s + policy.nodes_each * seconds


class Prospect(Struct, frozen=True, array_like=True):
    """The sort of allocation that a policy can get."""

    policy: str
    sorts: tuple[Amount, ...]
    """What a node has, or one of several. A figure that is not known yet is left out."""
    nodes: int
    usable_s: float
    has_gpus: bool = False
    """Until that is known, it is guessed from the policy's arguments."""

    @classmethod
    def of(cls, policy: Policy, state: PolicyState) -> "Prospect":
        usable_s = policy.time_s - default_margin_s(policy.time_s)
        sorts = state.seen or (policy.declared,)
        if all(GPUS in sort.counts for sort in sorts):
            has_gpus = any(sort[GPUS] for sort in sorts)
        else:
            has_gpus = any(b"gpu" in argument.lower() for argument in policy.arguments)
        return cls(policy.name, sorts, policy.nodes_each, usable_s, has_gpus)

    @property
    def longest_s(self) -> float:
        """The longest task that could start, given that nodes take a while to come up."""
        return self.usable_s - min(MARGIN_S, self.usable_s / 10)

    def at_best(self) -> list[list[Amount]]:
        """The nodes of each allocation that it may get, with plenty of what is not known."""
        plenty = dict.fromkeys((CORES, MEMORY, GPUS), _UNKNOWN)
        return [[Amount(plenty | sort.counts)] * self.nodes for sort in self.sorts]

    def may_run(self, demand: Demand, timeout_s: float | None) -> bool:
        return (timeout_s or 0) <= self.longest_s and any(map(demand.fits, self.at_best()))

    def is_meant_for(self, demand: Demand) -> bool:
        return self.has_gpus == bool(demand.per_node.gpu_parts)

    def surely_fits(self, demand: Demand) -> bool:
        return any(demand.fits([Amount({CORES: 1} | s.counts)] * self.nodes) for s in self.sorts)


class Holding(Struct, frozen=True, array_like=True):
    """The cores that one pilot held in an allocation, and for how long."""

    pilot: str
    allocation: str
    cores: int
    began: float
    ended: float
    """While the pilot is in the cluster, this lags by 2% of its age, and at most a minute."""


# What the catalogue has an agent ask of the batch system.


class ListJobs(Struct, frozen=True, tag="list"):
    names: dict[str, str | None]
    """The jobs that should be there, each with its id if that is known."""


class SubmitJob(Struct, frozen=True, tag="submit"):
    name: str
    after: tuple[str, ...]
    """The ids of the jobs that must have ended, in any way, before it starts."""


class CancelJobs(Struct, frozen=True, tag="cancel"):
    """Where the batch system can tell, a job that has started meanwhile is left alone."""

    ids: tuple[str, ...]


class BatchCall(Struct, frozen=True):
    number: int
    policy: Policy
    action: ListJobs | SubmitJob | CancelJobs

    @property
    def submits(self) -> str | None:
        return self.action.name if isinstance(self.action, SubmitJob) else None


class ListedJob(Struct, frozen=True):
    id: str
    name: str
    state: Literal["pending", "running", "ending", "ended"]
    """An `ending` job is being killed, and still has its nodes."""
    used_s: float | None = None
    """How long it has run, if the batch system tells."""
    why_pending: str = ""


class Listed(Struct, frozen=True, tag="listed"):
    jobs: list[ListedJob]
    """All that the batch system still knows, of those whose names have the policy's prefix."""
    logs: dict[str, str]
    """By name, the end of the log of each expected job that has ended or is not listed.

    A job that has no log never started, and is left out.
    """


class Submitted(Struct, frozen=True, tag="submitted"):
    id: str


class Done(Struct, frozen=True, tag="done"):
    pass


class Failed(Struct, frozen=True, tag="failed"):
    message: str
    """What the batch system's command said."""
    is_in_doubt: bool = False
    """It may have taken effect all the same, as after a timeout."""


BatchAnswer = Listed | Submitted | Done | Failed
