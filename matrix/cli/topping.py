"""`matrix top`."""

import click

top_command = click.Command("top", hidden=True)
