"""Another library's built loader, on our engine."""

import functools
from typing import Any, TypeVar

import torch.utils.data

from loaderpool._compat import Known
from loaderpool._errors import warn
from loaderpool._options import Options

from . import _accelerate, _private
from ._engine import MORE_OPTIONS
from ._loader import BYPASSED, DataLoader, arguments_of
from ._samplers import shuffle_of

_Loader = TypeVar("_Loader", bound=torch.utils.data.DataLoader[Any])
_PLAIN = torch.utils.data.DataLoader, DataLoader


def _state_with(loader: Any, options: dict[str, Any]) -> dict[str, Any]:
    """The loader's attributes, and over them those that ours would have with the same arguments."""
    arguments = arguments_of(loader)
    if options.get("seed") is not None:
        arguments["generator"] = None
        if (shuffle := shuffle_of(arguments.get("sampler"), loader.dataset)) is not None:
            arguments.update(shuffle=shuffle, sampler=None)
    theirs = {*Options.names(ours=True), *MORE_OPTIONS} & vars(loader).keys() - options.keys()
    ours = vars(DataLoader(loader.dataset, **arguments | options))
    if ours["_loaderpool"].own_sampler is None and "_loaderpool" in vars(loader):  # it follows the new seed too
        ours["_loaderpool"].own_sampler = getattr(loader._loaderpool, "own_sampler", None)
    if type(loader) not in _PLAIN:  # Lightning has noted the arguments of that call, and must keep those of theirs
        theirs |= {name for name in ours if name.startswith("__pl_")}
    return {**vars(loader), **{name: value for name, value in ours.items() if name not in theirs}}


def _with_engine(kind: type, options: dict[str, Any]) -> type:
    if kind in _PLAIN:
        return DataLoader

    @functools.wraps(kind.__init__)  # type: ignore[misc]
    def rebuild(self: Any, *arguments: Any, **keywords: Any) -> None:
        """Lightning makes a loader anew from its class's own arguments, and the options must survive that."""
        kind.__init__(self, *arguments, **keywords)  # type: ignore[misc]
        vars(self).update(_state_with(self, options))

    def assign(self: Any, name: str, value: Any) -> None:
        super(adopted, self).__setattr__(name, value)
        if (
            name in Options.names(ours=True)
            and "_loaderpool" in vars(self)
            and (name != "seed" or self._loaderpool.keyed)
        ):
            options[name] = value

    def reduce(self: Any) -> tuple[Any, ...]:
        return _blank, (kind, options), self.__getstate__()

    members = {"__init__": rebuild, "__reduce__": reduce, "__setattr__": assign, "__module__": kind.__module__}
    adopted: Any = type(kind.__name__, (kind,) if issubclass(kind, DataLoader) else (kind, DataLoader), members)
    return adopted  # type: ignore[no-any-return]


def _blank(kind: type, options: dict[str, Any]) -> Any:
    return object.__new__(_with_engine(kind, options))


def adopt(loader: _Loader, **options: Any) -> _Loader:
    """Gives another library's loader loaderpool's workers, options and methods.

    Args:
        loader: A `torch.utils.data.DataLoader`, or an instance of a subclass. It is left as it is.
        **options: Those of `DataLoader`, such as `max_skips=10`. With `seed`, a plain shuffle follows that seed.

    Returns:
        A copy that is still an instance of the loader's class.
    """
    if not isinstance(loader, torch.utils.data.DataLoader):
        raise TypeError(
            f"adopt takes a torch DataLoader, but got a {type(loader).__name__}. If that wraps one, adopt the one "
            "inside, or call loaderpool.torch.install()."
        )
    if Known.WRAPPER.includes(loader):
        return _accelerate.adopt_copy(loader, options)  # type: ignore[no-any-return]
    if isinstance(loader, DataLoader):
        options = _accelerate.options_of(loader) | options
    adopted: _Loader = _blank(type(loader), options)
    vars(adopted).update(_state_with(loader, options))
    if any(isinstance(value, _private.BaseDataLoaderIter) for value in vars(adopted).values()):
        warn(BYPASSED.format(type(loader).__name__))  # it took its one iterator when it was built
    return adopted
