"""The package on macOS and Windows, where there is no engine: torch's own loader, and a clear error for the rest."""

import functools
import inspect
import sys
import warnings
from collections.abc import Iterable
from typing import Any, NoReturn, TypeVar

T_co = TypeVar("T_co", covariant=True)


def refusal(what: str) -> str:
    return f"{what} works only on Linux, and this system is {sys.platform}. Do without it here."


def stand_ins(package: str, names: Iterable[str]) -> dict[str, type]:
    """Each can be imported, subclassed and named in an annotation or an `except`. Only calling it raises."""

    def stand_in(name: str) -> type:
        if name.endswith("Error"):
            return type(name, (RuntimeError,), {"__module__": package})

        def refuse(*arguments: Any, **keywords: Any) -> NoReturn:
            raise NotImplementedError(refusal(f"{package}.{name}"))

        return type(name, (), {"__module__": package, "__new__": refuse, "__class_getitem__": lambda cls, _: cls})

    return {name: stand_in(name) for name in names}


@functools.cache
def _warn_once() -> None:
    warnings.warn(
        f"loaderpool's engine runs only on Linux. On {sys.platform}, loaderpool.torch.DataLoader is torch's own "
        "loader, with the same batches but without state_dict(). Run on Linux to have the engine.",
        stacklevel=3,
    )


def torchs_loader(stock: Any) -> Any:
    signature = inspect.signature(stock.__init__)

    class DataLoader(stock[T_co]):  # type: ignore[misc]
        __module__, __qualname__ = "loaderpool.torch", "DataLoader"

        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            for name in [name for name in keywords if name not in signature.parameters]:
                if keywords.pop(name) is not None:
                    raise NotImplementedError(refusal(f"torch's DataLoader has no option {name}. loaderpool's"))
            if signature.bind(self, *arguments, **keywords).arguments.get("num_workers") == "auto":
                raise NotImplementedError(refusal('num_workers="auto"'))
            _warn_once()
            super().__init__(*arguments, **keywords)

    functools.update_wrapper(DataLoader.__init__, stock.__init__)  # Lightning rebuilds a loader by its signature
    return DataLoader
