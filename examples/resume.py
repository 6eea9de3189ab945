"""A run that is killed in mid-epoch, and resumes with other workers to exactly the same weights."""

import json
import multiprocessing
import os
import signal
import sys
import tempfile
from pathlib import Path

import numpy as np

import loaderpool

EPOCHS = 3


class NoisyLine:
    def __len__(self) -> int:
        return 400

    def __getitem__(self, index: int) -> tuple[np.ndarray, float]:
        x = np.array([index / 400, 1]) + loaderpool.rng().normal(0, 0.01, 2)
        return x, 3 * index / 400 - 1


def train(checkpoint: Path, workers: int, die_at_step: int | None = None) -> None:
    loader = loaderpool.Loader(NoisyLine(), 16, shuffle=True, seed=0, num_workers=workers)
    saved = {"weights": [0, 0], "epoch": 0, "step": 0, "loader": loader.state_dict()}
    if checkpoint.exists():
        saved = json.loads(checkpoint.read_text())
        print(f"resuming in epoch {saved['epoch']}, after step {saved['step']}, with {workers} workers")
    weights, step = np.array(saved["weights"], float), saved["step"]
    loader.load_state_dict(saved["loader"])

    for epoch in range(saved["epoch"], EPOCHS):
        loader.set_epoch(epoch)  # setting the loaded state's own epoch keeps its position
        for x, y in loader:
            weights -= 0.5 * x.T @ (x @ weights - y) / len(y)
            step += 1
            saved = {"weights": weights.tolist(), "epoch": epoch, "step": step, "loader": loader.state_dict()}
            checkpoint.with_suffix(".new").write_text(json.dumps(saved))
            checkpoint.with_suffix(".new").replace(checkpoint)
            if step == die_at_step:
                os.kill(os.getpid(), signal.SIGKILL)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        unbroken, broken = Path(folder, "unbroken.json"), Path(folder, "broken.json")
        train(unbroken, workers=2)
        doomed = multiprocessing.Process(target=train, args=(broken, 2, 37))
        doomed.start()
        doomed.join()
        print(f"the second run was killed, with exit code {doomed.exitcode}")
        train(broken, workers=3)
        first, second = (json.loads(path.read_text())["weights"] for path in (unbroken, broken))
    print(f"unbroken: {first}\nresumed:  {second}")
    sys.exit(0 if first == second else "The weights differ.")


if __name__ == "__main__":
    main()
