"""What a worker can be doing."""

from enum import IntEnum


class Phase(IntEnum):
    """The same numbers are in csrc/board.h."""

    STARTING = 0
    INIT = 1
    IDLE = 2
    FETCH = 3
    COLLATE = 4
    PICKLE = 5
    LEAVING = 6
