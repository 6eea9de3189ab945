"""The wording of a worker's death or stall: what happened, where, and what to do about it."""

import signal

from loaderpool._errors import WorkerDiedError, WorkerTimeoutError
from loaderpool._pools import Exit, WorkerStatus
from loaderpool._protocol import Phase

_SKIP = "max_restarts with max_skips leaves out a sample that crashes."
_ADVICE: dict[int, str] = {
    signal.SIGKILL: "SIGKILL often comes from the out-of-memory killer. Use fewer workers or smaller batches, or set "
    "max_restarts.",
    signal.SIGSEGV: "Native code crashed or overflowed its stack. If it uses threads, MPI or RDMA, try "
    f'multiprocessing_context="spawn". {_SKIP}',
    signal.SIGBUS: "A mapped file shrank or couldn't be read, or the system refused memory (vm.overcommit_memory=2).",
    signal.SIGABRT: f"Native code called abort(); it may have said why on stderr. {_SKIP}",
}
_GUARD = (
    "Under spawn and forkserver each worker imports the main module: put the code that iterates under "
    '`if __name__ == "__main__":`.'
)


def _shown(stack: str) -> str:
    return f"\nThe worker's Python stack:\n{stack}" if stack else ""


def _stuck(status: WorkerStatus) -> str:
    stuck = f"Worker {status.worker} ({status.process}) is stuck {status.activity}."
    if not (threads := status.forked_beside and status.forked_beside.names()):
        return stuck
    return (
        f"{stuck}\nIt was forked while other threads were running ({', '.join(threads[:3])}). A fork doesn't copy "
        'them, so it may be waiting for one, or for a lock that one held. Try multiprocessing_context="forkserver".'
    )


def death(status: WorkerStatus, exit: Exit) -> WorkerDiedError:
    what, number = "exited unexpectedly", exit.signal
    if exit.lost:
        what, advice = "was lost", f"Set max_restarts to have it replaced. {exit.lost}"
    elif exit.lost_socket:
        what = "lost its socket: a descriptor was closed"
        advice = (
            "Code in the worker closed a file descriptor that it doesn't own. Look for a file that is closed twice, "
            "or for os.closerange."
        )
    elif number is not None:
        number = signal.Signals(number) if number in list(signal.Signals) else number
        what = f"is killed by signal {getattr(number, 'name', number)}"
        advice = _ADVICE.get(number, "Find what sent the signal, or set max_restarts.")
    elif status.phase == Phase.STARTING and not status.node:
        advice = _GUARD if exit.missing_guard else f"Its reason should be on stderr. {_GUARD}"
    elif exit.code is not None:
        what, advice = f"{what} with exit code {exit.code}", "Code in a worker should raise an exception, not exit."
    else:
        advice = f"Its status is unknown: SIGCHLD is ignored, or other code collected it. {_ADVICE[signal.SIGKILL]}"
    return WorkerDiedError(
        f"DataLoader worker ({status.process}) {what} {status.activity}.\n{advice}{_shown(exit.stack)}",
        worker_id=status.worker,
        pid=status.pid or None,
        signal=number,
        exit_code=exit.code,
        index=status.index,
    )


def timeout(status: WorkerStatus, seconds: float, stack: str) -> WorkerTimeoutError:
    return WorkerTimeoutError(
        f"DataLoader timed out after {seconds} seconds. {_stuck(status)}\n"
        f"Raise timeout if this is just slow, or set max_restarts.{_shown(stack)}",
        worker_id=status.worker,
        pid=status.pid or None,
        index=status.index,
        stack=stack or None,
    )


def stall(status: WorkerStatus, seconds: float, stack: str) -> str:
    return (
        f"DataLoader has waited {seconds:.0f} seconds for a batch. {_stuck(status)}\n"
        f"It goes on waiting; set timeout to make this an error.{_shown(stack)}"
    )
