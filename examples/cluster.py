"""Loads on a Ray cluster, and checks that the batches are those of this machine.

Run it on one of the cluster's nodes, or with RAY_ADDRESS set. It needs loaderpool[ray] there, and two free CPUs.
"""

import numpy as np
import ray

from loaderpool import Loader, rng
from loaderpool.ray import RayCluster


class Spectrograms:
    """Of a noisy tone. It is defined in the script, so it is sent to the nodes along with its data."""

    def __init__(self, count: int) -> None:
        self.pitches = np.linspace(100, 4000, count)

    def __len__(self) -> int:
        return len(self.pitches)

    def __getitem__(self, index: int) -> tuple[np.ndarray, float]:
        sound = np.sin(self.pitches[index] * np.linspace(0, 2 * np.pi, 16384)) + rng().normal(0, 0.3, 16384)
        return np.abs(np.fft.rfft(sound.reshape(64, 256))).astype(np.float32), self.pitches[index]


if __name__ == "__main__":
    ray.init("auto")
    dataset = Spectrograms(1024)
    here = Loader(dataset, 32, shuffle=True, seed=0)
    cluster = RayCluster(num_cpus=1)
    with Loader(
        dataset, 32, True, seed=0, num_workers=2, persistent_workers=True, max_restarts=2, cluster=cluster
    ) as there:
        for _ in range(2):
            for (ours, _), (theirs, _) in zip(here, there, strict=True):
                assert np.array_equal(ours, theirs)
        print(there.stats())
    print("The cluster made the same batches.")
