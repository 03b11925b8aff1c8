"""Plan the presets, and check the stages' parameter validation."""

import numpy as np
import pytest

import sweep
from fsaug.studies import PRESETS, load_study


@pytest.fixture(scope="module")
def many_classes(tmp_path_factory):
    """A data set with enough classes and images for every preset's `targets` and `k`."""
    path = tmp_path_factory.mktemp("data") / "noise.npz"
    images = np.random.default_rng(0).integers(256, size=(220 * 64, 8, 8), dtype=np.uint8)
    np.savez(path, images=images, labels=np.arange(len(images)) % 220)
    return path


@pytest.mark.parametrize("preset", PRESETS)
def test_preset_can_be_planned(preset, many_classes, tmp_path):
    plan = sweep.plan(load_study(preset, data=many_classes), tmp_path / "run")
    assert "finetune" in str(plan)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stages.supports.across.k=[500]", "k = 500 is impossible"),
        ("stages.split.params.targets=10", "cannot take 10 target classes"),
        ("stages.split.params.targets=9", "two on each side"),
        ("stages.samples.params.per_class=3", "n_s = 10, but only 3"),
        ("stages.gan.resources.ranks=3", "use a multiple of 3"),
        ("stages.head.resources.ranks=2", "runs in one process"),
        ("stages.gan.params.architecture.g_width=100", "multiple of 16"),
        ("stages.gan.params={batch_size: 6, architecture: {kind: biggan}}", "groups of 4"),
        ("stages.finetune.params.gama=1", "gamma"),
        ("stages.finetune.params.dfm=some", "'embed', 'linear' or 'all'"),
        ("stages.finetune.params.p_ada=2", "p_ada"),
        ("stages.samples.needs=[finetune]", "add that to its `needs`"),
        ("stages.gan.stop=null", "needs `select` and `stop`"),
        ("stages.finetune.select.metric=initial_fid", "choose from fid, class_fid"),
        ("stages.head.select.metric=fake_valid_accuracy", "results of `samples`"),
        ("stages.head.params.mixup=1", "different methods"),
        ("stages.reference.params.extractor=vgg", "extractor"),
        ("stages.reference.params.extractor=timm:no_such_model", "timm has no model"),
        ("stages.reference.params.weights=missing.pth", "weights"),
    ],
)
def test_invalid_override_is_rejected_before_submission(override, message, tmp_path):
    with pytest.raises(sweep.StudyError, match=message):
        sweep.run(load_study("quickstart", [override]), tmp_path / "run", quiet=True)
    assert not (tmp_path / "run").exists()
