import pytest

RANKS = pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.slow), 2])


@RANKS
def test_trainer_fits_predicts_and_resumes(ranks, run_ranks):
    run_ranks(
        f"""
        import lightning, torch
        from lightning.pytorch.callbacks import ModelCheckpoint
        from launching import snippets
        from loaderpool.torch import DataLoader
        from lightning_model import Model
        from support import At, Made, fail
        from witness import gather, indices, witness

        def options(folder=None):
            every = dict(save_top_k=-1, auto_insert_metric_name=False)
            saving = [
                ModelCheckpoint(folder, "step{{step}}", every_n_train_steps=1, **every),
                ModelCheckpoint(folder, "end{{epoch}}", **every),
            ]
            return dict(
                accelerator="cpu", devices={ranks}, strategy="ddp" if {ranks} > 1 else "auto", max_epochs=3,
                logger=False,
                enable_progress_bar=False, enable_model_summary=False, enable_checkpointing=bool(folder),
                callbacks=saving if folder else [],
            )

        dataset = Made(12 * {ranks}, witness)  # three steps an epoch

        def fit(seed, folder=None, checkpoint=None):
            torch.manual_seed(99 if checkpoint else 0)
            model = Model()
            if seed is None:
                loader = DataLoader(dataset, 4, True, num_workers=2)
                lightning.Trainer(**options(folder)).fit(model, loader, ckpt_path=checkpoint)
            else:
                names = dict(dataset=dataset, model=model, trainer_options=options(folder), checkpoint=checkpoint)
                exec(snippets("docs/frameworks.md", "Lightning")[0], names)
            return model.seen

        def epochs(seen):
            shares = gather(seen)
            starts = range(0, len(seen), 3)
            return [[i for share in shares for i in indices(share[start : start + 3])] for start in starts]

        for seed in 0, None:
            whole = fit(seed, f"run{{seed}}")
            orders = epochs(whole)
            assert [sorted(order) for order in orders] == [list(range(len(dataset)))] * 3
            assert orders[0] != orders[1] != orders[2]
            assert {{row[3] for batch in whole for row in batch}} == {{2}}
            for name, done in ("step1", 1), ("step4", 4), ("step6", 6), ("end0", 3), ("end1", 6):
                resumed = fit(seed, checkpoint=f"run{{seed}}/{{name}}.ckpt")
                if seed is not None:
                    assert resumed == whole[done:], name
                else:
                    assert indices(resumed) == indices(whole[done:]), name

        trainer = lightning.Trainer(**options())
        extras = dict(seed=3, max_restarts=1, max_skips=1, threads_per_worker=2)
        loader = DataLoader(Made(11, At(5, fail, make=witness)), 4, num_workers=2, **extras)
        predicted = trainer.predict(Model(), loader)
        assert sorted(sum(gather(indices(predicted)), [])) == [i for i in range(11) if i != 5]
        rebuilt = trainer.predict_dataloaders
        assert type(rebuilt) is DataLoader and {{name: getattr(rebuilt, name) for name in extras}} == extras
        print("passed")
        """,
        ranks,
    )


@RANKS
def test_fabric_shards_and_resumes(ranks, run_ranks):
    run_ranks(
        f"""
        from launching import snippets
        from support import Made
        from witness import gather, indices, witness

        def set_up(resumes=False):
            options = dict(accelerator="cpu", devices={ranks}, strategy="ddp" if {ranks} > 1 else "auto")
            names = dict(dataset=Made(24, witness), fabric_options=options, resumes=resumes)
            exec(snippets("docs/frameworks.md", "Fabric")[0], names)
            return names["fabric"], names["loader"]

        def lists(batches):
            return [batch.tolist() for batch in batches]

        fabric, loader = set_up()
        first, after_first, iterator = lists(loader), loader.state_dict(), iter(loader)
        head = next(iterator).tolist()
        exec(snippets("docs/frameworks.md", "Fabric")[1])
        saved, rest, third = loader.state_dict(), lists(iterator), lists(loader)
        for batches in first, [head, *rest]:
            assert sorted(sum(gather(indices(batches)), [])) == list(range(24))
        assert indices(first) != indices([head, *rest]) and head[0][3] == 2
        resumed = set_up(resumes=True)[1]
        assert [lists(resumed), lists(resumed)] == [rest, third]
        resumed.load_state_dict(after_first)
        assert lists(resumed) == [head, *rest]

        resumed._dataloader.load_state_dict(saved)  # as the manual of 0.2.0 had it
        resumed._num_iter_calls = 1
        assert lists(resumed) == rest
        print("passed")
        """,
        ranks,
    )


def test_a_fit_goes_on_with_more_data_another_batch_size_or_a_sampler_with_a_private_epoch(run_ranks):
    run_ranks("""
        import random, lightning, torch
        from lightning.pytorch.callbacks import ModelCheckpoint
        from loaderpool.torch import DataLoader

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), {}
            def training_step(self, batch, _):
                self.seen.setdefault(self.current_epoch, []).extend(batch.tolist())
                return self.weight.sum()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

        def fit(loader, epochs, checkpoint=None, **saving):
            saver, quiet = ModelCheckpoint("run", **saving), dict(enable_progress_bar=False, enable_model_summary=False)
            trainer = lightning.Trainer(max_epochs=epochs, callbacks=[saver], logger=False, **quiet)
            trainer.fit(model := Model(), loader, ckpt_path=checkpoint)
            return model.seen, saver.best_model_path

        for steps in 5, 8:
            path = fit(DataLoader(range(32), 4, True), 1, every_n_train_steps=steps)[1]
            for size, batch_size in (40, 4), (32, 8):
                seen = fit(DataLoader(range(size), batch_size, True), 3, path, save_top_k=0)[0]
                assert sorted(seen[2]) == list(range(size))

        class Private:
            _epoch = 0
            def set_epoch(self, epoch):
                self._epoch = epoch
            def __len__(self):
                return 16
            def __iter__(self):
                return iter(random.Random(self._epoch).sample(range(16), 16))

        def make():
            return DataLoader(range(16), 4, sampler=Private(), num_workers=1)
        assert fit(make(), 3, fit(make(), 2)[1])[0][2] == fit(make(), 3)[0][2]
        print("passed")
    """)


@pytest.mark.slow
def test_ddp_with_shard_and_with_an_adopted_loader(run_ranks):
    run_ranks(
        """
        import lightning, pytest, torch
        from loaderpool.torch import DataLoader, adopt
        from lightning_model import Model
        from support import Made
        from witness import gather, indices, witness

        class Theirs(torch.utils.data.DataLoader):
            def __init__(self, dataset, **options):
                super().__init__(dataset, **options)

        def fit(loader, **options):
            quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
            trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **quiet, **options)
            trainer.fit(model := Model(), loader)
            return trainer.train_dataloader, sorted(sum(gather(indices(model.seen)), []))

        sharded = DataLoader(Made(11, witness), 2, True, num_workers=1, seed=0, shard="auto")
        assert fit(sharded, use_distributed_sampler=False)[1] == list(range(11))
        rebuilt, seen = fit(adopt(Theirs(Made(12, witness), batch_size=2, shuffle=True, num_workers=1), seed=4))
        assert seen == list(range(12)) and isinstance(rebuilt, Theirs) and rebuilt.state_dict() and rebuilt.seed == 4

        class Scaled(torch.utils.data.DataLoader):
            def __init__(self, dataset, scale, **options):
                super().__init__(dataset, **{**options, "collate_fn": lambda rows: scale * torch.stack(rows)})

        def in_a_hook(self):
            loader = adopt(Scaled(Made(4, witness), 100, num_workers=1), seed=1)
            loader.seed = 9
            return loader

        Model.train_dataloader = in_a_hook
        rebuilt, seen = fit(None)
        assert seen == [0, 100, 200, 300] and rebuilt.seed == 9
        with pytest.raises(ValueError, match="use_distributed_sampler=False"):
            fit(sharded)
        print("passed")
        """,
        2,
    )


@pytest.mark.parametrize("reads_epoch", [False, True])
def test_a_data_modules_collate_fn_keeps_its_workers_unless_it_reads_the_epoch(reads_epoch, run_ranks):
    run_ranks(f"""
        import lightning, os, torch
        from loaderpool.torch import DataLoader

        class Data(lightning.LightningDataModule):
            def collate(self, samples):
                return torch.tensor([os.getpid(), {"self.trainer.current_epoch" if reads_epoch else 0}])
            def train_dataloader(self):
                return DataLoader(range(4), 2, num_workers=2, persistent_workers=True, collate_fn=self.collate)

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []
            def training_step(self, batch):
                self.seen.append(batch.tolist())
                return self.weight.sum()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

        quiet = dict(logger=False, enable_progress_bar=False, enable_model_summary=False, enable_checkpointing=False)
        lightning.Trainer(accelerator="cpu", max_epochs=3, **quiet).fit(model := Model(), Data())
        pids, epochs = zip(*model.seen)
        assert (len(set(pids)), epochs) == {(6, (0, 0, 1, 1, 2, 2)) if reads_epoch else (2, (0,) * 6)}, model.seen
        print("passed")
    """)
