def test_a_mix_goes_on_under_accelerate_and_under_lightning(run_ranks):
    run_ranks("""
        import accelerate, lightning
        from lightning_model import Model
        from loaderpool import Mix
        from loaderpool.torch import DataLoader

        def mix():
            return Mix([range(50), range(100, 150)], [1, 1], 4)

        twin = mix()
        expected = [twin.set_epoch(epoch) or list(twin) for epoch in range(3)]
        Model.train_dataloader = lambda self: DataLoader(mix(), 4, shuffle=True)
        quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, reload_dataloaders_every_n_epochs=1, **quiet)
        trainer.fit(model := Model())
        assert model.seen == expected

        prepared = accelerate.Accelerator().prepare(DataLoader(mix(), 1, shuffle=True))
        assert [next(iter(prepared)).item() for _ in range(3)] == [draws[0] for draws in expected]
        print("passed")
    """)
