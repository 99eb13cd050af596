"""`matrix quote`: how many nodes work would need, for how long, before it is queued."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click

from matrix.cli.options import common as o
from matrix.cli.options import values as v
from matrix.cli.options.fill import JobCommand
from matrix.cli.options.job_flags import job_options
from matrix.cli.options.job_spec import JobOptions
from matrix.cli.render import quotes as render
from matrix.cli.render.terminal import say
from matrix.cli.sampling import run_sample
from matrix.client.history.samples import History
from matrix.client.query.jobs import NoJobs
from matrix.client.query.reader import Table
from matrix.client.submit.description import JobDescription
from matrix.client.submit.submission import NamedSpec
from matrix.client.tables import open_table, reopening_table
from matrix.cluster.directory import Directory
from matrix.formats.wording import listed, plural
from matrix.model.errors import InputError
from matrix.model.resources import CORES, GPUS, MEMORY
from matrix.quote.deadline import DeadlineAnswer, fewest_for
from matrix.quote.left import left_to_run
from matrix.quote.nodes import QuotedNode, quoted_node, refuse_too_small
from matrix.quote.quoter import MAX_NODES, Quote, Quoter, quoted_part
from matrix.quote.run_times import look_up, refuse_small_sample, refuse_to_guess
from matrix.quote.sample import sample_of
from matrix.quote.tasks import ListedTasks

_REFUSED = {
    "--fill": "a quote is for all the tasks. `matrix plan` says what fits a window",
    "--after": "a quote starts when the tasks may",
    "--after-any": "a quote starts when the tasks may",
    "--after-each": "a quote starts when the tasks may",
    "--priority": "a quote is for a cluster with no other job",
    "--dry-run": "without --sample it runs nothing",
    "--why": "`matrix run --dry-run --resume --why` says why tasks would run",
}


class _QuoteCommand(JobCommand):
    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        for option in self.params:
            if isinstance(option, click.Option) and option.opts[0] in _REFUSED:
                option.hidden = True


@click.command("quote", cls=_QuoteCommand)
@click.option(
    "--deadline", type=v.POSITIVE_DURATION, help="Name the fewest nodes that end by then, as in 4h."
)
@click.option(
    "--sample", type=v.POSITIVE, metavar="N", help="First run N tasks, which count for --resume."
)
@click.option("--cores", type=v.CORE_COUNT, metavar="C", required=True, help="Cores of each node.")
@click.option(
    "--cluster-nodes",
    type=v.whole(1, MAX_NODES),
    metavar="N",
    help="Quote for this size only.  [default: several]",
)
@click.option("--node-mem", type=v.SIZE, help="Memory of each node.  [default: a known node's]")
@click.option(
    "--node-gpus",
    type=v.GPU_COUNT,
    metavar="G",
    help="GPUs of each node.  [default: a known node's]",
)
@job_options
@o.common
def quote_command(
    directory: Directory,
    as_json: bool,
    deadline: float | None,
    sample: int | None,
    cores: int,
    cluster_nodes: int | None,
    node_mem: int | None,
    node_gpus: int | None,
    **given: Any,
) -> int:
    """Say how many nodes tasks would need, for how long, and with how much memory.

    Takes the command and options of `run`. Predicts each task from history, and runs the real
    scheduler in virtual time. Without --sample it runs nothing, and needs no cluster.

    \b
      matrix quote --sample 50 --cores 32 --csv runs.csv --feature n={n} ./sim {n}
      matrix quote --deadline 4h --cores 32 --resume --csv runs.csv --feature n={n} ./sim {n}
      matrix run --resume --csv runs.csv --feature n={n} ./sim {n}
    """
    _refuse_options(has_sample=sample is not None)
    options = JobOptions.of(given)
    description = options.describe()
    tasks = ListedTasks(description.chunks)
    shape = {CORES: cores, MEMORY: node_mem, GPUS: node_gpus}
    with _table_of(directory) as table:
        specs = description.specs or [NamedSpec(description.spec, "")]
        node = quoted_node(
            table, directory, {k: n for k, n in shape.items() if n is not None}, specs
        )
        refuse_too_small(node.capacity, cluster_nodes or MAX_NODES, specs)
        places = _left(table, directory, options, description, tasks, has_sample=sample is not None)
    status = 0
    if sample and places:
        chosen = _sample(directory, description, tasks, places, sample)
        done, status = run_sample(directory, options, description, tasks, chosen)
        if status and not done.intersection(places):
            say("no task of the sample succeeded, so there is no quote.")
            return status
        places = [place for place in places if place not in done]
    if not places:
        say("no task is left to run.")
        render.show_quotes([Quote(cluster_nodes or 1, 0.0, 0.0, 0.0)], deadline, as_json=as_json)
        return status
    quoter = _quoter(directory, description, tasks, places, node, has_sample=bool(sample))
    answer = fewest_for(quoter, deadline) if deadline and not cluster_nodes else None
    quotes = [quoter.quote(one) for one in _sizes(quoter, cluster_nodes, answer)]
    render.mention_basis(quoter, node, quotes, len(places), len(tasks))
    render.show_quotes(quotes, deadline, as_json=as_json)
    if deadline and answer:
        render.mention_fewest(quoter, answer, deadline)
    elif deadline:
        render.mention_deadline(quotes[0], deadline)
    return status


def _refuse_options(*, has_sample: bool) -> None:
    typed = o.typed()
    for flag in typed:
        if flag in _REFUSED:
            raise InputError(f"`quote` takes no {flag}: {_REFUSED[flag]}.")
    if has_sample and "--redo" in typed:
        raise InputError("--redo would run the sample's tasks again. Leave out one of the two.")


@contextmanager
def _table_of(directory: Directory) -> Iterator[Table]:
    if directory.bootstrapped() is None:
        yield NoJobs()
    else:
        with open_table(directory) as table:
            yield table


def _left(
    table: Table,
    directory: Directory,
    options: JobOptions,
    description: JobDescription,
    tasks: ListedTasks,
    *,
    has_sample: bool,
) -> Sequence[int]:
    if not options.resume:
        return range(len(tasks))
    places, unfinished = left_to_run(table, directory, description, tasks, options.redo)
    if unfinished and has_sample:
        raise InputError(
            f"these tasks are in {plural(len(unfinished), 'unfinished job')}: {listed(unfinished)}."
            f"\nLeave out --sample, or first type `matrix cancel {unfinished[-1]}`."
        )
    return places


def _sample(
    directory: Directory,
    description: JobDescription,
    tasks: ListedTasks,
    left: Sequence[int],
    count: int,
) -> list[int]:
    """It refuses what could not be quoted afterwards, before any of it runs."""
    part, ordering = quoted_part(tasks, left), description.ordering
    chosen = sample_of(ordering, tasks, left, count)
    with _table_of(directory) as opened, reopening_table(opened) as table:
        refuse_small_sample(ordering, part, tasks.only(chosen), History(table, may_write=False))
    return chosen


def _quoter(
    directory: Directory,
    description: JobDescription,
    tasks: ListedTasks,
    left: Sequence[int],
    node: QuotedNode,
    *,
    has_sample: bool,
) -> Quoter:
    """It has read all the history that it needs."""
    part, ordering = quoted_part(tasks, left), description.ordering
    with _table_of(directory) as opened, reopening_table(opened) as table:
        history = History(table, may_write=False)
        known = look_up(ordering, part, history)
    refuse_to_guess(known, part, has_sample=has_sample)
    return Quoter(ordering, part, known, history, node.capacity, len(left))


def _sizes(quoter: Quoter, given: int | None, answer: DeadlineAnswer | None) -> list[int]:
    if answer is None:
        return [given] if given else quoter.sizes()
    sizes = {one.nodes for one in answer if one}
    if answer.enough is None:
        sizes.add(quoter.sizes()[-1])
    elif not quoter.is_large:
        sizes.add(min(quoter.most, 2 * answer.enough.nodes))
    return sorted(sizes)
