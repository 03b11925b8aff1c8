"""Predict the progress of diabetes from ten measurements."""

import torch
from sklearn.datasets import load_diabetes
from torch import nn

import sweep


def train(trial: sweep.Trial) -> None:
    config, seed, out = trial.params, trial.seed, trial.dir
    x, y = (torch.tensor(a, dtype=torch.float32) for a in load_diabetes(return_X_y=True))
    (x, valid_x), (y, valid_y) = (x * 20).split(352), (y[:, None] / 100).split(352)
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 1))
    optimizer = torch.optim.Adam(model.parameters(), config["lr"])
    start, weights, moments = trial.restored or (0, model.state_dict(), optimizer.state_dict())
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
    ddp = nn.parallel.DistributedDataParallel(model) if trial.world_size > 1 else model

    for epoch in range(start, config["epochs"]):
        torch.manual_seed(seed * 100_000 + epoch)
        for rows in torch.randperm(len(x)).split(32):
            share = rows[trial.rank :: trial.world_size]
            optimizer.zero_grad()
            nn.functional.mse_loss(ddp(x[share]), y[share]).backward()
            optimizer.step()
        with torch.no_grad():
            loss = nn.functional.mse_loss(model(valid_x), valid_y).item()
        trial.report(epoch, loss=loss)
        trial.checkpoint(lambda done=epoch + 1: (done, model.state_dict(), optimizer.state_dict()))
    if trial.rank == 0:
        torch.save(model.state_dict(), out / "model.pt")
