"""What runs in a worker: the fetchers, and a worker process's loop. Without workers, `next()` runs the fetchers.

- With a seed, a fetcher makes the same batch in either place.
- Before it asks the dataset for a single sample, it notes which one on the board.
- An exception in a task is that task's answer, and the worker goes on. One in its set-up answers all its tasks.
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
