"""The threads that ran beside a fork. The child has none of them, but it has their locks and their queues."""

import os
import threading
from pathlib import Path

from loaderpool._compat import cpython
from loaderpool._errors import ignoring


class OtherThreads:
    """Made just after the fork, when the libraries that stop their threads for it have done so."""

    def __init__(self) -> None:
        listed, own = threading.enumerate(), threading.current_thread()
        self._names = [each.name for each in listed if each is not own and not each.name.startswith("loaderpool-")]
        self._native: set[int] = set()
        with ignoring(OSError):
            self._native = {*map(int, os.listdir("/proc/self/task"))} - {each.native_id for each in listed}

    def names(self) -> tuple[str, ...]:
        """Python's first. A library's pool of native threads lasts, so their names can be read when they are needed."""
        names = list(self._names)
        for thread in sorted(self._native - cpython.unlisted_threads):
            with ignoring(OSError):
                name = Path(f"/proc/self/task/{thread}/comm").read_text(errors="replace").strip()
                names.append(f"native {name}")
        return tuple(dict.fromkeys(names))
