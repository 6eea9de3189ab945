"""Runs of Lightning's Trainer that save at every hook, and the check that each checkpoint resumes exactly."""

import logging
import os
import warnings

import lightning
import torch

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.ERROR)
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
HOOKS = "on_train_epoch_start", "on_train_batch_start", "on_train_batch_end", "on_validation_end", "on_train_epoch_end"


class Model(lightning.LightningModule):
    def __init__(self, make, counts_steps=False):
        super().__init__()
        self.make, self.counts_steps = make, counts_steps
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

    def train_dataloader(self):
        return self.make()

    def on_train_epoch_start(self):
        if hasattr(dataset := getattr(self.trainer.train_dataloader, "dataset", None), "set_epoch"):
            self.trainer.train_dataloader.set_epoch(self.current_epoch)
            assert dataset.epoch == self.current_epoch

    def training_step(self, batch, number):
        self.seen.append((self.current_epoch, [part if part is None else part.tolist() for part in batch]))
        return self.weight.sum()

    def validation_step(self, batch, number):
        pass

    def configure_optimizers(self):
        assert not self.counts_steps or self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 0.1)


class SaveEverywhere(lightning.Callback):
    def __init__(self, folder, hooks=HOOKS):
        self.saved = {}  # the steps before each checkpoint, by its path
        for hook in hooks:
            setattr(self, hook, lambda trainer, *_, hook=hook: self.save(trainer, f"{folder}/{hook}"))

    def save(self, trainer, name):
        trainer.save_checkpoint(path := f"{name}{trainer.global_step}.ckpt")
        self.saved[path] = trainer.global_step


def trainer(*callbacks, **options):
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    where = {"accelerator": "cpu", "devices": ranks, "strategy": "ddp" if ranks > 1 else "auto"}
    return lightning.Trainer(callbacks=list(callbacks), num_sanity_val_steps=0, **where | QUIET | options)


def fit(make, *callbacks, checkpoint=None, counts_steps=False, validates=False, **options):
    model = Model(make, counts_steps)
    trainer(*callbacks, **options).fit(model, val_dataloaders=[0] if validates else None, ckpt_path=checkpoint)
    return model.seen


def check_every_checkpoint(make, sample=list, **options):
    """Also for the checkpoints of two of the resumed runs."""
    warnings.filterwarnings("error", ".*(epoch starts|starts anew|stream|sampler|state)", module="lightning_runs")
    whole = fit(make, saver := SaveEverywhere("first"), **options)
    assert len({str(batch) for _, batch in whole}) == len(whole) > 4
    for number, (path, done) in sample(list(enumerate(saver.saved.items()))):
        again = SaveEverywhere("second", HOOKS[2::2] if number % 7 == 6 else ())
        assert fit(make, again, checkpoint=path, **options) == whole[done:], path
        for later, done in list(again.saved.items())[:5]:
            assert fit(make, checkpoint=later, **options) == whole[done:], (path, later)
