"""A language model that trains under torchrun, is killed, and goes on with another number of ranks.

Run it with plain `python`. It starts torchrun itself: on two ranks, and then on three.
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from loaderpool import Mix, Pack
from loaderpool.torch import DataLoader

WORDS, LENGTH, ROWS_A_STEP, STEPS = 64, 32, 12, 40


def corpus() -> Mix:
    """Two languages: one counts up in ones, and the other in threes."""
    rng = np.random.default_rng(0)
    sources = [
        [(rng.integers(WORDS) + by * np.arange(rng.integers(5, 60))) % WORDS for _ in range(400)] for by in (1, 3)
    ]
    packs = [Pack([{"input_ids": tokens, "labels": tokens} for tokens in source], LENGTH) for source in sources]
    return Mix(packs, [0.7, 0.3], size=ROWS_A_STEP * STEPS)


def train(checkpoint: Path, die_at_step: int) -> None:
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    loader = DataLoader(corpus(), ROWS_A_STEP // ranks, num_workers=1, seed=0, shard="auto")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(WORDS, WORDS))  # each word's next word
    optimizer = torch.optim.Adam(model.parameters(), 0.2)
    parts, trained_on = {"model": model, "optimizer": optimizer, "loader": loader}, []
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        trained_on = saved["rows"]

    for step, batch in enumerate(loader, loader.position.batches + 1):
        # No document's first token follows from the one before it.
        labels = batch["labels"].masked_fill(batch["position_ids"] == 0, -100)
        loss = torch.nn.functional.cross_entropy(model(batch["input_ids"][:, :-1]).mT, labels[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        # The rows are kept only to show, in the end, that each came once.
        dist.all_gather(rows := [torch.empty_like(labels) for _ in range(ranks)], batch["input_ids"])
        trained_on += torch.cat(rows).tolist()
        if rank == 0 and step % 5 == 0:  # rank 0's state stands for all
            print(f"step {step} on {ranks} ranks: loss {loss:.2f}", flush=True)
            saved = {name: part.state_dict() for name, part in parts.items()}
            torch.save(saved | {"rows": trained_on}, checkpoint.with_suffix(".new"))
            checkpoint.with_suffix(".new").replace(checkpoint)
        if rank == 0 and step == die_at_step:
            print(f"killed in step {step}", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
    dist.destroy_process_group()


def torchrun(ranks: int, checkpoint: Path, die_at_step: int = 0) -> str:
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *address]
    return subprocess.run([*launcher, __file__, checkpoint, str(die_at_step)], stderr=subprocess.PIPE, text=True).stderr


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = Path(folder, "last.pt")
        errors = torchrun(2, checkpoint, die_at_step=17) + torchrun(3, checkpoint)
        trained_on = torch.load(checkpoint)["rows"] if checkpoint.exists() else None
    if trained_on != [row["input_ids"].tolist() for row in corpus()]:
        sys.exit(f"{errors}The model wasn't trained on the mixture's rows.")
    print(f"The model was trained on all {len(trained_on)} rows, each once and in order.")


if __name__ == "__main__":
    train(Path(sys.argv[1]), int(sys.argv[2])) if sys.argv[1:] else main()
