"""Looking inside the user's objects: a dataset's with `Explorer`, and a sample's or batch's with `tree`.

- `Explorer` runs none of their code, and stops at a fixed number of objects, never after a time.
- `tree` changes no container. It makes copies.
"""

from . import tree
from .explorer import Explorer, Kind, Place, entries, find, is_programs, is_scalar, is_special
from .members import MOST_ATTRIBUTES, attributes, variables_of
from .tree import SCALARS
