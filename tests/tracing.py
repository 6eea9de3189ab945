"""Acting between two of the package's lines, as a signal handler may."""

import collections
import contextlib
import os
import sys
from pathlib import Path

import loaderpool

PACKAGE = str(Path(loaderpool.__file__).parent)


@contextlib.contextmanager
def acting_at(moment, action):
    """Gives how often each line ran. `moment` is a line and the time that it is reached, or None."""
    lines, trainer, usual = collections.Counter(), os.getpid(), sys.gettrace()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE) or os.getpid() != trainer:
            return None
        if event == "line":
            lines[line := (frame.f_code.co_filename, frame.f_lineno)] += 1
            if (line, lines[line]) == moment:
                action()
        return trace

    sys.settrace(trace)
    try:
        yield lines
    finally:
        sys.settrace(usual)


def moments_of(lines):
    """The middle and the last time that each line is reached."""
    return [(line, time) for line, times in lines.items() for time in {(times + 1) // 2, times}]
