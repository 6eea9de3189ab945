"""An installed package has no docs/ folder, so `help()` has to serve."""

import inspect
import re

import pytest

import loaderpool
import loaderpool.ray
import loaderpool.torch

PACKAGES = loaderpool, loaderpool.torch, loaderpool.ray
PUBLIC = {name: getattr(package, name) for package in PACKAGES for name in package.__all__}


def with_members():
    for name, value in PUBLIC.items():
        yield name, value
        for member, method in inspect.getmembers(value) if inspect.isclass(value) else ():
            if not member.startswith("_") and getattr(method, "__module__", "").startswith("loaderpool"):
                yield f"{name}.{member}", method


def arguments(value):
    names = inspect.signature(value).parameters if callable(value) else ()
    return [name for name in names if not name.startswith("_") and name not in ("self", "message", "args", "kwargs")]


def test_everything_public_has_a_docstring_that_names_its_arguments():
    found = dict(with_members())
    assert {"Loader.last_batch", "DataLoader.close", "TrainerMixin.get_eval_dataloader"} <= set(found)
    for name, value in found.items():
        text = (inspect.getdoc(value) if "." in name else value.__doc__) or ""
        assert text and "docs/" not in text, name
        assert [word for word in arguments(value) if not re.search(rf"\b{word}[`:]", text)] == [], name


@pytest.mark.parametrize("name", ["Loader", "DataLoader"])
def test_a_loader_describes_exactly_its_arguments(name):
    assert re.findall(r"^    (\w+): ", inspect.getdoc(PUBLIC[name]), re.M) == arguments(PUBLIC[name])
