"""A model that keeps the batches it was trained on."""

import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

    def training_step(self, batch, number):
        self.seen.append(batch.tolist())
        return self.weight.sum()

    def predict_step(self, batch, number):
        return batch.tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
