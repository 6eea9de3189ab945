"""The stand-ins that traced code gets, and the interface of the values behind them."""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from .trace import Trace

_ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod"]
_COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge"]


class Value:
    """Declines everything. Its methods get what the traced code gave, and return a Value or what that code gets."""

    has_real_model = True  # it is what the code would have in hand

    def __init__(self, trace: Trace, model: Any) -> None:
        self.trace, self.model = trace, model

    def describe(self) -> str:
        name = type(self.model).__name__
        return f"{'an' if name[0] in 'AEIOaeio' or name == 'ndarray' else 'a'} {name}"

    def refuse(self, doing: str) -> NoReturn:
        self.trace.decline(f"{doing} {self.describe()}")

    def attribute(self, name: str) -> Any:
        self.refuse(f"uses .{name} of")

    def index(self, key: Any) -> Any:
        self.refuse("indexes")

    def call(self, /, *arguments: Any, **named: Any) -> Any:
        self.refuse("calls")

    def length(self) -> int:
        self.refuse("takes the length of")

    def iterate(self) -> Iterator[Any]:
        self.refuse("loops over")

    def contains(self, item: Any) -> bool:
        self.refuse("searches")

    def truth(self) -> bool:
        self.refuse("tests")

    def operate(self, name: str, other: Any, reflected: bool = False) -> Any:
        """`name` is one of `operator`'s."""
        self.refuse("computes with")

    def operate_in_place(self, name: str, other: Any) -> Any:
        self.refuse("changes")

    def constant(self) -> Any:
        """The real thing, if it is the same for each sample and nothing can be done to the dataset through it."""
        self.refuse("passes on")

    def as_rows(self) -> Any:
        """Its numbers, as Rows."""
        self.refuse("uses")


class Method(Value):
    has_real_model = False

    def __init__(self, trace: Trace, function: Callable[..., Any]) -> None:
        super().__init__(trace, function)

    def call(self, /, *arguments: Any, **named: Any) -> Any:
        return self.model(*arguments, **named)


class StandIn:
    """It has no attribute of its own that the traced code could come upon."""

    __slots__ = ("value",)
    __array_ufunc__ = None  # so that NumPy's scalars leave the arithmetic to it

    def __init__(self, value: Value) -> None:
        object.__setattr__(self, "value", value)

    def __getattribute__(self, name: str) -> Any:
        return shown(value_of(self).attribute(name))

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        return shown(value_of(self).call(*arguments, **named))

    def __neg__(self) -> Any:
        return shown(value_of(self).operate("neg", 0))


def value_of(stand_in: StandIn) -> Value:
    value: Value = object.__getattribute__(stand_in, "value")
    return value


def shown(result: Any) -> Any:
    """As the traced code gets it."""
    return StandIn(result) if issubclass(type(result), Value) else result


def _forward(special: str, method: str, *first: Any, **named: Any) -> None:
    def forward(self: StandIn, *arguments: Any) -> Any:
        return shown(getattr(value_of(self), method)(*first, *arguments, **named))

    setattr(StandIn, f"__{special}__", forward)


def _forbid(specials: str, doing: str) -> None:
    for special in specials.split():
        setattr(StandIn, f"__{special}__", lambda self, *_: value_of(self).refuse(doing))


for _pair in {"getitem": "index", "len": "length", "iter": "iterate", "contains": "contains", "bool": "truth"}.items():
    _forward(*_pair)
for _name in _ARITHMETIC + _COMPARISONS:
    _forward(_name, "operate", _name)
for _name in _ARITHMETIC:
    _forward(f"r{_name}", "operate", _name, reflected=True)
    _forward(f"i{_name}", "operate_in_place", _name)
_forbid("setattr delattr setitem delitem", "changes")
_forbid("pow rpow abs invert and or xor matmul rmatmul", "computes with")
_forbid("repr str format", "makes text of")
_forbid("hash index int float reversed", "needs the very value of")


def _mapped(given: Any, change: Callable[[Value], Any]) -> Any:
    kind = type(given)
    if kind is StandIn:
        return change(value_of(given))
    if kind is tuple or kind is list:
        return kind(_mapped(each, change) for each in given)
    if kind is dict:
        return {key: _mapped(each, change) for key, each in given.items()}
    return slice(*_mapped((given.start, given.stop, given.step), change)) if kind is slice else given


def models(given: Any) -> Any:
    """What it is for the sample that is being traced."""
    return _mapped(given, lambda value: value.model)


def constants(given: Any) -> Any:
    return _mapped(given, lambda value: value.constant())


def values_in(given: Any) -> list[Value]:
    found: list[Value] = []
    _mapped(given, found.append)
    return found
