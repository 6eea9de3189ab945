import pytest


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_accelerate_keeps_the_engine_its_options_and_the_draws(ranks, run_ranks):
    run_ranks(
        """
        import warnings, pytest, torch
        from accelerate import Accelerator
        from launching import snippets
        from loaderpool import get_worker_info
        from loaderpool.torch import DataLoader, prepare, skip_first_batches
        from support import At, Made, fail
        from witness import gather, indices, witness

        warnings.filterwarnings("error", "accelerator.prepare")
        accelerator, dataset = Accelerator(cpu=True), Made(48, witness)

        def lists(loader):
            return [batch.tolist() for batch in loader]

        def everyones(batches):
            return sorted(sum(gather(indices(batches)), []))

        names = dict(accelerator=accelerator, dataset=dataset)
        exec(snippets("docs/frameworks.md", "Accelerate")[0], names)
        loader = names["loader"]
        assert accelerator.prepare(loader) is prepare(accelerator, loader) is loader
        first, second = lists(loader), lists(loader)
        assert everyones(first) == everyones(second) == list(range(48)) and indices(first) != indices(second)
        assert len({row[1] for share in gather(first) for batch in share for row in batch}) == 48
        assert lists(names["rest_of_epoch"]) == first[2:] and len(names["rest_of_epoch"]) == len(first) - 2
        loader.set_epoch(1)
        assert lists(skip_first_batches(skip_first_batches(loader, 1), 2)) == second[3:] and lists(loader) == second

        for order in {}, {"sampler": torch.utils.data.RandomSampler(dataset)}:
            loader = prepare(accelerator, DataLoader(dataset, 4, num_workers=2, seed=1, **order))
            first, second = lists(loader), lists(loader)
            assert everyones(first) == everyones(second) == list(range(48)) and first != second
        skipping = prepare(accelerator, DataLoader(Made(48, At(5, fail, make=witness)), 4, num_workers=1, max_skips=1))
        assert everyones(lists(skipping)) == [i for i in range(48) if i != 5] and skipping.max_skips == 1
        unordered = prepare(accelerator, DataLoader(dataset, 4, num_workers=2, in_order=False))
        assert unordered.in_order is skip_first_batches(unordered, 1).in_order is False

        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                return map(witness, range(get_worker_info().id, 48, 2))

        stream = prepare(accelerator, DataLoader(Stream(), 4, num_workers=2, seed=0))
        batches = lists(stream)
        stream.set_epoch(0)
        assert everyones(batches) == list(range(48)) and lists(skip_first_batches(stream, 2)) == batches[2:]

        with pytest.warns(UserWarning, match="loaderpool.torch.prepare") as caught:
            accelerator.prepare(DataLoader(dataset))
        assert len(caught) == 1
        print("passed")
        """,
        ranks,
    )


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_accelerates_checkpoints_resume_exactly(ranks, run_ranks):
    run_ranks(
        """
        from accelerate import Accelerator, DataLoaderConfiguration
        from loaderpool.torch import DataLoader, prepare
        from support import Made
        from witness import witness

        def set_up():
            accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(use_stateful_dataloader=True))
            return accelerator, prepare(accelerator, DataLoader(Made(24, witness), 4, True, num_workers=2, seed=0))

        accelerator, loader = set_up()
        seen, steps = [], len(loader)
        for _ in range(3):
            for batch in loader:
                seen.append(batch.tolist())
                for turn in range(accelerator.num_processes):  # all write one file. Each is the last at some step
                    if (turn + len(seen) // 2) % accelerator.num_processes == accelerator.process_index:
                        accelerator.save_state(f"step{len(seen)}")
                    accelerator.wait_for_everyone()
        for done in 1, steps, steps + 2:
            accelerator, loader = set_up()
            accelerator.load_state(f"step{done}")
            assert [batch.tolist() for _ in range(3 - done // steps) for batch in loader] == seen[done:], done
        print("passed")
        """,
        ranks,
    )


def test_trainer_runs_every_loader_on_our_engine(run_ranks):
    run_ranks("""
        import torch, transformers
        from tokenizers import Tokenizer, models, pre_tokenizers
        from launching import snippets
        from loaderpool import get_worker_info
        from loaderpool.torch import DataLoader
        from support import Made
        exec(snippets("docs/frameworks.md", "transformers")[0])

        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []
            def forward(self, index, ours, labels):
                self.seen += zip(index.tolist(), ours.tolist())
                return {"loss": self.weight.sum(), "logits": index}

        dataset = Made(16, lambda i: {"index": i, "ours": int(get_worker_info() is not None), "labels": i})

        def train(kind, folder, checkpoint=None):
            arguments = transformers.TrainingArguments(
                folder, use_cpu=True, num_train_epochs=2, per_device_train_batch_size=4, save_steps=1, report_to=[],
                disable_tqdm=True, dataloader_num_workers=2, dataloader_persistent_workers=True,
                dataloader_pin_memory=False,
            )
            trainer = kind(Model(), arguments, train_dataset=dataset, eval_dataset=dataset)
            trainer.train(checkpoint)
            return trainer

        stock, trainer = train(transformers.Trainer, "stock").model.seen, train(Trainer, "ours")
        whole = trainer.model.seen[:]
        assert not any(ours for _, ours in stock) and whole == [(index, 1) for index, _ in stock]
        assert sorted(whole[:16]) == sorted(whole[16:]) == [(i, 1) for i in range(16)]
        for step in 1, 4, 6:
            assert train(Trainer, "again", f"ours/checkpoint-{step}").model.seen == whole[4 * step :], step
        for action in trainer.evaluate, trainer.evaluate, lambda: trainer.predict(dataset):
            trainer.model.seen.clear()
            action()
            assert trainer.model.seen == [(i, 1) for i in range(16)]

        words = Tokenizer(models.WordLevel({"[PAD]": 0, "a": 1, "b": 2}, "[PAD]"))
        words.pre_tokenizer = pre_tokenizers.Whitespace()
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")
        def encode(texts):
            return tokenizer(texts, padding=True, return_tensors="pt")
        (batch,) = DataLoader(["a b a", "b"], 2, num_workers=1, collate_fn=encode)
        assert type(batch) is transformers.BatchEncoding and batch.word_ids(1) == [0, None, None]
        assert batch.to("cpu").input_ids.tolist() == [[1, 2, 1], [2, 0, 0]]
        (batch,) = DataLoader([encode("a b"), encode("b a")], 2, num_workers=1)
        assert type(batch) is transformers.BatchEncoding and batch.input_ids.tolist() == [[[1, 2]], [[2, 1]]]
        print("passed")
    """)


def test_datasets_split_follow_the_epoch_and_resume(run_ranks):
    run_ranks("""
        import itertools, json, datasets, torch
        from launching import snippets
        from loaderpool import Loader, get_worker_info
        from loaderpool.torch import DataLoader

        def values(loader):
            return [value for batch in loader for value in batch["n"].tolist()]

        if __name__ == "__main__":
            names = dict(table=(table := datasets.Dataset.from_dict({"n": range(32)})))
            exec(snippets("docs/frameworks.md", "Hugging Face datasets")[0], names)
            for loader in names["table_loader"], names["stream_loader"], Loader(table, 4, num_workers=2):
                assert sorted(values(loader)) == list(range(32)) and all(loader.stats().worker_busy)

            stream, expected = names["stream"], []
            for epoch in range(2):
                stream.set_epoch(epoch)
                expected.append(values(torch.utils.data.DataLoader(stream, 4, num_workers=2)))
            assert expected[0] != expected[1]
            for kind, method in (DataLoader, "fork"), (Loader, "fork"), (DataLoader, "spawn"):
                with kind(stream, 4, num_workers=2, persistent_workers=True, multiprocessing_context=method) as loader:
                    for epoch in range(2):
                        stream.set_epoch(epoch)
                        assert values(loader) == expected[epoch]

            for options in {}, {"num_workers": 2, "persistent_workers": True}:
                def make():
                    return DataLoader(table.to_iterable_dataset(num_shards=4), 3, **options)
                whole = values(make())
                for steps in 1, 5, 10:
                    loader, resumed = make(), make()
                    head = values(itertools.islice(loader, steps))
                    state = json.loads(json.dumps(loader.state_dict()))
                    assert state["streams"][0][1] is not None
                    resumed.load_state_dict(state)
                    assert head + values(resumed) == whole == values(resumed), (options, steps)

            for workers in 0, 2:
                def make():
                    stream = table.to_iterable_dataset(num_shards=4).shuffle(seed=0, buffer_size=8)
                    return DataLoader(stream, 4, num_workers=workers)
                loader, resumed = make(), make()
                head = values(itertools.islice(loader, 3))
                resumed.load_state_dict(loader.state_dict())
                assert head + values(resumed) == values(make())
            print("passed")
    """)


def test_trainer_takes_our_options_and_needs_no_mixin_once_installed(run_ranks):
    run_ranks("""
        import accelerate, pytest, torch, transformers
        from loaderpool import get_worker_info, rng
        from loaderpool.torch import DataLoader, TrainerMixin, adopt, install, prepare
        from support import Made

        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []
            def forward(self, index, ours, draw):
                self.seen += zip(index.tolist(), ours.tolist(), draw.tolist())
                return {"loss": self.weight.sum()}

        def train(kind, bad=None, workers=2, checkpoint=None):
            def sample(index):
                assert index != bad
                return {"index": index, "ours": int(get_worker_info() is not None), "draw": rng().random()}
            arguments = transformers.TrainingArguments(
                "out", use_cpu=True, num_train_epochs=2, per_device_train_batch_size=4, save_steps=1, report_to=[],
                disable_tqdm=True, dataloader_num_workers=workers, dataloader_pin_memory=False,
            )
            trainer = kind(Model(), arguments, train_dataset=Made(16, sample))
            trainer.train(checkpoint)
            return trainer.model.seen

        class Keyed(TrainerMixin, transformers.Trainer):
            loaderpool_options = {"seed": 1, "max_skips": 1}

        whole = train(Keyed)
        assert whole == train(Keyed, workers=1) and len({draw for *_, draw in whole}) == 32
        assert train(Keyed, checkpoint="out/checkpoint-6") == whole[24:] and len(train(Keyed, bad=3)) == 30

        accelerator = accelerate.Accelerator()
        for attempt in accelerator.prepare, lambda loader: prepare(accelerator, loader):
            with pytest.raises(ValueError, match="divide its samples again"):
                attempt(DataLoader(range(8), seed=0, shard=(0, 2)))
        theirs = accelerator.prepare(torch.utils.data.DataLoader(Made(4, lambda i: 1 // (i - 1)), 2))
        assert sum(map(len, adopt(theirs, max_skips=1))) == 3

        install()
        assert [row[:2] for row in train(transformers.Trainer)] == [row[:2] for row in whole]
        assert [row[1] for row in train(transformers.Trainer, checkpoint="out/checkpoint-6")] == [1] * 8
        print("passed")
    """)


@pytest.mark.slow
def test_whole_columns_stand_down_for_patched_formatting(run_ranks):
    run_ranks("""
        import functools, datasets, torch
        from unittest import mock
        from datasets.formatting.torch_formatter import TorchFormatter
        from loaderpool.torch import DataLoader

        table = datasets.Dataset.from_dict({"n": range(8)}).with_format("torch")
        list(loader := DataLoader(table, 4))
        assert loader.stats().shortcut
        for owner, name in [
            (datasets.Dataset, "__getitems__"), (datasets.Dataset, "_getitem"), (TorchFormatter, "_tensorize"),
            (datasets.arrow_dataset, "format_table"),
        ]:
            def calls(loader, old=getattr(owner, name)):
                seen = []
                new = functools.wraps(old)(lambda *given, **named: seen.append(1) or old(*given, **named))
                with mock.patch.object(owner, name, new):
                    return [batch["n"].tolist() for batch in loader], len(seen)
            assert calls(loader) == calls(torch.utils.data.DataLoader(table, 4)), name
        print("passed")
    """)


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_metrics_have_each_good_sample_once_despite_skips(ranks, run_ranks):
    run_ranks(
        """
        import accelerate, pytest, torch, transformers
        from loaderpool.torch import DataLoader, TrainerMixin, prepare
        from support import Made

        class Model(torch.nn.Linear):
            def forward(self, x, labels):
                return {"loss": x.mean(), "logits": x, "pairs": x.repeat(2, 1).T}

        def rows(size, bad):
            def sample(index):
                assert index not in bad
                return {"x": float(index), "labels": index}
            return Made(size, sample), [index for index in range(size) if index not in bad]

        def trainer_with(base, **settings):
            kind = type("Trainer", (TrainerMixin, base), {"loaderpool_options": {"max_skips": 9}})
            arguments = transformers.Seq2SeqTrainingArguments(
                "out", per_device_eval_batch_size=4, use_cpu=True, report_to=[], disable_tqdm=True, **settings
            )
            return kind(Model(1, 1), arguments, compute_metrics=lambda seen: {"sum": seen.label_ids.sum()})

        # The last batch is filled up with samples from the start, which may be bad too.
        CASES = [(16, {5}), (16, {0, 15}), (19, {1, 17}), (22, {2, 6, 7, 20}), (3, {1}), (19, set())]
        for trainer in trainer_with(transformers.Trainer), trainer_with(transformers.Seq2SeqTrainer):
            for size, bad in CASES if type(trainer).__bases__[1] is transformers.Trainer else CASES[:2]:
                dataset, good = rows(size, bad)
                seen = trainer.predict(dataset)
                assert seen.label_ids.tolist() == seen.predictions[0].tolist() == good, (size, bad)
                assert seen.predictions[1].tolist() == [[index, index] for index in good]
                metrics = trainer.evaluate(dataset)
                assert metrics["eval_sum"] == sum(good)
                if size == 16 or trainer.args.world_size == 1:  # otherwise Trainer's own loss counts the repeats
                    assert metrics["eval_loss"] == pytest.approx(sum(good) / len(good)), (size, bad)

        accelerator = accelerate.Accelerator(cpu=True)
        ranks = accelerator.num_processes
        for size, bad in CASES:
            dataset, good = rows(size, bad)
            numbers, words = [], []
            for batch in prepare(accelerator, DataLoader(dataset, 4, num_workers=size % 2, max_skips=9)):
                numbers += accelerator.gather_for_metrics(batch)["labels"].tolist()
                words += accelerator.gather_for_metrics([str(label) for label in batch["labels"].tolist()])
                if size == 16:
                    assert accelerator.gather_for_metrics(torch.arange(4)).tolist() == [0, 1, 2, 3] * ranks
                    assert accelerator.gather_for_metrics(batch["x"].mean()).numel() == ranks
            assert numbers == good and words == list(map(str, good)), (size, bad)
        accelerator.dataloader_config.dispatch_batches = True
        loader = DataLoader(rows(4, {1})[0], 4, max_skips=1)
        if ranks > 1:
            with pytest.raises(NotImplementedError, match="dispatch_batches=False"):
                prepare(accelerator, loader)
        else:
            (seen,) = [accelerator.gather_for_metrics(batch) for batch in prepare(accelerator, loader)]
            assert seen["labels"].tolist() == [0, 2, 3]
        print("passed")
        """,
        ranks,
    )
