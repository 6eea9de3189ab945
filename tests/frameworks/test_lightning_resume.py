"""A Lightning run restarts from every checkpoint: exactly with a seed, and never with a loss."""

from pathlib import Path

import pytest

FIXTURES = Path(__file__).parents[1] / "fixtures"
TRAINERS = [
    {"max_epochs": 3},
    {"max_steps": 8, "validates": True},
    {"max_epochs": 3, "limit_train_batches": 2, "counts_steps": True},
    {"max_epochs": 3, "validates": True, "counts_steps": True},
]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("options", TRAINERS, ids=str)
def test_every_checkpoint_of_every_kind_resumes_exactly(options, ranks, run_ranks):
    run_ranks(
        f"""
        from lightning_runs import check_every_checkpoint
        from resumable import LOADERS

        for name, make in LOADERS.items():
            print(name, flush=True)
            check_every_checkpoint(make, **{options})
        print("passed")
        """,
        ranks,
    )
