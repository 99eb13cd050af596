"""What workers are told of the program that submits to them."""

import os
import sys
from collections.abc import Callable

from msgspec import msgpack
from msgspec.structs import replace

from matrix.futures.logs import client_settings
from matrix.futures.submit.serialize import Packer
from matrix.futures.sweeper import Handle
from matrix.futures.wire import WorkerSetup
from matrix.model.job import JobSpec

Initializer = tuple[Callable[..., object], tuple[object, ...]]


class Script:
    def __init__(
        self, packer: Packer, blank: JobSpec, initializer: Initializer | None, folder: str | None
    ) -> None:
        """`blank` has what the executor's arguments say. `folder` is as in `WorkerSetup`."""
        assert blank.python is not None
        self._handles: list[Handle] = []
        value = initializer and packer.value(initializer, self._handles)
        path = [os.fsencode(os.path.abspath(entry)) for entry in sys.path]
        setup = WorkerSetup(path, value, folder, client_settings() if folder else None)
        self._spec = replace(
            blank,
            directory=os.getcwdb(),
            environment=dict(os.environb),
            python=replace(blank.python, setup=msgpack.encode(setup)),
        )

    def spec(self) -> JobSpec:
        """The same object, until tasks must have other workers. It is called for every task."""
        return self._spec

    def restart(self) -> None:
        """Later tasks get new workers, which import afresh."""
