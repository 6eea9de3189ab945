def test_webdataset_shards_are_split_as_with_torch(run_ranks):
    run_ranks("""
        import torch, webdataset
        from launching import snippets
        from loaderpool import Loader
        urls = [f"shard{number}.tar" for number in range(4)]
        for number, url in enumerate(urls):
            with webdataset.TarWriter(url) as shard:
                for label in range(6 * number, 6 * number + 6):
                    shard.write({"__key__": str(label), "cls": label})
        exec(snippets("docs/frameworks.md", "WebDataset")[0])

        def labels(loader):
            return [label for (batch,) in loader for label in batch.tolist()]

        expected = labels(torch.utils.data.DataLoader(shards, 4, num_workers=2))
        assert labels(loader) == labels(Loader(shards, 4, num_workers=2)) == expected
        assert sorted(expected) == list(range(24)) and all(loader.stats().worker_busy)
        print("passed")
    """)


def test_jax_arrays_stay_right_while_the_loop_runs_on(run_ranks):
    run_ranks("""
        import sys, warnings
        from launching import snippets
        from support import Made, check_images, image
        if __name__ == "__main__":
            warnings.simplefilter("error", RuntimeWarning)  # JAX's warning about a fork
            dataset = Made(400, image)
            exec(snippets("docs/frameworks.md", "JAX")[0])
            kept, sums = [], []
            for number, (pixels, labels) in enumerate(on_device):
                sums.append((pixels.mean((1, 2)), labels))  # computed in the background, while we go on
                kept += [(pixels, labels)] if number % 10 == 0 else []
            assert len([check_images(batch) for batch in kept]) == 10 and all(loader.stats().worker_busy)
            assert all((means == labels).all() for means, labels in sums) and "torch" not in sys.modules
            assert sorted(label for _, labels in sums for label in labels.tolist()) == list(range(400))
            print("passed")
    """)


def test_the_profiler_shows_the_usual_labels(run_ranks):
    run_ranks("""
        from launching import snippets
        from loaderpool.torch import DataLoader
        for workers, name in (0, "_SingleProcess"), (1, "_MultiProcessing"):
            loader = DataLoader(range(3), num_workers=workers)
            exec(snippets("docs/frameworks.md", "torch's profiler")[0])
            counts = {event.key: event.count for event in profile.key_averages()}
            assert counts[f"enumerate(DataLoader)#{name}DataLoaderIter.__next__"] == 4, counts
        print("passed")
    """)


def test_a_hugging_face_table_gives_torchs_batches_by_whole_columns(run_ranks):
    run_ranks("""
        import datasets, torch
        from loaderpool.torch import DataLoader
        from support import assert_same
        numbers = {"ids": [[i, i + 1, 2] for i in range(21)], "label": range(21), "weight": [i / 2 for i in range(21)]}
        for columns, quick in (numbers, True), ({**numbers, "text": ["a"] * 21}, False):
            table = datasets.Dataset.from_dict(columns).with_format("torch")
            for workers in 0, 1:
                kinds = DataLoader, torch.utils.data.DataLoader
                loaders = [kind(table, 4, True, num_workers=workers) for kind in kinds]
                assert_same(*[(torch.manual_seed(0), list(loader))[1] for loader in loaders])
                assert bool(loaders[0].stats().shortcut) == quick
        print("passed")
    """)
