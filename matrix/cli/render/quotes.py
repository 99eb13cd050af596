"""Shows quotes, and says what they rest on."""

from collections.abc import Iterator, Sequence

from matrix.cli.render.terminal import say, show
from matrix.formats.wording import duration, first_few, listed, plural, printable, size
from matrix.model.resources import CORES, GPUS, MEMORY
from matrix.quote.deadline import DeadlineAnswer
from matrix.quote.nodes import QuotedNode
from matrix.quote.quoter import CONFIDENCE, MAX_NODES, Quote, Quoter
from matrix.quote.run_times import KindBasis
from matrix.quote.schedule import MODEL_NODES

KINDS_SHOWN = 8
FEW_RUNS = 20
BEYOND = 1.5
"""A feature is extrapolated if a task's value is so many times the largest that has run."""


def show_quotes(quotes: Sequence[Quote], deadline_s: float | None, *, as_json: bool) -> None:
    rows = [(_as_json if as_json else _as_text)(one, deadline_s) for one in quotes]
    show(rows, list(rows[0]), as_json=as_json)


def _as_json(quote: Quote, deadline_s: float | None) -> dict[str, object]:
    return {
        "nodes": quote.nodes,
        "makespan_s": quote.makespan_s,
        "upper_makespan_s": quote.upper_makespan_s,
        "core_hours": quote.core_hours,
        "upper_memory_bytes": quote.memory and quote.memory.task_bytes,
        "node_memory_bytes": quote.memory and quote.memory.node_bytes,
        "meets_deadline": deadline_s and quote.upper_makespan_s <= deadline_s,
    }


def _as_text(quote: Quote, deadline_s: float | None) -> dict[str, object]:
    row: dict[str, object] = {
        "nodes": quote.nodes,
        "time": duration(quote.makespan_s),
        "at_most": duration(quote.upper_makespan_s),
        "core_hours": _hours(quote.core_hours),
        "task_memory": quote.memory and size(quote.memory.task_bytes),
        "node_memory": quote.memory and size(quote.memory.node_bytes),
    }
    if deadline_s:
        row["deadline"] = "met" if quote.upper_makespan_s <= deadline_s else "missed"
    return row


def _hours(hours: float) -> str:
    return f"{hours:,.0f}" if hours >= 100 else f"{hours:.3g}" if hours >= 0.001 else f"{hours:.4f}"


def mention_deadline(quote: Quote, deadline_s: float) -> None:
    """For the one size that was given."""
    is_met = quote.upper_makespan_s <= deadline_s
    advice = "" if is_met else ". Leave out --cluster-nodes for the fewest nodes that meet it."
    say(
        f"a deadline of {duration(deadline_s)} is {'met' if is_met else 'missed'} by "
        f"{plural(quote.nodes, 'node')}: at most {duration(quote.upper_makespan_s)}{advice}"
    )


def mention_fewest(quoter: Quoter, answer: DeadlineAnswer, deadline_s: float) -> None:
    deadline, (enough, too_few) = duration(deadline_s), answer
    if enough:
        nodes, bound = plural(enough.nodes, "node"), duration(enough.upper_makespan_s)
        say(f"a deadline of {deadline} needs {nodes}: at most {bound}")
        if (low := too_few.nodes + 1 if too_few else quoter.fewest) < enough.nodes:
            say(f"the job is large, so sizes from {low} up were not tried. Try --cluster-nodes.")
    elif too_few:
        say(
            f"no number of nodes meets a deadline of {deadline}: {_why(quoter)}.\n"
            f"The bound is {duration(too_few.upper_makespan_s)} even on "
            f"{plural(too_few.nodes, 'node')}."
        )


def _why(quoter: Quoter) -> str:
    if quoter.max_running:
        return f"--jobs lets only {plural(quoter.max_running, 'task')} run at once"
    if quoter.most == MAX_NODES and quoter.floor_s < quoter.quote(MAX_NODES).upper_makespan_s / 2:
        return f"a quote goes up to {MAX_NODES:,} nodes"
    what = "chain of tasks" if any(quoter.tasks.parents) else "task"
    return f"the longest {what} may take about {duration(quoter.floor_s)}"


def mention_basis(
    quoter: Quoter, node: QuotedNode, quotes: Sequence[Quote], left: int, total: int
) -> None:
    tasks = (
        plural(left, "task") if left == total else f"the {left:,} of {total:,} tasks that are left"
    )
    lines = [
        *_kind_lines(quoter),
        _node_line(node),
        f"the bound held in {CONFIDENCE:.0%} of {quoter.draw_count} draws of the run times; "
        "it leaves out waiting in a queue, starting nodes, and failures",
    ]
    if (part := len(quoter.tasks)) < left:
        lines.append(
            f"{part:,} tasks, taken at random, stand for all; a few huge ones may be missed"
        )
    if not quoter.is_simulated:
        lines.append(
            f"a task spans more than {MODEL_NODES} nodes, so the scheduler did not run; "
            "the times take the nodes as one pool"
        )
    elif scaled := [one.nodes for one in quotes if not one.is_whole]:
        nodes = f"{listed(scaled)} node{'s' * (scaled != [1])}"
        lines.append(f"for {nodes}, the scheduler ran a scale model of the job and the cluster")
    work = f"{_hours(quoter.work_s / 3600)} core-hours"
    say("\n  ".join([f"a quote for {tasks}, about {work} of work", *lines]))
    for warning in _warnings(quoter, node, quotes):
        say(f"note: {warning}")


def _kind_lines(quoter: Quoter) -> Iterator[str]:
    kinds = [one for one in quoter.run_times.kinds if one.runs]
    kinds.sort(key=lambda one: -len(one.places))
    for kind in kinds[:KINDS_SHOWN]:
        jobs = f"job{'s' * (len(kind.jobs) > 1)} {listed(kind.jobs)}"
        yield f"{_name(kind)}: from {plural(len(kind.runs), 'run')} in {jobs}, by {kind.method}"
    if rest := kinds[KINDS_SHOWN:]:
        runs = sum(len(one.runs) for one in rest)
        yield f"{plural(len(rest), 'more kind')}: from {plural(runs, 'run')}"


def _node_line(node: QuotedNode) -> str:
    has = node.capacity
    figures = {MEMORY: size(has[MEMORY]), GPUS: plural(has[GPUS], "GPU")}
    figures |= {one: f"{one}={has[one]}" for one in sorted(node.sources.keys() - figures.keys())}
    by_source: dict[str | None, list[str]] = {None: [plural(has[CORES], "core")]}
    for name, figure in figures.items():
        by_source.setdefault(node.sources.get(name), []).append(figure)
    parts = [
        " and ".join(some) + (f" like {source}" if source else "")
        for source, some in by_source.items()
    ]
    hint = " (see --node-mem and --node-gpus)" * bool(node.sources.keys() & {MEMORY, GPUS})
    return f"each node has {', and '.join(parts)}{hint}"


def _warnings(quoter: Quoter, node: QuotedNode, quotes: Sequence[Quote]) -> Iterator[str]:
    kinds = quoter.run_times.kinds
    if unknown := [one for one in kinds if not one.runs]:
        tasks = plural(sum(len(one.places) for one in unknown), "task")
        yield (
            f"there is no run of {first_few([_name(one) for one in unknown])} ({tasks}). "
            "The quote guesses that such tasks are like the others, and its bound may not hold."
        )
    if few := [one for one in kinds if 0 < len(one.runs) < min(FEW_RUNS, len(one.places))]:
        yield (
            f"{first_few([_name(one) for one in few])}: so few runs can miss rare long tasks. "
            "--resume --sample N adds more."
        )
    for kind in [one for one in kinds if one.runs][:KINDS_SHOWN]:
        yield from _extrapolations(quoter, kind)
    if node.unlimited:
        yield f"no known node has {first_few(node.unlimited)}, so it is taken to be plentiful."
    if count := quoter.timed_out:
        yield f"about {plural(count, 'task')} would reach --timeout, and count as ending there."
    yield from _memory_warnings(node, quotes)


def _extrapolations(quoter: Quoter, kind: KindBasis) -> Iterator[str]:
    features = [quoter.run_times.tasks[place].measured.features for place in kind.places]
    for name in sorted({name for some in features for name in some}):
        largest = max(some[name] for some in features if name in some)
        seen = [run.features[name] for run in kind.runs if name in run.features]
        if not seen:
            yield f"{_name(kind)}: no run has the feature {name}, so the quote cannot use it."
        elif largest > BEYOND * max(seen) > 0:
            yield (
                f"{_name(kind)}: the quote extrapolates to {name} {largest:,.10g}, "
                f"from runs with at most {max(seen):,.10g}."
            )
    widths = {run.cpus for run in kind.runs}
    if not kind.curve.is_measured and quoter.may_have_other_width(kind.places, widths):
        yield (
            f"{_name(kind)}: its speedup is not measured. The quote takes "
            f"{kind.curve.serial:.0%} to be serial, and its bounds on time and memory are wide."
        )


def _memory_warnings(node: QuotedNode, quotes: Sequence[Quote]) -> Iterator[str]:
    needs = [one.memory for one in quotes if one.memory]
    if over := max((one.over_limit for one in needs), default=0):
        yield (
            f"about {plural(over, 'task')} may use more than --mem, and would then be killed. "
            "Give a larger --mem, --mem auto, or --retries to run them again with more."
        )
    if (one_task := max((one.task_bytes for one in needs), default=0)) > node.capacity[MEMORY]:
        yield (
            f"a task may use {size(one_task)}, and a node has {size(node.capacity[MEMORY])}. "
            "The times hold only if it needs less. Quote for more --node-mem."
        )
    elif (most := max((one.node_bytes for one in needs), default=0)) > node.capacity[MEMORY]:
        yield (
            f"a node's tasks may use {size(most)} together, and it has "
            f"{size(node.capacity[MEMORY])}. Give --mem auto or a --mem, so that fewer run at once."
        )


def _name(kind: KindBasis) -> str:
    return f"`{printable(kind.kind, 60)}`"
