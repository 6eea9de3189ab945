"""`Pack` and `Mix`: map-style datasets over the user's own, whose samples follow from an index by arithmetic.

- Neither keeps a position, so workers, ranks, skips, resume and `replay` need nothing of them.
- Neither reads a file, or copies its datasets.
- Which tokens a row has, and which sample a draw is, are promises like a seed's.
"""

from .arrow import dtype_of, is_hub_table, settings_of
from .mix import Mix, as_mix, tell_dataset
from .pack import Pack
