"""Rows of tokens, packed and mixed from two sources, beside litdata and Grain. And what `Pack` and a resume cost."""

import itertools
import os
import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from bench.isolation import in_fresh_process
from bench.speed import settle

LENGTH, BATCH, WEIGHTS = 2048, 16, [0.7, 0.3]
DOCUMENTS = 80_000, 40_000
WORKERS = 0, 1, 2
SECONDS = 1.5  # of each round


def _lengths(count: int, seed: int) -> np.ndarray:
    """Skewed, as web pages' are: half are under 400 tokens, and the mean is about 650."""
    return np.random.default_rng(seed).lognormal(6, 1, count).astype(np.int64) + 1


def _write_sources(folder: Path) -> None:
    """Each as a Hugging Face table, as a file of uint16 with its offsets, and as litdata's chunks."""
    import datasets
    import pyarrow as pa
    from litdata.streaming import Cache, TokensLoader

    datasets.disable_progress_bars()
    for number, count in enumerate(DOCUMENTS):
        offsets = np.append(0, np.cumsum(_lengths(count, number)))
        tokens = np.random.default_rng(number).integers(1, 50_000, offsets[-1], np.uint16)
        tokens.tofile(folder / f"{number}.bin")
        np.save(folder / f"{number}.npy", offsets)
        column = pa.ListArray.from_arrays(offsets.astype(np.int32), tokens.astype(np.int32))
        datasets.Dataset(pa.table({"input_ids": column})).save_to_disk(folder / f"table{number}")
        cache = Cache(str(folder / f"chunks{number}"), chunk_size=LENGTH * 8192, item_loader=TokensLoader())
        for index, document in enumerate(np.split(tokens, offsets[1:-1])):
            cache[index] = document
        cache.done()
        cache.merge()


class Mapped:
    def __init__(self, folder: Path, number: int) -> None:
        self.path, self.offsets = folder / f"{number}.bin", np.load(folder / f"{number}.npy")
        self.tokens = np.asarray(np.memmap(self.path, np.uint16, "r"))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        return self.tokens[self.offsets[index] : self.offsets[index + 1]]

    def __reduce__(self) -> tuple[Any, ...]:
        return Mapped, (self.path.parent, int(self.path.stem))


def _ours(packs: list[Any], workers: int, stack: ExitStack) -> Iterable[Any]:
    from loaderpool import Mix
    from loaderpool.torch import DataLoader

    return stack.enter_context(DataLoader(Mix(packs, WEIGHTS, 10**9), BATCH, num_workers=workers, seed=0))


def from_tables(folder: Path, workers: int, stack: ExitStack) -> Iterable[Any]:
    from datasets import load_from_disk

    from loaderpool import Pack

    return _ours([Pack(load_from_disk(folder / f"table{n}"), LENGTH) for n in range(2)], workers, stack)


def from_own_class(folder: Path, workers: int, stack: ExitStack) -> Iterable[Any]:
    from loaderpool import Pack

    sources = [Mapped(folder, number) for number in range(2)]
    return _ours([Pack(each, LENGTH, lengths=np.diff(each.offsets)) for each in sources], workers, stack)


def litdata(folder: Path, workers: int, stack: ExitStack) -> Iterable[Any]:
    from litdata import CombinedStreamingDataset, StreamingDataLoader, StreamingDataset, TokensLoader

    sources = [
        StreamingDataset(str(folder / f"chunks{n}"), item_loader=TokensLoader(LENGTH), shuffle=True) for n in range(2)
    ]
    mixed = CombinedStreamingDataset(sources, weights=WEIGHTS, iterate_over_all=False)
    loader = StreamingDataLoader(mixed, batch_size=BATCH, num_workers=workers, persistent_workers=workers > 0)
    return itertools.chain.from_iterable(itertools.repeat(loader))


def _as_example(tokens: np.ndarray) -> dict[str, np.ndarray]:
    return {"input_ids": tokens}


def grain(folder: Path, workers: int, stack: ExitStack) -> Iterable[Any]:
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    sources = [grain.MapDataset.source(Mapped(folder, n)).shuffle(seed=n).repeat().map(_as_example) for n in range(2)]
    documents = grain.MapDataset.mix(sources, WEIGHTS).to_iter_dataset(grain.ReadOptions(0, 0))
    rows = grain.experimental.ConcatThenSplitIterDataset(documents, length_struct={"input_ids": LENGTH}).batch(BATCH)
    batches = iter(rows.mp_prefetch(grain.MultiprocessingOptions(workers)) if workers else rows)
    stack.callback(batches.close)
    return batches


PEERS = {
    "loaderpool, Hugging Face tables": from_tables,
    "loaderpool, a class over memory maps": from_own_class,
    "litdata": litdata,
    "Grain": grain,
}


def _rate(peer: str, folder: Path, workers: int) -> float:
    with ExitStack() as stack:
        batches = iter(PEERS[peer](folder, workers, stack))
        tokens = first["input_ids"] if isinstance(first := next(batches), dict) else first
        if tuple(tokens.shape) != (BATCH, LENGTH) or not np.asarray(tokens).all():
            raise SystemExit(f"{peer} delivered something else than full rows")
        for _ in range(2):  # the first is a run-up
            rows, started = 0, time.perf_counter()
            while (spent := time.perf_counter() - started) < SECONDS:
                rows += BATCH * sum(1 for _ in itertools.islice(batches, 8))
        return rows / spent


def _timed(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def _costs(rounds: int) -> dict[str, str]:
    import datasets
    import pyarrow as pa

    from bench.report import duration
    from loaderpool import Loader, Mix, Pack

    # Chunks of 1,000 documents, as `map` writes them. They share their tokens, which Pack doesn't read.
    offsets = np.append(0, np.cumsum(_lengths(1000, 0))).astype(np.int32)
    tokens = pa.array(np.ones(offsets[-1], np.int32))
    column = pa.chunked_array([pa.ListArray.from_arrays(offsets.copy(), tokens) for _ in range(10_000)])
    table = datasets.Dataset(datasets.table.InMemoryTable(pa.table({"input_ids": column})), fingerprint="ten million")
    seconds = statistics.median(_timed(lambda: Pack(table, LENGTH)) for _ in range(rounds))
    tracemalloc.start()
    pack = Pack(table, LENGTH)
    kept, peak = (size / len(table) for size in tracemalloc.get_traced_memory())
    tracemalloc.stop()

    def resume(epoch: int) -> float:
        first, second = (Loader(Mix([pack], [1], 10**6), BATCH, seed=0, shard=(0, ranks)) for ranks in (2, 3))
        first.set_epoch(epoch)
        next(iter(first))
        state = first.state_dict()
        return _timed(lambda: (second.load_state_dict(state), next(iter(second))))

    early, late = (statistics.median(resume(epoch) for _ in range(9 * rounds)) for epoch in (0, 10**6))
    return {
        "`Pack` of 10 million documents": duration(seconds),
        "Bytes a document, kept / peak": f"{kept:.1f} / {peak:.1f}",
        "A resume after 32 rows": duration(early),
        "After 10¹² rows": duration(late),
    }


def measure(rounds: int) -> dict[str, Any]:
    os.environ |= {"LITDATA_DISABLE_VERSION_CHECK": "1", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    rates: dict[str, list[list[float]]] = {peer: [[] for _ in WORKERS] for peer in PEERS}
    with tempfile.TemporaryDirectory() as folder:
        in_fresh_process(_write_sources, Path(folder))
        for _, peer, workers in itertools.product(range(rounds), PEERS, WORKERS):
            settle()
            rates[peer][workers].append(in_fresh_process(_rate, peer, Path(folder), workers))
    medians = {peer: [statistics.median(each) for each in by_workers] for peer, by_workers in rates.items()}
    return {"rates": medians, "costs": in_fresh_process(_costs, rounds)}
