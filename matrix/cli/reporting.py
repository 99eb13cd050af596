"""`matrix report`."""

import click

report_command = click.Command("report", hidden=True)
