"""Samples to bytes to arrays: collation, the codec, and the shared memory that batches travel in.

- Default collation drops no key, and changes no value except by rounding a double to a single.
- It copies each sample before the dataset can reuse its buffer. For a `collate_fn`, `reuse.py` looks for such reuse.
- A slab is the worker's until its answer is sent, and then the loop's until the last view of it dies.
"""

from . import by_value
from .arrays import Arrays, is_table_of_columns
from .blame import blame
from .codec import decode, encode
from .collate import default_collate, unchanged
from .collator import Builder, Collator, Gatherer, Reserve
from .exceptions import PackedError
from .plain_data import dump_plain
from .reuse import CarefulGatherer, Reuse
from .shared_list import SharedList, classes_of_items, reduce_to_buffer
from .slab_allocator import SlabAllocator
from .slab_cache import SlabCache, WorkerSlabs, descriptor_allowance, forget_slabs
