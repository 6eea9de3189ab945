"""Our engine under every torch DataLoader in the process."""

import sys
from typing import Any

import torch.utils.data
from torch.utils.data import IterableDataset

from loaderpool._compat import cpython
from loaderpool._errors import raise_if_from_handler
from loaderpool._options import Options
from loaderpool._report import report_at_exit

from . import _private
from ._engine import TorchEngine
from ._iterator import TorchIterator, pass_on_workers
from ._loader import BYPASSED, DataLoader

_Stock: Any = torch.utils.data.DataLoader
_originals: dict[str, Any] = {}


class _StockEngine(TorchEngine):
    """For a loader that has none of our options."""

    owner = 0  # its id, since copy.copy would give another loader the same engine
    has_fallen_back = False  # to torch's iterator, with a warning that says why

    def _read(self, loader: Any, option: str) -> Any:
        if option in Options.names(ours=True) or (option == "multiprocessing_context" and not loader.num_workers):
            return getattr(Options, option)
        return getattr(loader, option)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the loader gets its own, and needs no loaderpool to be unpickled


class _Iterator(TorchIterator):
    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        _engine_of(loader)
        super()._reset(loader)


def _engine_of(loader: Any) -> _StockEngine:
    engine: Any = vars(loader).get("_loaderpool")
    if getattr(engine, "owner", None) != id(loader):
        engine = vars(loader)["_loaderpool"] = _StockEngine(not isinstance(loader.dataset, IterableDataset))
        engine.owner = id(loader)
        report_at_exit(engine.kept, lambda: f"{type(loader).__name__}(<{type(loader.dataset).__name__}>)")
    engine.kept.length_was_asked = getattr(loader, "_IterableDataset_len_called", None) is not None
    return engine  # type: ignore[no-any-return]


def _get_iterator(loader: Any) -> Any:
    if not isinstance(loader, DataLoader):  # which calls this only for what it has left to torch
        engine = _engine_of(loader)
        try:
            plan = None if (what := engine.left_to_torch(loader)) else engine.plan(loader)
        except (AttributeError, TypeError, ValueError) as error:
            raise_if_from_handler(error)
            plan, what = None, f"a setting that loaderpool refuses ({error})"
        if plan is not None:
            loader.check_worker_number_rationality()
            return _Iterator(loader, plan)
        engine.has_fallen_back = True
        engine.kept.warn_once(
            f"With {what}, this {type(loader).__name__} runs on torch's own iterator, as it always did."
        )
    return _originals["_get_iterator"](loader)


def _iter(loader: Any) -> Any:
    if not isinstance(loader, DataLoader) and hasattr(loader, "_iterator"):
        pass_on_workers(loader)
    return _originals["__iter__"](loader)


def _auto_collation(loader: Any) -> Any:
    is_unserved = _private.is_starting_iterator(sys._getframe(1)) and not isinstance(loader, DataLoader)
    if is_unserved and not (engine := _engine_of(loader)).has_fallen_back:
        engine.kept.warn_once(BYPASSED.format(type(loader).__name__))
    return _originals["_auto_collation"].fget(loader)


class _InstallInChild:
    """multiprocessing hands this to each process that it spawns."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _install_in_child, ()


def _install_in_child() -> _InstallInChild:
    install()
    return _InstallInChild()


def install() -> None:
    """Gives every `torch.utils.data.DataLoader`, subclasses included, loaderpool's workers. Its batches stay the same.

    It holds for this process, and for those that multiprocessing starts from it, until `uninstall()`. A loader that
    can't be served runs on torch's own iterator, with one warning. `python -m loaderpool train.py` does this for you.
    """
    if not _originals:
        members = {"__iter__": _iter, "_get_iterator": _get_iterator, "_auto_collation": property(_auto_collation)}
        for name, ours in members.items():
            _originals[name] = vars(_Stock)[name]
            setattr(_Stock, name, ours)
    cpython.inherited_by_children()["loaderpool"] = _InstallInChild()


def uninstall() -> None:
    """Undoes `install()`. Iterators that exist, and persistent workers, go on as they are."""
    while _originals:
        setattr(_Stock, *_originals.popitem())
    cpython.inherited_by_children().pop("loaderpool", None)
