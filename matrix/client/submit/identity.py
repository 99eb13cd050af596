"""What makes a task the same as one of another job, whatever their positions and resources."""

import os
import re
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import msgpack

from matrix.client.hashes import blake2b
from matrix.model.job import JobSpec
from matrix.model.script import ARRAY_SHAPE, BatchScript

# Most commands name no variable, so `re` compiles these only when it is first given them.
_VARIABLE = rb"\$\{?[#!]?([A-Za-z_]\w*)"
_FROM_ARITHMETIC = rb"\(\((.*)"
"""The rest of the line. To look here for the last `))` too would start again at every `((`."""
_NAME = rb"[A-Za-z_]\w*"
_FUNCTION = rb"BASH_FUNC_(.+)(?:%%|\(\))"
_OF_ALLOCATION = (
    rb"(?:SLURMD?|SBATCH|SRUN|PBS|SSH|XDG|PMIX?|OMPI|BASH)_.*|.*_VISIBLE_DEVICES"
    rb"|MATRIX_(?:DIR|NODE|JOB|TASK|ATTEMPT|CPUS|MARK)|(?:LD_LIBRARY_|MODULE|MAN)?PATH"
    rb"|TMPDIR|HOSTNAME|PWD|OLDPWD|SHLVL|DISPLAY|NCPUS|OMP_NUM_THREADS|_"
)
"""These differ from one allocation or login to the next, or come from the node."""
_JOB_IDS = (b"SLURM_JOB_ID", b"SLURM_ARRAY_JOB_ID", b"PBS_JOBID")
_OF_SITE = frozenset((b"module", b"ml", b"conda", b"spack", b"which"))

SCRIPT = b"#!"
"""The name of a batch script among its tasks' variables."""
Variables = list[tuple[bytes, bytes | None]]


class TaskKey(NamedTuple):
    identity: bytes
    """A hash. It begins with the task's mark."""
    variables: Variables
    """Those of the submitter's that the command names. They are part of the identity."""
    without_variables: bytes
    """What the identity would be without them."""


class SubmitterVariables:
    """The submitter's variables and exported functions, as far as a command depends on them."""

    def __init__(self, spec: JobSpec) -> None:
        self._variables, self._own = spec.environment, spec.env
        exported = (name for name in spec.environment if name.startswith(b"BASH_FUNC_"))
        found = filter(None, (re.fullmatch(_FUNCTION, name) for name in exported))
        self._functions = {one[1]: one[0] for one in found if one[1] not in _OF_SITE}
        names = b"|".join(map(re.escape, self._functions))
        self._call = re.compile(rb"(?<![\w./-])(?:%b)(?![\w./-])" % names) if names else None
        self._of_script = [(SCRIPT, self._digest(spec.script))] if spec.script else []

    def named_in(self, text: bytes) -> Variables:
        """A batch script counts as one variable, so that an edited one is another version."""
        return [*self._of_script] if self._of_script else self._find(text)

    def _digest(self, script: BatchScript) -> bytes:
        """Directives are options, and no part of a task, but the script may divide by the array."""
        from matrix.formats.directives import without_directives

        text = without_directives(script.text)
        shape = [script.variables.get(name) for name in ARRAY_SHAPE if name in text]
        described = msgpack.encode((text, shape, self._find(text)))
        return blake2b(described, digest_size=16).digest()

    def _find(self, text: bytes) -> Variables:
        if not (self._call or b"$" in text or b"((" in text):
            return []
        found: dict[bytes, bytes | None] = {}
        texts = [text]
        while texts:
            text = texts.pop()
            found |= {name: self._value(name) for name in self._names(text)}
            for name in self._call.findall(text) if self._call else ():
                if name + b"()" not in found:
                    texts.append(body := self._variables[self._functions[name]])
                    found[name + b"()"] = body
        return sorted(found.items())

    def _names(self, text: bytes) -> Iterator[bytes]:
        names = re.findall(_VARIABLE, text)
        for rest in re.findall(_FROM_ARITHMETIC, text):
            names += re.findall(_NAME, rest.rpartition(b"))")[0])
        return (
            one for one in names if one not in self._own and not re.fullmatch(_OF_ALLOCATION, one)
        )

    def _value(self, name: bytes) -> bytes | None:
        """In a path, as of a scratch directory, TMPDIR and the job's id are left out."""
        value = self._variables.get(name)
        if value and b"/" in value:
            scratch = self._variables.get(b"TMPDIR", b"/tmp").rstrip(b"/")
            value = re.sub(rb"\A%b(?![^/])" % re.escape(scratch), b"\0", value)
            for job in filter(None, map(self._variables.get, _JOB_IDS)):
                if len(job) > 2:
                    value = re.sub(rb"(?<![0-9])%b(?![0-9])" % re.escape(job), b"\0", value)
        return value


class Identifier:
    """For the tasks of one spec."""

    def __init__(self, spec: JobSpec, directory: bytes | None = None) -> None:
        """`directory` is where the spec's own is now, if the project has moved."""
        self._spec = spec
        self._directory = directory or spec.directory
        self._environment = SubmitterVariables(spec)
        self._env = sorted(spec.env.items())

    def key(
        self, index: int, values: list[bytes], ignored: frozenset[int] | None, name: str | None
    ) -> TaskKey:
        """The task's values count, other than the `ignored` columns. With None, no value does."""
        line, essence = self._essence(index, values)
        mark = zlib.crc32(essence).to_bytes(4)
        if ignored is not None:
            counted = (
                [one for n, one in enumerate(values, 1) if n not in ignored] if ignored else values
            )
            # A workflow's task is like a line of --file, which is its own value.
            essence += msgpack.encode([line] if name else counted)
        base = mark + blake2b(essence, digest_size=16).digest()
        if not (variables := self._environment.named_in(line)):
            return TaskKey(base, variables, base)
        whole = blake2b(essence + msgpack.encode(variables), digest_size=16)
        return TaskKey(mark + whole.digest(), variables, base)

    def mark(self, index: int, values: list[bytes]) -> int:
        """A short hash, of only what counts whatever job the task is compared with."""
        return zlib.crc32(self._essence(index, values)[1])

    def _essence(self, index: int, values: list[bytes]) -> tuple[bytes, bytes]:
        spec, directory = self._spec, self._directory
        if spec.cwd is not None:
            directory = os.path.normpath(os.path.join(directory, spec.cwd.fill(index, values)))
        env = [(name, pattern.fill(index, values)) for name, pattern in self._env]
        line = spec.command.line(index, values)
        return line, msgpack.encode((directory, line, env))


def mark_of(identity: bytes) -> int:
    return int.from_bytes(identity[:4])


def identities_with(mark: int) -> tuple[bytes, bytes]:
    """The first and the last identity that have this mark."""
    return mark.to_bytes(4), mark.to_bytes(4) + b"\xff" * 16
