"""Which samples come next: sources, epochs, the position within one, and its checkpoint."""

from .checkpoint import Checkpoint, Position
from .epochs import Upcoming
from .feed import Feed
from .formats import from_dict
from .host import Host
from .old_formats import one_batch_back
from .randomness import KeyedRandomness, Randomness
from .rng_log import FIRST, ITER, RngLog
from .sampler_chain import SamplerChain
from .shard import divides, resolve_shard
from .shuffle import Batches, KeyedSampler
from .source import EpochOrder, Inputs, LogMaker, Source
from .sources import check_dataset, make_source
from .tracker import OpenEpoch, Tracker
