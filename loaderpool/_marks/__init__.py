"""Where a sampler or stream is (`Mark`), and how it is brought back there (`Cursor`).

- Marks are part of the saved format, so their fields change only with a new version and a migration.
- A saved mark is plain data, and loading one runs no code. A digest is the same in any process.
"""

from . import digest, plain, stateful
from .cursor import Cursor
from .marks import Anchor, Check, Draws, Mark, Snapshot, Start
