"""The `matrix` command."""

import os
import signal
import sys
from typing import NoReturn

import click

from matrix.cli import benching, clusters, looking, running, steering
from matrix.cli.options import dir_option
from matrix.cli.terminal import say
from matrix.model.errors import ClusterError, InputError

USAGE, UNREACHABLE, INTERRUPTED = 2, 3, 128 + signal.SIGINT


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="matrix-hpc", message="matrix %(version)s")
@dir_option(expose_value=False)
def matrix() -> None:
    """Run many tasks on many nodes.

    \b
      matrix run gzip -9 ::: *.csv
      matrix run --file commands.txt --resume
      matrix run --ranks 10 ./mpi_program
      matrix up; matrix submit --array 1-1000000 ./sim {}; matrix status

    JOB is an id, `last`, or a name. For shell completion, add this to ~/.bashrc (or use zsh_source
    or fish_source):

    \b
      eval "$(_MATRIX_COMPLETE=bash_source matrix)"
    """


for module in (running, looking, steering, clusters, benching):
    for command in module.COMMANDS:
        matrix.add_command(command)


def main() -> NoReturn:
    sys.exit(_run())


def _run() -> int:
    try:
        status = matrix.main(prog_name="matrix", standalone_mode=False)
        return status if isinstance(status, int) else 0
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return USAGE
    except click.ClickException as error:
        say(error.format_message())
        return USAGE
    except InputError as error:
        say(str(error))
        return USAGE
    except ClusterError as error:
        say(str(error))
        return UNREACHABLE
    except OSError as error:
        where = f"{os.fsdecode(error.filename)}: " if error.filename else ""
        say(f"{where}{error.strerror or error}")
        return UNREACHABLE
    except click.Abort:
        return INTERRUPTED
