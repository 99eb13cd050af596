"""Finds the command that was asked for, and turns its errors into exit statuses."""

import gc
import os
from importlib import import_module

import click

from matrix.cli.render.terminal import open_closed_streams, say
from matrix.client.log import log
from matrix.model.errors import ClusterError, InputError, OutOfTime

USAGE, UNREACHABLE, OUT_OF_TIME = 2, 3, 4

_COMMANDS = {
    "run": ("run",),
    "submit": ("submit",),
    "wait": ("wait",),
    "status": ("status",),
    "tasks": ("tasks",),
    "logs": ("logs",),
    "tail": ("tail",),
    "explain": ("explain",),
    "story": ("story",),
    "control": ("cancel", "forget"),
    "retry": ("retry",),
    "update": ("update", "hold", "release"),
    "cluster": ("up", "down", "nodes", "node", "drain"),
    "work": ("work",),
    "alloc": ("alloc",),
    "results": ("results",),
    "report": ("report",),
    "top": ("top",),
    "bench": ("bench",),
    "quote": ("quote",),
    "plan": ("plan",),
    "simulate": ("simulate",),
    "replay": ("replay",),
}
_MODULES = {name: module for module, names in _COMMANDS.items() for name in names}


class _LazyGroup(click.Group):
    """Loads only the module of the command that runs."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        # A misspelt name loads them all, for click to suggest the nearest.
        for name in [cmd_name] if cmd_name in _MODULES else _MODULES:
            module = import_module(f"matrix.cli.commands.{_MODULES[name]}")
            self.add_command(getattr(module, f"{name}_command"))
        gc.freeze()  # Modules live until the exit, so the collector need never walk them.
        # A large job is millions of objects and few cycles, which need not be looked for so often.
        gc.set_threshold(50_000)
        gc.enable()
        return super().get_command(ctx, cmd_name)


@click.group(
    cls=_LazyGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="matrix-hpc", message="matrix %(version)s")
@click.option(
    "--dir",
    "directory",
    type=click.Path(file_okay=False),
    metavar="DIR",
    help="The cluster directory.  [default: $MATRIX_DIR, or ./.matrix]",
)
def matrix(directory: str | None) -> None:
    """Run many tasks on many nodes.

    \b
      matrix run gzip -9 ::: *.csv
      matrix run --file commands.txt --resume
      matrix run --ranks 10 ./mpi_program
      matrix up; matrix submit --array 1-1000000 ./sim {}; matrix status
      matrix alloc add slurm --time 1h --max-nodes 8; matrix submit --file commands.txt

    JOB is an id, `last`, or a name. For shell completion, add this to ~/.bashrc (or use zsh_source
    or fish_source):

    \b
      eval "$(_MATRIX_COMPLETE=bash_source matrix)"
    """


def run() -> int:
    open_closed_streams()
    log.instead = lambda notice: say(notice.removeprefix("matrix: "))
    try:
        status = matrix.main(prog_name="matrix", standalone_mode=False)
        return status if isinstance(status, int) else 0
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return USAGE
    except click.ClickException as error:
        from matrix.cli.options.hints import explained

        say(explained(error))
        return USAGE
    except InputError as error:
        say(str(error))
        return USAGE
    except ClusterError as error:
        say(str(error))
        return OUT_OF_TIME if isinstance(error, OutOfTime) else UNREACHABLE
    except OSError as error:
        where = f"{os.fsdecode(error.filename)}: " if error.filename else ""
        say(f"{where}{error.strerror or error}")
        return UNREACHABLE
    except click.Abort:
        raise KeyboardInterrupt from None
