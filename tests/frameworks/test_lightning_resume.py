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


def test_a_sample_of_checkpoints_resumes_exactly_on_two_ranks(run_ranks, pytestconfig):
    run_ranks(
        f"""
        from lightning_runs import check_every_checkpoint
        from resumable import LOADERS

        for number, make in enumerate(LOADERS.values(), {pytestconfig.option.sample or 0}):
            check_every_checkpoint(make, lambda cases: cases[number % 9 :: 9], **{TRAINERS}[number % {len(TRAINERS)}])

        # One rank's stream gives other items, or it has no state of its own. Both then start anew.
        import os, pytest, torch, warnings
        from lightning_runs import SaveEverywhere, fit
        from loaderpool.torch import DataLoader
        from resumable import Shuffled, Sized, place

        for kind in Shuffled, Sized:
            def make(shift=0):
                stream = kind(12)
                stream.first += shift * place()[0]
                return DataLoader(stream, 2, seed=0)

            fit(make, SaveEverywhere("run", ["on_train_batch_end"]), max_steps=2)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                seen = fit(lambda: make(50), checkpoint="run/on_train_batch_end2.ckpt", max_epochs=1)
            assert seen == fit(lambda: make(50), max_epochs=1)
            assert any("starts anew" in str(each.message) for each in caught) == bool(place()[0])

        class Numbers(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter(range(12))

        old = "{FIXTURES}/lightning_stream_v2.ckpt"
        with pytest.warns(UserWarning, match="starts from its beginning"):
            seen = fit(lambda: DataLoader(Numbers(), 2, seed=0), checkpoint=old, max_epochs=2)
        assert len(seen) == 6

        # A rank that saves alone after an error doesn't wait for the other for ever.
        from loaderpool.torch._ranks import collect
        assert place()[0] or collect("alone", 1, 0.1) == [1, None]
        assert collect("large", bytes(9 << 20), 60) == [None if place()[0] else bytes(9 << 20), bytes(9 << 20)]
        print("passed")
        """,
        2,
    )


def test_runs_restart_wherever_they_would_with_torchs_loader(run_ranks):
    run_ranks(f"""
        import itertools, multiprocessing, random, warnings, lightning, pytest, torch
        from lightning.pytorch.utilities import CombinedLoader
        from torchdata.stateful_dataloader import StatefulDataLoader
        from lightning_runs import Model, SaveEverywhere, fit, trainer
        from loaderpool import Loader
        from loaderpool.torch import DataLoader
        from resumable import LOADERS

        def items(seen):
            return [item for _, batch in seen for item in batch]

        def saved_after(steps, make, **options):
            fit(make, SaveEverywhere("run", ["on_train_batch_end"]), max_steps=steps, **options)
            return f"run/on_train_batch_end{{steps}}.ckpt"

        class Numbers(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter(range(12))

        # Checkpoints of earlier releases. An unsized loader's were one batch ahead.
        stored = dict(map=lambda: DataLoader(range(12), 2, True, seed=0))
        stored.update(stream=lambda: DataLoader(Numbers(), 2, seed=0))
        for version in 1, 2, 3:
            for name, make in stored.items():
                path = f"{FIXTURES}/lightning_{{name}}_v{{version}}.ckpt"
                assert fit(make, checkpoint=path, max_epochs=3) == fit(make, max_epochs=3)[8:], path

        # Other loaders open our checkpoints, and ours theirs. Without ours, a checkpoint has nothing of ours.
        path = saved_after(2, lambda: DataLoader(range(12), 2))
        for kind in torch.utils.data.DataLoader, StatefulDataLoader:
            assert len(fit(lambda: kind(range(12), 2), checkpoint=path, max_epochs=2)) == 10
        path = saved_after(2, lambda: torch.utils.data.DataLoader(range(12), 2))
        assert "loaderpool" not in repr(torch.load(path))
        assert len(fit(lambda: DataLoader(range(12), 2), checkpoint=path, max_epochs=2, counts_steps=True)) == 10

        # Several loaders, of which one cycles and one isn't ours. Also a Loader, a subclass, and reloading.
        class Extended(DataLoader):
            def state_dict(self):
                return {{"inner": super().state_dict()}}
            def load_state_dict(self, state):
                super().load_state_dict(state["inner"])

        def mixed():
            ours = Extended(range(4), 2, True, seed=0), Loader(range(10), 2, True, seed=1)
            return [StatefulDataLoader(range(10), 2), *ours]

        for make, options in (mixed, {{}}), (LOADERS["stream"], {{"reload_dataloaders_every_n_epochs": 2}}):
            whole = fit(make, max_epochs=4, **options)
            for steps in 1, 3, 4, 6, 8:
                path = saved_after(steps, make, **options)
                assert fit(make, checkpoint=path, max_epochs=4, **options) == whole[steps:], steps

        # A checkpoint from after a fit that max_steps ended.
        for make in LOADERS["shuffle"], LOADERS["stream"]:
            for steps in 2, 3, 4:
                (first := trainer(max_steps=steps)).fit(Model(make))
                first.save_checkpoint("after.ckpt")
                assert fit(make, checkpoint="after.ckpt", max_steps=8) == fit(make, max_steps=8)[steps:], steps

        class Starts(lightning.Callback):
            epochs = []
            def on_train_epoch_start(self, trainer, _):
                self.epochs.append(trainer.current_epoch)

        fit(make, Starts(), checkpoint="after.ckpt", max_steps=8)
        assert Starts.epochs == [1, 2]

        # An unsized loader beside a shorter one, whose passes all differ if it cycles.
        for mode in "max_size", "max_size_cycle", "min_size":
            def combined():
                return CombinedLoader([DataLoader(Numbers(), 2, seed=0), DataLoader(range(8), 4, True, seed=0)], mode)
            whole = fit(combined, saver := SaveEverywhere("combined", ["on_train_batch_end"]), max_epochs=2)
            for path, steps in saver.saved.items():
                assert fit(combined, checkpoint=path, max_epochs=2) == whole[steps:], (mode, path)
            shorter = [str(batch[1]) for _, batch in whole if batch[1]]
            assert len(set(shorter)) == len(shorter)

        # Another batch size goes on from the same sample.
        path = saved_after(8, lambda: DataLoader(range(40), 2, True, seed=0))
        for size in 1, 10:
            seen = fit(lambda: DataLoader(range(40), size, True, seed=0), checkpoint=path, max_epochs=1)
            assert items(seen) == items(fit(lambda: DataLoader(range(40), 2, True, seed=0), max_epochs=1))[16:]

        # An error between fetching the last batch and its step, and an epoch that a hook has ended.
        class Fails(Model):
            def on_before_batch_transfer(self, batch, _):
                return batch if self.global_step != 2 else 1 / 0

        class Skips(Model):
            def on_train_batch_start(self, batch, number):
                return -1 if (self.current_epoch, number) == (0, 1) else None

        for make in LOADERS["shuffle"], LOADERS["stream"]:
            with pytest.raises(ZeroDivisionError):
                trainer(SaveEverywhere("run", ["on_exception"]), max_epochs=2).fit(Fails(make))
            assert fit(make, checkpoint="run/on_exception2.ckpt", max_epochs=2) == fit(make, max_epochs=2)[2:]
            trainer(SaveEverywhere("run", ["on_train_batch_end"]), max_epochs=3).fit(whole := Skips(make))
            trainer(max_epochs=3).fit(again := Skips(make), ckpt_path="run/on_train_batch_end2.ckpt")
            assert again.seen == whole.seen[2:]

        # A state that doesn't fit is no error, and costs no sample.
        path = saved_after(2, lambda: DataLoader(range(12), 2, True, seed=0))
        with pytest.warns(UserWarning, match="starts from its beginning.*seed=0"):
            seen = fit(lambda: DataLoader(range(12), 2, True, seed=1), checkpoint=path, max_epochs=1)
        assert sorted(items(seen)) == list(range(12))

        # Nothing is taken from a queue and thrown away.
        class Queue(torch.utils.data.IterableDataset):
            taken = multiprocessing.Value("i", 0)
            def __iter__(self):
                while True:
                    self.taken.value += 1
                    yield self.taken.value - 1

        for workers, counts_steps in itertools.product([0, 1], [False, True]):
            def make():
                return DataLoader(Queue(), 2, num_workers=workers)
            path = saved_after(9, make)
            waiting = Queue.taken.value
            with pytest.warns(UserWarning, match="starts anew"):
                seen = fit(make, checkpoint=path, max_steps=11, max_epochs=1, counts_steps=counts_steps)
            assert items(seen) == list(range(waiting, waiting + 4))
        print("passed")
    """)


@pytest.mark.slow
@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_loaderpool_may_be_imported_inside_train_dataloader(package, run):
    source = f"""
        import sys, torch, {package} as lightning

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []
            def training_step(self, batch, _):
                self.seen.append(int(batch))
                return self.weight.sum()
            def configure_optimizers(self):
                assert self.trainer.estimated_stepping_batches if sys.argv[2] == "early" else True
                return torch.optim.SGD(self.parameters(), 0.1)
            def train_dataloader(self):
                assert "loaderpool" not in sys.modules
                from loaderpool.torch import DataLoader
                return DataLoader(range(6))

        saver = lightning.callbacks.ModelCheckpoint(".", "saved", every_n_train_steps=4)
        quiet = dict(logger=False, enable_progress_bar=False, enable_model_summary=False)
        trainer = lightning.Trainer(max_epochs=1, callbacks=[saver], **quiet)
        trainer.fit(model := Model(), ckpt_path=sys.argv[1] or None)
        print(model.seen)
    """
    assert run(source, "", "", quiet=False).strip() == "[0, 1, 2, 3, 4, 5]"
    for when in "early", "late":
        assert run(source, "saved.ckpt", when, quiet=False).strip() == "[4, 5]"
