"""Pretrain the flow on the source classes, and adapt it to the target classes."""

from functools import partial

from pydantic import PositiveInt

import sweep
from fsaug.models.flow import Flow, FlowArchitecture
from fsaug.models.storage import load_flow
from fsaug.stages.common import file_names, generators, inputs
from fsaug.stages.common.generators import PRETRAINING_SCORES, Metrics, RecallWeight
from fsaug.stages.common.params import StageParams, check_batch_size, require_upstream
from fsaug.stages.common.scorers import load_scorers
from fsaug.stages.common.teacher_outputs import load_labelled_pool
from fsaug.training.flow import FlowLearner, FlowTraining
from fsaug.training.scoring import SCORES
from fsaug.training.seeding import derive_seed, seed_initialisation


class _FlowStageParams(StageParams, FlowTraining):
    """Parameters that `flow` and `adapt` share."""

    distributed = True

    evaluate_every: PositiveInt = 500

    def check_context(self, context: sweep.Context) -> None:
        """Raise ValueError if the ranks cannot divide `batch_size`."""
        check_batch_size(self.batch_size, context.ranks)


class FlowParams(_FlowStageParams):
    """Parameters of the `flow` stage."""

    required_stages = ("split", "reference")
    reported_metrics = PRETRAINING_SCORES

    architecture: FlowArchitecture = FlowArchitecture()


class AdaptParams(_FlowStageParams, RecallWeight):
    """Parameters of the `adapt` stage."""

    required_stages = ("split", "supports", "reference", "flow")
    reported_metrics = SCORES

    pool: bool = True  # also train on the validation images, with the teacher's labels

    def check_context(self, context: sweep.Context) -> None:
        """Check `batch_size`, and that `teacher` is upstream if `pool` is set."""
        super().check_context(context)
        if self.pool:
            require_upstream(context, "teacher")


def flow(trial: sweep.Trial, params: FlowParams) -> Metrics:  # fixed name
    """Pretrain the flow, save the weights with the best source FID and return their metrics."""
    images, labels = inputs.load_examples(trial, inputs.load_split(trial)["source"])
    with seed_initialisation(trial.seed, "flow"):
        network = Flow(params.architecture, images.shape[1], len(inputs.load_class_names(trial)))
    seed, placement = derive_seed(trial.seed, "flow"), inputs.create_placement(trial)
    learner = FlowLearner(network, params, images, labels, seed, placement)
    return generators.pretrain_generator(trial, params, learner, network)


def adapt(trial: sweep.Trial, params: AdaptParams) -> Metrics:  # fixed name
    """Train the flow on the target classes, save its best weights and return their scores."""
    network = load_flow(trial.inputs["flow"].dir / file_names.FLOW_FILE)
    if params.pool:
        images, probabilities = load_labelled_pool(trial)
        labels = inputs.load_target_classes(trial)[probabilities.argmax(1)]
    else:
        images, labels = inputs.load_supports(trial)
    seed, placement = derive_seed(trial.seed, "adapt"), inputs.create_placement(trial)
    learner = FlowLearner(network, params, images, labels, seed, placement)
    scorer = load_scorers(trial)["valid"]
    compute_scores = partial(scorer.compute_scores, recall_weight=params.recall_weight)
    scores = generators.train_and_score_generator(
        trial, params, learner, network, compute_scores, SCORES
    )
    return {**scores, "extractor": scorer.extractor.name}
