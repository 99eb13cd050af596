"""The files of a workflow's tasks: each has one writer, and its readers come after that."""

import glob
import os
from collections.abc import Sequence

from matrix.formats.graphs import running_order
from matrix.formats.makers import Makers
from matrix.formats.workflows import Workflow, WorkflowTask, check_graph, count_edges
from matrix.model.errors import InputError
from matrix.model.job import JobSpec
from matrix.model.paths import absolute, paths_of, shown
from matrix.model.pattern import Pattern


class WorkflowFiles:
    def __init__(self, workflow: Workflow) -> None:
        self._workflow = workflow
        self._writers: dict[bytes, int] = {}
        """Of outputs, and of the files of stdout and stderr. Tasks are known by their places."""
        self._outputs: dict[bytes, int] = {}
        self._inputs: list[tuple[int, bytes, bytes]] = []
        """Each with its reader, as an absolute glob, and as its reader has it."""

    def add(self, place: int, spec: JobSpec, values: Sequence[bytes]) -> None:
        directory, task = spec.directory, (place + 1, values)
        for path in paths_of(spec.inputs, *task):
            self._inputs.append((place, absolute(directory, path), path))
        for path in paths_of(spec.outputs, *task):
            self._add_writer(whole := absolute(directory, path), place, "outputs")
            self._outputs[whole] = place
        if streams := [to for to in (spec.stdout, spec.stderr) if isinstance(to, Pattern)]:
            for path in paths_of(streams, *task):
                self._add_writer(absolute(directory, glob.escape(path)), place, "stdout or stderr")

    def link(self) -> dict[int, list[bytes]]:
        """Adds the makers of each task's inputs to its parents.

        Returns the inputs that no task can make, by their reader's index.
        """
        tasks, sources = self._workflow.tasks, dict[int, list[bytes]]()
        makers = Makers(self._outputs, {path for _, path, _ in self._inputs})
        added: dict[int, set[int]] = {}
        edges = 0
        for place, path, typed in self._inputs:
            found = makers.of(path) or ([self._writers[path]] if path in self._writers else [])
            if others := [maker for maker in found if maker != place]:
                edges = count_edges(edges, others)
                if others != tasks[place].parents:
                    added.setdefault(place, set(tasks[place].parents)).update(others)
            else:
                sources.setdefault(place + 1, []).append(typed)
        for place, parents in added.items():
            tasks[place].parents[:] = sorted(parents)
        if added:
            check_graph(self._workflow, "\nA task also comes after those that make its inputs.")
        unknown = _after_undeclared(tasks, set(self._outputs.values())) if sources else ()
        return {index: paths for index, paths in sources.items() if index - 1 not in unknown}

    def _add_writer(self, path: bytes, place: int, key: str) -> None:
        if (writer := self._writers.setdefault(path, place)) != place and path != b"/dev/null":
            other = self._workflow.tasks[writer]
            raise InputError(
                f"it and task {other.name!r}{other.where} would both write to "
                f"{os.fsdecode(shown(path))}.\nAdd {{name}} to the pattern of {key}."
            )


def _after_undeclared(tasks: list[WorkflowTask], with_outputs: set[int]) -> set[int]:
    """The tasks with an ancestor that does not say what it writes, and so may write anything."""
    graph, found = [task.parents for task in tasks], set()
    if all(map(with_outputs.issuperset, graph)):
        return set()
    for place in running_order(graph):
        if any(parent in found or parent not in with_outputs for parent in graph[place]):
            found.add(place)
    return found
