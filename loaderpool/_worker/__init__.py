"""What runs in a worker: the fetchers, and a worker process's loop. Without workers, `next()` runs the fetchers.

- A fetcher makes the same batch in either place. It notes on the board which sample it is at, before it asks for it.
- An error spoils only its own batch. If a worker's set-up fails, that error answers each of its tasks.
- A worker can't outlive the training process, and runs none of the finalizers that it has inherited.
"""

from . import connections
from .fetcher import Fetcher
from .handover import OUTSIDE_SIGNALS, STACK_SIGNAL, BlockingName, Handover, Inherited, after_fork, forking
from .main import main
from .open_files import descriptors, files_to_read
from .parcel import Parcel, StoredSpec, store
from .roles import make_fetcher
from .same_memory import TensorCopies
from .stream import StreamEnded
