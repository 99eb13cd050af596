"""The files of a workflow's tasks: each has one writer, and its readers come after that."""

import os
from collections.abc import Sequence

from matrix.formats.graphs import running_order
from matrix.formats.makers import Makers
from matrix.formats.workflows import Workflow, WorkflowTask, check_graph, count_edges
from matrix.model.errors import InputError
from matrix.model.job import JobSpec
from matrix.model.paths import absolute, literal, paths_of, shown
from matrix.model.pattern import Pattern
from matrix.model.quoting import inside_glob


class WorkflowFiles:
    def __init__(self, workflow: Workflow) -> None:
        self._workflow = workflow
        self._writers: dict[bytes, int] = {}
        """Of outputs, and of the files that streams empty. Tasks are known by their places."""
        self._outputs: dict[bytes, int] = {}
        self._streams: dict[bytes, list[tuple[int, str]]] = {}
        self._inputs: list[tuple[int, bytes, bytes]] = []
        """Each with its reader, as an absolute glob, and as its reader has it."""

    def add(self, place: int, spec: JobSpec, values: Sequence[bytes]) -> None:
        directory, task = spec.directory, (place + 1, values)
        for path in paths_of(spec.inputs, *task):
            self._inputs.append((place, absolute(directory, path), path))
        for path in paths_of(spec.outputs, *task):
            self._add_writer(whole := absolute(directory, path), place, "outputs")
            self._outputs[whole] = place
        for key, to in (("stdout", spec.stdout), ("stderr", spec.stderr)):
            for path in paths_of([to], *task) if isinstance(to, Pattern) else ():
                whole = absolute(directory, inside_glob(path))
                if to in spec.emptied:
                    self._add_writer(whole, place, "stdout or stderr")
                self._streams.setdefault(whole, []).append((place, key))

    def streams_that_are_read(self) -> list[tuple[int, str]]:
        """Those whose files are inputs and no outputs, each by its task and its key."""
        undeclared = self._streams.keys() - self._outputs.keys() - {b"/dev/null"}
        if not (undeclared and self._inputs):
            return []
        paths, inputs = sorted(undeclared), {path for _, path, _ in self._inputs}
        # A directory may well hold logs, which are no reason for its reader to wait.
        makers = Makers({path: at for at, path in enumerate(paths)}, inputs)
        named = (one for one in inputs if one in undeclared or literal(one) is None)
        return [
            self._streams[paths[at]][0]
            for at in sorted({at for one in named for at in makers.of(one)})
        ]

    def link(self) -> dict[int, list[bytes]]:
        """Adds the makers of each task's inputs to its parents.

        Returns the inputs that no task can make, by their reader's index.
        """
        self._refuse_appending_to_outputs()
        tasks, sources = self._workflow.tasks, dict[int, list[bytes]]()
        makers = Makers(self._outputs, {path for _, path, _ in self._inputs})
        added: dict[int, set[int]] = {}
        edges = 0
        for place, path, typed in self._inputs:
            if others := [maker for maker in makers.of(path) if maker != place]:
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

    def _refuse_appending_to_outputs(self) -> None:
        """A reader would wait for only one of the file's writers."""
        for path in sorted(self._streams.keys() & self._outputs.keys()):
            for place, key in self._streams[path]:
                try:
                    self._add_writer(path, place, f"{key}: an input or output has one writer")
                except InputError as error:
                    raise self._workflow.about(self._workflow.tasks[place], error) from None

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
