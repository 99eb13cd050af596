"""`matrix report`. It also works when the cluster is down."""

import itertools
from operator import itemgetter
from pathlib import Path

import click

from matrix.cli.options import common as o
from matrix.cli.render.job_report import job_report
from matrix.cli.render.spreadsheet import write_csv
from matrix.cli.render.terminal import line, show
from matrix.client.query.allocations import read_holdings
from matrix.client.query.rows import job_rows, task_row
from matrix.client.query.running import read_activity
from matrix.client.tables import open_job, open_table
from matrix.cluster.directory import Directory
from matrix.formats.wording import printable
from matrix.model.errors import InputError
from matrix.report.page import save

CSV_COLUMNS = (
    *("index", "name", "command", "input", "state", "exit_code", "reason", "attempts"),
    *("nodes", "cpus", "started", "ended", "seconds", "max_rss_bytes", "hosts"),
    *("running_seconds", "memory_limit_bytes", "kind"),
)
_LINE_LETTERS = 200


@click.command("report")
@o.job_argument()
@click.option("--csv", "as_csv", is_flag=True, help="Print one row for each task instead.")
@o.html_option("Also write a self-contained page with plots.")
@o.common
def report_command(
    directory: Directory, as_json: bool, job: str, as_csv: bool, html: Path | None
) -> None:
    """Show a job's worker times, kinds, memory, slowest tasks and failures.

    It also advises on order, distribution and --mem, where the figures support that.
    """
    if as_csv and as_json:
        raise InputError("choose --csv or --json. `matrix tasks --json` has a row for each task.")
    o.check_writable(html)
    with open_table(directory) as table, open_job(table, job) as reader:
        holdings = read_holdings(table)
        if html or not as_csv:
            [status] = job_rows(table, [reader])
            report = job_report(reader, directory.output(reader.id), status, holdings)
            if html:
                save(html, report.page())
        if as_csv:
            running, now = read_activity(table)
            tasks = (task_row(reader.job, task, running, now) for task in reader.tasks())
            write_csv(itertools.chain([CSV_COLUMNS], map(itemgetter(*CSV_COLUMNS), tasks)))
        elif as_json:
            show([{**status, **report.json()}], (), as_json=True)
        else:
            line("\n".join(printable(text, _LINE_LETTERS) for text in report.lines()))
