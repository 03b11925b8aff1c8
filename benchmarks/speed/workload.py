"""The workload of both the baseline and the candidate, in the pipeline's parameter names."""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fsaug import data

type Params = Mapping[str, Any]
type Step = Callable[[int], object]

ARCHITECTURE: Params = {"kind": "paper", "g_width": 256, "d_width": 32, "z_dim": 64}
GAN = {"batch_size": 64, "g_every": 5, "gamma": 100.0}
CLASSIFIER = {"batch_size": 64, "min_scale": 0.7, "degrees": 10.0}

# For each row that times a training step, its cases.
STEPS: dict[str, dict[str, Params]] = {
    "gan_pretrain": {"pretraining": {"dfm": "all", "gfm": "all", "alpha": 0}},
    "gan_finetune": {
        f"dfm={dfm} gfm={gfm} alpha={alpha}": {"dfm": dfm, "gfm": gfm, "alpha": alpha}
        for dfm in ("embed", "linear", "all")
        for gfm in ("embed", "linear")
        for alpha in (0, 5)
    },
    "classifier_pretrain": {"resnet18": {"architecture": "resnet18"}},
}

FID_EXTRACTOR, FID_IMAGES = "resnet50", 5000

HEAD_BACKBONE = "resnet18"
HEAD = {"epochs": 30_000, "evaluate_every": 100, "batch_size": 64, "degrees": 10.0}
# Section 4.1, with the samples of one GAN.
HEAD_GRID = [
    {"min_scale": None, "mixup": 0.0, "n_s": 0},
    *({"min_scale": scale, "mixup": 0.0, "n_s": 0} for scale in (0.2, 0.4, 0.6, 0.8)),
    *({"min_scale": 0.8, "mixup": mixup, "n_s": 0} for mixup in (0.1, 0.2, 0.5, 1.0)),
    *({"min_scale": 0.8, "mixup": 0.0, "n_s": n_s} for n_s in (2, 5, 10, 20)),
]


class TimedSection(NamedTuple):
    """A timed part of a case. A case's cost is the weighted sum of its sections' seconds."""

    case: str
    run: Callable[[], object]
    weight: float = 1.0


class Examples(NamedTuple):
    """uint8 images and their labels."""

    images: np.ndarray
    labels: np.ndarray


@dataclass(frozen=True)
class Workload:
    """The images of seed 0 with k = 5, the device, and the benchmark's options."""

    data_source: str
    device: str = "cpu"
    full_baseline: bool = False  # the baseline runs every step, not a slice
    pack: int = 1  # fine-tuning trials that overlap on a GPU

    @cached_property
    def image_set(self) -> data.ImageSet:
        """The prepared data set."""
        return data.load(data.prepare(self.data_source))

    @cached_property
    def split(self) -> data.ClassSplit:
        """The class split of seed 0, with a fifth of the classes as targets."""
        targets = max(2, self.class_count // 5)
        return data.split_classes(self.image_set.labels, 0, targets, self.image_set.originals)

    @property
    def class_count(self) -> int:
        """The number of classes in the data set."""
        return len(self.image_set.class_names)

    @property
    def channel_count(self) -> int:
        """The number of channels of an image."""
        return self.image_set.images.shape[1]

    def get_section_counts(self, row: str) -> tuple[int, int]:
        """Return the number of steps per section and of sections per case of `row`."""
        steps = 2 if row == "classifier_pretrain" else GAN["g_every"]
        section_count = {"gan_pretrain": 5, "gan_finetune": 1, "classifier_pretrain": 3}[row]
        return int(steps) * (1 if self.device == "cpu" else 20), section_count

    def load_source(self, count: int | None = None) -> Examples:
        """Return the source images, repeated or truncated to `count` if it is given."""
        rows = self.split.source
        return self._load_examples(rows if count is None else np.resize(rows, count))

    def load_valid(self) -> Examples:
        """Return the validation images."""
        return self._load_examples(self.split.valid)

    def load_test(self) -> Examples:
        """Return the test images."""
        return self._load_examples(self.split.test)

    def load_supports(self) -> Examples:
        """Return five supports per target class."""
        return self._load_examples(data.supports(self.image_set.labels, self.split, 5))

    def load_samples(self, per_class: int) -> Examples:
        """Return real images as substitutes for generated ones, which cost a head the same."""
        return self._load_examples(
            np.resize(self.split.valid, per_class * len(self.split.target_classes))
        )

    def renumber_targets(self, labels: np.ndarray) -> np.ndarray:
        """Return each label's index among the target classes."""
        return np.searchsorted(self.split.target_classes, labels)

    def _load_examples(self, rows: np.ndarray) -> Examples:
        return Examples(self.image_set.images[rows], self.image_set.labels[rows])


def create_step_sections(
    case: str, step: Step, steps: int, section_count: int, warm_up: int = 0
) -> Iterator[TimedSection]:
    """Yield sections weighted to give seconds per step. `steps` must be whole update cycles."""
    step_numbers = itertools.count()

    def run_steps(count: int = steps) -> None:
        for number in itertools.islice(step_numbers, count):
            step(number)

    run_steps(1)  # The first step compiles; the following ones warm up the allocator.
    run_steps(warm_up)
    warm_up_end = time.perf_counter() + 0.4
    # On a GPU, `warm_up` is set instead: 0.4 s of replays would queue many seconds of work.
    while not warm_up and time.perf_counter() < warm_up_end:
        run_steps(1)
    for _ in range(section_count):
        yield TimedSection(case, run_steps, 1 / (steps * section_count))
