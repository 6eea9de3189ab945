"""Accelerate's `save_state` and `load_state`, which would have all ranks write and read one file for a loader."""

import inspect
import pickle
import weakref
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from loaderpool._errors import ignoring, raise_if_from_handler, warn
from loaderpool._order import from_dict

from ._adopted import is_ours

# The accelerator knows only the wrapper that it prepared, of which `adopt` has made a copy.
copies: "weakref.WeakKeyDictionary[Any, weakref.ref[Any]]" = weakref.WeakKeyDictionary()


def _in_use(wrapper: Any) -> Any:
    copy = copies[wrapper]() if wrapper in copies else None
    return wrapper if copy is None else _in_use(copy)


def _take_over(action: Callable[[Any, list[Path]], None], theirs: Any, *arguments: Any, **keywords: Any) -> Any:
    call = inspect.signature(theirs).bind(*arguments, **keywords)
    folder, rank, wrappers = Path(call.args[0]), call.arguments["process_index"], list(call.arguments["dataloaders"])
    for number, wrapper in enumerate(map(_in_use, wrappers)):
        if is_ours(wrapper) and wrapper.use_stateful_dataloader:
            stem = f"dl_state_dict_{number}" if number else "dl_state_dict"
            # Accelerate's own file is left to other loaders, which couldn't read ours. Up to format 2 we used it.
            action(wrapper, [folder / f"{stem}{end}.bin" for end in (f".rank{rank}", ".rank0", "")])
            wrappers[number] = SimpleNamespace(dataset=None)  # of which Accelerate saves nothing
    call.arguments["dataloaders"] = wrappers
    return theirs(*call.args, **call.kwargs)


def _write(wrapper: Any, paths: list[Path]) -> None:
    torch.save(wrapper.state_dict(), paths[0])


def _read(wrapper: Any, paths: list[Path]) -> None:
    """Rank 0's serves where a rank has none, as when only the main process has saved."""
    if (path := next(filter(Path.exists, paths), None)) is None:
        return
    state, base = {}, wrapper.base_dataloader
    with ignoring(pickle.UnpicklingError):  # another loader's may be more than plain data
        state = torch.load(path, weights_only=True)
    if "version" not in state:
        return warn(f"The epoch starts from its beginning, since {path} has no state of a loaderpool loader.")
    saved = from_dict(state)
    try:
        wrapper.load_state_dict(state)
    except ValueError as error:
        raise_if_from_handler(error)
        if not saved.position.streams or saved.identity.rank == base._loaderpool.plan(base).source.rank:
            raise
        warn(f"The epoch starts from its beginning. Call save_state on every rank. {error}")
        wrapper.iteration, base._resume_policy.is_due, base._resume_policy.refused = saved.epoch, True, True


def save(theirs: Any, *arguments: Any, **keywords: Any) -> Any:
    return _take_over(_write, theirs, *arguments, **keywords)


def load(theirs: Any, *arguments: Any, **keywords: Any) -> Any:
    return _take_over(_read, theirs, *arguments, **keywords)
