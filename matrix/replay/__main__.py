"""One rank of `matrix replay`. It prints its totals as a line of JSON."""

import asyncio
import os
import resource
import sys
from pathlib import Path

from msgspec import json

from matrix.model.errors import InputError
from matrix.replay.plan import VARIABLE, ReplayPlan
from matrix.replay.pmi_client import PmiClient
from matrix.replay.rank import Rank


async def main() -> None:
    number = int(os.environ["MATRIX_RANK"])
    try:
        host = Path(os.environ["MATRIX_HOSTFILE"]).read_text().split()[number]
        pmi = PmiClient(int(os.environ["PMI_FD"]))
        plan = json.decode(os.environ[VARIABLE], type=ReplayPlan)
        totals = await Rank(plan, pmi, number, os.environ["MATRIX_NODE"]).run(host)
        pmi.finalize()
    except (InputError, OSError) as error:
        print(f"rank {number}: {error}", file=sys.stderr, flush=True)
        # A thread may be computing or at a barrier, and an orderly exit would wait for it.
        os._exit(1)
    # In one write, because the ranks of a node share a pipe.
    os.write(sys.stdout.fileno(), json.encode(totals) + b"\n")


# All-to-all takes two sockets for each other rank.
_, most = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
# Or computing would delay each block of traffic and I/O for 5 ms.
sys.setswitchinterval(0.0002)
asyncio.run(main())
