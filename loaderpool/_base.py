"""What `Loader` and `DataLoader` share: everything that they do once their options are set."""

import copy
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from loaderpool._compat import Framework, frameworks
from loaderpool._errors import show
from loaderpool._options import Options, whole_number
from loaderpool._order import (
    Checkpoint,
    Inputs,
    KeyedRandomness,
    KeyedSampler,
    Randomness,
    SamplerChain,
    Source,
    from_dict,
    make_source,
)
from loaderpool._pipeline import BatchInfo, BetweenIterators, Plan, Stage, Stats
from loaderpool._pools import Cluster, InlinePool, Pool, ProcessPool, check_cluster
from loaderpool._replay import replay

if TYPE_CHECKING:
    from typing_extensions import Self


def _torch_framework() -> Framework:
    from loaderpool.torch._framework import TorchFramework

    return TorchFramework()


frameworks.provide(_torch_framework)


class _LastBatch:
    """The newest batch's `epoch`, `number` (from 0) and `indices` (None for a stream), or None before the first."""

    # Not a property, which would refuse a subclass's own attribute of this name.
    def __get__(self, loader: "LoaderBase | None", kind: type | None = None) -> BatchInfo | None:
        return self if loader is None else loader._lp_kept.history.last_batch()  # type: ignore[return-value]


class LoaderBase:
    """Each option is an attribute. Users may assign them, so every `iter()` reads and checks them again.

    Private names start with `_lp_`, so that they clash with none of a subclass's.
    """

    dataset: Any
    sampler: Any
    batch_sampler: Any
    seed: int | None
    _lp_indexed: bool
    _lp_kept: BetweenIterators
    _iterator: Any  # a persistent loader's; Lightning ends the workers by setting it to None
    _lp_own_sampler: KeyedSampler | None = None
    _lp_drawn_seed: int | None = None
    _lp_shard: tuple[int, int] | None = None
    _lp_cluster: Cluster | None = None
    # Each lets a training framework save and resume our loaders, if the program has imported it.
    _lp_joiners: ClassVar[list[Callable[[], None]]] = []
    last_batch = _LastBatch()

    if TYPE_CHECKING:

        def __getattr__(self, option: str) -> Any: ...

        @property
        def _index_sampler(self) -> Any:
            """What gives each task its indices: the batch sampler, or without batching the sampler."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "num_workers" and isinstance(value, str):
            value = Options.check(name, value)
        super().__setattr__(name, value)

    def _lp_join_frameworks(self) -> None:
        """As it is built, and again where a framework that was imported later first touches it."""
        for join in self._lp_joiners:
            join()

    def _lp_plan(self) -> Plan:
        raise NotImplementedError

    def _lp_make_plan(
        self,
        options: Options,
        make_stages: Callable[[], list[Stage]],
        grouper: Any,
        needs_framework: bool = False,
        without_seed: Randomness | None = None,
        **inputs: Any,
    ) -> Plan:
        """`grouper` is the batch sampler, if it does nothing but group its sampler's indices."""
        randomness = without_seed or KeyedRandomness(options.seed or 0)
        if self._lp_own_sampler is not None and randomness.seed is not None:
            self._lp_own_sampler.seed = randomness.seed
        batched = self.batch_sampler is not None or options.batch_size is not None
        sampler, inputs["shuffle"] = self._index_sampler, inputs.get("shuffle", "sampler")
        if not self._lp_indexed:
            sampler, grouper, inputs["shuffle"] = None, None, "sequential"
        if grouper is not None:
            sampler = grouper.sampler
            if (grouper.batch_size, grouper.drop_last) != (options.batch_size, options.drop_last):
                options = replace(options, batch_size=grouper.batch_size, drop_last=grouper.drop_last)
        if isinstance(sampler, KeyedSampler):
            inputs["shuffle"] = "shuffled" if sampler.shuffle else "sequential"
        source = make_source(Inputs(self.dataset, options, batched, sampler, grouper, **inputs))
        make_pool = self._lp_pool_maker(options)
        return Plan(source, randomness, make_pool, make_stages if options.pin_memory else list, needs_framework)

    def _lp_pool_maker(self, options: Options) -> Callable[[], Pool]:
        if cluster := check_cluster(self._lp_cluster, options.num_workers):
            return cluster._make_pool
        return partial(ProcessPool, self._lp_kept.slabs) if options.num_workers else InlinePool

    def _lp_samplers(self) -> SamplerChain:
        return SamplerChain(self._index_sampler if self._lp_indexed else None)

    def set_epoch(self, epoch: int) -> None:
        """Says which epoch comes next, and passes that on to a sampler or dataset that has `set_epoch`.

        Without this call, each `iter()` is the next epoch. After `load_state_dict`, setting the `epoch` that the state
        is in keeps its position.
        """
        kept, epoch = self._lp_kept, whole_number("epoch", epoch)
        with kept.telling_workers_too() if hasattr(self.dataset, "set_epoch") else nullcontext():
            kept.tracker.counter.set_epoch(self._lp_samplers(), self.dataset, epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last delivered batch, as a small dict of JSON types, for `load_state_dict`.

        It is cheap enough to take at every step. With a seed, a resume repeats the order and the augmentation; without
        one, only the order.
        """
        return self._lp_kept.tracker.state(self._lp_samplers(), self.dataset, self._lp_describe)

    def _lp_checkpoint(self, fresh: bool) -> Checkpoint:
        """The state before it is text, which is cheap enough for a framework to take for every batch."""
        return self._lp_kept.tracker.checkpoint(self._lp_samplers(), self.dataset, self._lp_describe, fresh)

    def _lp_describe(self) -> tuple[Source, Randomness]:
        plan = self._lp_plan()
        return plan.source, plan.randomness

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iterator go on from `state`, which `state_dict` gave. `{}` changes nothing.

        Raises:
            ValueError: The state doesn't fit this loader, as with another seed. The loader stays as it was.
        """
        if isinstance(state, Mapping) and not state:  # torchdata's word for "nothing saved"
            return
        saved, plan = from_dict(state), self._lp_plan()
        any_seed = self._lp_drawn_seed is not None and self.seed == self._lp_drawn_seed
        self._lp_kept.tracker.load(saved, plan.source, plan.randomness.after(saved) if any_seed else plan.randomness)
        if any_seed and saved.identity.seed is not None:
            self.seed = self._lp_drawn_seed = saved.identity.seed
            if self._lp_own_sampler is not None:
                self._lp_own_sampler.seed = self.seed

    def replay(self, epoch: int, number: int) -> Any:
        """Makes a batch again, with the random numbers that it had, and changes nothing.

        It does so in this process, unless there is a `worker_init_fn` or the dataset asks which worker it is in.

        Args:
            epoch: The batch's epoch, as in `last_batch`.
            number: Its number in that epoch, from 0.

        Raises:
            ValueError: The batch can't be made exactly. That takes a seed and a map-style dataset.
        """
        return replay(
            self._lp_plan(), self._lp_kept.history, whole_number("epoch", epoch), whole_number("number", number)
        )

    def stats(self) -> Stats:
        """Where the newest iterator's time went, and what it skipped. Print it for a table and a line of advice."""
        return self._lp_kept.stats()

    def close(self) -> None:
        """Ends all workers and frees unused memory. Batches stay valid, and a later `iter()` starts anew."""
        self._lp_kept.close()
        self._iterator = None

    def __repr__(self) -> str:
        if "_lp_kept" not in vars(self):  # it is still being built
            return object.__repr__(self)
        values = {name: getattr(self, name, None) for name in Options.names() if name != "prefetch_factor"}
        shown = {"batch_size": self.batch_size} | {
            name: value
            for name, value in values.items()
            if isinstance(value, int | float) and value != getattr(Options, name)
        }
        shown |= {name: value for name in ("shard", "cluster") if (value := getattr(self, f"_lp_{name}"))}
        settings = "".join(f", {name}={show(value)}" for name, value in shown.items())
        return f"{type(self).__name__}(<{type(self.dataset).__name__}>{settings})"

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterator": None, "_lp_kept": copy.copy(self._lp_kept)}

    def _lp_read_options(self, **instead: Any) -> Options:
        return Options.of({name: instead[name] if name in instead else getattr(self, name) for name in Options.names()})
