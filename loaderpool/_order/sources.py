"""Choosing the source for a loader's inputs."""

from typing import Any

from loaderpool._options import Options

from .feed import Feed, FeedSource
from .keyed import KeyedSource
from .sampler import SamplerSource
from .source import Inputs, Source
from .stream import StreamSource

_SOURCES = (FeedSource, StreamSource, KeyedSource, SamplerSource)


def check_dataset(dataset: Any, indexed: bool, options: Options) -> None:
    if not indexed and not isinstance(dataset, Feed):
        for name in options.in_use(indexed=True):
            raise ValueError(
                f"{name} needs a map-style dataset or a Feed: a stream can be read only once, and in order"
            )


def make_source(inputs: Inputs) -> Source:
    check_dataset(inputs.dataset, inputs.sampler is not None, inputs.options)
    source = next(source(inputs) for source in _SOURCES if source.accepts(inputs))
    if inputs.options.overlap_epochs and not (source.computes_ahead and inputs.options.seed is not None):
        raise ValueError(
            "overlap_epochs needs an order that can be computed ahead: a map-style dataset and a seed, without a "
            "sampler or batch_sampler"
        )
    return source
