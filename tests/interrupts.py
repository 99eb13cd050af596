"""Ctrl-C at every moment of a call, one moment after another."""

import itertools
import sys


def interrupted_everywhere(call):
    """Yields after each run of `call` that was interrupted, and ends with one that was not.

    Python looks for a signal as a function begins, and after a call of C code.
    """
    for moment in itertools.count():
        events = itertools.count()

        def profile(frame, event, _, moment=moment, events=events):
            is_ours = frame.f_code.co_filename != __file__
            if is_ours and event in ("call", "c_return") and next(events) == moment:
                raise KeyboardInterrupt

        try:
            sys.setprofile(profile)
            call()
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        if next(events) <= moment:
            return
        yield
