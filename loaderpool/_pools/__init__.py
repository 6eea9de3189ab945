"""Where workers live: on the calling thread, or in processes of their own.

- Each task of the current epoch gets one reply, in its worker's order, or else that worker's death is reported.
- `submit` never waits for a worker, and no reply of an earlier epoch comes out of the inbox.
- `close` may be called again, on any thread and at any moment. It returns in bounded time, however stuck a worker is.
"""

from . import shutdown
from .collecting import wait_until_collected
from .inline import InlinePool
from .message_pool import BUDGET_PER_WORKER, MOST_GATHERED, MessagePool
from .pool import Cluster, Inbox, Pool, check_cluster
from .process import WorkerProcess
from .processes import ProcessPool, check_context, makes_processes
from .shutdown import Shutdown, before_exit, forget_pools, is_exiting, log_stopped
from .status import Exit, Reading, WorkerStatus
