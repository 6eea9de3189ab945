"""torch's answers to what the core asks of a framework."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed
from torch.overrides import has_torch_function
from torch.utils.data import IterableDataset, IterDataPipe, MapDataPipe, TensorDataset, default_collate, default_convert

from loaderpool._compat import Access, Framework, Generator, Shortcut, Stacking

from . import _blocks, _collate, _private, _sample_files, _samplers, _shared_tensors, _tables, _tensors, _wrappers
from ._generators import TorchGenerator, access_to
from ._images.shortcut import image_shortcut
from ._selected_rows import RowsByKey, RowsInGraph, is_in_graph


class TorchFramework(Framework):
    stack = staticmethod(_collate.stack)
    as_plain = staticmethod(_collate.as_plain)
    stack_widely = staticmethod(_collate.stack_widely)
    file_of = staticmethod(_sample_files.file_of)
    only_draws = staticmethod(_samplers.only_draws)
    rank_in = staticmethod(_samplers.rank_in)
    shared_memory = staticmethod(_shared_tensors.shared_files)
    index_blocks = staticmethod(_blocks.index_blocks)
    index_lists = staticmethod(_blocks.index_lists)
    selected_rows = staticmethod(RowsInGraph.of)
    image_shortcut = staticmethod(image_shortcut)
    table_of = staticmethod(_tables.table_of)
    bytes_of = staticmethod(_tensors.bytes_of)
    bytes_to_send = staticmethod(_tensors.bytes_to_send)
    is_private = staticmethod(_tensors.is_private)
    reduce = staticmethod(_tensors.reduce)
    reduce_to_buffer = staticmethod(_tensors.reduce_to_buffer)
    storage_over = staticmethod(_tensors.storage_over)
    parts = staticmethod(_wrappers.parts)
    wrapped = staticmethod(_wrappers.wrapped)
    from_numpy = staticmethod(torch.from_numpy)

    def __init__(self) -> None:
        _tensors.describe_to_core()
        self._any_tensor = (torch.empty(0, device="cpu"),)
        self._generators = {"torch": access_to(torch.default_generator)}

    def is_stream(self, dataset: Any) -> bool:
        return isinstance(dataset, IterableDataset)

    def is_datapipe(self, dataset: Any) -> bool:
        # isinstance with IterDataPipe also accepts unrelated things, through its metaclass.
        return bool({IterDataPipe, MapDataPipe} & set(type(dataset).__mro__))

    def distributed_rank(self) -> tuple[int, int] | None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_rank(), torch.distributed.get_world_size()
        return None

    def settings(self) -> Any:
        return str(torch.get_default_dtype()).removeprefix("torch."), self.distributed_rank()

    def take_settings(self, settings: Any) -> None:
        """The group has no backend, so it connects to nobody, and a collective raises."""
        dtype, group = settings
        torch.set_default_dtype(getattr(torch, dtype))
        dist: Any = torch.distributed
        if group is not None and dist.is_available() and not dist.is_initialized():
            dist.Backend.register_backend("loaderpool", lambda *_: dist.ProcessGroup(*group), devices=["cpu"])
            dist.init_process_group("loaderpool", store=dist.HashStore(), rank=group[0], world_size=group[1])

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor)

    def is_dense(self, value: Any) -> bool:
        return (
            isinstance(value, torch.Tensor)
            and value.is_cpu
            and value.layout is torch.strided
            and not (value.is_nested or value.requires_grad)
        )

    def private_copy(self, tensor: Any) -> Any:
        return tensor if _shared_tensors.was_shared_by_user(tensor.untyped_storage()) else _tensors.clone(tensor)

    def defaults(self) -> Any:
        return None if has_torch_function(self._any_tensor) else torch.get_default_dtype()

    def shortcut_for_keys(self, dataset: Any, collate_fn: Any) -> Shortcut | None:
        suits = collate_fn is default_convert and type(dataset) is TensorDataset and not is_in_graph(dataset)
        return RowsByKey(dataset) if suits else None

    def stacking(self, collate_fn: Any, same_everywhere: bool, in_worker: bool) -> Stacking | None:
        if collate_fn is not default_collate:
            return None
        # Outside a worker, torch.stack keeps a channels-last layout, and that decides which kernels run.
        general = _collate.collate_contiguous if same_everywhere else default_collate
        return Stacking(general, True, not (in_worker or same_everywhere), _collate.customised_types)

    def quicker(self, collate_fn: Any) -> Any:
        return _collate.convert if collate_fn is default_convert else collate_fn

    def bytes_under(self, value: Any) -> memoryview | None:
        return _tensors.bytes_of(value.untyped_storage()) if _tensors.has_plain_memory(value) else None

    def elements_of(self, value: Any) -> Any:
        return _tensors.elements_of(value) if _tensors.has_plain_memory(value) else None

    def enter_worker(self, seed: int, same_everywhere: bool, shared_memory: Any) -> None:
        torch.set_num_threads(1)
        torch.manual_seed(seed)
        _shared_tensors.inherit(shared_memory or {})
        with contextlib.suppress(_private.Missing):
            _collate.keep_out_of_dev_shm(like_stock=not same_everywhere)

    def set_worker_info(self, info: Any, on_read: Callable[[str], bool] | None) -> None:
        """Hugging Face streams and WebDataset split themselves by torch's answer alone."""
        # If that can't be set, they never ask which worker they are in, and are treated as any such stream.
        if (kind := getattr(getattr(_private, "worker", None), "WorkerInfo", None)) is None:
            return

        def note_read(self: Any, name: str) -> Any:
            if on_read is not None and on_read(name):
                object.__setattr__(self, "__class__", kind)
            return object.__getattribute__(self, name)

        # A stream may be holding the one that this replaces.
        if info and (old := _private.worker._worker_info) and object.__getattribute__(old, "seed") == info.seed:
            object.__setattr__(old, "num_workers", info.num_workers)
        watched = {"__getattribute__": note_read, "__slots__": ()}
        made = kind if on_read is None else type("WorkerInfo", (kind,), watched)
        _private.worker._worker_info = None if info is None else made(**vars(info))

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)  # torch.manual_seed takes 200 us, to seed every backend

    def keep_generator(self) -> Callable[[], object]:
        return partial(torch.default_generator.set_state, torch.default_generator.get_state())

    def global_generators(self) -> dict[str, Access]:
        return self._generators

    def is_global_generator(self, value: Any) -> bool:
        return value is torch.default_generator

    def access(self, value: Any) -> Access | None:
        return access_to(value) if isinstance(value, torch.Generator) else None

    def as_generator(self, value: Any) -> Generator | None:
        is_owned = issubclass(type(value), torch.Generator) and value is not torch.default_generator
        return TorchGenerator(value) if is_owned and value.device.type == "cpu" else None
