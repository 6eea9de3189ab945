"""The generators that a sampler draws from: recording them, so that a resume can draw the same again."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, TypeVar

from loaderpool._common import Access, Pass, Snapshot, generators, plain, stateful

from .sampler_chain import SamplerChain

_T = TypeVar("_T")

# The steps at which samplers draw. NOW marks a generator's state when the loader's state was taken.
ITER, FIRST, NOW = "iter", "first", "now"
HIDDEN = "state_dict()"


class RngLog:
    """One epoch's record of the samplers' own generators. Each Randomness adds what it does about the global ones."""

    repeatable: ClassVar[bool] = False  # the sampler's draws don't depend on when it is read

    def __init__(self, samplers: SamplerChain, replay: dict[str, str]) -> None:
        self._samplers = samplers
        self._replay = replay
        self._record: dict[str, Any] = {}
        self._texts = {key: text for key, text in replay.items() if not key.startswith(NOW)}
        # Whether the samplers' last pass was left unfinished.
        self.broken_off = any(HIDDEN in key and "broken_off" in text for key, text in replay.items())
        # Counted from the innermost sampler, since frameworks add wrappers.
        self.generators = {
            f"{depth}.{name}": generator
            for depth, sampler in enumerate(reversed(samplers))
            for name, value in getattr(sampler, "__dict__", {}).items()
            if (generator := generators.access(value))
        }
        # The whole state of a sampler that a wrapper hides from the loader is recorded like a generator's.
        hidden = {
            f"{depth}.{HIDDEN}": Access(partial(self._hidden_state, sampler), partial(_restore_hidden, sampler))
            for depth, sampler in enumerate(reversed(samplers))
            if stateful.has_state(sampler) and not stateful.has_state(samplers[0])
        }
        self._own = hidden | self.generators

    def _hidden_state(self, sampler: Any) -> Snapshot | None:
        return Pass(sampler).snapshot_between(self.broken_off)

    @property
    def leaves_reads_alone(self) -> bool:
        """Whether `read` does nothing but run its action, after the first."""
        return False

    def forget_own(self) -> None:
        """The sampler has restored itself from a state of its own."""
        self._own = {}

    def at_iter(self, action: Callable[[], object]) -> None:
        """Runs `action`, which calls iter() on a batch sampler, if that isn't to wait for the first read."""

    def read(self, number: int, first: bool, action: Callable[[], _T]) -> _T:
        """Runs `action`, which reads batch `number` from the sampler."""
        return self._step(FIRST, action) if first else action()

    def _step(self, step: str, action: Callable[[], _T], also: dict[str, Access] | None = None) -> _T:
        self.restore(step)
        watched = self._own | (also or {})
        before = {name: generator.get() for name, generator in watched.items()}
        self._record |= {f"{step}/{name}": before[name] for name in watched}  # all, in case it is interrupted
        result = action()
        for name, generator in watched.items():
            if (now := generator.get()) is before[name] or now == before[name]:
                self._record.pop(f"{step}/{name}", None)
        return result

    def restore(self, step: str) -> None:
        for name, generator in self._own.items():
            if text := self._replay.get(f"{step}/{name}"):
                generator.set(plain.loads(text))

    def saved(self) -> dict[str, str]:
        record, self._record = self._record, {}
        self._texts = self._texts | {key: _text(state) for key, state in record.items()}
        return self._texts

    def now(self) -> dict[str, str]:
        return {f"{NOW}/{name}": _text(generator.get()) for name, generator in self._own.items()}


def _restore_hidden(sampler: Any, text: str | None) -> None:
    stateful.restore(sampler, Snapshot(text))


def _text(state: Any) -> str:
    return plain.dumps(state.text if isinstance(state, Snapshot) else state)
