"""The nodes that a new job may run on. Refuses, with the reason, a task that none ever could."""

from collections.abc import Sequence
from functools import cached_property

from matrix.client.access import refuse_other_release
from matrix.client.query.allocations import read_policies
from matrix.client.session import Session
from matrix.formats.wording import duration, plural
from matrix.model.errors import ClusterError, InputError
from matrix.model.gpu_shares import as_decimal
from matrix.model.job import JobSpec
from matrix.model.policies import Policy, Prospect
from matrix.model.records import Eligibility
from matrix.model.resources import CORES, GPUS, MEMORY, Amount, Demand
from matrix.model.settings import NO_EARLIER_JOB
from matrix.peers import PilotNodes

_CANNOT = "the cluster cannot run this task"
_GROW = "Ask for fewer, or start a larger cluster. To try it on one machine, use --local-nodes N."
_AUTO_ON_ONE_NODE = (
    "--mem auto is for tasks on one node, and this one needs several. Give a size for each rank, "
    "as in --mem 4G."
)


class Supply:
    """The present pilots that may run the session's jobs, and what the policies can get."""

    def __init__(self, session: Session, eligibility: Eligibility | None = None) -> None:
        """`eligibility` is that of a job which was submitted earlier."""
        self._session = session
        self._eligibility = eligibility or session.eligibility

    @property
    def pilots(self) -> list[PilotNodes]:
        pilots, eligibility = self._session.pilots, self._eligibility
        return [
            one
            for one in pilots.values()
            if eligibility.admits(one.pilot, NO_EARLIER_JOB - 1, pilots)
            and any(capacity[CORES] for capacity in one.capacities.values())
        ]

    @cached_property
    def _policies(self) -> list[tuple[Policy, Prospect]]:
        found = read_policies(self._session) if self._eligibility.is_queued else []
        return [(policy, Prospect.of(policy, state)) for policy, state in found]

    def capacities(self) -> list[Amount]:
        """Of the nodes to plan for: the present ones, or all that the policies may ask for."""
        present = [each for one in self.pilots for each in one.capacities.values()]
        known = ((policy.max_nodes, prospect.sorts[-1]) for policy, prospect in self._policies)
        promised = [sort for nodes, sort in known if sort[CORES] for _ in range(nodes)]
        return max(present, promised, key=len)

    def refuse_misfit(self, spec: JobSpec) -> None:
        """A queued task waits for a node that can run it, unless there are policies to go by.

        Nor may its timeout exceed every allocation, or a script would resubmit itself for ever.
        """
        demand, needed_s = spec.demand, spec.needed_s or 0
        if spec.script:
            refuse_other_release(self._session, "it cannot run a --script")
        if spec.kind:
            refuse_other_release(self._session, "it would forget the kind of these tasks")
        if demand.per_node.gpu_shares:
            refuse_other_release(self._session, "it can give a task only whole GPUs")
        if demand.is_memory_auto:
            refuse_other_release(self._session, "it has no --mem auto")
            if not demand.may_run_alone:
                raise InputError(_AUTO_ON_ONE_NODE)
        if self._eligibility.is_queued and not self._policies:
            return
        present = [(list(one.capacities.values()), one.pilot.usable_s) for one in self.pilots]
        offers = present + [
            (nodes, one.longest_s) for _, one in self._policies for nodes in one.at_best()
        ]
        if not offers:
            raise ClusterError(
                f"the nodes in {self._session.directory.path} run only their own jobs. "
                "Use `matrix submit --queue`, or another --dir."
            )
        usable = [usable_s for nodes, usable_s in offers if demand.fits(nodes)]
        if not usable:
            nodes, _ = max(offers, key=lambda offer: _room(demand, offer[0]))
            why, advice = misfit(demand, nodes)
            if spec.script:
                advice = "--cpus, --mem, --gpus, --ranks and --ranks-per-node override the script."
            if self._policies:
                advice = "No allocation of any policy could run it: see `matrix alloc list`."
            elif len(present) > 1 and demand.ranks:
                advice = "A task stays within one allocation."
            raise InputError("\n".join(filter(None, (why, advice))))
        sizes = (each for nodes, _ in offers for each in nodes)
        if demand.is_memory_auto and not any(map(demand.need_alone, sizes)):
            raise InputError(_AUTO_ON_ONE_NODE)
        if needed_s >= max(usable):
            shorten = "override the script's --time with" if spec.script else "shorten"
            raise InputError(
                f"a task with a timeout of {duration(needed_s)} could never start: the whole "
                f"allocation gives {duration(max(usable))}.\nAsk for more time, or {shorten} "
                "--timeout. If the task continues from its own checkpoints, add --restartable."
            )

    def refuse_distribution(self, spec: JobSpec) -> None:
        option = f"--distribution {spec.distribution}"
        if self._eligibility.is_queued:
            if spec.distribution in ("block", "cyclic"):
                raise InputError(f"{option} needs a fixed set of nodes, and a queued job has none.")
        elif spec.distribution != "steal" and not any(
            map(spec.demand.need_alone, self.capacities())
        ):
            raise InputError(f"{option} is for tasks that fit one node.")


def _room(demand: Demand, nodes: list[Amount]) -> tuple[int, int]:
    """Greater for the nodes that come nearer to fitting the demand."""
    ranks = sum(demand.ranks_within(each, each) for each in nodes)
    return ranks, max(each[CORES] for each in nodes)


def misfit(demand: Demand, capacities: Sequence[Amount]) -> tuple[str, str | None]:
    """Returns why the demand does not fit, and advice if there is any."""
    ranks = demand.ranks or 1
    each = demand.ranks_per_node or (-(-ranks // demand.whole_nodes) if demand.whole_nodes else 1)
    least = demand.need(min(each, ranks), Amount())
    for name, needed in least.counts.items():
        largest = max((capacity[name] for capacity in capacities), default=0)
        if needed > largest:
            return (
                f"no node can run this task: it needs {_amount(name, needed)} on one node, and the "
                f"largest has {_amount(name, largest)}.",
                _advice(name, needed, demand),
            )
    shares = [f"{as_decimal(share.parts)} of a GPU" for share in least.gpu_shares]
    if shares and not any(capacity[GPUS] for capacity in capacities):
        return (
            f"no node can run this task: it needs {shares[0]}, and no node has a GPU.",
            "Leave out --gpus, or say what the nodes have with `matrix up --gpus`.",
        )
    able = [capacity for capacity in capacities if capacity // least]
    if not able:
        wanted = " and ".join([*(_amount(name, n) for name, n in least.counts.items()), *shares])
        return f"no node can run this task: none has {wanted} together.", None
    if demand.whole_nodes or demand.ranks_per_node:
        nodes = demand.whole_nodes or -(-ranks // each)
        return f"{_CANNOT}: it needs {nodes} nodes, and {len(able)} fit.", _GROW
    room = sum(demand.ranks_within(capacity, capacity) for capacity in able)
    return f"{_CANNOT}: it has {ranks} ranks, and there is room for {room}.", _GROW


def _amount(name: str, count: int) -> str:
    if name == MEMORY:
        return f"{count / 2**30:.3g}G of memory"
    unit = {CORES: "core", GPUS: "GPU"}.get(name)
    return plural(count, unit) if unit else f"{count} of {name}"


def _advice(name: str, needed: int, demand: Demand) -> str:
    if name == CORES and demand.ranks is None:
        return f"If the program uses MPI, ask for --ranks {needed} and it will span nodes."
    option = {CORES: "--cores", MEMORY: "--mem", GPUS: "--gpus"}.get(name, f"--resource {name}=N")
    return f"Ask for less, or say what the nodes have with `matrix up {option}`."
