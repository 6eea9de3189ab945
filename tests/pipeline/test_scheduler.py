import random

import pytest

from loaderpool._native.scheduler import Scheduler
from loaderpool._protocol import Outcome, Reply, Task


def reply(worker, number):
    made = Reply(worker, Outcome.BATCH, number)
    made.cost = 10
    return made


@pytest.mark.parametrize("seed", range(60))
def test_each_batch_is_delivered_once_whatever_the_replies_and_delays(seed):
    rng = random.Random(seed)
    workers, depth, total, budget = rng.randint(1, 6), rng.randint(1, 3), 150, rng.choice([0, 30, 10**6])
    in_order = rng.random() < 0.7
    balanced = not in_order or rng.random() < 0.6
    scheduler = Scheduler(workers, depth, balanced=balanced, in_order=in_order, budget=budget * balanced)
    speeds = [rng.choice([0.02, 1]) for _ in range(workers)]
    inboxes, sent, answered, delivered = [[] for _ in range(workers)], 0, 0, []
    for _ in range(200_000):
        while sent < total and (worker := scheduler.pick()) >= 0:
            loads = [len(inbox) for inbox in inboxes]
            assert loads[worker] < depth and (loads[worker] == min(loads) if balanced else worker == sent % workers)
            scheduler.add(Task(sent, 0, None), worker)
            inboxes[worker].append(sent)
            sent += 1
        worker, event = rng.randrange(workers), rng.random()
        if event < 0.7 and inboxes[worker] and rng.random() < speeds[worker]:
            number = inboxes[worker].pop(0)
            scheduler.finish(reply(worker, number))
            answered += 1
        elif event >= 0.7 and (task := scheduler.pop()):
            delivered.append(task.reply.number)
        elif event >= 0.7 and len(delivered) < total:
            assert inboxes[scheduler.awaited()][0] == min(inbox[0] for inbox in inboxes if inbox)
            scheduler.widen_window()
        assert (answered - len(delivered)) * 10 <= budget * balanced + workers * depth * 10
        if len(delivered) == total:
            break
    assert (delivered if in_order else sorted(delivered)) == list(range(total)) and scheduler.undelivered == 0


def test_an_answer_that_was_not_asked_for_is_refused():
    scheduler = Scheduler(2, 2, balanced=False, in_order=True)
    scheduler.add(Task(0, 0, None), 0)
    for worker, number in (1, 0), (0, 1):
        with pytest.raises(RuntimeError, match="wasn't given"):
            scheduler.finish(reply(worker, number))
