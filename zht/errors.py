"""Why a request did not succeed."""


class Unreachable(Exception):
    """No answer came before the deadline. A write may or may not have taken effect."""


class Refused(Exception):
    """The request was malformed or past a limit, and changed nothing."""
