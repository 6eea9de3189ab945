"""Seeds and checkpoints on the ranks of torch.distributed."""

from pathlib import Path


def test_a_seed_never_makes_a_right_program_wrong(run_ranks):
    run_ranks(
        """
        import warnings, pytest, torch
        from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, WeightedRandomSampler
        from loaderpool import Feed, Loader
        from loaderpool.torch import DataLoader
        from resumable import Shuffled, sample
        from support import Made, flat
        from witness import gather

        warnings.simplefilter("error", UserWarning)
        torch.distributed.init_process_group("gloo")
        rank, data = torch.distributed.get_rank(), Made(40, sample)

        def both(kind=DataLoader, dataset=data, **options):
            shares = gather(flat(kind(dataset, **{"batch_size": 4, "seed": 0, **options})))
            return [[row[0] for row in rows] for rows in shares], [[row[1:] for row in rows] for rows in shares]

        class Dealer:
            def __init__(self, **names):
                vars(self).update(names)
            def __iter__(self):
                return iter(torch.randperm(40)[rank::2].tolist())

        class Dealt(DistributedSampler):
            __iter__ = Dealer.__iter__

        class Balanced(WeightedRandomSampler):
            world_size = 2

        for kind in DataLoader, Loader:
            for sampler in Dealer(), Dealer(rank=rank, world_size=2):
                with pytest.raises(ValueError, match=r"Dealer.*shard=.0, 1. and the same seed.*a seed for each rank"):
                    both(kind, sampler=sampler)
            for options in {"sampler": Dealer(), "shard": (0, 1)}, {"sampler": Dealt(data)}:
                for workers in 0, 1:
                    indices, draws = both(kind, num_workers=workers, **options)
                    assert sorted(sum(indices, [])) == list(range(40))
                    assert len(set(sum(sum(draws, []), []))) == 80
            for sampler in RandomSampler(data), Balanced([1] * 40, 20):
                indices = both(kind, sampler=sampler)[0]
                assert indices[0] != indices[1]
            assert both(kind, sampler=range(rank, 40, 2))[0] == [list(range(0, 40, 2)), list(range(1, 40, 2))]

            # Model-parallel ranks get the same batches.
            same = [
                {"sampler": DistributedSampler(data, 1, 0)},
                {"shard": (0, 1), "shuffle": True},
                {"shard": (0, 1), "sampler": RandomSampler(data)},
                {"shard": (0, 1), "batch_size": 1, "batch_sampler": BatchSampler(RandomSampler(data), 4, False)},
                {"shard": (0, 1), "dataset": Feed(lambda: range(8), sample)},
            ]
            for options in same:
                indices, draws = both(kind, **options)
                assert indices[0] == indices[1] and draws[0] == draws[1], options
            draws = both(kind, dataset=Shuffled(), shard=(0, 1))[1]
            assert draws[0] == draws[1] != both(kind, dataset=Shuffled())[1][1]

        for workers in 0, 1:
            with pytest.warns(UserWarning, match="same indices.*shard") as caught:
                both(num_workers=workers)
            assert len(caught) == 1 and len(list(DataLoader(Made(8), seed=0, num_workers=workers))) == 8

        # Rank 0's draws serve a sampler that divides them, and never one that would give every rank the same.
        class Sliced:
            def __init__(self):
                self.generator = torch.Generator().manual_seed(0)
            def __iter__(self):
                return iter(torch.randperm(40, generator=self.generator)[rank::2].tolist())

        for steps in 2, None:
            loader, resumed = (DataLoader(range(40), 4, sampler=Sliced()) for _ in range(2))
            list(loader)
            iterator = iter(loader)
            list(zip(range(steps or 9), iterator))
            resumed.load_state_dict(gather(loader.state_dict())[0])
            assert flat(resumed) == (flat(iterator) or flat(loader))
        samplers = [RandomSampler(data, generator=torch.Generator().manual_seed(rank)) for _ in range(2)]
        loader, resumed = (DataLoader(range(40), 4, sampler=sampler) for sampler in samplers)
        next(iter(loader))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            resumed.load_state_dict(gather(loader.state_dict())[0])
        first, second = gather(flat(resumed))
        assert first != second and len(first) == len(second) == 36 and len(caught) == rank
        print("passed")
        """,
        2,
    )


def test_distributed_checkpoints_give_each_rank_its_own_position(run_ranks):
    run_ranks(
        f"""
        import itertools, torch
        from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
        from launching import snippets
        from loaderpool.torch import DataLoader
        from resumable import LOADERS, table
        from support import flat
        from witness import gather

        import os, torch.distributed.checkpoint as dcp
        rank = int(os.environ["RANK"])
        alone = DataLoader(range(12), 2, True, seed=0, shard=(0, 1))
        head = flat(itertools.islice(alone, 2))
        dcp.save({{"loader": alone}}, checkpoint_id=f"alone{{rank}}", no_dist=True)

        # The upgrade step for such a checkpoint from 0.2.0.
        dcp_to_torch_save("{Path(__file__).parents[1] / "fixtures/distributed_v2"}", f"old{{rank}}.pt")
        alone.load_state_dict(torch.load(f"old{{rank}}.pt")["loader"])
        assert sorted(head + flat(alone)) == list(range(12))

        torch.distributed.init_process_group("gloo")
        sharded = DataLoader(range(12), 2, True, seed=0, shard="auto")
        dcp.load({{"loader": sharded}}, checkpoint_id="alone0", planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
        assert sorted(sum(gather(flat(sharded)), head)) == list(range(12))

        more = [
            lambda: DataLoader(table(), 2, True, seed=0, shard="auto"),
            lambda: DataLoader(range(12), 2, True),
            lambda: DataLoader(range(12), 2, True, generator=torch.Generator().manual_seed(rank)),
        ]
        for make in *LOADERS.values(), *more:
            loader, resumed = make(), make()
            list(loader)
            list(itertools.islice(iterator := iter(loader), 1 + rank))
            exec(snippets("docs/frameworks.md", "torch.distributed.checkpoint")[0])
            assert flat(resumed) == flat(iterator)
        print("passed")
        """,
        2,
    )
