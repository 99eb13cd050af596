"""`matrix simulate`: how long a workload takes on a machine, without the machine."""

import re
from pathlib import Path

import click

from matrix.cli.options import common as o
from matrix.cli.options import values as v
from matrix.cli.options import workload_files
from matrix.cli.render.progress import display
from matrix.cli.render.terminal import line, say, show
from matrix.client.query.graph import as_timed_job
from matrix.client.query.jobs import find_job
from matrix.client.submit.fit import misfit
from matrix.client.tables import open_table
from matrix.cluster.directory import Directory
from matrix.formats.elastisim.scenario import read_scenario
from matrix.formats.tables import aligned
from matrix.formats.wfformat import read_wfformat
from matrix.formats.wording import plural
from matrix.model.errors import InputError
from matrix.model.records import Summary
from matrix.model.resources import CORES, Amount
from matrix.planning.timed import TimedJob
from matrix.report.attempts import TimedAttempt
from matrix.report.balance import Balance
from matrix.report.facts import Facts, TaskName
from matrix.report.job import JobReport
from matrix.report.page import save
from matrix.report.simulation import figures, headline, simulation_page
from matrix.simulation.fabric.fault_free import FaultFreeRun, lease_for
from matrix.simulation.fabric.launcher import Process
from matrix.simulation.platform.batch import simulate
from matrix.simulation.platform.results import write_csv_files

MAX_NODES = 4096


@click.command("simulate")
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path), required=False)
@click.option("--job", metavar="JOB", help="A finished job, in place of FILE.")
@click.option(
    "--cluster-nodes",
    type=v.whole(1, MAX_NODES),
    metavar="N",
    help="Nodes, for a workflow or a job.  [default: 1]",
)
@click.option("--cores", type=v.CORE_COUNT, metavar="C", help="Cores of each node.")
@click.option("--scale", type=workload_files.SCALE, help="Multiplies a workflow's run times.")
@click.option(
    "--root",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="DIR",
    help="Where the paths in ElastiSim's files start, absolute ones too.",
)
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Where ElastiSim's job_statistics.csv and node_utilization.csv go.  [default: here]",
)
@o.html_option("Also write a page of plots.")
@o.common
def simulate_command(
    file: Path | None,
    job: str | None,
    cluster_nodes: int | None,
    cores: int | None,
    scale: float | None,
    root: Path | None,
    out: Path | None,
    html: Path | None,
    directory: Directory,
    as_json: bool,
) -> None:
    """Say how long work would take on a machine, without the machine.

    FILE is a recorded workflow in WfFormat, or an ElastiSim configuration. A workflow or a job
    goes through the real scheduler in virtual time, and needs --cores.

    \b
      matrix simulate montage.json --cluster-nodes 64 --cores 8
      matrix simulate --job last --cluster-nodes 256 --cores 32 --html whatif.html
      matrix simulate data/input/configuration.json --out results
    """
    if (file is None) == (job is None):
        raise InputError("give a FILE or --job JOB, and not both.")
    if file is not None and re.fullmatch(r"last|[0-9]+", str(file)) and not file.exists():
        raise InputError(f"there is no file {file}. For a job, write --job {file}.")
    if out is None or out.exists():  # Otherwise --out may yet make the page's directory.
        o.check_writable(html, file)
    if file is not None and not workload_files.is_workflow(file, if_piped=cores is not None):
        what = f"{file}, which is not a workflow in WfFormat"
        workload_files.refuse_options(what, "--cluster-nodes", "--cores", "--scale")
        _simulate_platform(file, root, out or Path(), html, as_json=as_json)
        return
    workload_files.refuse_options("a workflow or a job", "--root", "--out")
    if cores is None:
        raise InputError("say what to simulate it on, as in --cluster-nodes 16 --cores 8.")
    if file is not None:
        timed, title = TimedJob.of_workflow(read_wfformat(str(file)), scale or 1.0), file.name
    else:
        workload_files.refuse_options("a job", "--scale")
        with open_table(directory) as table:
            reader = find_job(table, job or "")
            timed, title = as_timed_job(reader), f"Job {reader.id}"
            _mention_unsuccessful(reader.recount())
    _simulate_job(timed, title, cluster_nodes or 1, cores, html, as_json=as_json)


def _mention_unsuccessful(summary: Summary) -> None:
    if count := summary.total - summary.succeeded:
        say(f"{plural(count, 'task')} did not succeed: only the time spent, if any, is simulated")


def _simulate_job(
    job: TimedJob, title: str, nodes: int, cores: int, html: Path | None, *, as_json: bool
) -> None:
    capacity = Amount({CORES: cores})
    for spec in job.specs:
        if not spec.demand.fits([capacity] * nodes):
            reason, _ = misfit(spec.demand, [capacity] * nodes)
            raise InputError(f"{reason}\nSimulate more --cores or --cluster-nodes.")
    attempts: list[TimedAttempt] = []

    def on_ended(process: Process, ended: float) -> None:
        rank_map, need = process.attempt.rank_map, process.spec.demand.need
        ranks_by_node = (
            {piece.node: piece.ranks for piece in rank_map.pieces}
            if rank_map
            else {process.node: 1}
        )
        widths = tuple(need(ranks, capacity)[CORES] for ranks in ranks_by_node.values())
        attempts.append(
            TimedAttempt(process.attempt.index, (*ranks_by_node,), widths, process.started, ended)
        )

    lease_s = lease_for(
        job.lower_bound_s(nodes * cores), (one.demand for one in job.specs), capacity
    )
    run = FaultFreeRun(nodes, cores, lambda n: job.tasks[n - 1].seconds, on_ended, lease_s=lease_s)
    bar = display("simulating", 0, quiet=as_json)
    try:
        run.submit(job.specs, job.chunks())
        makespan_s = run.finish(lambda: bar.update(Summary(run.total, succeeded=run.succeeded)))
    finally:
        bar.hide()
    workload_files.show_figures(job, [cores] * nodes, makespan_s, {}, as_json=as_json)
    if html:
        counters = [host.node.counters for host in run.fabric.up]
        facts = Facts(
            title=f"{title}, simulated on {plural(nodes, 'node')} of {plural(cores, 'core')}",
            name_of=lambda index: TaskName(job.tasks[index - 1].number, job.tasks[index - 1].name),
            order=job.specs[0].order,
            distribution=job.specs[0].distribution,
            batch=job.specs[0].batch,
            max_running=job.specs[0].max_running,
            is_reorderable=not any(task.parents for task in job.tasks),
            steals=sum(each.steals for each in counters),
            backoffs=sum(each.backoffs for each in counters),
        )
        balance = Balance(attempts, dict.fromkeys(run.fabric.hosts, cores))
        save(html, JobReport(facts, balance).page())


def _simulate_platform(
    file: Path, root: Path | None, out: Path, html: Path | None, *, as_json: bool
) -> None:
    scenario = read_scenario(file, root)
    bar = display("simulating", 0, quiet=not scenario.shows_progress)
    try:
        results = simulate(
            scenario, lambda ended: bar.update(Summary(len(scenario.jobs), succeeded=ended))
        )
    finally:
        bar.hide()
    if as_json:
        show([figures(results)._asdict()], (), as_json=True)
    else:
        line("\n".join(aligned([(label.lower(), value) for label, value in headline(results)])))
    written = write_csv_files(results, out)
    if html:
        save(html, simulation_page(results, scenario.origin))
        written.append(html)
    say(f"wrote {', '.join(map(str, written))}")
