"""What the pieces of an attempt say to each other. One end is always piece 0."""

from msgspec import Struct, msgpack

from matrix.launcher.mpi.call_protocol import RankAnswer
from matrix.launcher.slurm.placement import StepPiece


class Opened(Struct, frozen=True, array_like=True, tag="opened"):
    """Piece 0 has emptied the output files, so the others may write to them."""


class Puts(Struct, frozen=True, array_like=True, tag="puts"):
    """PMI keys and their values. They precede the Barrier that publishes them."""

    pairs: dict[bytes, bytes]


class Barrier(Struct, frozen=True, array_like=True, tag="barrier"):
    """To piece 0: all the sender's ranks have entered. From piece 0: every rank has entered."""


class Gone(Struct, frozen=True, array_like=True, tag="gone"):
    """A rank has exited, so no further barrier can complete."""

    rank: int


class Execute(Struct, frozen=True, array_like=True, tag="execute"):
    """A remote shell's command, with the directory and the variables of its caller."""

    call: int
    script: bytes
    directory: bytes
    variables: dict[bytes, bytes]


class Executed(Struct, frozen=True, array_like=True, tag="executed"):
    call: int
    exit_code: int
    remark: bytes = b""


class Succeeded(Struct, frozen=True, array_like=True, tag="succeeded"):
    """The command that was launched once is done with the other pieces."""


class HasSlot(Struct, frozen=True, array_like=True, tag="seated"):
    """To piece 0, in a Slurm job: the sender is ready for the ranks of a step."""

    piece: StepPiece


class Vanished(Struct, frozen=True, array_like=True, tag="vanished"):
    """To piece 0: a rank of a function has ended without an answer."""

    rank: int


class Gathered(Struct, frozen=True, array_like=True, tag="gathered"):
    """Rank 0 of a function has read the other ranks' results, so their files may go."""


OfCall = RankAnswer | Vanished | Gathered
PieceMessage = HasSlot | Opened | Puts | Barrier | Gone | Execute | Executed | Succeeded | OfCall

encode = msgpack.Encoder().encode
decode = msgpack.Decoder(PieceMessage).decode
