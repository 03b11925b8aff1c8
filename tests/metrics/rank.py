"""Usage: rank.py DIRECTORY RANK RANK_COUNT. Extract one gloo rank's features and gather all."""

import sys
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed as dist

from fsaug.metrics import extractors

directory, rank, rank_count = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
torch.set_num_threads(1)
network, images = torch.load(directory / "input.pt", weights_only=False)
dist.init_process_group("gloo", f"file://{directory}/store", timedelta(minutes=2), rank_count, rank)
extractor = extractors.from_module(network, "x", "cpu")
# First uneven shards, then fewer images than ranks.
shards = [extractor.features(x.tensor_split(rank_count)[rank], 32) for x in (images, images[:1])]
torch.save([extractors.gather(shard) for shard in shards], directory / f"{rank}.pt")
dist.destroy_process_group()
