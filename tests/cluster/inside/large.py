"""A dataset that reports on its worker's memory, in a module that imports little."""

import os

import numpy as np
from support import kilobytes, mappings

from loaderpool import SharedList


class Large:
    def __init__(self):
        self.rows, self.names = np.ones((8, 1 << 20)), SharedList(str(i % 10) * (1 << 20) for i in range(64))

    def __len__(self):
        return 8

    def __getitem__(self, index):
        ((file, size),) = mappings("loaderpool-dataset").items()
        self.rows[index, 0] = 0  # stays in this worker
        total = self.rows.sum() + sum(map(len, self.names))
        return os.getpid(), file, size >> 20, kilobytes("RssAnon") >> 10, total
