"""Which samples come next: sources, epochs, the position within one, and its checkpoint."""

from .checkpoint import Checkpoint
from .epochs import Upcoming
from .feed import Feed
from .formats import from_dict
from .randomness import KeyedRandomness, Randomness
from .rng_log import FIRST, ITER, NOW, RngLog
from .sampler_chain import SamplerChain
from .shard import resolve_shard
from .shuffle import Batches, KeyedSampler
from .source import EpochOrder, Inputs, Source
from .sources import check_dataset, make_source
from .tracker import OpenEpoch, Tracker
