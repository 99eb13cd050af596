"""What to type instead, for those who know GNU parallel, Slurm, HyperQueue or another command."""

import click

_AMBIGUOUS = {
    "-n": "--ranks for Slurm's tasks; GNU parallel's arguments per command have no counterpart",
    "-N": "--nodes for Slurm's nodes; GNU parallel's arguments per command have no counterpart",
    "-q": "--quiet for less output, or --priority for a Slurm queue; words never need quoting",
    "-a": "--array for Slurm's indexes, or --each for GNU parallel's file of values",
}
_COUNTERPARTS = {
    "--arg-file --each-line": "Use --each FILE.",
    "--colsep -C --delimiter --separator": "Use --csv FILE, with --sep CHAR if needed.",
    "--open-mode": "Use --append. Without it, each attempt empties its files.",
    "--hold -H": "Submit the job, and then use `matrix hold JOB` and `matrix release JOB`.",
    "--nice": "Use --priority N, which `matrix update JOB` can change later.",
    "--ungroup -u --lb --linebuffer --unbuffered": (
        "Use `matrix run --line-buffer`, or `matrix tail JOB --follow`."
    ),
    "--no-header": "Use --header none, and {1}, {2} for the columns.",
    "--skip-first-line": "Use --csv FILE, whose header is no task.",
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
    "--mem-per-cpu": "Use --mem, which is per rank.",
    "--gres": "Use --gpus N, or --resource NAME=N.",
    "--sshlogin -S --sshloginfile --slf": "Start a cluster first, with `matrix up --hosts`.",
    "--local-nodes --cores --no-pin --hosts --triples --listen --margin --stores --lease": (
        "It shapes a cluster: give it to `matrix up` first."
    ),
    "-k --keep-order --tag": "`matrix logs JOB --follow` prints the output, in order.",
    "--line-buffer": "`matrix tail JOB --follow` prints the lines as they come.",
}


def explained(error: click.ClickException) -> str:
    message = error.format_message()
    match error:
        case click.NoSuchOption(option_name=flag, ctx=click.Context(command=command)):
            return _instead_of(flag, command) or message
        case click.exceptions.NoSuchCommand(possibilities=None | []) if error.ctx:
            return f"{message} `{error.ctx.command_path} --help` lists the commands."
        case click.MissingParameter(param=click.Argument(name="job")):
            return "say which JOB: an id, `last`, or a name."
    return message


def _instead_of(flag: str, command: click.Command) -> str | None:
    if isinstance(command, click.Group):
        return f"there is no option {flag} here. A command's options come after its name."
    if command.name not in ("run", "submit"):
        return None
    if flag in _AMBIGUOUS:
        return f"{flag} means different things in Slurm and GNU parallel. Use {_AMBIGUOUS[flag]}."
    for flags, counterpart in _COUNTERPARTS.items():
        if flag in flags.split():
            return f"`matrix {command.name}` has no option {flag}. {counterpart}"
    return None
