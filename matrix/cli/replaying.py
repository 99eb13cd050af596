"""`matrix replay`."""

import click

replay_command = click.Command("replay", hidden=True)
