"""Datasets whose samples are rows, gathered a whole batch at a time.

A `__getitem__` that people wrote is traced: its code runs once on stand-ins, which note what is done to them.

- The traced code reaches nothing but stand-ins and constants, so it can change nothing and draw nothing.
- All that it read is looked at again before each batch. Whatever we don't know is `Declined`.
- Each value's type, dtype and shape come from a model: what the libraries themselves make of one real sample.
- A batch whose samples wouldn't all fare as that one did is `Irregular`, and is made the ordinary way.
- Narrowing to float16 and casts of uint64 are declined, because the libraries round them in different ways.
- Batches of one sample are gathered only from pandas and Hugging Face tables, since arrays would gain nothing.
- A library's warning for each sample comes only for an epoch's first two, which are also made the ordinary way.
"""

from .shortcut import gathering
from .trace import Declined
