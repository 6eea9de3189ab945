"""Making one batch again: on the calling thread, or in new workers if it may depend on being in one.

It is made twice, in each worker if there are any, and refused if the results differ. The loader and the global
generators stay as they were, and the batch stays on the CPU.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from loaderpool._batch import encode
from loaderpool._errors import ignoring
from loaderpool._marks import Mark
from loaderpool._pipeline import EpochRecord, History, Plan, settings_of, shown_epoch, wait_for_replies
from loaderpool._pools import InlinePool
from loaderpool._protocol import EpochStart, Outcome, Reply, Task, WorkerSpec, worker_info
from loaderpool._random import OwnedGenerators

_INEXACT = "The batch can't be made exactly, since it {}."
_OWN_GENERATOR = "draws from {}. Draw from loaderpool.rng()"


def _find_task(plan: Plan, history: History, epoch: int, number: int) -> Task:
    source = plan.source
    now = shown_epoch(source.dataset)
    settings = settings_of(source, plan.randomness.seed, source.size())
    record = history.record_of(epoch) or EpochRecord(settings, Mark(), None if now is None else epoch)
    latest = history.dataset_epoch if now is None else now
    if record.dataset_epoch not in (None, latest):
        raise ValueError(f"The dataset was set to epoch {record.dataset_epoch} then. Call its set_epoch first.")
    for name, then in record.settings.items():
        if then != settings[name]:
            raise ValueError(f"In epoch {epoch} {name} was {then}, and now it is {settings[name]}.")
    return _copy(history.find(epoch, number) or source.task_at(epoch, number, record.start))


def _copy(seen: Task) -> Task:
    task = Task(seen.number, seen.place, seen.indices, seen.names)
    task.omit = seen.omit
    return task


def _contents(batch: Any) -> bytes | None:
    with ignoring(Exception):
        return encode(batch).to_bytes()
    return None


def replay(plan: Plan, history: History, epoch: int, number: int) -> Any:
    source, seed = plan.source, plan.randomness.seed
    if seed is None:
        raise ValueError("replay needs a loader with a seed: without one, a batch's draws depend on those before it")
    if not source.has_indices:
        raise ValueError("replay needs a map-style dataset: a stream can be read only once, and in order")
    task = _find_task(plan, history, epoch, number)
    options = replace(source.options, threads_per_worker=1, shortcuts=False)
    spec = WorkerSpec(0, source.role, source.dataset, options, source.inputs.batched, plan.needs_framework)
    start = EpochStart(source.seeds(seed, epoch), options.followed(), epoch=epoch, replays=True)
    if not options.num_workers:
        return _make_here(spec, start, task)
    if options.worker_init_fn is None:
        info = worker_info.WorkerInfo(0, options.num_workers, start.seeds.base, source.dataset)
        with suppress(worker_info.NeedsWorker), worker_info.pretending(info):
            return _make_here(spec, start, task)
    # Any worker may have made it, and a persistent one was set up with an earlier epoch's seeds.
    setups = [start, replace(start, seeds=source.seeds(seed, epoch + 1))][: 1 + options.persistent_workers]
    first, *others = (batch for setup in setups for batch in _make_in_workers(plan, spec, [setup, start], task))
    expected = _contents(first)
    if any(_contents(other) != expected for other in others):
        raise ValueError(_INEXACT.format("depends on which worker makes it, or on what that has made before"))
    return first


def _make_here(spec: WorkerSpec, start: EpochStart, task: Task) -> Any:
    def make() -> Any:
        pool = InlinePool()
        try:
            pool.start([replace(spec, options=replace(spec.options, num_workers=0))])
            pool.begin([start])
            pool.submit(0, task)
            (reply,) = pool.inbox.collect([])
        finally:
            pool.close()
        return _open(reply)

    owned = OwnedGenerators(spec.roots)
    before = owned.states()
    try:
        batch, states = make(), owned.states()
        # Making it twice shows any state. A generator that is seeded for each sample ends where it ended before.
        differs = _contents(batch) != _contents(make())
        if drawn_from := owned.moved_since(states):
            raise ValueError(_INEXACT.format(_OWN_GENERATOR.format(drawn_from[0])))
        if differs:
            raise ValueError(_INEXACT.format("comes out differently each time. Draw from loaderpool.rng()"))
    finally:
        owned.restore(before)
    return batch


def _make_in_workers(plan: Plan, spec: WorkerSpec, starts: list[EpochStart], task: Task) -> Iterator[Any]:
    """Twice in each. A worker watches the dataset's own generators during its second batch."""
    pool, workers = plan.make_pool(), range(spec.options.num_workers)
    try:
        pool.start([replace(spec, id=worker) for worker in workers])
        for start in starts:
            pool.begin([start for _ in workers])
        for _ in range(2):
            for worker in workers:
                pool.submit(worker, _copy(task))
            for reply in wait_for_replies(pool, len(workers), spec.options.timeout):
                if reply.notes and reply.notes.drew_from:
                    raise ValueError(_INEXACT.format(_OWN_GENERATOR.format(reply.notes.drew_from)))
                yield _open(reply)
    finally:
        pool.close()


def _open(reply: Reply) -> Any:
    if reply.outcome != Outcome.BATCH:
        raise reply.open()
    if not reply.samples and reply.notes and reply.notes.skipped:
        raise next(iter(reply.notes.skipped.values()))
    return reply.open()
