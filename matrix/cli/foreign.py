"""What to use in place of the options of GNU parallel, Slurm and HyperQueue."""

import click

_AMBIGUOUS = {
    "-n": "--ranks for Slurm's tasks; GNU parallel's arguments per command have no counterpart",
    "-N": "--nodes for Slurm's nodes; GNU parallel's arguments per command have no counterpart",
    "-q": "--quiet for less output, or --priority for a Slurm queue; words never need quoting",
    "-a": "--array for Slurm's indexes, or --each for GNU parallel's file of values",
}
_COUNTERPARTS = {
    "--arg-file --each-line": "Use --each FILE.",
    "--colsep --header": "Use --csv FILE, and {column} by its header.",
    "--link --xapply": "Pair the lists with :::+.",
    "--shuf": "Use --order random.",
    "--halt": "Use --max-fails N.",
    "--joblog": "Every task is recorded: see `matrix tasks last`, and --resume.",
    "--resume-failed --retry-failed": "Use --resume, which also runs the failures again.",
    "--bar --eta --progress": "Progress is shown unless you give --quiet.",
    "--results --output -o --error -e": "Use --stdout PATTERN and --stderr PATTERN.",
    "--workdir --wd --chdir -D": "Use --cwd PATTERN.",
    "--time --time-limit": "Use --timeout, as in 90s or 1:30:00.",
    "--cpus-per-task": "Use --cpus N.",
    "--ntasks": "Use --ranks N.",
    "--ntasks-per-node": "Use --ranks-per-node N.",
    "--job-name -J": "Use --name NAME.",
    "--dependency -d": "Use --after JOB, --after-any JOB or --after-each JOB.",
    "--wait": "`matrix run` waits, and `matrix submit` does not.",
}


def advice(error: click.ClickException) -> str | None:
    if not isinstance(error, click.NoSuchOption) or error.ctx is None:
        return None
    if error.ctx.command.name not in ("run", "submit"):
        return None
    flag = error.option_name
    if flag in _AMBIGUOUS:
        return f"{flag} means different things in Slurm and GNU parallel. Use {_AMBIGUOUS[flag]}."
    for flags, counterpart in _COUNTERPARTS.items():
        if flag in flags.split():
            return f"there is no option {flag}. {counterpart}"
    return None
