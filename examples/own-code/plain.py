"""Predict the progress of diabetes from ten measurements."""

from pathlib import Path

import torch
from sklearn.datasets import load_diabetes
from torch import nn


def train(config: dict, seed: int, out: Path) -> None:
    x, y = (torch.tensor(a, dtype=torch.float32) for a in load_diabetes(return_X_y=True))
    (x, valid_x), (y, valid_y) = (x * 20).split(352), (y[:, None] / 100).split(352)
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 1))
    optimizer = torch.optim.Adam(model.parameters(), config["lr"])

    for epoch in range(config["epochs"]):
        torch.manual_seed(seed * 100_000 + epoch)
        for rows in torch.randperm(len(x)).split(32):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x[rows]), y[rows]).backward()
            optimizer.step()
        with torch.no_grad():
            loss = nn.functional.mse_loss(model(valid_x), valid_y).item()
        print(epoch, loss)
    torch.save(model.state_dict(), out / "model.pt")


if __name__ == "__main__":
    train({"lr": 1e-2, "epochs": 100}, seed=0, out=Path())
