"""Many iterators with random kills, interrupts and early drops. Every batch is checked.

Fails on a wrong batch, a hang, a leftover process, or growth in memory or descriptors.
"""

import argparse
import faulthandler
import gc
import logging
import os
import random
import signal
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np

from loaderpool import Loader, WorkerDiedError

HANG_SECONDS = 60


class Ramps:
    def __init__(self, width: int) -> None:
        self.width = width

    def __len__(self) -> int:
        return 48

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        return np.arange(index, index + self.width), index


def children() -> list[int]:
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            if Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1] == str(os.getpid()):
                found.append(int(pid))
    return found


def usage() -> tuple[int, int, int]:
    """Descriptors, mappings, and resident KiB."""
    resident = int(Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0])
    return len(os.listdir("/proc/self/fd")), Path("/proc/self/maps").read_text().count("\n"), resident


def new_loader(rng: random.Random) -> Loader:
    return Loader(
        Ramps(rng.choice([4, 5000, 20_000])),
        batch_size=rng.choice([1, 3, 4]),
        shuffle=True,
        num_workers=rng.randint(1, 3),
        persistent_workers=rng.random() < 0.5,
        pin_memory=rng.random() < 0.2,
        max_restarts=rng.choice([0, 99]),
        multiprocessing_context="fork",
        seed=rng.getrandbits(32),
    )


def check(batch: list[np.ndarray], expected: list[int]) -> None:
    ramps, labels = batch
    if labels.tolist() != expected or not (ramps == labels[:, None] + np.arange(ramps.shape[1])).all():
        raise SystemExit(f"wrong batch: expected samples {expected}")


def one_iterator(loader: Loader, fault: str, rng: random.Random) -> None:
    strike, kept, count = rng.randrange(len(loader)), [], 0
    iterator = iter(loader)
    expected = list(loader.batch_sampler)
    for count, batch in enumerate(iterator, 1):
        check(batch, expected[count - 1])
        if rng.random() < 0.2:
            kept.append((batch, expected[count - 1]))
        if count > strike and fault == "drop":
            break
        if count == strike + 1 and fault == "kill":
            with suppress(ProcessLookupError):  # it may be a finished one, about to be collected
                os.kill(rng.choice(children()), signal.SIGKILL)
    if fault != "drop" and count != len(expected):
        raise SystemExit(f"short epoch: {count} of {len(expected)} batches")
    for pair in kept:
        check(*pair)


def interrupted(loader: Loader, rng: random.Random, timers: list[threading.Timer]) -> None:
    timers.append(threading.Timer(rng.uniform(0.001, 0.02), os.killpg, (0, signal.SIGINT)))
    timers[-1].start()
    with suppress(WorkerDiedError):
        one_iterator(loader, "none", rng)
    for _ in range(500):
        time.sleep(0.01)
    raise SystemExit("an interrupt was lost")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterators", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if os.getpgrp() != os.getpid():
        os.setpgrp()  # the interrupts go to the whole group
    signal.signal(signal.SIGINT, signal.default_int_handler)
    logging.getLogger("loaderpool").setLevel(logging.ERROR)
    rng, outcomes, readings = random.Random(arguments.seed), Counter[str](), []
    timers: list[threading.Timer] = []
    for _ in range(0, arguments.iterators, 10):
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        with new_loader(rng) as loader:
            for fault in rng.choices(["none", "drop", "kill", "interrupt"], k=10):
                try:
                    interrupted(loader, rng, timers) if fault == "interrupt" else one_iterator(loader, fault, rng)
                    outcomes[fault] += 1
                except KeyboardInterrupt:
                    outcomes[fault] += 1
                    timers.pop().join()
                except WorkerDiedError:
                    if loader.max_restarts:
                        raise
                    outcomes["death reported"] += 1
        if children():
            sys.exit(f"workers were left behind: {children()}")
        gc.collect()
        readings.append(usage())
    middle = len(readings) // 2
    early, late = np.median(readings[middle // 2 : middle], axis=0), np.median(readings[-(middle // 2) :], axis=0)
    print(f"{dict(outcomes)}\ndescriptors, mappings and resident KiB: {early.tolist()} early, {late.tolist()} late")
    if (late - early > (0, 30, 8192)).any():
        sys.exit("something grew")
    print("no fault")


if __name__ == "__main__":
    main()
