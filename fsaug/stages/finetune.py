"""Fine-tune the GAN on the supports (section 2.3) and, with alpha > 0, unlabelled images (5)."""

from collections.abc import Collection
from pathlib import Path

from pydantic import PositiveInt
from torch import nn

import sweep
from fsaug.models.generator import GeneratorMode
from fsaug.stages.common import inputs
from fsaug.stages.common.generators import Metrics, RecallWeight, train_and_score_generator
from fsaug.stages.common.params import StageParams, check_finetuning_batch_size
from fsaug.stages.common.scorers import load_scorers
from fsaug.training.gan import Adaptation, GanLearner, GanTraining
from fsaug.training.loop import Scores
from fsaug.training.scoring import SCORES, Scorer
from fsaug.training.seeding import derive_seed


class FinetuneParams(StageParams, GanTraining, Adaptation, RecallWeight):
    """Parameters of the `finetune` stage."""

    required_stages = ("split", "supports", "reference", "gan")
    reported_metrics = (*SCORES, "source_fid")
    distributed = supports_shared_process = True

    gfm: GeneratorMode = "embed"
    steps: PositiveInt = 50_000
    evaluate_every: PositiveInt = 500

    def check_context(self, context: sweep.Context) -> None:
        """Raise ValueError if the ranks cannot divide `batch_size` for a pretrained GAN."""
        check_finetuning_batch_size(self.batch_size, context)


def _compute_initial_fid(trial: sweep.Trial, scorer: Scorer, generator: nn.Module) -> float:
    """Return the FID before fine-tuning, computed once per pretrained GAN and reference.

    It is not reported as a step, so these weights are never selected: FID ignores labels and can
    favour a generator that has not been trained on the target classes.
    """
    if trial.world_size > 1:  # scoring is collective, so a cache hit on one rank would deadlock
        return scorer.compute_fid(generator)

    def write_fid(path: Path) -> None:
        path.write_text(repr(scorer.compute_fid(generator)))

    key = [trial.inputs[stage].id for stage in ("gan", "reference")]
    return float(trial.cached("initial_fid.txt", key, write_fid).read_text())


def finetune(trial: sweep.Trial, params: FinetuneParams) -> Metrics:  # fixed name
    """Fine-tune the GAN, save its best weights and return their scores."""
    networks, scorers = inputs.load_pretrained_gan(trial), load_scorers(trial)
    initial_fid = _compute_initial_fid(trial, scorers["valid"], networks.generator.to(trial.device))
    images, labels = inputs.load_supports(trial)
    valid_indices = inputs.load_split(trial)["valid"]
    pool = inputs.load_examples(trial, valid_indices).images if params.alpha else None
    seed, placement = derive_seed(trial.seed, "finetune"), inputs.create_placement(trial)
    learner = GanLearner(networks, params, params, images, labels, pool, seed, placement)

    def compute_scores(generator: nn.Module, names: Collection[str]) -> Scores:
        scores = scorers["valid"].compute_scores(generator, names, params.recall_weight)
        if "fid" not in names:
            return scores
        if params.gfm == "embed":  # target class embeddings do not affect source class images
            return {**scores, "source_fid": trial.inputs["gan"].metrics["fid"]}
        return {**scores, "source_fid": scorers["source"].compute_fid(generator)}

    scores = train_and_score_generator(trial, params, learner, networks, compute_scores, SCORES)
    return {**scores, "initial_fid": initial_fid, "extractor": scorers["valid"].extractor.name}
