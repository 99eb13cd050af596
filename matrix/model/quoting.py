"""Writing bytes so that bash reads them back unchanged, on one line; or so that a glob does."""

import re

_PLAIN = re.compile(rb"[\w@%+=:,./-]+")
_SPECIAL_IN_SINGLE = re.compile(rb"'|[\x01-\x1f\x7f]+")
_SPECIAL_IN_DOUBLE = re.compile(rb'(["$\\`])|[\x01-\x1f\x7f]+')
WILDCARD = re.compile(rb"[*?[]")
_ESCAPES = {ord("\n"): rb"\n", ord("\t"): rb"\t", ord("\r"): rb"\r"}


def quote(value: bytes) -> bytes:
    """Returns the value as one argument, in quotes only if it needs them."""
    return value if _PLAIN.fullmatch(value) else quote_always(value)


def quote_always(value: bytes) -> bytes:
    """Returns one word that cannot pass for a keyword, an assignment, a descriptor or a glob."""
    return b"'%b'" % inside_single_quotes(value)


def inside_single_quotes(value: bytes) -> bytes:
    return _SPECIAL_IN_SINGLE.sub(_leave_single_quotes, value)


def inside_double_quotes(value: bytes) -> bytes:
    return _SPECIAL_IN_DOUBLE.sub(_leave_double_quotes, value)


def inside_glob(value: bytes) -> bytes:
    return WILDCARD.sub(rb"[\g<0>]", value) if WILDCARD.search(value) else value


def _leave_single_quotes(special: re.Match[bytes]) -> bytes:
    # Not \', which bash 5.2 misreads in an array assignment inside "$(...)".
    return b"'%b'" % (b'"\'"' if special[0] == b"'" else _spell(special[0]))


def _leave_double_quotes(special: re.Match[bytes]) -> bytes:
    return b"\\" + special[0] if special[1] else b'"%b"' % _spell(special[0])


def _spell(controls: bytes) -> bytes:
    return b"$'%b'" % b"".join(_ESCAPES.get(byte, rb"\x%02x" % byte) for byte in controls)
