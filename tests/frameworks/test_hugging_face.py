import pytest


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_accelerate_keeps_the_engine_its_options_and_the_draws(ranks, run_ranks):
    run_ranks(
        """
        import warnings, pytest, torch
        from accelerate import Accelerator, skip_first_batches as imported_early
        from launching import snippets
        from loaderpool import get_worker_info
        from loaderpool.torch import DataLoader, prepare, skip_first_batches
        from support import At, Made, fail
        from witness import gather, indices, witness

        warnings.filterwarnings("error", ".*(loaderpool|shard)")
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

        loader = names["loader"]
        assert lists(imported_early(loader, 1)) == lists(loader)[1:]

        # Passes that are cut short differ, unless the program names the same epoch again.
        heads = [next(iter(loader)).tolist() for _ in range(3)]
        assert len({str(indices([head])) for head in heads}) == 3
        first, second = [(loader.set_epoch(7), next(iter(loader)).tolist()) for _ in range(2)]
        assert first == second

        # Without a seed the batches are torch's, whose own loader is left as it was.
        def run(kind):
            torch.manual_seed(0)
            loader = accelerator.prepare(kind(range(20), 4, True))
            return type(loader.base_dataloader), next(iter(loader)).tolist(), lists(loader), lists(loader)

        theirs, ours = run(torch.utils.data.DataLoader), run(DataLoader)
        assert theirs[0] is torch.utils.data.DataLoader and issubclass(ours[0], DataLoader) and theirs[1:] == ours[1:]

        class Shuffled(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter(torch.randperm(16)[:, None])

        accelerator.dataloader_config.dispatch_batches = False
        for options in {}, {"shard": (0, 1)}:
            loader = accelerator.prepare(DataLoader(Shuffled(), 4, seed=0, **options))
            assert everyones(lists(loader)) == list(range(16))
        print("passed")
        """,
        ranks,
    )


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_accelerates_checkpoints_resume_exactly_from_every_step(ranks, run_ranks, pytestconfig):
    run_ranks(
        f"""
        import itertools, warnings, torch
        from accelerate import Accelerator, DataLoaderConfiguration
        from loaderpool.torch import DataLoader, adopt
        from resumable import LOADERS, Sized, table
        from sampling import sample

        warnings.filterwarnings("error", ".*(epoch starts|starts anew)")

        def set_up(make, dispatch):
            config = DataLoaderConfiguration(use_stateful_dataloader=True, dispatch_batches=dispatch)
            accelerator = Accelerator(cpu=True, dataloader_config=config)
            prepared = accelerator.prepare(make())
            return accelerator, prepared if isinstance(prepared, DataLoader) else adopt(prepared, seed=0)

        def check(make, dispatch, only_main=False):
            (accelerator, loader), seen, epochs = set_up(make, dispatch), [], []
            for epoch in range(3):
                for batch in loader:
                    seen.append(batch.tolist())
                    epochs.append(epoch + loader.end_of_dataloader)
                    if accelerator.is_main_process or not only_main:
                        accelerator.save_state(f"{{only_main}}{{len(seen)}}")
            accelerator.wait_for_everyone()
            assert len(seen) >= 3
            for done, epoch in sample(list(enumerate(epochs, 1)), 3, {pytestconfig.option.sample}):
                accelerator, loader = set_up(make, dispatch)
                accelerator.load_state(f"{{only_main}}{{done}}")
                assert [batch.tolist() for _ in range(epoch, 3) for batch in loader] == seen[done:], done
            accelerator.wait_for_everyone()

        def adopted():
            return torch.utils.data.DataLoader(table(), 2)

        for (name, make), dispatch in itertools.product([*LOADERS.items(), ("adopted", adopted)], [False, True]):
            print(name, dispatch, flush=True)
            # Accelerate fills a short batch from the first that it has dispatched. Its shard hides a stream's state.
            if {ranks} == 1 or name not in (["stream with workers"] if dispatch else ["stream with a state"]):
                check(make, dispatch)
        check(lambda: DataLoader(Sized(12), 2, seed=0), False, only_main=True)

        # A loop may start again at the epoch in whose last step it saved. And either loader opens the other's files.
        def set_up_plain(kind):
            config = DataLoaderConfiguration(use_stateful_dataloader=True, dispatch_batches=True)
            accelerator = Accelerator(cpu=True, dataloader_config=config)
            return accelerator, accelerator.prepare(kind(range(8), 2))

        for saver, folder in (DataLoader, "ours"), (torch.utils.data.DataLoader, "theirs"):
            accelerator, loader = set_up_plain(saver)
            whole = len(list(loader))
            if saver is DataLoader or accelerator.is_main_process:
                accelerator.save_state(folder)
            accelerator.wait_for_everyone()
        for kind, folder, first in (DataLoader, "ours", 0), (DataLoader, "theirs", whole), (saver, "ours", whole):
            accelerator, loader = set_up_plain(kind)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                accelerator.load_state(folder)
            assert any("no state of a loaderpool" in str(each.message) for each in caught) == (folder == "theirs")
            assert [(loader.set_epoch(epoch), len(list(loader)))[1] for epoch in range(2)] == [first, whole]
        print("passed")
        """,
        ranks,
    )


def test_the_known_classes_still_exist(run_ranks):
    run_ranks("""
        import importlib
        from loaderpool._compat import Known

        for known in Known:
            importlib.import_module(known.module)
            assert isinstance(known.find(), type), known
        print("passed")
    """)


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
                    assert "examples_iterable" in state["state"]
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
