"""Workflows and sheets for the tests of campaigns. Each task notes in `ran` that it has started."""

import json

RESUME = ("--resume", "--workflow", "flow.toml")


def toml(value):
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {toml(one)}" for key, one in value.items()) + " }"
    return json.dumps(value)


def save(matrix, *tasks, file="flow.toml"):
    text = ""
    for task in tasks:
        task = {**task, "command": f"echo {task['name']} >> ran; {task.get('command', 'true')}"}
        text += "[[task]]\n" + "".join(f"{key} = {toml(value)}\n" for key, value in task.items())
    write(matrix, **{file: text})


def write(matrix, **texts):
    for name, text in texts.items():
        (matrix.cwd / name).parent.mkdir(parents=True, exist_ok=True)
        (matrix.cwd / name).write_text(text)


def take_ran(matrix):
    path = matrix.cwd / "ran"
    names = path.read_text().split() if path.exists() else []
    path.unlink(missing_ok=True)
    return sorted(names)


def resume(matrix, *options, status=0):
    """Returns the names of the tasks that have run."""
    matrix("run", *options, *RESUME, status=status)
    return take_ran(matrix)


def whys(matrix, *arguments, **options):
    rows = matrix.json("run", "--dry-run", "--why", *arguments or RESUME, **options)
    return {row["name"] or row["index"]: row["why"] for row in rows}
