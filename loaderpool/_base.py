"""What `Loader` and `DataLoader` share: everything that they do once their options are set."""

import copy
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import TYPE_CHECKING, Any

from loaderpool import _bridge, _options
from loaderpool._checks import whole_number
from loaderpool._engine import Engine
from loaderpool._order import KeyedOrder
from loaderpool._pinning import Pinner
from loaderpool._plan import Plan
from loaderpool._protocol import Job, Kind
from loaderpool._samplers import read_epoch, sampler_chain, tell_epoch
from loaderpool._stats import Stats

if TYPE_CHECKING:
    from typing_extensions import Self

# The options that `_options.clean` checks. Users may assign them, so every `iter()` checks them again.
CHECKED = (
    "batch_size",
    "num_workers",
    "collate_fn",
    "pin_memory",
    "drop_last",
    "timeout",
    "worker_init_fn",
    "prefetch_factor",
    "persistent_workers",
    "in_order",
    "seed",
    "max_restarts",
    "max_skips",
    "threads_per_worker",
)


class LoaderBase:
    dataset: Any
    sampler: Any
    batch_sampler: Any
    seed: int | None
    _kind: Kind
    _keyed = True
    _engine: Engine
    _iterator: Any  # a persistent loader's; Lightning ends the workers by setting it to None
    _order: KeyedOrder | None = None  # the sampler, if it is of our own making
    _drawn_seed: int | None = None

    if TYPE_CHECKING:

        @property
        def _index_sampler(self) -> Any:
            """What gives each task its keys: the batch sampler, or without batching the sampler."""

    def _plan(self) -> Plan:
        raise NotImplementedError

    def _make_plan(
        self,
        *,
        plain_batches: bool,
        shuffle: str,
        shard: tuple[int, int] | None,
        context: Any,
        make_pinner: Callable[[], Pinner | None],
        for_torch: bool,
    ) -> Plan:
        """`plain_batches` says that the batch sampler does nothing but group its sampler's indices."""
        given = {name: getattr(self, name) for name in CHECKED}
        options = _options.clean(self._kind, given if self._keyed else {**given, "seed": None})
        seed = None if options["seed"] is None else options["seed"] % 2**64
        if self._order is not None and seed is not None:
            self._order.seed = seed
        sampler, group, drop_last = self._index_sampler, None, options["drop_last"]
        if plain_batches:
            sampler, group, drop_last = sampler.sampler, sampler.batch_size, sampler.drop_last
        if isinstance(sampler, KeyedOrder):
            shuffle = "shuffled" if sampler.shuffle else "sequential"
        torch = _bridge.hooks()
        rank, world_size = shard or (torch and torch.distributed_rank()) or (0, 1)
        job = Job(
            dataset=self.dataset,
            kind=self._kind,
            collate_fn=options["collate_fn"],
            worker_init_fn=options["worker_init_fn"],
            batched=self.batch_sampler is not None or options["batch_size"] is not None,
            batch_size=group or options["batch_size"],
            drop_last=drop_last,
            num_workers=options["num_workers"],
            prefetch_factor=options["prefetch_factor"] or 2,
            threads=options["threads_per_worker"],
            for_torch=for_torch,
        )
        return Plan(
            job=job,
            sampler=sampler if self._kind is Kind.MAP else None,
            group=group,
            shuffle=shuffle if self._kind is Kind.MAP else "sequential",
            seed=seed,
            rank=rank,
            world_size=world_size,
            sharded=shard is not None,
            context=context,
            persistent=options["persistent_workers"] and job.num_workers > 0,
            # One rank's state can stand for all only if they all deliver in order.
            in_order=options["in_order"] or self._kind is Kind.FEED or bool(shard and world_size > 1),
            timeout=options["timeout"],
            max_restarts=options["max_restarts"],
            max_skips=options["max_skips"],
            make_pinner=make_pinner if options["pin_memory"] else type(None),
        )

    def _samplers(self) -> list[Any]:
        return sampler_chain(self._index_sampler)

    def set_epoch(self, epoch: int) -> None:
        """Names the next epoch, and passes it on to a sampler or dataset that has `set_epoch`."""
        epoch = whole_number("epoch", epoch)
        samplers = self._samplers()
        tell_epoch([*samplers, self.dataset], epoch)
        self._engine.calendar.overlook(read_epoch(samplers))
        self._engine.calendar.name(epoch)
        self._engine.calendar.dataset_epoch = epoch

    def state_dict(self) -> dict[str, Any]:
        """How far the newest iterator has delivered, as small, JSON-safe data."""
        return self._engine.state(self._samplers(), self._plan).to_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iterator go on from `state`. One that doesn't fit raises ValueError and changes nothing."""
        if isinstance(state, Mapping) and not state:  # torchdata's word for "nothing saved"
            return
        any_seed = self._drawn_seed is not None and self.seed == self._drawn_seed
        seed = self._engine.load(state, self._plan(), any_seed).identity.seed
        if any_seed and seed is not None:
            self.seed = self._drawn_seed = seed
            if self._order is not None:
                self._order.seed = seed

    def stats(self) -> Stats:
        """How the newest iterator has fared."""
        return self._engine.record.freeze(self._engine.store.shared_bytes())

    def close(self) -> None:
        """Ends all workers and frees the unused slabs. Batches stay valid, and a later `iter()` starts anew."""
        self._engine.close()
        self._iterator = None

    def __enter__(self) -> "Self":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterator": None, "_engine": copy.copy(self._engine)}
