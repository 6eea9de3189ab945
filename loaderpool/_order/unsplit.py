"""A stream that never asks which worker it is in comes whole from each. Where that can be seen, only one goes on."""

from loaderpool._protocol import Task, UnsplitEvidence

ONE_READS = (
    "only one worker reads it, since it never asks which worker it is in and all gave the same items. For the others "
    "to help, split it with get_worker_info(), or use loaderpool.Feed"
)
EACH_READ = (
    "each of the {} workers ran the whole stream, which never asked which worker it is in. Unless they read from one "
    "shared source, an epoch has its data that many times. Split it with get_worker_info(), or use loaderpool.Feed"
)


def evidence_of(task: Task) -> UnsplitEvidence | None:
    return task.reply.notes.unasked if task.reply is not None and task.reply.notes is not None else None


def ends_evidence(task: Task) -> bool:
    return (unasked := evidence_of(task)) is None or not unasked.more_follow


def are_all_alike(tasks: list[Task], workers: int) -> bool | None:
    """From an epoch's first tasks. None while it takes more of them to tell."""
    batches: list[list[UnsplitEvidence | None]] = [[] for _ in range(workers)]
    for task in tasks:
        if not (own := batches[task.worker]) or (own[-1] is not None and own[-1].more_follow):
            own.append(evidence_of(task))
    if any(None in own for own in batches):
        return False
    longest = max(batches, key=len)
    if any(own != longest[: len(own)] for own in batches):
        return False
    return True if all(own and own[-1] is not None and not own[-1].more_follow for own in batches) else None
