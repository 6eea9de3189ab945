"""Accelerate and transformers.Trainer.

Accelerate builds a wrapper around a new stock loader, with no hook. The wrapper only ever uses its
`base_dataloader`, so we let it build, and then put one of ours there.
"""

import functools
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

import torch.utils.data

from loaderpool._common import whole_number
from loaderpool._pipeline import Plan

from ._loader import DataLoader, arguments_of
from ._uneven_gather import gather_kept


class _Adopted(DataLoader[Any]):
    """A wrapper's base. The wrapper counts the epochs, and this follows it."""

    _wrapper: Any = None
    _skip = 0
    _latest_kept: deque[list[bool]] | None = None  # with max_skips, which samples the last two batches have

    def _lp_plan(self, **inputs: Any) -> Plan:
        return super()._lp_plan(skip_batches=self._skip, **inputs)

    def __len__(self) -> int:
        return max(0, super().__len__() - self._skip)

    def __iter__(self) -> Any:
        if (wrapper := self._find_wrapper()) is not None:
            counter, samplers = self._lp_kept.tracker.counter, self._lp_samplers()
            counter.accept(samplers)
            # An epoch that the load wrote back isn't the user's choice, and may yet prove to be over.
            if (loaded := counter.next.loaded) is None or wrapper.iteration != loaded.following:
                counter.name(samplers, wrapper.iteration)
        # A dispatcher goes by the rows that it sees, and serves a loader that skips only on one rank.
        self._latest_kept = deque(maxlen=2) if self.max_skips and not _dispatches(wrapper) else None
        batches = super().__iter__()
        return batches if self._latest_kept is None else self._noting_kept(batches, self._latest_kept)

    def _noting_kept(self, batches: Iterator[Any], latest: deque[list[bool]]) -> Iterator[Any]:
        for batch in batches:
            latest.append(self._lp_kept.history.kept_in_last_batch())
            yield batch

    def _find_wrapper(self) -> Any:
        return None if self._wrapper is None else self._wrapper()

    def state_dict(self) -> dict[str, Any]:
        """The wrapper calls this for every batch, even if it is to save nothing."""
        return self._lp_state(asked=getattr(self._find_wrapper(), "use_stateful_dataloader", True))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        loaded, wrapper = self._lp_kept.tracker.counter.next.loaded, self._find_wrapper()
        if loaded is not None and wrapper is not None:
            wrapper.iteration = loaded.following
            wrapper.dl_state_dict = dict(state)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_wrapper": None}


def _dispatches(wrapper: Any) -> bool:
    return type(wrapper).__name__ == "DataLoaderDispatcher"


def _leave_state_alone() -> None:
    """On several ranks, Accelerate 1.12 corrects keys that only torchdata's state has, and fails without them."""


def _gather_around_skips(gather: Callable[[Any], Any], wrapper: Any, data: Any, as_objects: bool) -> Any:
    if not _is_ours(wrapper) or not (latest := (base := wrapper.base_dataloader)._latest_kept):
        return gather(data)
    base._latest_kept = None  # since `gather` may lead here again
    try:
        # The wrapper reads one batch ahead, until there is none.
        return gather_kept(gather, data, latest[-1 if wrapper.end_of_dataloader else 0], as_objects)
    finally:
        base._latest_kept = latest


@functools.cache
def _intercept_gathering() -> None:
    """It changes nothing outside a loop over a loader of ours that has max_skips."""
    kind = sys.modules["accelerate"].Accelerator
    theirs = kind.gather_for_metrics

    @functools.wraps(theirs)
    def gather_for_metrics(self: Any, input_data: Any, use_gather_object: bool = False) -> Any:
        gather = functools.partial(theirs, self, use_gather_object=use_gather_object)
        return _gather_around_skips(gather, self.gradient_state.active_dataloader, input_data, use_gather_object)

    kind.gather_for_metrics = gather_for_metrics


def adopt_base(wrapper: Any, like: Any, options: Mapping[str, Any], skip: int = 0) -> Any:
    """Replaces the wrapper's base with our loader over the samplers of `like`, Accelerate's stock one."""
    if "base_dataloader" not in vars(wrapper):
        raise NotImplementedError(
            f"loaderpool can't run under Accelerate's {type(wrapper).__name__}. It needs Accelerate 1.0 or later, "
            "without XLA."
        )
    arguments = arguments_of(like)
    if options.get("seed") is not None:
        arguments["generator"] = None  # the sampler keeps it
    base = _Adopted(like.dataset, **arguments | dict(options))
    if base.max_skips:
        if _dispatches(wrapper) and wrapper.state.num_processes > 1:
            raise NotImplementedError(
                "With max_skips, Accelerate would drop good samples to divide a short batch among the ranks. "
                "Set dispatch_batches=False."
            )
        _intercept_gathering()
    base._wrapper, base._skip = weakref.ref(wrapper), skip
    wrapper.base_dataloader = base
    wrapper.dl_state_dict = base.state_dict()
    wrapper.adjust_state_dict_for_prefetch = _leave_state_alone
    return wrapper


def options_of(loader: Any) -> dict[str, Any]:
    return loader._lp_given() if isinstance(loader, DataLoader) else {}


def _is_ours(prepared: Any) -> bool:
    return isinstance(getattr(prepared, "__dict__", {}).get("base_dataloader"), _Adopted)


def prepare(accelerator: Any, loader: torch.utils.data.DataLoader[Any]) -> Any:
    """Use in place of `accelerator.prepare(loader)`, which would swap in torch's own loader.

    Args:
        accelerator: An `accelerate.Accelerator`.
        loader: The loader to divide among the ranks. It keeps its options.

    Returns:
        Accelerate's usual wrapper, with loaderpool's workers under it.
    """
    if not isinstance(loader, torch.utils.data.DataLoader):
        raise TypeError(f"loader should be a loaderpool.torch.DataLoader, but got a {type(loader).__name__}")
    if _is_ours(loader):
        return accelerator.prepare_data_loader(loader)
    # With this on, Accelerate would build torchdata's loader, and start its workers to get a state.
    config = accelerator.dataloader_config
    stateful, config.use_stateful_dataloader = config.use_stateful_dataloader, False
    vars(loader)["_being_prepared"] = True
    try:
        prepared = accelerator.prepare_data_loader(loader)
    finally:
        config.use_stateful_dataloader = stateful
        del vars(loader)["_being_prepared"]
    prepared.use_stateful_dataloader = stateful
    prepared._is_accelerate_prepared = True
    like = getattr(prepared, "base_dataloader", None)
    if stateful and accelerator.num_processes > 1 and _dispatches(prepared):
        raise NotImplementedError(
            "use_stateful_dataloader can't be exact while one rank reads ahead for all. Set dispatch_batches=False."
        )
    if like is not None and loader.batch_sampler is None and like.batch_size is not None:
        raise ValueError("Accelerate would batch this loader's samples again: give it a batch_size or a batch_sampler")
    # Accelerate 1.0 doesn't know in_order.
    return adopt_base(prepared, like, options_of(loader) | {"in_order": loader.in_order})


def skip_first_batches(prepared: Any, n: int) -> Any:
    """Use in place of `accelerate.skip_first_batches`. With a seed, the later batches keep their augmentation.

    Args:
        prepared: What `prepare` returned.
        n: How many of the epoch's batches to leave out. A map-style dataset's aren't loaded.
    """
    import accelerate

    n = whole_number("n", n)
    if not _is_ours(prepared):
        raise TypeError("skip_first_batches takes what loaderpool.torch.prepare() returned")
    base = prepared.base_dataloader
    skipping = accelerate.skip_first_batches(prepared, n)
    skipping._is_accelerate_prepared = True
    skipping.iteration = prepared.iteration  # up to Accelerate 1.14, the new wrapper starts at epoch 0
    # A stream's batches are made and dropped by the wrapper. Others we leave out ourselves, to keep their numbers.
    return adopt_base(skipping, base, options_of(base), base._skip + n if base._lp_indexed else 0)


@functools.cache
def _intercept_skipping() -> None:
    """Up to transformers 5.24, Trainer resumes through Accelerate's own function. Other loaders still get that."""
    trainer = vars(sys.modules["transformers.trainer"])
    theirs = trainer["skip_first_batches"]

    def skip(dataloader: Any, num_batches: int = 0) -> Any:
        return (skip_first_batches if _is_ours(dataloader) else theirs)(dataloader, num_batches)

    trainer["skip_first_batches"] = skip


class TrainerMixin:
    """Puts loaderpool's workers under every loader of a `transformers.Trainer`. List it before `Trainer`:

        class Trainer(TrainerMixin, transformers.Trainer):
            loaderpool_options = {"max_restarts": 2}

    Attributes:
        loaderpool_options: The options that `DataLoader` adds to torch's, for those loaders. It may be left out.
    """

    __module__ = "loaderpool.torch"

    gather_function: Any  # Trainer's

    loaderpool_options: Mapping[str, Any] = MappingProxyType({})
    """DataLoader's own options for those loaders, such as `{"seed": 0, "max_skips": 10}`."""

    def get_train_dataloader(self) -> Any:
        """Trainer's training loader, with loaderpool's workers and `loaderpool_options`."""
        if not hasattr(super(), "get_resumed_dataloader"):
            _intercept_skipping()
        return self._loaderpool_adopt(super().get_train_dataloader())  # type: ignore[misc]

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        """Trainer's evaluation loader, with loaderpool's workers and `loaderpool_options`."""
        return self._loaderpool_adopt(super().get_eval_dataloader(*args, **kwargs))  # type: ignore[misc]

    def get_test_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        """Trainer's test loader, with loaderpool's workers and `loaderpool_options`."""
        return self._loaderpool_adopt(super().get_test_dataloader(*args, **kwargs))  # type: ignore[misc]

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """`dataloader` without its first `num_batches`, still with loaderpool's workers."""
        if _is_ours(dataloader):
            return skip_first_batches(dataloader, num_batches)
        return self._loaderpool_adopt(super().get_resumed_dataloader(dataloader, num_batches))  # type: ignore[misc]

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """Trainer's loop over `dataloader`, whose metrics leave out just the samples that `max_skips` did."""
        theirs: Any = self.gather_function
        as_objects = getattr(theirs, "keywords", {}).get("use_gather_object", False)
        self.gather_function = ours = functools.partial(_gather_around_skips, theirs, dataloader, as_objects=as_objects)
        try:
            return super().evaluation_loop(dataloader, *args, **kwargs)  # type: ignore[misc]
        finally:
            if self.gather_function is ours:
                self.gather_function = theirs

    def _loaderpool_adopt(self, prepared: Any) -> Any:
        if _is_ours(prepared):  # Trainer hands back the same evaluation loader when its workers are persistent
            return prepared
        return adopt_base(prepared, getattr(prepared, "base_dataloader", None), self.loaderpool_options)
