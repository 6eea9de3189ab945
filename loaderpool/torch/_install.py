"""Our engine under every torch DataLoader in the process."""

import sys
from typing import Any

import torch.utils.data

from loaderpool._compat import cpython
from loaderpool._errors import raise_if_from_handler, warn
from loaderpool._options import Options
from loaderpool._report import report_at_exit

from . import _private
from ._loader import BYPASSED, DataLoader, TorchIterator, pass_on_workers

_Stock: Any = torch.utils.data.DataLoader
_originals: dict[str, Any] = {}


class _Engine(DataLoader[Any]):
    """Ours, with a stock loader's settings. It doesn't refer to that loader, which must die when it is dropped."""

    _index_sampler: Any = None

    def __init__(self, loader: Any) -> None:
        vars(self).update({name: getattr(Options, name) for name in Options.names(ours=True)})
        self._lp_keyed, self.owner = False, id(loader)  # copy.copy would give another loader the same one
        self._lp_prepare(not isinstance(loader.dataset, torch.utils.data.IterableDataset), report=False)
        report_at_exit(self._lp_kept, lambda: f"{type(loader).__name__}(<{type(loader.dataset).__name__}>)")

    def follow(self, loader: Any) -> "_Engine":
        names = {*Options.names(ours=False), *_private.LOADER_SETTINGS} - {"multiprocessing_context"}
        vars(self).update({name: getattr(loader, name) for name in names})
        self.multiprocessing_context = loader.multiprocessing_context if self.num_workers else None
        self._lp_kept.length_was_asked = self._IterableDataset_len_called is not None
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the loader gets its own, and needs no loaderpool to be unpickled


class _Iterator(TorchIterator):
    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        super()._reset(_engine_of(loader))


def _engine_of(loader: Any) -> _Engine:
    if getattr(vars(loader).get("_lp_engine"), "owner", None) != id(loader):
        vars(loader)["_lp_engine"] = _Engine(loader)
    engine: _Engine = vars(loader)["_lp_engine"]
    return engine.follow(loader)


def _warn_once(loader: Any, message: str) -> None:
    if not vars(loader).get("_lp_warned"):
        vars(loader)["_lp_warned"] = True
        warn(message)


def _get_iterator(loader: Any) -> Any:
    if not isinstance(loader, DataLoader):  # which calls this only for what it has left to torch
        try:
            engine = _engine_of(loader)
            plan = None if (what := engine._lp_left_to_torch()) else engine._lp_plan()
        except (AttributeError, TypeError, ValueError) as error:
            raise_if_from_handler(error)
            plan, what = None, f"a setting that loaderpool refuses ({error})"
        if plan is not None:
            loader.check_worker_number_rationality()
            return _Iterator._of(engine, plan)
        _warn_once(loader, f"With {what}, this {type(loader).__name__} runs on torch's own iterator, as it always did.")
    return _originals["_get_iterator"](loader)


def _iter(loader: Any) -> Any:
    if not isinstance(loader, DataLoader) and hasattr(loader, "_iterator"):
        pass_on_workers(loader)
    return _originals["__iter__"](loader)


def _auto_collation(loader: Any) -> Any:
    if _private.is_starting_iterator(sys._getframe(1)) and not isinstance(loader, DataLoader):
        _warn_once(loader, BYPASSED.format(type(loader).__name__))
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
