"""The public methods that `Loader` and `DataLoader` share."""

import copy
from collections.abc import Mapping
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from loaderpool._compat import Framework, provide_framework
from loaderpool._engine import Engine, LoaderPosition
from loaderpool._errors import show
from loaderpool._options import Options, whole_number
from loaderpool._pipeline import BatchInfo, Stats
from loaderpool._replay import replay

if TYPE_CHECKING:
    from typing_extensions import Self


def _torch_framework() -> Framework:
    from loaderpool.torch._framework import TorchFramework

    return TorchFramework()


provide_framework(_torch_framework)


class _LastBatch:
    """The newest batch's `epoch`, `number` (from 0) and `indices` (None for a stream), or None before the first."""

    # Not a property, which would refuse a subclass's own attribute of this name.
    def __get__(self, loader: "LoaderBase | None", kind: type | None = None) -> BatchInfo | None:
        return self if loader is None else loader._loaderpool.kept.history.last_batch()  # type: ignore[return-value]


class _Position:
    """The `epoch` that a state would go on in, and how many of its `batches` are done, as for a progress bar.

    After a resume with another batch size or number of ranks, `len(loader) - batches` are still what is left.
    """

    def __get__(self, loader: "LoaderBase | None", kind: type | None = None) -> LoaderPosition:
        return self if loader is None else loader._loaderpool.position(loader)  # type: ignore[return-value]


class LoaderBase:
    """Each option is an attribute."""

    dataset: Any
    sampler: Any
    batch_sampler: Any
    seed: int | None
    _loaderpool: Engine
    _iterator: Any  # a persistent loader's; Lightning ends the workers by setting it to None
    last_batch = _LastBatch()
    position = _Position()

    if TYPE_CHECKING:

        def __getattr__(self, option: str) -> Any: ...

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "num_workers" and isinstance(value, str):
            value = Options.check(name, value)
        super().__setattr__(name, value)

    def set_epoch(self, epoch: int) -> None:
        """Says which epoch comes next, and passes that on to a sampler or dataset that has `set_epoch`.

        Without this call, each `iter()` is the next epoch. After `load_state_dict`, setting the `epoch` that the state
        is in keeps its position.
        """
        engine, epoch = self._loaderpool, whole_number("epoch", epoch)
        with engine.kept.ignoring_changes() if hasattr(self.dataset, "set_epoch") else nullcontext():
            engine.tracker.counter.set_epoch(engine.samplers(self), self.dataset, epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last delivered batch, as a small dict of JSON types, for `load_state_dict`.

        It is cheap enough to take at every step. With a seed, a resume repeats the order and the augmentation; without
        one, only the order.
        """
        return self._loaderpool.state(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iterator go on from `state`, which `state_dict` gave. `{}` changes nothing.

        Raises:
            ValueError: The state doesn't fit this loader, as with another seed. The loader stays as it was.
        """
        if not isinstance(state, Mapping) or state:  # {} is torchdata's word for "nothing saved"
            self._loaderpool.load(self, state)

    def replay(self, epoch: int, number: int) -> Any:
        """Makes a batch again, with the random numbers that it had, and changes nothing.

        It does so in this process, unless there is a `worker_init_fn` or the dataset asks which worker it is in.

        Args:
            epoch: The batch's epoch, as in `last_batch`.
            number: Its number in that epoch, from 0.

        Raises:
            ValueError: The batch can't be made exactly. That takes a seed and a map-style dataset.
        """
        plan, history = self._loaderpool.plan(self), self._loaderpool.kept.history
        return replay(plan, history, whole_number("epoch", epoch), whole_number("number", number))

    def stats(self) -> Stats:
        """Where the newest iterator's time went, and what it skipped. Print it for a table and a line of advice."""
        return self._loaderpool.kept.stats()

    def close(self) -> None:
        """Ends all workers and frees unused memory. Batches stay valid, and a later `iter()` starts anew."""
        self._loaderpool.close()
        self._iterator = None

    def __repr__(self) -> str:
        if "_loaderpool" not in vars(self) or not hasattr(self, "batch_sampler"):  # it is still being built
            return object.__repr__(self)
        values = {name: getattr(self, name, None) for name in Options.names() if name != "prefetch_factor"}
        shown = {"batch_size": self.batch_size} | {
            name: value
            for name, value in values.items()
            if isinstance(value, int | float) and value != getattr(Options, name)
        }
        shown |= {name: value for name in ("shard", "cluster") if (value := getattr(self._loaderpool, name))}
        settings = "".join(f", {name}={show(value)}" for name, value in shown.items())
        return f"{type(self).__name__}(<{type(self.dataset).__name__}>{settings})"

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterator": None, "_loaderpool": copy.copy(self._loaderpool)}
