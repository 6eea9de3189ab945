"""Walking the containers of a sample or a batch."""

import copy
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping, MutableMapping, MutableSequence, Sequence
from functools import partial
from typing import Any

import numpy as np

from loaderpool._compat import framework
from loaderpool._errors import ignoring, raise_if_from_handler
from loaderpool._native.leaves import Deferred, is_leaf
from loaderpool._native.stack import MAX_DEPTH

SCALARS = frozenset({int, float, bool, str, bytes, type(None)})
_PLAIN_CONTAINERS = (dict, list, tuple, UserDict)


def is_sequence(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def children(value: Any) -> Iterable[tuple[Any, Any]]:
    if type(value) in (list, tuple):  # the abstract classes are slow to ask
        return enumerate(value)
    if type(value) is dict or isinstance(value, Mapping):
        return value.items()
    return enumerate(value) if is_sequence(value) else ()


def holds(value: Any, kinds: tuple[Any, ...]) -> bool:
    return isinstance(value, kinds) or any(holds(part, kinds) for _, part in children(value))


def rebuild(model: Any, contents: Any) -> Any:
    """A container like `model` that holds `contents`, a dict or a list. Failing that, `contents`."""
    if type(model) is type(contents):
        return contents
    if isinstance(model, tuple) and hasattr(model, "_fields"):
        return type(model)(*contents)
    if isinstance(model, tuple) and hasattr(model, "__dict__"):  # a subclass, whose constructor may take anything
        rebuilt = tuple.__new__(type(model), contents)
        vars(rebuilt).update(vars(model))
        return rebuilt
    try:
        if not isinstance(model, MutableMapping | MutableSequence):
            return type(model)(contents)
        # A copy keeps the attributes of classes such as BatchEncoding.
        clone = copy.copy(model)
        for key, part in children(contents):
            clone[key] = part
        return clone
    except TypeError as error:
        raise_if_from_handler(error)
        return contents


def transform(value: Any, convert: Callable[[Any], Any], containers: tuple[type, ...], apart: bool = False) -> Any:
    """Replaces each part for which `convert` doesn't return NotImplemented, in copies of the containers.

    What is in several places is converted once and stays one thing. With `apart`, each place is converted by itself,
    and gets containers of its own. A container inside itself, or deeper than MAX_DEPTH, stays as it is.
    """
    return _transform(value, convert, containers, apart, {}, 0)


def _transform(
    value: Any,
    convert: Callable[[Any], Any],
    containers: tuple[type, ...],
    apart: bool,
    seen: dict[int, Any],
    depth: int,
) -> Any:
    if type(value) in SCALARS or depth > MAX_DEPTH:
        return value
    if id(value) in seen:
        return seen[id(value)][1]
    seen[id(value)] = value, value
    result = convert(value)
    if result is NotImplemented:
        result = value
        if isinstance(value, containers):
            old = list(children(value))
            new = [_transform(part, convert, containers, apart, seen, depth + 1) for _, part in old]
            always = type(value) in (dict, list) or (apart and isinstance(value, MutableMapping | MutableSequence))
            if always or any(a is not b for (_, a), b in zip(old, new)):
                keyed = isinstance(value, Mapping)
                result = rebuild(value, {key: part for (key, _), part in zip(old, new)} if keyed else new)
    if apart:
        del seen[id(value)]
    else:
        seen[id(value)] = value, result
    return result


def snapshot(value: Any, subclasses: bool = False, spare: tuple[Any, ...] = ()) -> Any:
    """A copy that stays as it is when the code that made `value` reuses its buffers."""
    return transform(value, partial(_copy_buffer, subclasses=subclasses, spare=spare), _PLAIN_CONTAINERS)


def _copy_buffer(part: Any, subclasses: bool = False, spare: tuple[Any, ...] = ()) -> Any:
    if isinstance(part, Deferred):
        return part.make()
    if spare and isinstance(part, spare):
        return part
    if type(part) is np.ndarray and 0 in part.strides and not part.flags.writeable:  # it stays a broadcast
        return np.broadcast_to(part[tuple(slice(None if step else 1) for step in part.strides)].copy(), part.shape)
    if isinstance(part, np.ndarray):
        return part.copy(order="K") if subclasses or type(part) is np.ndarray else part
    if is_leaf(part) or (subclasses and framework().is_dense(part)):
        return framework().private_copy(part)
    return part.copy() if type(part) is bytearray else NotImplemented


def duplicate(value: Any) -> Any:
    """A deep copy that takes only the viewed part of a tensor. What can't be copied is shared."""

    def copy_part(part: Any) -> Any:
        copied = _copy_buffer(part)
        if copied is NotImplemented and type(part) not in (dict, list, tuple):
            with ignoring(TypeError, RecursionError):
                return copy.deepcopy(part)
        return copied

    return transform(value, copy_part, _PLAIN_CONTAINERS)


def buffers(value: Any) -> list[Any]:
    """The plain arrays and tensors in a value."""
    found: list[Any] = []

    def note(part: Any) -> Any:
        if not is_leaf(part):
            return NotImplemented
        found.append(part)
        return part

    transform(value, note, _PLAIN_CONTAINERS)
    return found
