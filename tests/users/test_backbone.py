"""Pretrained backbones in `fsaug augment` and in presets, with a small real model."""

import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
import timm
import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import save_file

import sweep
from fsaug.augment.result_writer import write_results
from fsaug.augment.study_builder import build_study
from fsaug.models.backbone import BackboneConfig, PretrainedBackbone
from fsaug.models.classifier import Classifier
from fsaug.models.storage import load_classifier, load_tensors, save_classifier
from fsaug.predict import Predictor
from fsaug.studies import load_study
from sweep.planning.planner import build_plan
from tests.data.dataset_writers import make_noise, write_files
from tests.method.studies import TINY
from tests.users.digit_images import TINY_BACKBONE

MODEL_NAME = TINY_BACKBONE.removeprefix("timm:")
OFFLINE = os.environ | {"HF_HUB_OFFLINE": "1"}


def make_stripe_files(count, start=0):
    """Return 12-bit TIFF files of two classes whose stripes vanish at 32×32."""
    files, stripes = {}, np.tile([0, 0, 2000, 2000], (256, 64))
    for seed in range(start, start + count):
        for index, (name, pattern) in enumerate([("across", stripes.T), ("down", stripes)]):
            shading = Image.fromarray(make_noise([seed, index], 4, 4)).resize((256, 256))
            values = (pattern + 4 * np.asarray(shading, int)).astype("u2")
            tifffile.imwrite(stream := io.BytesIO(), values)
            files[f"{name}/{seed}.tif"] = stream.getvalue()
    return files


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    for name in ("config.json", "model.safetensors"):
        shutil.copy(hf_hub_download(f"timm/{MODEL_NAME}", name), directory)
    return directory


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("photos"), make_stripe_files(4))


def test_augment_without_plentiful_classes_reads_large_images(photos, model_directory, tmp_path):
    model = shutil.copytree(model_directory, tmp_path / "model")
    unlabelled = write_files(tmp_path / "unlabelled", make_stripe_files(2, start=10))
    run = tmp_path / "run"
    study, description = build_study(photos, backbone=str(model), unlabelled=unlabelled, out=run)
    results = sweep.run(study, run, quiet=True)
    quick_path = run / "result/classifier-quick.pt"
    assert str(quick_path) in description
    assert list(quick_path.parent.iterdir()) == [quick_path]
    assert write_results(results).startswith("No images are generated")
    report = json.loads((run / "result/report.json").read_text())
    assert {row["name"]: row["scarce"] for row in report["candidates"]} == {
        f"pretrained-{method}": 100 for method in ("alone", "augment", "self-training")
    }

    predictor = Predictor(quick_path)
    features = load_tensors(results.selected("backbone", 0).dir / "features.pt")["plain"][0]
    image = predictor.read(photos / "across/0.tif")
    assert image.shape == (1, 224, 224)
    torch.testing.assert_close(
        predictor.network.backbone(image[None])[0], features[0], atol=1e-4, rtol=0
    )

    shutil.rmtree(model)
    unseen = sorted(write_files(tmp_path / "unseen", make_stripe_files(3, start=20)).glob("*/*"))
    script = (
        "import sys, fsaug.predict as p; print(*p.Predictor(sys.argv[1]).predict(sys.argv[2:]))"
    )
    env = OFFLINE | dict.fromkeys(["HF_HOME", "FSAUG_CACHE"], str(tmp_path / "empty"))
    command = [sys.executable, "-c", script, run / "result/classifier.pt", *unseen]
    output = subprocess.check_output(command, env=env, text=True)
    assert output.split() == [path.parent.name for path in unseen]


def test_transformer_features_equal_those_of_timm_and_survive_storage(tmp_path):
    name, images = "test_vit.r160_in1k", torch.rand(2, 3, 64, 64)
    save_file(timm.create_model(name).state_dict(), weights := tmp_path / "model.safetensors")
    config = BackboneConfig(name=name, image_size=64, read_size=64, mean=(0.4,) * 3, std=(0.2,) * 3)
    save_classifier(tmp_path / "c.pt", Classifier(PretrainedBackbone(config, weights), 3, 2))
    expected = timm.create_model(
        name, True, pretrained_cfg_overlay={"file": str(weights)}, num_classes=0, img_size=64
    ).eval()((images - 0.4) / 0.2)
    actual = load_classifier(tmp_path / "c.pt").train().backbone(2 * images - 1)
    torch.testing.assert_close(F.normalize(actual), F.normalize(expected), atol=1e-4, rtol=0)


def test_default_image_size_is_at_most_that_of_the_model(photos, tmp_path):
    name = "test_resnet.r160_in1k"
    save_file(timm.create_model(name).state_dict(), weights := tmp_path / "model.safetensors")
    study, _ = build_study(photos, [f"backbone.weights={weights}"], backbone=f"timm:{name}")
    (point,) = build_plan(study, tmp_path / "run", None).plan.stages["backbone"].sweeps[0].points
    assert point.params["image_size"] == 160


def test_offline_launch_error_explains_how_to_supply_backbone(photos, tmp_path, monkeypatch):
    monkeypatch.setenv("FSAUG_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    with pytest.raises(sweep.StudyError, match=r"(?s)hf download timm/vit_small.*--backbone DIR"):
        sweep.run(build_study(photos)[0], tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("files", "backbone", "message"),
    [
        ({}, "timm:resnet1", "timm has no model 'resnet1'"),
        ({}, "dinov2", "'dinov2' is not small, resnet18, resnet50, timm:NAME or an existing"),
        ({}, "small", "architecture must be timm:NAME or a directory"),
        ({"model.safetensors": None}, "model", "has no model.safetensors, and no pickle is read"),
        ({"model.safetensors": b"PK"}, "model", "truncated, or not a safetensors file"),
        ({"model.safetensors": b"\2" + bytes(7) + b"{}"}, "model", "are not weights of timm:"),
        ({"config.json": b'{"model_type": "dinov2"}'}, "model", "config.json is not timm's"),
    ],
)
def test_unusable_backbone_is_rejected_before_run_is_created(
    photos, model_directory, tmp_path, monkeypatch, files, backbone, message
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(model_directory, "model")
    for name, content in files.items():
        Path("model", name).write_bytes(content) if content else Path("model", name).unlink()
    with pytest.raises(sweep.StudyError, match=message):
        sweep.run(build_study(photos, backbone=backbone)[0], "run")
    assert not Path("run").exists()


def test_classifier_file_of_release_0_1_predicts(photos, tmp_path):
    stored = torch.load(Path(__file__).parents[1] / "method/stored/format-1/classifier.pt")
    names = list(map(str, range(stored["shape"]["classes"])))
    torch.save(stored | {"class_names": names}, tmp_path / "classifier.pt")
    predictor = Predictor(tmp_path / "classifier.pt")
    assert predictor.read(photos / "down/0.tif").shape == (1, 32, 32)
    assert predictor.predict([photos / "down/0.tif"])[0] in names


@pytest.mark.chaos
def test_every_stage_of_preset_best_runs_on_pretrained_backbone(tmp_path):
    files = make_stripe_files(15) | {f"z{n}": c for n, c in make_stripe_files(15, 50).items()}
    overrides = [
        *TINY,
        f"classifier.architecture={TINY_BACKBONE}",
        "finetune.gfm=embed",
        "stages.finetune.variants.method.gan-semi={params: {alpha: 1}, space: null}",
        "stages.teacher.params={steps: 4, evaluate_every: 4, batch_size: 8}",
        "stages.teacher.params={distortion: 0.025, balance: 10, neighbours: 3}",
        "stages.flow.params={steps: 4, evaluate_every: 4, batch_size: 4}",
        "stages.flow.params.architecture={width: 4, solver_steps: 2}",
        "stages.adapt.params={steps: 4, evaluate_every: 4, batch_size: 4}",
        "head.n_s=2",
        "head.min_scale=0.8",
        "distil.n_s=2",
    ]
    study = load_study("best", overrides, data=write_files(tmp_path / "photos", files))
    results = sweep.run(study, tmp_path / "run", quiet=True)
    assert results.ok
    source, teacher = (
        load_classifier(results.selected(stage, 0).dir / "classifier.pt").backbone.state_dict()
        for stage in ("classifier", "teacher")
    )
    assert all(torch.equal(source[name], teacher[name]) for name in source)
    assert results.selected("classifier", 0).params["image_size"] == 224
    for method in ("centroid", "augment"):  # seed 0 has one target class of each direction
        assert results.selected("test", 0, method=method).metrics["test_accuracy"] == 100
