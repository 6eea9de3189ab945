"""The generators that a sampler draws from: recording them, so that a resume can draw the same again."""

from collections.abc import Callable
from typing import ClassVar, TypeVar

from loaderpool._compat import Access
from loaderpool._marks import Draws, Snapshot, Start

from .sampler_chain import SamplerChain

_T = TypeVar("_T")

ITER, FIRST = "iter", "first"  # the steps at which samplers draw


class RngLog:
    """One pass's record of the samplers' own generators. Each Randomness adds what it does about the global ones."""

    repeatable: ClassVar[bool] = False  # the sampler's draws don't depend on when it is read

    def __init__(self, samplers: SamplerChain, start: Start) -> None:
        self._samplers, self._own = samplers, samplers.generators
        self._replay, self._record = dict(start.draws), start.draws

    @property
    def leaves_reads_alone(self) -> bool:
        """Whether `read` does nothing but run its action, after the first."""
        return False

    def give_way(self) -> None:
        """The sampler is about to load a state from within the pass, which may include its generators."""
        self._restore(FIRST)
        self._restore(ITER)
        self._own, self._record = {}, {}

    def at_iter(self, action: Callable[[], object]) -> None:
        """Runs `action`, which calls iter() on a batch sampler, if that isn't to wait for the first read."""

    def read(self, number: int, first: bool, action: Callable[[], _T]) -> _T:
        """Runs `action`, which reads batch `number` from the sampler."""
        return self._step(FIRST, action) if first else action()

    def _step(self, step: str, action: Callable[[], _T], also: dict[str, Access] | None = None) -> _T:
        self._restore(step)
        watched = self._own | (also or {})
        before = {name: generator.get() for name, generator in watched.items()}
        # All are recorded for now, in case it is interrupted.
        self._record.update({f"{step}/{name}": Snapshot((before[name],)) for name in watched})
        result = action()
        for name, generator in watched.items():
            may_move_later = step == FIRST and name in self._own
            if not may_move_later and ((now := generator.get()) is before[name] or now == before[name]):
                self._record.pop(f"{step}/{name}", None)
        return result

    def _restore(self, step: str) -> None:
        set_generators(
            self._own, {name: self._replay[key] for name in self._own if (key := f"{step}/{name}") in self._replay}
        )


def get_generators(generators: dict[str, Access]) -> Draws:
    return {name: Snapshot((generator.get(),)) for name, generator in generators.items()}


def set_generators(generators: dict[str, Access], states: Draws) -> None:
    for name, generator in generators.items():
        if name in states:
            generator.set(states[name].value())
