"""`fsaug augment` and `fsaug sample` as documented in docs/own-images.md, with few steps."""

import contextlib
import json
import pickle
import shlex
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

import sweep
from fsaug import data
from fsaug.augment.study_builder import build_study
from fsaug.dataset import SampleDataset
from fsaug.models.storage import load_tensors
from fsaug.more_samples import sample
from fsaug.predict import Predictor
from fsaug.samples import read_samples
from tests.data.dataset_writers import encode_image, make_noise, write_files
from tests.harness.test_docs import read_code_blocks
from tests.harness.workspace import Workspace
from tests.method.studies import has_same_weights
from tests.users.digit_images import (
    TINY,
    TINY_FINETUNING,
    load_digit_images,
    make_digit_class,
    make_digit_classes,
)

MARKUP = "<b>&?"
CLASS_NAMES = [MARKUP, "one", "zero", "été"]
AUGMENT_ARGUMENTS, PRETRAINED_ARGUMENTS, SAMPLE_ARGUMENTS = (
    shlex.split(b)[1:] for b in read_code_blocks("own-images.md", "sh")
)


def make_mixed_class():
    """Return six digits in six encodings, with a duplicate, unusable images and other files."""
    arrays = load_digit_images(3)[:6]
    images = [Image.fromarray(array) for array in arrays]
    exif = Image.Exif()
    exif[0x0112] = 6
    files = {
        "0.JPG": encode_image(images[0].convert("RGB").resize((300, 300)), "JPEG", quality=95),
        "1.gif": encode_image(images[1].convert("P"), "GIF"),
        "2.png": encode_image(np.dstack([0 * arrays[2], 255 - arrays[2]])),
        "3.TIF": encode_image(arrays[3].astype(np.uint16) * 257, "TIFF"),
        "4.png": encode_image(images[4].transpose(Image.Transpose.ROTATE_90), exif=exif),
        "5.bmp": encode_image(images[5], "BMP"),
        "copy of 5.png": encode_image(images[5]),
        "cut.png": encode_image(images[0])[:60],
        "huge.png": encode_image(Image.new("1", (9000, 9000))),
        "._0.JPG": b"resource fork",
        "notes.txt": b"to do",
    }
    return {f"e\u0301te\u0301/{name}": content for name, content in files.items()}


def make_photos():
    return make_digit_classes(zero=25, one=30, **{MARKUP: 3}) | make_mixed_class()


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """A workspace with one finished run of `fsaug augment`."""
    with contextlib.closing(Workspace(tmp_path_factory.mktemp("user"))) as workspace:
        (write_files(workspace.directory / "photos", make_photos()) / "empty").mkdir()
        workspace.output = workspace.call(*AUGMENT_ARGUMENTS, *TINY)
        workspace.out = workspace.directory / "runs/photos"
        workspace.result_directory = workspace.out / "result"
        yield workspace


def read_report(run):
    return json.loads((run / "result/report.json").read_text())


def test_mixed_directory_is_decoded_and_described(workspace):
    assert f"fewer than 20 images: {MARKUP} (3), été (6)" in workspace.output
    assert "Plentiful classes: one (30), zero (25)" in workspace.output
    for warning in ["cut.png: left out (corrupt", "huge.png: left out (over", "empty: class left"]:
        assert warning in workspace.output
    image_set = data.load(sweep.Results(workspace.out).data)
    errors = image_set.images[image_set.labels == 3, 0].astype(int) - load_digit_images(3)[:6]
    assert np.abs(errors[0]).mean() < 10
    assert not errors[1:].any()


def test_png_files_match_sample_file(workspace):
    images, labels = read_samples(workspace.result_directory / "samples.h5")
    images_directory = workspace.result_directory / "images"
    assert sorted(path.name for path in images_directory.iterdir()) == ["_b_&_", "été"]
    for class_directory, label in [("_b_&_", 0), ("été", 3)]:
        files = sorted((images_directory / class_directory).iterdir())
        assert np.array_equal([np.array(Image.open(f)) for f in files], images[labels == label, 0])


def test_report_scores_each_image_once_and_escapes_class_names(workspace):
    report = read_report(workspace.out)
    scored = {row["name"]: row["scored"] for row in report["classes"]}
    assert scored == {MARKUP: 3, "été": 6, "one": 6, "zero": 5}
    assert (report["scarce"]["images"], report["plentiful"]["images"]) == (9, 11)
    assert report["finding"][1] in workspace.output
    html = (workspace.result_directory / "report.html").read_text()
    assert "&lt;b&gt;&amp;?" in html
    assert MARKUP not in html


def test_saved_classifiers_predict_unseen_images(workspace, tmp_path):
    files = make_digit_class("zero", 0, 10, start=100) | make_digit_class("été", 3, 10, start=100)
    write_files(tmp_path, files)
    head = sweep.Results(workspace.out).selected("head", 0, fold="all").dir
    for name in ["classifier.pt", "classifier-baseline.pt"]:
        path = workspace.result_directory / name
        assert torch.load(path, weights_only=True)["class_names"] == CLASS_NAMES
        predictions = Predictor(path).predict(tmp_path / file for file in files)
        assert sum(f.startswith(a) for f, a in zip(files, predictions, strict=True)) >= 16
    generated = head / "classifier-trained-generated.pt"
    assert not has_same_weights(head / "classifier-trained-augment.pt", generated)


def test_result_holds_chosen_candidate(workspace):
    report, results = read_report(workspace.out), sweep.Results(workspace.out)
    accuracies = {row["name"]: row["balanced"] for row in report["candidates"]}
    assert len(accuracies) == 6
    real = [accuracies[name] for name in accuracies if "generated" not in name]
    is_kept = report["chosen"] == "trained-generated" and accuracies["trained-augment"] == max(real)
    assert is_kept or accuracies[report["chosen"]] >= max(real)
    trials = results.selected("backbone", 0), results.selected("head", 0, fold="all")
    [chosen] = [p for t in trials for p in t.dir.glob(f"classifier-{report['chosen']}.pt")]
    assert has_same_weights(chosen, workspace.result_directory / "classifier.pt")
    assert report["finding"][-1] in workspace.output


def test_held_out_images_do_not_affect_networks_of_their_fold(workspace, tmp_path):
    before = sweep.Results(workspace.out)
    rows = load_tensors(before.selected("supports", 0, fold=1).dir / "rows.pt")
    held_out = rows["held_out"].numpy()
    image_set = data.load(before.data)
    images = np.array(image_set.images)
    images[held_out] = make_noise(0, *images[held_out].shape)
    np.savez(
        tmp_path / "changed.npz", images=images, labels=image_set.labels, class_names=CLASS_NAMES
    )
    study, _ = build_study(tmp_path / "changed.npz", TINY)
    after = sweep.run(study, tmp_path / "run", quiet=True)

    def has_same_generator(fold):
        trials = (results.selected("finetune", 0, fold=fold) for results in (before, after))
        return has_same_weights(*(trial.dir / "gan.pt" for trial in trials))

    assert [has_same_generator(fold) for fold in (1, 2, "all")] == [True, False, False]
    for stage, conditions in [("head", {"fold": 1}), ("head", {"fold": 2}), ("backbone", {})]:
        first, second = (
            load_tensors(results.selected(stage, 0, **conditions).dir / "layers.pt")
            for results in (before, after)
        )
        for key in first:  # FOLD/CANDIDATE
            assert torch.equal(first[key], second[key]) == key.startswith("1/")


def test_second_run_repeats_no_trial(workspace):
    study, _ = build_study(workspace.directory / "photos", TINY)
    second_run = sweep.run(study, workspace.out, quiet=True)
    assert second_run.ok
    assert set(second_run.trials.attempts) == {1}


@pytest.mark.parametrize("command", ["--help", "status", "report"])
def test_inspection_commands_import_neither_torch_nor_ray(workspace, command):
    if command == "report":
        shutil.rmtree(workspace.result_directory)
    arguments = [command] if command == "--help" else [command, workspace.out]
    output = workspace.call(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in output.splitlines()}
    assert "typer" in imported
    assert not {"torch", "ray"} & imported
    assert (workspace.result_directory / "classifier.pt").exists()


def test_pretrained_networks_are_reused_and_their_training_images_not_scored(workspace):
    files = (
        make_digit_class("zero", 0, 25)
        | make_digit_class("seven", 7, 4)
        | make_digit_class("eight", 8, 2)
    )
    write_files(workspace.directory / "new-photos", files)
    write_files(workspace.directory / "unsorted", make_digit_class("a/b", 7, 10) | {"bad.jpg": b""})
    output = workspace.call(*PRETRAINED_ARGUMENTS, *TINY_FINETUNING)
    assert "Unlabelled images: 6" in output
    assert "bad.jpg: left out" in output
    assert "the pretrained run saw them: 20." in output
    run = workspace.directory / "runs/new"
    assert [row["scored"] for row in read_report(run)["classes"]] == [2, 4, 5]
    assert sweep.Results(run).selected("finetune", 0, fold=1).params["alpha"] == 1
    old, reused = (
        load_tensors(sweep.Results(directory).selected("gan", 0).dir / "gan.pt")["weights"]
        for directory in (workspace.out, run)
    )
    assert all(torch.equal(old[n], reused[n]) != ("embedding" in n) for n in old)
    with pytest.raises(sweep.StudyError, match="took its networks from another run"):
        build_study(workspace.directory / "photos", pretrained=run)


def test_documented_sampling_and_loading_examples_run(workspace):
    assert "400 images" in (output := workspace.call(*SAMPLE_ARGUMENTS))
    assert "fold=all" in output
    assert len(list((workspace.directory / "more/images/été").iterdir())) == 200
    Image.fromarray(load_digit_images(0)[0]).convert("RGB").save(workspace.directory / "new.png")
    script = "\n".join([*read_code_blocks("own-images.md", "python"), "print(tuple(images.shape))"])
    stdout = subprocess.check_output(
        [sys.executable, "-c", script], cwd=workspace.directory, text=True
    )
    assert stdout.splitlines() == ["['zero']", "(32, 1, 32, 32)"]


def test_samples_depend_on_generator_and_noise(workspace, tmp_path):
    def sample_images(name, **options):
        return read_samples(sample(workspace.out, tmp_path / name, 6, png=False, **options).file)[0]

    first = sample_images("first")
    assert np.array_equal(first, sample_images("same", where={"fold": "all"}))
    others = [
        sample_images("a", noise_seed=1),
        sample_images("b", sigma=2),
        sample_images("c", where={"fold": 2}),
    ]
    for other in [*others, read_samples(workspace.result_directory / "samples.h5")[0]]:
        assert not np.array_equal(first, other)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"per_class": 0}, "from 1 to 500,000"),
        ({"per_class": 10**9}, "from 1 to 500,000"),
        ({"per_class": 1, "sigma": float("nan")}, "positive number"),
        ({"per_class": 1, "where": {"k": 5}}, "no generator has k=5; choose from seed=0 fold=all"),
    ],
)
def test_invalid_sample_arguments_are_rejected(workspace, tmp_path, options, message):
    with pytest.raises(sweep.StudyError, match=message):
        sample(workspace.out, tmp_path / "more", **options)
    assert not (tmp_path / "more").exists()


def test_sample_rejects_non_empty_output_directory(workspace):
    with pytest.raises(sweep.StudyError, match="new or empty directory"):
        sample(workspace.out, workspace.directory / "photos", 1)


def test_plain_h5py_opens_sample_file_that_dataset_has_open(workspace):
    dataset = SampleDataset(path := workspace.result_directory / "samples.h5", torch.clone)
    image, _ = dataset[0]
    with h5py.File(path) as file:
        assert np.array_equal(file["images"][0], image)
        assert np.array_equal(file["images"][:], read_samples(path)[0])


def test_opened_dataset_supports_loader_workers_and_pickling(workspace):
    images, labels = read_samples(workspace.result_directory / "samples.h5")
    dataset = SampleDataset(workspace.result_directory / "samples.h5", transform=torch.clone)
    assert dataset.class_names[dataset[-1][1]] == "été"
    for copy in [dataset, pickle.loads(pickle.dumps(dataset))]:
        batches = zip(*DataLoader(copy, batch_size=5, num_workers=1), strict=True)
        for batch, expected in zip(batches, [images, labels], strict=True):
            assert np.array_equal(torch.cat(batch), expected)
