"""Streams that ask for their rank before they are iterated."""

import torch.distributed as dist


def share():
    return range(30)[dist.get_rank() :: dist.get_world_size()] if dist.is_initialized() else range(99)


AT_IMPORT = share()


class AtImport:
    def __iter__(self):
        return iter(AT_IMPORT)


class WhenUnpickled:
    def __init__(self):
        self.items = ()

    def __setstate__(self, state):
        self.items = share()

    def __iter__(self):
        return iter(self.items)
