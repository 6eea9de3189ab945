"""The engine under a torch DataLoader, whether that is ours or, after `install()`, anyone's."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler

from loaderpool._compat import WeakBag, is_unpatched, load_framework
from loaderpool._engine import Engine
from loaderpool._options import Options
from loaderpool._order import Batches
from loaderpool._pipeline import Plan
from loaderpool._pools import makes_processes

from ._device import make_transfer, needs_pinning
from ._pinning import pinning_for, pinning_stages
from ._repeated_order import OrderWatch
from ._samplers import shuffles
from ._stock import ResumedTorchRng, StockRandomness

MORE_OPTIONS = "shard", "device", "cluster"  # ours, beside those of Options
_SHUFFLED_MIX = (
    "This loader's sampler shuffles a Mix, which loses the order of its phases and laps within each epoch. Leave out "
    "the shuffle, or use loaderpool.torch.DataLoader with a batch_size."
)
_SHUFFLES = {RandomSampler: "shuffled", SequentialSampler: "sequential"}


@dataclass(eq=False, repr=False)
class TorchEngine(Engine):
    keyed: bool = False  # it was given a seed. A subclass may have a `seed` of its own
    device: torch.device | None = None
    skip_batches: int = 0  # these two are as in Inputs
    reads_for_all: bool = False
    resumed_rng: ResumedTorchRng = field(init=False, default_factory=ResumedTorchRng)
    order_watch: OrderWatch = field(init=False, default_factory=OrderWatch)
    torch_iterators: WeakBag[Any] = field(init=False, default_factory=WeakBag)  # for what is left to torch

    def _read(self, loader: Any, option: str) -> Any:
        return getattr(loader, option) if self.keyed or option != "seed" else None

    def our_options(self, loader: Any) -> dict[str, Any]:
        """Those that torch's loader lacks, as arguments."""
        options = self.options(loader)
        ours = {name: getattr(options, name) for name in Options.names(ours=True)}
        return ours | {name: value for name in MORE_OPTIONS if (value := getattr(self, name))}

    def our_options_in_use(self, loader: Any) -> list[str]:
        return [name for name, value in self.our_options(loader).items() if value != getattr(Options, name, None)]

    def left_to_torch(self, loader: Any) -> str:
        """With an option of ours, that is an error."""
        if load_framework().is_datapipe(loader.dataset):
            what = "a DataPipe"  # its sharding and shuffling live in that iterator
        elif not makes_processes(self._read(loader, "multiprocessing_context")):
            what = "a multiprocessing_context that makes threads"
        else:
            return ""
        for name in self.our_options_in_use(loader):
            raise TypeError(f"{name} can't be used with {what}, which runs on torch's own iterator. Leave it out.")
        return what

    def plan(self, loader: Any) -> Plan:
        batches = loader._index_sampler
        only_groups = type(batches) in (BatchSampler, Batches) and is_unpatched(batches, "__iter__")
        grouper = batches if only_groups and loader.batch_sampler is not None else None
        plan = self._make_plan(
            loader,
            partial(pinning_stages, loader.pin_memory_device),
            grouper,
            needs_framework=True,
            without_seed=None if self.keyed else StockRandomness(loader.generator, self.resumed_rng),
            shuffle=_SHUFFLES.get(type(batches if grouper is None else batches.sampler), "sampler"),
            skip_batches=self.skip_batches,
            reads_for_all=self.reads_for_all,
        )
        if plan.source.samplers.mix is not None and any(map(shuffles, plan.source.samplers)):
            self.kept.warn_once(_SHUFFLED_MIX)
        if (device := self.device) is None:
            return plan
        make_stages = partial(pinning_for, device) if needs_pinning(device) else plan.make_stages
        has_workers = plan.source.options.num_workers > 0
        return replace(plan, make_stages=make_stages, make_transfer=partial(make_transfer, device, has_workers))

    def state(self, loader: Any) -> dict[str, Any]:
        return {} if self.left_to_torch(loader) else super().state(loader)

    def load(self, loader: Any, state: Any) -> None:
        if what := self.left_to_torch(loader):
            raise ValueError(f"With {what}, this loader can't resume. Do without it, or don't load the state.")
        super().load(loader, state)

    def close(self) -> None:
        for iterator in self.torch_iterators:
            getattr(iterator, "_shutdown_workers", list)()
        super().close()
