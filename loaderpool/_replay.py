"""Making one batch again, on the calling thread."""

import dis
from dataclasses import replace
from typing import Any

from loaderpool._batch import encode
from loaderpool._common import (
    EpochStart,
    KeyedSeeds,
    Mark,
    Outcome,
    OwnedGenerators,
    Task,
    WorkerSpec,
    ignoring,
    stateful,
)
from loaderpool._pipeline import EpochRecord, History, Plan, settings_of
from loaderpool._pools import InlinePool


def _find_task(plan: Plan, history: History, epoch: int, number: int) -> Task:
    source = plan.source
    now = stateful.epoch_of(source.dataset) if hasattr(source.dataset, "set_epoch") else None
    settings = settings_of(source, plan.randomness.seed, source.size())
    record = history.record_of(epoch) or EpochRecord(settings, Mark(), None if now is None else epoch)
    latest = history.dataset_epoch if now is None else now
    if record.dataset_epoch not in (None, latest):
        raise ValueError(f"The dataset was set to epoch {record.dataset_epoch} then. Call its set_epoch first.")
    for name, then in record.settings.items():
        if then != settings[name]:
            raise ValueError(f"In epoch {epoch} {name} was {then}, and now it is {settings[name]}.")
    seen = history.find(epoch, number) or source.task_at(epoch, number, record.start)
    task = Task(number)
    task.place, task.indices, task.omit = seen.place, seen.indices, seen.omit
    return task


def _sets_something_up(worker_init_fn: Any) -> bool:
    """Most only seed, which a keyed batch does again anyhow. MONAI's does that through the dataset."""
    function = getattr(worker_init_fn, "func", worker_init_fn)
    if not hasattr(function, "__code__") or str(function.__module__).startswith("monai."):
        return False
    steps = dis.get_instructions(function)
    return any(step.opname in ("STORE_ATTR", "STORE_GLOBAL") or step.argval == "dataset" for step in steps)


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
    if source.options.num_workers and _sets_something_up(source.options.worker_init_fn):
        raise ValueError(
            "The worker_init_fn changes the dataset or a global, and replay can't run it here. Set things up yourself, "
            "and replay on a loader without it."
        )
    task = _find_task(plan, history, epoch, number)
    options = replace(source.options, num_workers=0, threads_per_worker=1, shortcuts=False)
    spec = WorkerSpec(0, source.role, source.dataset, options, source.inputs.batched, plan.needs_framework)
    start = EpochStart(KeyedSeeds(seed, epoch, source.rank, source.inputs.shard is not None), options.followed())
    owned = OwnedGenerators(spec.roots, reseeded=True)
    try:
        batch, moves = _make(spec, start, task), owned.moves()
        # Making it twice shows any state. A generator that is seeded for each sample ends where it ended before.
        differs = _contents(batch) != _contents(_make(spec, start, task))
        drawn_from = [path for path, move in owned.moves().items() if move != moves.get(path)]
        if drawn_from or differs:
            cause = f"draws from {drawn_from[0]}" if drawn_from else "comes out differently each time"
            raise ValueError(f"The batch can't be made exactly, since it {cause}. Draw from loaderpool.rng().")
    finally:
        owned.restore()
    return batch


def _make(spec: WorkerSpec, start: EpochStart, task: Task) -> Any:
    pool = InlinePool()
    try:
        pool.start([spec])
        pool.begin([start])
        pool.submit(0, task)
        (reply,) = pool.inbox.collect([])
    finally:
        pool.close()
    if reply.outcome != Outcome.BATCH:
        raise reply.open()
    if not reply.samples and reply.notes and reply.notes.skipped:
        raise next(iter(reply.notes.skipped.values()))
    return reply.open()
