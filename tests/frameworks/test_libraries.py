"""Libraries that build their own loader, or keep their own generators."""


def test_timm(run_ranks):
    run_ranks("""
        import random, timm.data, torch
        from imaging import photo
        from loaderpool.torch import adopt, install

        class Photos:
            transform = None
            def __len__(self): return 8
            def __getitem__(self, index): return self.transform(photo(50, 40, index)), index

        def make(**options):
            torch.manual_seed(0), random.seed(0)
            return timm.data.create_loader(Photos(), 16, 4, is_training=True, num_workers=2, device="cpu", **options)

        def read(loader):
            return [(images.tolist(), labels.tolist()) for _ in range(2) for images, labels in loader]

        variants = {"use_prefetcher": False}, {"use_prefetcher": False, "use_multi_epochs_loader": True}
        expected = [read(make(**options)) for options in variants]
        adopted = adopt(make(use_prefetcher=False))
        assert read(adopted) == expected[0] and adopted.stats().batches == 2
        install()
        for options, batches in zip(variants, expected):
            assert read(loader := make(**options)) == batches and loader._loaderpool.kept.stats().batches
        print("passed")
    """)


def test_pytorch_geometric(run_ranks):
    run_ranks("""
        import torch
        from torch_geometric.data import Batch, Data
        from torch_geometric.loader import DataLoader as GraphLoader
        from launching import snippets

        graphs = [Data(torch.rand(n, 3), torch.randint(n, (2, 5)), y=torch.tensor([n])) for n in range(2, 12)]
        expected = list(GraphLoader(graphs, 4))
        exec(snippets("docs/frameworks.md", "When a library builds the loader")[0])
        for loader in mine, adopted:
            for ours, theirs in zip(loader, expected, strict=True):
                assert isinstance(ours, Batch) and ours.keys() == theirs.keys()
                assert ours[1].num_nodes == theirs[1].num_nodes
                assert all(torch.equal(ours[key], theirs[key]) for key in theirs.keys())
            assert loader.stats().batches == 3
        print("passed")
    """)


SEEDED = """
        def read(make, **options):
            loader = make(**options)
            return loader, [[value for batch in loader for value in batch.flatten().tolist()] for _ in range(2)]

        def check(make):
            warnings.simplefilter("error", UserWarning)
            loader, (first, second) = read(make, num_workers=0)
            assert len(set(first + second)) == len(first + second)
            assert loader.replay(1, 0).flatten().tolist() == second[:2]
            for options in {"num_workers": 1}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}:
                assert read(make, **options)[1] == [first, second]
"""


def test_albumentations(run_ranks):
    run_ranks(f"""
        import warnings, albumentations as A, numpy as np, torch
        from loaderpool import Feed, Loader
        from loaderpool.torch import DataLoader
        {SEEDED}
        IMAGE, GLOBAL = np.arange(10**6, dtype="f").reshape(1000, 1000, 1), A.Compose([A.RandomCrop(1, 1)])

        class Crops:
            def __init__(self, *seeds): self.steps = [A.Compose([A.RandomCrop(1, 1)], seed=seed) for seed in seeds]
            def __len__(self): return 8
            def __getitem__(self, index): return np.array([step(image=IMAGE)["image"].item() for step in self.steps])

        check(lambda **options: Loader(Crops(None), 2, seed=0, **options))
        check(lambda **options: DataLoader(torch.utils.data.Subset(Crops(7), range(8)), 2, seed=0, **options))
        feed = Feed(lambda: range(8), lambda _: GLOBAL(image=IMAGE)["image"])
        assert len({{str(read(lambda: Loader(feed, 2, seed=0, num_workers=workers))[1]) for workers in (0, 2)}}) == 1
        # An image and its mask stay together, and two views stay apart.
        for batch in Loader(Crops(7, 7, None, None), 1, seed=0, num_workers=2):
            assert batch[0, 0] == batch[0, 1] and len(set(batch[0])) == 3
        many = Crops(*[7] * 40)
        many.one_step = many.steps[0].transforms[0]
        assert all(len(set(batch[0])) == 1 for batch in Loader(many, 1, seed=0, num_workers=2))
        loader = Loader(later := Crops(None, None), 1, seed=0)
        list(loader), [step.set_random_seed(3) for step in later.steps]
        assert all(len(set(batch[0])) == 1 for batch in loader)
        # Without a seed, only each worker's first sample repeats.
        loader = DataLoader(Crops(7, 7), 1, num_workers=2)
        crops = [batch[0].tolist() for _ in range(2) for batch in loader]
        assert all(image == mask for image, mask in crops) and len({{image for image, _ in crops}}) == 13
        print("passed")
    """)


def test_monai(run_ranks):
    run_ranks(f"""
        import dataclasses, warnings, monai, torch
        from support import Made
        from monai.transforms import Compose, RandGaussianNoise
        from loaderpool import Loader
        from loaderpool.torch import adopt, install
        {SEEDED}
        def dataset():
            return monai.data.Dataset([torch.zeros(1, 1)] * 8, Compose([RandGaussianNoise(1.0)]))

        check(lambda **options: adopt(monai.data.DataLoader(dataset(), batch_size=2, **options), seed=0))
        check(lambda **options: Loader(dataset(), 2, seed=0, **options))

        @dataclasses.dataclass
        class Noise(monai.transforms.Randomizable):
            def __call__(self, image): return image + self.R.rand()

        NOISE = Noise()
        check(lambda **options: Loader(Made(8, lambda _: NOISE(torch.zeros(1))), 2, seed=0, **options))

        def stock():
            monai.utils.set_determinism(0)
            return monai.data.DataLoader(dataset(), batch_size=2, shuffle=True, num_workers=2)

        expected = read(stock)[1]
        install()
        loader, batches = read(stock)
        assert batches == expected and type(next(iter(loader))) is monai.data.MetaTensor
        assert loader._loaderpool.kept.stats().batches
        print("passed")
    """)


def test_keras(run_ranks):
    run_ranks("""
        import os
        os.environ.update(KERAS_BACKEND="torch", KERAS_HOME=os.getcwd())
        import keras, numpy as np
        from launching import snippets
        from loaderpool import Arrays, Loader
        from loaderpool.torch import DataLoader

        x = np.random.default_rng(0).normal(size=(64, 3)).astype("f")
        dataset = Arrays(x, x.sum(1, keepdims=True))

        for loader in DataLoader(dataset, 8, True, num_workers=2), Loader(dataset, 8, True, num_workers=2):
            model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
            model.compile(keras.optimizers.SGD(0.1), "mse")
            if isinstance(loader, Loader):
                exec(snippets("docs/frameworks.md", "Keras")[0])
            else:
                history = model.fit(loader, epochs=3, shuffle=False)
            assert history.history["loss"][-1] < history.history["loss"][0] / 10
        print("passed")
    """)


def test_a_look_at_an_augmented_sample_keeps_the_workers_and_a_new_setting_reaches_them(run_ranks):
    run_ranks("""
        import albumentations, monai.transforms, numpy as np
        from loaderpool.torch import DataLoader
        from support import Made, worker_pids

        image = np.arange(48, dtype=np.uint8).reshape(4, 4, 3)
        theirs = albumentations.Compose([albumentations.RandomBrightnessContrast(p=1), albumentations.Rotate(p=1)])
        medical = monai.transforms.Compose([monai.transforms.RandGaussianNoise(1.0), monai.transforms.RandFlip(1.0)])
        for apply, steps, chance in (lambda _: theirs(image=image)["image"], theirs, "p"), (
            lambda _: np.asarray(medical(image.astype("f"))), medical, "prob"
        ):
            with DataLoader(data := Made(4, apply), 2, num_workers=2, persistent_workers=True) as loader:
                first = worker_pids(iter(loader))
                for _ in range(3):
                    assert not any((batch.numpy() == image).all() for batch in loader)
                    assert worker_pids(loader._iterator) == first, str(loader.stats())
                    data[0]
                for step in steps.transforms:
                    setattr(step, chance, 0.0)
                assert all((batch.numpy() == image).all() for batch in loader)
        print("passed")
    """)
