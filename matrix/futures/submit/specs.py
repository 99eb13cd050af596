"""The specs of an executor's job: one for each way in which its tasks are run."""

import glob
import itertools
import os
import threading
from contextlib import suppress

from msgspec import msgpack
from msgspec.structs import replace

from matrix.client.access import refuse_other_release
from matrix.client.session import Session
from matrix.client.submit.fit import Supply
from matrix.client.submit.size_classes import SizeClasses
from matrix.model.command import Command
from matrix.model.errors import InputError
from matrix.model.job import JobSpec, Limits
from matrix.model.pattern import Pattern, Placeholder
from matrix.model.requests import AddSpec, PutSpecs
from matrix.model.resources import Demand

FIRST_VALUE = Pattern((Placeholder(1),))


def shell_spec(spec: JobSpec, base: JobSpec) -> tuple[JobSpec, list[bytes]]:
    """A spec that other commands can share, and this one's values after its script.

    Those are its variables, its directory and its files.
    """
    values: list[bytes] = []
    streams = [to for to in (spec.stdout, spec.stderr) if isinstance(to, Pattern)]
    # A task's index is not known yet, so a name that has one stays in the spec.
    may_move = spec.directory != base.directory and not any(to.placeholders() for to in streams)
    folder = spec.directory if may_move else b""

    def column(pattern: Pattern, within: bytes = b"") -> Pattern:
        if pattern.placeholders():
            return pattern
        values.append(os.path.join(within, pattern.fill(0, ())))
        return Pattern((Placeholder(len(values) + 1),))

    shared = replace(
        spec,
        command=Command(script=FIRST_VALUE),
        python=None,
        directory=base.directory if may_move else spec.directory,
        cwd=column(Pattern((folder,))) if may_move else None,
        env={name: column(value) for name, value in sorted(spec.env.items())},
        stdout=column(spec.stdout, folder) if isinstance(spec.stdout, Pattern) else spec.stdout,
        stderr=column(spec.stderr, folder) if isinstance(spec.stderr, Pattern) else spec.stderr,
        inputs=tuple(column(one, glob.escape(folder)) for one in spec.inputs),
        outputs=tuple(column(one, glob.escape(folder)) for one in spec.outputs),
    )
    return shared, values


class Specs:
    def __init__(self, session: Session, job: int, base: JobSpec, *, is_first: bool) -> None:
        """`is_first`: the job is committed with `base`, whose id is then 0."""
        self._session = session
        self._job = job
        self._supply = Supply(session)
        self.base = replace(base, demand=session.settings.for_process(base.demand))
        self._ids = {msgpack.encode(self.base): 0} if is_first else {}
        self.stored = {0: self.base} if is_first else {}
        """By id."""
        self.streamed: set[int] = set()
        """The ids of the specs whose tasks' output is printed while they run."""
        self._own_ids = itertools.count(1)
        self._classes = SizeClasses()
        self._adding = threading.Lock()

    def for_command(self, spec: JobSpec) -> tuple[int, JobSpec, Limits | None]:
        """The id and spec of the command's class of sizes, and its limits if it needs them."""
        if spec.inputs or spec.outputs:
            refuse_other_release(self._session, "it knows no inputs and outputs")
        own = Limits(spec.demand.memory_bytes or None, spec.timeout_s)
        if (upper := self._classes.of(own)) != own and self._session.has_our_format:
            with suppress(InputError):  # No node may be large enough for the rest of its class.
                return self.id_of(larger := upper.applied_to(spec)), larger, own
        return self.id_of(spec), spec, None

    def id_of(self, spec: JobSpec) -> int:
        """Returns once the cluster has the spec, as it must before a chunk names its id."""
        spec = replace(spec, demand=self._session.settings.for_process(spec.demand))
        key = msgpack.encode(spec)
        if spec.python and (spec.demand.ranks or spec.emptied != ("keep", "keep")):
            refuse_other_release(self._session, "a function can have neither ranks nor files")
        with self._adding:
            if key not in self._ids:
                self._supply.refuse_misfit(spec)
                spec_id = self._ids[key] = self._add(spec)
                self.stored[spec_id] = spec
                if spec.is_streamed:
                    self.streamed.add(spec_id)
            return self._ids[key]

    def _add(self, spec: JobSpec) -> int:
        """The job's home gives out ids, as tasks add specs too. One of format 1 does not."""
        home = self._session.home_of(self._job)
        if self._session.has_our_format:
            return self._session.call(home, AddSpec(self._job, spec))
        spec_id = next(self._own_ids)
        self._session.call(home, PutSpecs(self._job, {spec_id: spec}))
        return spec_id

    def refuse_misfit(self, demand: Demand) -> None:
        demand = self._session.settings.for_process(demand)
        self._supply.refuse_misfit(replace(self.base, demand=demand))

    def slots(self, demand: Demand) -> int:
        """How many tasks with this demand can run at once."""
        demand = self._session.settings.for_process(demand)
        room = sum(each // demand.need(1, each) for each in self._supply.capacities())
        return max(1, min(room, self.base.max_running or room))
