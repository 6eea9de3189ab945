from types import CodeType

def note_handlers() -> int:
    """Remembers those that are installed now. Sets bit n - 1 of the result if signal n has one."""

def is_handler(code: CodeType) -> bool:
    """Whether it has ever been noted."""
