"""Naming the file behind a sample that failed, where the dataset is of a class that we know."""

from typing import Any

from loaderpool._errors import add_note, ignoring

from .frameworks import framework

_NOTE = "The sample's file is "


def note_file(error: BaseException, dataset: Any, index: Any) -> None:
    """`index` is None if it isn't known."""
    with ignoring(Exception):
        if (path := framework().file_of(dataset, index, error)) is not None:
            add_note(error, f"{_NOTE}{path}")


def file_noted(error: BaseException) -> str:
    notes = map(str, getattr(error, "__notes__", ()))
    return next((note.removeprefix(_NOTE) for note in notes if note.startswith(_NOTE)), "")
