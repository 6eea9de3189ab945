"""Accelerate and transformers.Trainer.

Accelerate builds a wrapper around a new stock loader, with no hook. The wrapper only ever uses its
`base_dataloader`, so we let it build, and then put one of ours there.
"""

import weakref
from collections.abc import Mapping
from typing import Any

import torch.utils.data

from loaderpool._checks import whole_number
from loaderpool._plan import Plan
from loaderpool._protocol import Kind
from loaderpool._samplers import read_epoch
from loaderpool.torch._loader import DataLoader

_OUR_OPTIONS = ("seed", "max_restarts", "max_skips", "threads_per_worker")
_TORCH_OPTIONS = (
    "num_workers",
    "collate_fn",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
    "in_order",
)


class _Adopted(DataLoader[Any]):
    """A wrapper's base. The wrapper counts the epochs, and this follows it."""

    _wrapper: Any = None
    _skip = 0

    def _plan(self) -> Plan:
        plan = super()._plan()
        plan.skip_batches = self._skip
        return plan

    def __len__(self) -> int:
        return max(0, super().__len__() - self._skip)

    def __iter__(self) -> Any:
        if self._wrapper is not None and (wrapper := self._wrapper()) is not None:
            calendar = self._engine.calendar
            calendar.overlook(read_epoch(self._samplers()))
            # An epoch that the load wrote back isn't the user's choice, and may yet prove to be over.
            if calendar.loaded is None or wrapper.iteration != calendar.loaded.epoch + calendar.loaded.finished:
                calendar.name(wrapper.iteration)
        return super().__iter__()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        loaded = self._engine.calendar.loaded
        if loaded is not None and self._wrapper is not None and (wrapper := self._wrapper()) is not None:
            wrapper.iteration = loaded.epoch + loaded.finished
            wrapper.dl_state_dict = dict(state)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_wrapper": None}


def _adopt(wrapper: Any, like: Any, options: Mapping[str, Any], skip: int = 0) -> Any:
    """Replaces the wrapper's base with our loader over the samplers of `like`, Accelerate's stock one."""
    if "base_dataloader" not in vars(wrapper):
        raise NotImplementedError(f"loaderpool can't run under Accelerate's {type(wrapper).__name__}")
    arguments = {name: getattr(like, name) for name in _TORCH_OPTIONS}
    if isinstance(like.dataset, torch.utils.data.IterableDataset):
        arguments.update(batch_size=like.batch_size, drop_last=like.drop_last)
    elif like.batch_size is None and like.batch_sampler is not None:
        arguments.update(batch_sampler=like.batch_sampler)
    else:
        arguments.update(sampler=like.sampler, batch_size=like.batch_size, drop_last=like.drop_last)
    base = _Adopted(like.dataset, **arguments, **options)
    base._wrapper, base._skip = weakref.ref(wrapper), skip
    wrapper.base_dataloader = base
    wrapper.dl_state_dict = base.state_dict()
    return wrapper


def _options_of(loader: Any) -> dict[str, Any]:
    if not isinstance(loader, DataLoader):
        return {}
    return {name: getattr(loader, name) for name in _OUR_OPTIONS if name != "seed" or loader._keyed}


def _is_ours(prepared: Any) -> bool:
    return isinstance(vars(prepared).get("base_dataloader"), _Adopted)


def prepare(accelerator: Any, loader: torch.utils.data.DataLoader[Any]) -> Any:
    """`accelerator.prepare(loader)`, with loaderpool's engine and options still in place."""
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
    if stateful and accelerator.num_processes > 1 and type(prepared).__name__ == "DataLoaderDispatcher":
        raise NotImplementedError(
            "use_stateful_dataloader can't be exact while one rank reads ahead for all. Set dispatch_batches=False."
        )
    if like is not None and loader.batch_sampler is None and like.batch_size is not None:
        raise ValueError("Accelerate would batch this loader's samples again: give it a batch_size or a batch_sampler")
    return _adopt(prepared, like, _options_of(loader))


def skip_first_batches(prepared: Any, n: int) -> Any:
    """Accelerate's call, for what `prepare` returned. The batches after the first `n` keep their keyed draws."""
    import accelerate

    n = whole_number("n", n)
    if not _is_ours(prepared):
        raise TypeError("skip_first_batches takes what loaderpool.torch.prepare() returned")
    base = prepared.base_dataloader
    skipping = accelerate.skip_first_batches(prepared, n)
    skipping._is_accelerate_prepared = True
    # A stream's batches are made and dropped by the wrapper. Others we leave out ourselves, to keep their numbers.
    return _adopt(skipping, base, _options_of(base), base._skip + n if base._kind is Kind.MAP else 0)


class TrainerMixin:
    """Puts loaderpool's engine under every loader of a `transformers.Trainer`. List it before `Trainer`."""

    __module__ = "loaderpool.torch"

    def get_train_dataloader(self) -> Any:
        return _ours(super().get_train_dataloader())  # type: ignore[misc]

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        return _ours(super().get_eval_dataloader(*args, **kwargs))  # type: ignore[misc]

    def get_test_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        return _ours(super().get_test_dataloader(*args, **kwargs))  # type: ignore[misc]

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if _is_ours(dataloader):
            return skip_first_batches(dataloader, num_batches)
        return _ours(super().get_resumed_dataloader(dataloader, num_batches))  # type: ignore[misc]


def _ours(prepared: Any) -> Any:
    # Trainer hands back the same evaluation loader when its workers are persistent.
    return prepared if _is_ours(prepared) else _adopt(prepared, getattr(prepared, "base_dataloader", None), {})
