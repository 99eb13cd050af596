"""`matrix simulate`."""

import click

simulate_command = click.Command("simulate", hidden=True)
