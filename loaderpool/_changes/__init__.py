"""Noticing that the user's objects have changed: `ChangeWatch` within one process, and `fingerprint` between two.

- Values are compared, never code, and a value that was written again unchanged is no change.
- The cost is bounded. Past the budget, a long container is known by its length and some of its items.
"""

from .change_watch import ChangeWatch, forget_watches, note_writes
from .fingerprint import Fingerprint, fingerprint, is_plain
from .watched import ABSENT, UNKNOWN, Change
