"""A worker's stack as the user should see it: their own frames, without ours or those of the process that forked it."""

import re
from pathlib import Path

_PACKAGE = f"{Path(__file__).parents[1]}/"
# faulthandler escapes what isn't ASCII, and Cython names its files from the root of the sources.
_OURS = _PACKAGE, _PACKAGE.encode("ascii", "backslashreplace").decode(), "csrc/loaderpool/", "loaderpool/"
_FRAME = re.compile(r'  File "(.*)", line .*\n(?:    .*\n)*')
_STACK = re.compile(rf"^(\S.*\(most recent call (first|last)\):\n)((?:{_FRAME.pattern})+)", re.MULTILINE)


def users_part(report: str) -> str:
    """Of what faulthandler or `traceback` wrote. A thread that runs none of the user's code is left out."""
    return re.sub(r"\n{3,}", "\n\n", _STACK.sub(_trim, report + "\n")).strip()


def _trim(stack: re.Match[str]) -> str:
    outward = 1 if stack[2] == "first" else -1
    frames = list(_FRAME.finditer(stack[3]))[::outward]
    ours = [depth for depth, frame in enumerate(frames) if frame[1].startswith(_OURS)]
    entries = [depth for depth in ours if frames[depth][1].endswith("/_worker/main.py")]
    if entries and frames[entries[0]][0].endswith(" in _report_stacks\n"):
        return ""
    end = entries[0] if entries else ours[-1] if ours else len(frames)
    kept = [frame[0] for depth, frame in enumerate(frames[:end]) if depth not in ours]
    return stack[1] + "".join(kept[::outward]) if kept else ""
