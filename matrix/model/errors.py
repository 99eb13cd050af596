"""Errors whose message is written for the user."""


class InputError(Exception):
    """The caller's mistake. Nothing was submitted or changed."""


class ClusterError(Exception):
    """The cluster cannot be reached or started."""


class OutOfTime(ClusterError):
    """The allocation is ending, and tasks remain."""
