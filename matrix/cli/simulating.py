"""`matrix simulate`: how long a workload takes on a machine, without the machine."""

from pathlib import Path

import click

from matrix.cli.progress import display
from matrix.cli.terminal import line, say
from matrix.formats.elastisim.scenario import read_scenario
from matrix.model.records import Summary
from matrix.report.page import save
from matrix.report.simulation import headline, simulation_page
from matrix.simulation.platform.batch import simulate
from matrix.simulation.platform.results import write_csv_files


@click.command("simulate")
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.option(
    "--root",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="DIR",
    help="Where the paths in the files start, absolute ones too.",
)
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default=".",
    metavar="DIR",
    help="Where job_statistics.csv and node_utilization.csv go.  [default: here]",
)
@click.option(
    "--html",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Also write a page of plots.",
)
def simulate_command(file: Path, root: Path | None, out: Path, html: Path | None) -> None:
    """Simulate jobs on a platform, with no cluster. FILE is an ElastiSim configuration.

    \b
      matrix simulate data/input/configuration.json --out results --html results.html
    """
    _simulate_platform(file, root, out, html)


def _simulate_platform(file: Path, root: Path | None, out: Path, html: Path | None) -> None:
    scenario = read_scenario(file, root)
    bar = display("simulating", 0, quiet=not scenario.shows_progress)
    try:
        results = simulate(
            scenario, lambda ended: bar.update(Summary(len(scenario.jobs), succeeded=ended))
        )
    finally:
        bar.hide()
    for label, value in headline(results):
        line(f"{label.lower():16}{value}")
    written = write_csv_files(results, out)
    if html:
        save(html, simulation_page(results, scenario.origin))
        written.append(html)
    say(f"wrote {', '.join(map(str, written))}")
