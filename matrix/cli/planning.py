"""`matrix plan`."""

import click

plan_command = click.Command("plan", hidden=True)
