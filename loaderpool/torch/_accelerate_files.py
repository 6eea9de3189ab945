"""Accelerate's `save_state` and `load_state`, which would have all ranks write and read one file for a loader."""

import inspect
import weakref
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from loaderpool._common import raise_if_from_handler, warn
from loaderpool._order import from_dict

from ._adopted import is_ours

# The accelerator knows only the wrapper that it prepared, of which `adopt` has made a copy.
copies: "weakref.WeakKeyDictionary[Any, weakref.ref[Any]]" = weakref.WeakKeyDictionary()


def _in_use(wrapper: Any) -> Any:
    copy = copies[wrapper]() if wrapper in copies else None
    return wrapper if copy is None else _in_use(copy)


def _take_over(action: Callable[[Any, Path, Path], None], theirs: Any, *arguments: Any, **keywords: Any) -> Any:
    call = inspect.signature(theirs).bind(*arguments, **keywords)
    folder, rank, wrappers = Path(call.args[0]), call.arguments["process_index"], list(call.arguments["dataloaders"])
    for number, wrapper in enumerate(map(_in_use, wrappers)):
        if is_ours(wrapper) and wrapper.use_stateful_dataloader:
            stem = f"dl_state_dict_{number}" if number else "dl_state_dict"
            shared = folder / f"{stem}.bin"
            action(wrapper, folder / f"{stem}.rank{rank}.bin" if rank else shared, shared)
            wrappers[number] = SimpleNamespace(dataset=None)  # of which Accelerate saves nothing
    call.arguments["dataloaders"] = wrappers
    return theirs(*call.args, **call.kwargs)


def _write(wrapper: Any, own: Path, shared: Path) -> None:
    torch.save(wrapper.state_dict(), own)


def _read(wrapper: Any, own: Path, shared: Path) -> None:
    """Rank 0's serves where a rank has none, as when only the main process has saved."""
    if not (path := own if own.exists() else shared).exists():
        return
    state, base = torch.load(path, weights_only=True), wrapper.base_dataloader
    saved = from_dict(state)
    try:
        wrapper.load_state_dict(state)
    except ValueError as error:
        raise_if_from_handler(error)
        if not saved.position.streams or saved.identity.rank == base._lp_describe()[0].rank:
            raise
        warn(f"The epoch starts from its beginning. Call save_state on every rank. {error}")
        wrapper.iteration, base._lp_host.is_due, base._lp_host.refused = saved.epoch, True, True


def save(theirs: Any, *arguments: Any, **keywords: Any) -> Any:
    return _take_over(_write, theirs, *arguments, **keywords)


def load(theirs: Any, *arguments: Any, **keywords: Any) -> Any:
    return _take_over(_read, theirs, *arguments, **keywords)
