"""Accelerate.

It builds a wrapper around a new stock loader, with no hook. The wrapper only ever uses its `base_dataloader`, so we
let it build, and then put one of ours there. For any loader that isn't ours, all of Accelerate works as it did.
"""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch.utils.data

from loaderpool._compat import Known
from loaderpool._options import whole_number

from . import _accelerate_files
from ._adopted import Adopted, is_ours
from ._intercept import intercept
from ._loader import DataLoader, arguments_of
from ._uneven_gather import gather_kept

_SHARED_METHODS = "begin", "set_epoch", "_update_state_dict", "state_dict", "load_state_dict"
_WRAPPER_METHODS = {
    Known.SHARDING_WRAPPER: _SHARED_METHODS,
    Known.DISPATCHER: (*_SHARED_METHODS, "__iter__", "_fetch_batches"),
}


def gather_around_skips(gather: Callable[[Any], Any], wrapper: Any, data: Any, as_objects: bool) -> Any:
    if not is_ours(wrapper) or not (latest := (base := wrapper.base_dataloader)._latest_kept):
        return gather(data)
    base._latest_kept = None  # since `gather` may lead here again
    try:
        # The wrapper reads one batch ahead, until there is none.
        return gather_kept(gather, data, latest[-1 if wrapper.end_of_dataloader else 0], as_objects)
    finally:
        base._latest_kept = latest


def _gather_for_metrics(theirs: Any, accelerator: Any, input_data: Any, use_gather_object: bool = False) -> Any:
    gather = functools.partial(theirs, accelerator, use_gather_object=use_gather_object)
    return gather_around_skips(gather, accelerator.gradient_state.active_dataloader, input_data, use_gather_object)


def _prepare_data_loader(theirs: Any, dataloader: Any, *arguments: Any, **keywords: Any) -> Any:
    if not issubclass(type(dataloader), DataLoader) or dataloader._loaderpool.left_to_torch(dataloader):
        return theirs(dataloader, *arguments, **keywords)
    if dataloader._loaderpool.shard not in (None, (0, 1)):
        raise ValueError("This loader has `shard`, and Accelerate would divide its samples again. Do only one.")
    # With this on, Accelerate would build torchdata's loader, and start its workers to get a state.
    call = inspect.signature(theirs).bind(dataloader, *arguments, **keywords)
    stateful = call.arguments.pop("use_stateful_dataloader", False)
    prepared = theirs(*call.args, **call.kwargs)
    if not Known.WRAPPER.includes(prepared) and not dataloader._loaderpool.our_options_in_use(dataloader):
        return theirs(dataloader, *arguments, **keywords)  # as under XLA
    # Accelerate 1.0 doesn't know in_order.
    adopt_base(
        prepared, vars(prepared).get("base_dataloader"), options_of(dataloader) | {"in_order": dataloader.in_order}
    )
    prepared.use_stateful_dataloader, prepared._is_accelerate_prepared = stateful, True
    return prepared


def _skip_first_batches(theirs: Any, dataloader: Any, num_batches: int = 0) -> Any:
    skipping = theirs(dataloader, num_batches)
    if not is_ours(dataloader):
        return skipping
    base = dataloader.base_dataloader
    skipping._is_accelerate_prepared = True
    skipping.iteration = dataloader.iteration  # up to Accelerate 1.14, the new wrapper starts at epoch 0
    # A stream's batches are made and dropped by the wrapper. Others we leave out ourselves, to keep their numbers.
    skip = base._loaderpool.skip_batches + int(num_batches) if base._loaderpool.indexed else 0
    return adopt_base(skipping, base, options_of(base), skip)


def _through_base(name: str, theirs: Any, wrapper: Any, *arguments: Any, **keywords: Any) -> Any:
    if is_ours(wrapper):
        return getattr(wrapper.base_dataloader, f"_on_{name.strip('_')}")(theirs, wrapper, *arguments, **keywords)
    return theirs(wrapper, *arguments, **keywords)


@functools.cache
def _join(accelerator: type) -> None:
    loaders, files = sys.modules["accelerate.data_loader"], sys.modules["accelerate.checkpointing"]
    intercept(loaders, "prepare_data_loader", _prepare_data_loader)
    intercept(loaders, "skip_first_batches", _skip_first_batches)
    intercept(files, "save_accelerator_state", _accelerate_files.save)
    intercept(files, "load_accelerator_state", _accelerate_files.load)
    intercept(accelerator, "gather_for_metrics", _gather_for_metrics)
    for wrapper, names in _WRAPPER_METHODS.items():
        for name in names:
            intercept(wrapper.find(), name, functools.partial(_through_base, name))


def join() -> None:
    if (accelerator := Known.ACCELERATOR.find()) is not None and Known.WRAPPER.find() is not None:
        _join(accelerator)


def adopt_base(wrapper: Any, like: Any, options: Mapping[str, Any], skip: int = 0) -> Any:
    """Replaces the wrapper's base with our loader over the samplers of `like`, Accelerate's stock one."""
    if not Known.WRAPPER.includes(wrapper):
        raise NotImplementedError(
            f"loaderpool can't run under Accelerate's {type(wrapper).__name__}. It needs Accelerate 1.0 or later, "
            "without XLA."
        )
    arguments = arguments_of(like)
    if options.get("seed") is not None:
        arguments["generator"] = None  # the sampler keeps it
    base = Adopted(like.dataset, **arguments | dict(options))
    engine = base._loaderpool
    engine.skip_batches, engine.reads_for_all = skip, Known.DISPATCHER.includes(wrapper)
    if base.max_skips and engine.reads_for_all and wrapper.state.num_processes > 1:
        raise NotImplementedError(
            "With max_skips, Accelerate would drop good samples to divide a short batch among the ranks. "
            "Set dispatch_batches=False."
        )
    wrapper.base_dataloader = base
    return wrapper


def adopt_copy(wrapper: Any, options: Mapping[str, Any]) -> Any:
    twin, base = object.__new__(type(wrapper)), wrapper.base_dataloader
    vars(twin).update(vars(wrapper))
    adopt_base(twin, base, options_of(base) | dict(options), base._loaderpool.skip_batches if is_ours(wrapper) else 0)
    _accelerate_files.copies[wrapper] = weakref.ref(twin)
    return twin


def options_of(loader: Any) -> dict[str, Any]:
    return loader._loaderpool.our_options(loader) if isinstance(loader, DataLoader) else {}


def prepare(accelerator: Any, loader: torch.utils.data.DataLoader[Any]) -> Any:
    """`accelerator.prepare(loader)`, which also puts loaderpool's workers under one of torch's own loaders.

    Args:
        accelerator: An `accelerate.Accelerator`.
        loader: The loader to divide among the ranks. It keeps its options.

    Returns:
        Accelerate's usual wrapper, with loaderpool's workers under it.
    """
    if not isinstance(loader, torch.utils.data.DataLoader):
        raise TypeError(f"loader should be a loaderpool.torch.DataLoader, but got a {type(loader).__name__}")
    prepared = accelerator.prepare_data_loader(loader)
    if loader.batch_sampler is None and prepared.batch_size is not None:
        raise ValueError("Accelerate would batch this loader's samples again: give it a batch_size or a batch_sampler")
    if not is_ours(prepared):
        adopt_base(prepared, vars(prepared).get("base_dataloader"), {"in_order": loader.in_order})
        prepared._is_accelerate_prepared = True
    return prepared


def skip_first_batches(prepared: Any, n: int) -> Any:
    """`accelerate.skip_first_batches`. With a seed, the later batches keep their augmentation.

    Args:
        prepared: A loader of ours that Accelerate has prepared.
        n: How many of the epoch's batches to leave out. A map-style dataset's aren't loaded.
    """
    n = whole_number("n", n)
    if not is_ours(prepared):
        raise TypeError("skip_first_batches takes a loaderpool DataLoader that Accelerate has prepared")
    return sys.modules["accelerate.data_loader"].skip_first_batches(prepared, n)
