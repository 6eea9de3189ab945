import itertools
import os
import random

import numpy as np
import pytest
from support import Made, flat

from loaderpool import Loader


def ranks(size, batch_size, world, **options):
    return [Loader(Made(size), batch_size, True, seed=0, shard=(rank, world), **options) for rank in range(world)]


def test_every_rank_gets_as_many_batches_and_every_sample_comes_once():
    for size, batch_size, world in itertools.product(range(30), range(1, 5), range(1, 5)):
        steps = -(-size // (batch_size * world))
        if size < steps * world:
            with pytest.raises(ValueError, match="empty.*drop_last"):
                ranks(size, batch_size, world)
            continue
        loaders = ranks(size, batch_size, world)
        shares = [list(loader.batch_sampler) for loader in loaders]
        assert {len(share) for share in shares} == {len(loader) for loader in loaders} == {steps}
        assert sorted(itertools.chain(*itertools.chain(*shares))) == list(range(size))
        assert all(len(batch) == batch_size for share in shares for batch in share[:-2])
        tail = [len(batch) for share in shares for batch in share[-2:]]
        assert not tail or (min(tail) >= 1 and (world == 1 or max(tail) - min(tail) <= 1))


def test_drop_last_drops_the_tail():
    shares = [list(loader) for loader in ranks(23, 3, 2, drop_last=True, num_workers=1)]
    assert [[len(batch) for batch in share] for share in shares] == [[3, 3, 3]] * 2
    assert len(set(flat(shares[0] + shares[1]))) == 18


def test_one_ranks_state_resumes_any_number_of_ranks():
    rng = random.Random(0)
    for _ in range(40):
        size, seen, state = rng.randint(60, 90), [], {}
        for steps in rng.randint(1, 3), rng.randint(1, 2), None:
            loaders = ranks(size, 3, rng.randint(1, 3))
            for loader in loaders:
                loader.load_state_dict(state)
            shares = [list(itertools.islice(loader, steps)) for loader in loaders]
            assert len({len(share) for share in shares}) == 1
            seen += flat(itertools.chain(*shares))
            state = rng.choice(loaders).state_dict()
        assert sorted(seen) == list(range(size))


def test_a_resume_within_the_evened_steps_gives_the_same_batches():
    for step in range(1, 4):
        first, _, last = ranks(38, 4, 3)
        list(itertools.islice(first, step))
        expected = list(last.batch_sampler)[step:]
        last.load_state_dict(first.state_dict())
        assert [batch.tolist() for batch in last][: len(expected)] == expected


@pytest.mark.parametrize("batch_size", [None, 1, 2, 5])
def test_coming_back_on_more_ranks_leaves_out_only_what_is_too_few_and_logs_it(batch_size, caplog):
    (alone,) = ranks(24, 1, 1)
    order, states = zip(*((int(batch[0]), alone.state_dict()) for batch in alone))
    for done, world in itertools.product(range(1, 24), (3, 8)):
        caplog.clear()
        shares = []
        for loader in ranks(24, batch_size, world):
            loader.load_state_dict(states[done - 1])
            loader.set_epoch(0)
            shares.append([np.atleast_1d(batch) for batch in loader])
        seen = flat(itertools.chain(*zip(*shares, strict=True)))
        missing = (24 - done) % world if batch_size in (None, 1) or 24 - done < world else 0
        assert seen == list(order[done : 24 - missing])
        assert f"last {missing} samples are left out" in caplog.text if missing else not caplog.text


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"RANK": "1", "WORLD_SIZE": "4", "SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"}, [1, 5]),
        ({"OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_SIZE": "4"}, [2, 6]),
        ({"PMI_RANK": "3", "PMI_SIZE": "4"}, [3, 7]),
        ({"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_ID": "0"}, [1, 5]),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}, "no launcher"),
        ({"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1", "SLURM_STEP_ID": "4294967290"}, "no launcher"),
        ({}, "no launcher"),
        ({"RANK": "first", "WORLD_SIZE": "4"}, "RANK and WORLD_SIZE"),
    ],
)
def test_auto_reads_the_launcher(variables, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", variables)
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            Loader(Made(8), shard="auto")
    else:
        assert flat(Loader(Made(8), shard="auto")) == expected
