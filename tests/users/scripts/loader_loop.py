"""A plain loop whose loader has two workers that add noise, with a checkpoint of its own."""

import torch
from torch.utils.data import DataLoader, Dataset


class NoisyPoints(Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        point = torch.full((4,), index / 16) + torch.randn(4)
        return point, point.sum(0, keepdim=True)


def main(output_directory, seed, log_step):
    torch.manual_seed(seed)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    loader = DataLoader(NoisyPoints(), 4, True, num_workers=2, multiprocessing_context="fork")
    path, losses = output_directory / "last.pt", []
    if path.exists():
        state = torch.load(path)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        torch.set_rng_state(state["rng"])
        losses = state["losses"]
    for epoch in range(len(losses), 8):
        log_step(epoch + 1)
        for inputs, targets in loader:
            loss = torch.nn.functional.mse_loss(model(inputs), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        losses.append(loss.item())
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(state | {"rng": torch.get_rng_state(), "losses": losses}, path)
    return {"weights": str(model.weight.tolist()), "best": min(losses)}
