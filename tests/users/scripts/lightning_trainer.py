"""A Lightning Trainer that keeps its best and last checkpoints, and resumes from the last."""

import lightning
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        return torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])

    def validation_step(self, batch):
        # The second epoch is the best, so a resumed run must remember its score.
        self.log("val", self.training_step(batch) + 100 * abs(self.current_epoch - 1))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


def main(output_directory, seed, log_step):
    lightning.seed_everything(seed)
    inputs = torch.randn(16, 4)
    loader = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=8)
    best = ModelCheckpoint(output_directory, monitor="val")
    last = ModelCheckpoint(output_directory, "last", enable_version_counter=False)
    log = LambdaCallback(
        on_train_epoch_start=lambda trainer, _: log_step(trainer.current_epoch + 1)
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=8,
        default_root_dir=output_directory,
        callbacks=[best, last, log],
        enable_progress_bar=False,
    )
    model, checkpoint = Regressor(), output_directory / "last.ckpt"
    trainer.fit(model, loader, loader, ckpt_path=checkpoint if checkpoint.exists() else None)
    return {"weights": str(model.layer.weight.tolist()), "best": best.best_model_score}
