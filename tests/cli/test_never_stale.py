"""After any edits, `--resume` leaves the files of a run from nothing, and runs nothing else."""

import random
import shutil
import signal
import subprocess

import pytest

from tests.cli.campaigns import RESUME, save, take_ran, write

SAMPLES = ("ant", "bee", "cat", "dog")
HALT = "if [ -e halt.$0 ]; then echo half > $1; touch halted; . ./halt.$0; fi"
"""A task runs it as a script, and is then cut off in the middle of writing its file."""


class Project:
    """ref -> align-* -> call-* -> merge. It keeps track of the tasks that an edit has touched.

    `call-*` declares its files in only some projects. Otherwise it has just its name and parents.
    """

    def __init__(self, matrix, draw):
        self.matrix, self.draw = matrix, draw
        self.rows = {"ant": "1", "bee": "1"}
        self.words = dict.fromkeys(("ref", "align", "call", "merge"), "A")
        self.has_notes = False
        self.declares_calls = draw.random() < 0.5
        self.touched = set(self.tasks())
        write(
            matrix, **{f"in/{one}": "1" for one in SAMPLES}, **{"align.sh": "echo 1", "halt": HALT}
        )
        (matrix.cwd / "out").mkdir()

    def tasks(self):
        """Each task's parents, in an order in which they can run."""
        aligns = {f"align-{one}": ["ref"] for one in self.rows}
        calls = {f"call-{one}": [f"align-{one}"] for one in self.rows}
        return {"ref": [], **aligns, **calls, "merge": list(calls)}

    def commands(self):
        words = self.words
        return {
            "ref": f"echo {words['ref']}",
            "align-{s}": f"cat out/ref in/{{s}}; sh align.sh; echo {{k}} {words['align']}",
            "call-{s}": f"cat out/align-{{s}}; echo {words['call']}",
            "merge": "for s in $(sed 1d samples.csv | cut -d, -f1 | sort); "
            f"do cat out/call-$s; done; echo {words['merge']}",
        }

    def save(self):
        notes = ",notes" * self.has_notes
        rows = "".join(f"{name},{k}{notes}\n" for name, k in self.rows.items())
        write(self.matrix, **{"samples.csv": f"s,k{notes}\n{rows}"})
        each = {"foreach": "samples.csv"}
        call_files = {"inputs": "out/align-{s}", "outputs": "out/call-{s}"}
        keys = {
            "ref": {"outputs": "out/ref"},
            "align-{s}": each
            | {"inputs": ["in/{s}", "align.sh", "out/ref"], "outputs": "out/align-{s}"},
            "call-{s}": each | (call_files if self.declares_calls else {"after": "align-{s}"}),
            "merge": {"after": "call-*", "outputs": "out/merge"},
        }
        tasks = [
            {
                "name": name,
                "command": f'bash -c "$(cat halt)" {name} out/{name} && ({command}) > out/{name}',
                "mem": self.draw.choice(("200M", "300M")),
                **keys[name],
            }
            for name, command in self.commands().items()
        ]
        save(self.matrix, *self.draw.sample(tasks, len(tasks)))

    def touch(self, prefix):
        self.touched |= {name for name in self.tasks() if name.startswith(prefix)}

    def edit_input(self):
        sample = self.draw.choice(SAMPLES)
        self.change(f"in/{sample}", self.draw.choice("12"), f"align-{sample}")

    def edit_script(self):
        self.change("align.sh", f"echo {self.draw.choice('12')}", "align")

    def change(self, path, text, readers):
        if (self.matrix.cwd / path).read_text() != text:
            self.touch(readers)
        write(self.matrix, **{path: text})

    def edit_command(self):
        """The second edit of a command reverts it."""
        step = self.draw.choice(("ref", "align", "call", "call", "merge"))
        self.words[step] = "B" if self.words[step] == "A" else "A"
        self.touch(step)

    def edit_cell(self):
        sample = self.draw.choice(list(self.rows))
        self.rows[sample] = "2" if self.rows[sample] == "1" else "1"
        self.touch(f"align-{sample}")

    def add_or_remove_row(self):
        sample = self.draw.choice(SAMPLES)
        if self.rows.keys() == {sample} or self.rows.pop(sample, None) is None:
            self.rows[sample] = "1"
        self.touched |= {f"align-{sample}", "merge"}

    def reorder_rows(self):
        self.rows = dict(self.draw.sample(list(self.rows.items()), len(self.rows)))
        self.has_notes = not self.has_notes

    def delete_output(self):
        names = [one for one in self.tasks() if self.declares_calls or not one.startswith("call")]
        (self.matrix.cwd / "out" / (name := self.draw.choice(names))).unlink(missing_ok=True)
        self.touched.add(name)

    def run(self, halt=None):
        matrix, tasks = self.matrix, self.tasks()
        self.save()
        for name, parents in tasks.items():
            self.touched |= {name} if self.touched.intersection(parents) else set()
        victim = self.draw.choice(sorted(self.touched & tasks.keys()) or ["ref"])
        if halt:
            write(matrix, **{f"halt.{victim}": "exit 1" if halt == "fail" else "sleep 60"})
        run = matrix.start("run", *RESUME, preexec_fn=lambda: signal.signal(2, signal.SIG_DFL))
        matrix.until(lambda: run.poll() is not None or (matrix.cwd / "halted").exists())
        was_halted = (matrix.cwd / "halted").exists()
        if was_halted and halt == "interrupt":
            run.send_signal(signal.SIGINT)
        elif was_halted and halt == "down":
            matrix("down")
        said = run.communicate()[1]
        assert was_halted or run.returncode == 0, said
        for name in ("halted", f"halt.{victim}"):
            (matrix.cwd / name).unlink(missing_ok=True)
        assert set(take_ran(matrix)) <= self.touched
        if was_halted:
            rows = matrix.json("tasks", "last")
            self.touched -= {row["name"] for row in rows if row["state"] == "succeeded"}
        else:
            self.touched.clear()
            assert self.files(matrix.cwd) == self.files(self.run_from_nothing())

    def run_from_nothing(self):
        fresh = self.matrix.cwd.with_name(self.matrix.cwd.name + "-fresh")
        shutil.rmtree(fresh, ignore_errors=True)
        shutil.copytree(self.matrix.cwd, fresh, ignore=shutil.ignore_patterns("out", ".matrix"))
        lines = ["mkdir out"]
        for name, command in self.commands().items():
            for sample, k in self.rows.items() if "{s}" in name else [("", "")]:
                lines.append(f"({command}) > out/{name}".replace("{s}", sample).replace("{k}", k))
        subprocess.run(["bash", "-ec", "\n".join(lines)], cwd=fresh, check=True)
        return fresh

    def files(self, directory):
        return {name: (directory / "out" / name).read_text() for name in self.tasks()}


EDITS = (
    *(Project.edit_input, Project.edit_script, Project.edit_cell, Project.delete_output),
    *(Project.edit_command, Project.edit_command, Project.add_or_remove_row, Project.reorder_rows),
)


def edit_and_resume(matrix, seed, rounds, halts):
    draw = random.Random(seed)
    project = Project(matrix, draw)
    project.run()
    for _ in range(rounds):
        for edit in draw.choices(EDITS, k=draw.randint(0, 3)):
            edit(project)
        project.run(draw.choice((None, None, None, *halts)))
    project.run()


@pytest.mark.slow
def test_on_a_cluster_that_stays_up(here):
    edit_and_resume(here, 0, 4, ("fail", "interrupt"))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 5))
def test_on_temporary_clusters_that_may_be_stopped(matrix, seed):
    edit_and_resume(matrix, seed, 14, ("fail", "interrupt", "down"))
