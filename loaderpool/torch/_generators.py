"""torch's generators on the CPU."""

from typing import Any

import torch

from loaderpool._compat import Access, Generator

from . import _private

_FIRST_WORD = 24  # its offset in a state


def access_to(generator: torch.Generator) -> Access:
    return Access(
        lambda: generator.get_state().numpy().tobytes(),
        lambda state: generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
    )


class TorchGenerator(Generator):
    def __init__(self, generator: torch.Generator) -> None:
        self._generator, self._access = generator, access_to(generator)
        self.memory = _private.memory_of(generator)

    def get(self) -> Any:
        return self._access.get()

    def set(self, state: Any) -> None:
        self._access.set(state)

    def seed(self, key: int) -> None:
        self._generator.manual_seed(key >> 1)

    def marked(self, state: Any) -> Any:
        return state[:_FIRST_WORD] + bytes([state[_FIRST_WORD] ^ 1]) + state[_FIRST_WORD + 1 :]

    def is_just_seeded(self) -> bool:
        return bool(self.get() == access_to(torch.Generator().manual_seed(self._generator.initial_seed())).get())
