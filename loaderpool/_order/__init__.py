"""Which samples come next: sources, epochs, the position within one, and its checkpoint.

- `Tracker` knows where the loader is, and its `EpochCounter` which epoch is next. Nothing else keeps either.
- A position counts the batches that the loop has had, never those that were read ahead.
- Samplers are read only on the loop's thread. Nothing here knows where the workers are.
- Loading a state with other settings raises before anything has changed.
- A resume that can't be exact repeats samples or raises. It loses none but the last, logged, that are fewer than ranks.
"""

from .checkpoint import Checkpoint, Position
from .epochs import Upcoming
from .feed import Feed
from .formats import from_dict
from .old_formats import one_batch_back
from .policy import ResumePolicy
from .randomness import KeyedRandomness, Randomness
from .rng_log import FIRST, ITER, RngLog
from .sampler_chain import SamplerChain
from .shard import check_divisible, divides, resolve_shard
from .shuffle import Batches, KeyedSampler
from .source import EpochOrder, Inputs, LogMaker, Source, length
from .sources import check_dataset, make_source
from .tracker import OpenEpoch, Tracker
