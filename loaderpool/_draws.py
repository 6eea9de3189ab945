"""The generators that a sampler draws from: recording them, so that a resume can draw the same again."""

from collections.abc import Callable
from typing import Any, TypeVar

from loaderpool import _bridge, _plain, _random
from loaderpool._stateful import Pass, has_state

_T = TypeVar("_T")

# The steps at which samplers draw. NOW marks a generator's state when the loader's state was taken.
ITER, FIRST, NOW = "iter", "first", "now"


def own_generators(chain: list[Any]) -> dict[str, _random.Access]:
    """The samplers' generators, and the whole state of those that a wrapper hides from the loader."""
    found = {}
    # Counted from the innermost sampler, since frameworks add wrappers.
    for depth, sampler in enumerate(reversed(chain)):
        for name, value in getattr(sampler, "__dict__", {}).items():
            if generator := _random.access(value):
                found[f"{depth}.{name}"] = generator
        if has_state(sampler) and not has_state(chain[0]):
            found[f"{depth}.state_dict()"] = _state_access(sampler)
    return found


def _state_access(sampler: Any) -> _random.Access:
    return _random.Access(lambda: Pass(sampler, None).snapshot(), lambda snapshot: Pass(sampler, snapshot))


class Shadow:
    """Private states that stand in for global generators while an action runs."""

    def __init__(self, states: dict[str, Any] | None = None) -> None:
        self.states = states or {}

    def run(self, action: Callable[[], _T]) -> _T:
        if not self.states:
            return action()
        generators = _random.global_generators()
        real = {name: generators[name].get() for name in self.states}
        try:
            for name, state in self.states.items():
                generators[name].set(state)
            return action()
        finally:
            for name, state in real.items():
                self.states[name] = generators[name].get()
                generators[name].set(state)


class Sequel(Shadow):
    """In stock mode, torch's generator as it was at the checkpoint, for the epochs after a resume.

    It gives way for good once the user restores or reseeds the real one.
    """

    def __init__(self, saved: dict[str, str] | None = None) -> None:
        text = (saved or {}).get(f"{NOW}/torch")
        super().__init__(None if text is None else {"torch": _plain.loads(text)})
        self._seed = _bridge.load().initial_seed() if self.states else None
        self._encoded: tuple[Any, str] = (None, "")
        self.review()

    def review(self) -> None:
        if self.states:
            torch = _bridge.load()
            if torch.initial_seed() != self._seed or torch.GLOBAL_GENERATOR.get() == self.states["torch"]:
                self.states = {}

    def save(self) -> dict[str, str]:
        self.review()
        state = self.states.get("torch") or _bridge.load().GLOBAL_GENERATOR.get()
        if state != self._encoded[0]:
            self._encoded = state, _plain.dumps(state)
        return {f"{NOW}/torch": self._encoded[1]}


class Draws:
    """One epoch's draws. In keyed mode the global generators are seeded, so only a sampler's own are recorded."""

    def __init__(self, chain: list[Any], keyed: bool, replay: dict[str, str], sequel: Shadow) -> None:
        self._own = own_generators(chain)
        self._keyed = keyed
        self._replay = {name: text for name, text in replay.items() if not name.startswith(NOW)}
        self.record = dict(self._replay)
        replays_globals = any("." not in name for name in self._replay)
        self.shadow = Shadow() if replays_globals else sequel

    def forget_own(self) -> None:
        """The sampler has restored itself from a state of its own."""
        self._own = {}

    def step(self, step: str, action: Callable[[], _T]) -> _T:
        for key, text in self._replay.items():
            when, name = key.split("/", 1)
            if when == step and name in self._own:
                self._own[name].set(_plain.loads(text))
            elif when == step and "." not in name:
                self.shadow.states[name] = _plain.loads(text)
        return self.shadow.run(lambda: self._recorded(step, action))

    def _recorded(self, step: str, action: Callable[[], _T]) -> _T:
        generators = self._own if self._keyed else {**_random.global_generators(), **self._own}
        before = {name: generator.get() for name, generator in generators.items()}
        result = action()
        for name, generator in generators.items():
            if generator.get() != before[name]:
                self.record[f"{step}/{name}"] = _plain.dumps(before[name])
        return result
