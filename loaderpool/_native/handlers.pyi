def note_usual_handlers() -> None: ...
def note_handlers() -> int:
    """Remembers those that are installed now. Sets bit n - 1 of the result if signal n has one."""

def is_handler(code: object) -> bool:
    """Whether it has ever been noted."""

def is_wrapper(code: object) -> bool:
    """Whether it is that of a decorator around a handler that has been noted."""
