"""All that the core asks of a tensor library, which it uses only once the user's program has imported it."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from loaderpool._native.tables import Table

LIBRARY = "torch"


class Access(NamedTuple):
    """Reads and sets a generator's state, as data that `==` can compare."""

    get: Callable[[], Any]
    set: Callable[[Any], object]


class Generator(ABC):
    """One that a dataset owns."""

    memory: memoryview  # changes when it does

    @abstractmethod
    def get(self) -> Any: ...

    @abstractmethod
    def set(self, state: Any) -> None: ...

    @abstractmethod
    def seed(self, key: int) -> None: ...

    @abstractmethod
    def marked(self, state: Any) -> Any:
        """With a bit flipped that no draw depends on, such as the lowest of a Mersenne Twister's first word."""

    @abstractmethod
    def is_just_seeded(self) -> bool:
        """Whether it is known that nothing has been drawn since."""


class Stacking(NamedTuple):
    """How the native stacker stands in for a default collate function."""

    general: Callable[[Sequence[Any]], Any]  # for the fields that it can't stack itself
    to_tensors: bool = False
    keeps_layout: bool = False  # samples that aren't contiguous are left to `general`
    customised: Callable[[], tuple[Any, ...]] = tuple  # the types that are left to it too


class TableOf(NamedTuple):
    """A dataset whose samples are rows."""

    table: Table
    form: Any  # of a batch: None for a leaf, a list of forms, a dict's keys and forms as pairs, or ... for all leaves
    name: str


class Parts(NamedTuple):
    """What a wrapper's `__getitems__` comes to: each dataset in turn is asked for the samples, one at a time."""

    datasets: list[Any]
    join: Callable[[Iterator[Any]], Any]  # makes a sample from one value of each


class Shortcut:
    """A faster way to what a dataset gives, with the same draws and errors: to whole batches, or to its samples."""

    name: str | None = None  # for the stats, if it is of use
    hint: str | None = None  # what it leaves slow, and what to change
    differs = False  # it has checked itself, and stood down
    is_spent = False  # it has found nothing to do

    def batch(self, indices: Any, reserve: Any) -> Any:
        """Collated by default, without the user's code or a draw. None or an error leaves it to the ordinary way."""
        return None

    def comparable(self, batch: Any) -> Any:
        """What can be pickled of a batch, to compare it with the ordinary way's."""
        return batch

    def samples(self, indices: Sequence[Any], before_sample: Callable[[int], None]) -> Any:
        """Begins a batch that is made the ordinary way. Returns what to index in the dataset's place, or None.

        It may try some of these samples, each after it has passed their offset to `before_sample`.
        """
        return None

    def end_batch(self) -> None:
        """After `samples`: brings its attributes up to date."""

    def close(self) -> None:
        pass


class Framework:
    """The interface, with the answers for a program that has no such library."""

    def is_stream(self, dataset: Any) -> bool:
        return False

    def is_datapipe(self, dataset: Any) -> bool:
        return False

    def distributed_rank(self) -> tuple[int, int] | None:
        """With the number of ranks, if this process is in a group."""
        return None

    def rank_and_count(self) -> tuple[int, int]:
        return self.distributed_rank() or (0, 1)

    def rank_in(self, sampler: Any) -> int | None:
        """If it is one of the samplers that are known to deal one order out to the ranks."""
        return None

    def only_draws(self, sampler: Any) -> bool:
        """Whether it is known to draw or group indices, with no thought of other ranks."""
        return False

    def settings(self) -> Any:
        """Plain data, for `take_settings`."""
        return None

    def take_settings(self, settings: Any) -> None:
        """Has the library answer as it does in a worker that was forked from the process which gave them."""

    def is_tensor(self, value: Any) -> bool:
        return False

    def as_plain(self, tensor: Any) -> Any:
        """A plain tensor over its memory, if it is a tensor that is known to stack to a plain one. Else None."""
        return None

    def is_dense(self, value: Any) -> bool:
        """For a CPU tensor of any class that `private_copy` copies faithfully."""
        return False

    def private_copy(self, tensor: Any) -> Any:
        raise NotImplementedError

    def is_private(self, tensor: Any) -> bool:
        """Whether nothing but this object leads to its memory."""
        return False

    def defaults(self) -> Any:
        """All that decides what becomes of a number in a new tensor. None under a mode, which may do anything."""
        return ()

    def table_of(self, dataset: Any, index: Any, inner: Callable[[Any, Any], TableOf]) -> TableOf | None:
        """For the library's own classes. `inner` answers for a dataset that they wrap, and one of its indices."""
        return None

    def parts(self, dataset: Any) -> Parts | None:
        """If its `__getitems__` is the library's own, and leads to no other."""
        return None

    def wrapped(self, dataset: Any) -> list[Any] | None:
        """The datasets that the library's own `__getitems__` asks for it. None if that bypasses its `__getitem__`."""
        return []

    def file_of(self, dataset: Any, index: Any, error: BaseException) -> object:
        """The path of the sample that failed with `error`, or None. It may raise."""
        return None

    def selected_rows(self, dataset: Any) -> Shortcut | None:
        """For a table whose rows can't be copied as plain memory."""
        return None

    def shortcut_for_keys(self, dataset: Any, collate_fn: Any) -> Shortcut | None:
        """Without batching. Its `batch` gets a key, which may hold many indices."""
        return None

    def image_shortcut(self, dataset: Any, defer: bool, in_worker: bool, threads: int) -> Shortcut | None:
        """`dataset` is None if only itself may be asked for samples. With `defer` their leaves may be Deferred."""
        return None

    def index_blocks(self, sampler: Any, batch_size: int) -> Iterator[Any] | None:
        """What iterating the sampler gives, as int64 arrays or Indices."""
        return None

    def index_lists(self, sampler: Any) -> Iterator[list[int]] | None:
        """What iterating a batch sampler gives."""
        return None

    def from_numpy(self, array: Any, /) -> Any:
        raise NotImplementedError

    def stack(self, tensors: Sequence[Any], /) -> Any:
        raise NotImplementedError

    def stack_widely(self, values: Sequence[Any]) -> Any:
        """Tensors, arrays or numbers, as a tensor of doubles."""
        raise NotImplementedError

    def stacking(self, collate_fn: Any, same_everywhere: bool, in_worker: bool) -> Stacking | None:
        """None unless `collate_fn` is the library's default."""
        return None

    def quicker(self, collate_fn: Any) -> Any:
        """A function that gives the same, if it is the library's default for single samples. Else itself."""
        return collate_fn

    def reduce(self, value: Any) -> Any:
        """A pickler's `reducer_override`."""
        return NotImplemented

    def reduce_to_buffer(self, value: Any, on_shared: Callable[[Any], None]) -> Any:
        """The same for a dataset that goes to another machine. `on_shared` gets the memory that the user has shared."""
        return NotImplemented

    def bytes_of(self, memory: Any, /) -> memoryview:
        """A writable view of what `on_shared` got."""
        raise NotImplementedError

    def shared_memory(self) -> Any:
        """Describes what this process has in shared memory, for the `enter_worker` of workers about to start."""
        return None

    def bytes_to_send(self, value: Any) -> memoryview | None:
        """If it is the memory of tensors, and the library wouldn't share that with a new process as it is."""
        return None

    def storage_over(self, array: Any) -> Any:
        """Takes the place of that `value`."""
        raise NotImplementedError

    def bytes_under(self, value: Any) -> memoryview | None:
        """All the memory that it is a view of, if it is a dense tensor on the CPU."""
        return None

    def elements_of(self, value: Any) -> Any:
        """An array with the same bits, if it is such a tensor. It is valid only while nothing is done to that."""
        return None

    def enter_worker(self, seed: int, same_everywhere: bool, shared_memory: Any) -> None:
        pass

    def set_worker_info(self, info: Any, on_read: Callable[[str], bool] | None) -> None:
        """`on_read` gets the name of each field that is read, until it returns True."""

    def seed(self, seed: int) -> None:
        """Seeds the global generator."""

    def keep_generator(self) -> Callable[[], object]:
        """Returns a function that puts the global generator back as it is now."""
        return tuple

    def global_generators(self) -> dict[str, Access]:
        return {}

    def is_global_generator(self, value: Any) -> bool:
        return False

    def access(self, value: Any) -> Access | None:
        """If `value` is one of the library's generators."""
        return None

    def as_generator(self, value: Any) -> Generator | None:
        """Likewise, unless it is the global one or a device's."""
        return None


_NONE = Framework()
_loaded: Framework | None = None
_make: Callable[[], Framework] = Framework


def provide_framework(make: Callable[[], Framework]) -> None:
    """Says how to get the library's Framework, so that no package of the core has to import it."""
    global _make
    _make = make


def load_framework() -> Framework:
    """Imports the library if need be."""
    global _loaded
    if _loaded is None:
        _loaded = _make()
    return _loaded


def is_loaded() -> bool:
    return _loaded is not None


def framework() -> Framework:
    return _loaded or (_NONE if sys.modules.get(LIBRARY) is None else load_framework())
