"""Our errors and warnings, and their wording.

- A message says what happened, where, and what to do. The user's own error keeps its type wherever it can.
- What a signal handler raises is never swallowed. In the training process, an `except` that would drop an error
  starts with `raise_if_from_handler`, or is an `ignoring`.
"""

from .classes import WorkerDiedError, WorkerTimeoutError
from .handlers import from_signal_handler, ignoring, raise_if_from_handler
from .limits import explain_limit, is_closed_descriptor
from .reports import WarnOnce, add_note, log, log_warning, warn
from .wording import batch_of, clean_index, field_name, show, summary
