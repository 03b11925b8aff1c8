import pytest
import torch

from fsaug.models.classifier import Classifier
from fsaug.models.storage import load_classifier, load_gan, save_classifier, save_generator
from fsaug.training.embedding_init import initialise_embeddings
from fsaug.training.seeding import create_rng, seed_initialisation
from tests.method.model_factories import make_gan


@pytest.mark.parametrize(("kind", "size"), [("small", 128), ("resnet18", 512), ("resnet50", 2048)])
def test_classifier_file_round_trip(kind, size, tmp_path):
    classifier, images = Classifier(kind, 3, 7).eval(), torch.ones(2, 3, 32, 32)
    save_classifier(tmp_path / "c.pt", classifier)
    assert classifier.backbone(images).shape == (2, size)
    assert torch.equal(load_classifier(tmp_path / "c.pt")(images), classifier(images))


@pytest.mark.parametrize(("kind", "channels"), [("paper", 1), ("resnet", 1), ("biggan", 3)])
def test_gan_file_round_trip(kind, channels, tmp_path):
    gan, inputs = make_gan(kind).eval(), (torch.ones(2, 4), torch.tensor([0, 4]))
    save_generator(tmp_path / "gan.pt", gan)
    assert gan.generator(*inputs).shape == (2, channels, 32, 32)
    assert torch.equal(load_gan(tmp_path / "gan.pt").generator(*inputs), gan.generator(*inputs))


def test_build_and_load_preserve_global_rng_state(tmp_path):
    before = torch.get_rng_state()
    save_generator(tmp_path / "gan.pt", make_gan("resnet"))
    load_gan(tmp_path / "gan.pt")
    assert torch.equal(torch.get_rng_state(), before)


def test_initial_weights_depend_on_seed_and_purpose():
    def create_weights(*seed_and_purpose):
        with seed_initialisation(*seed_and_purpose):
            return tuple(torch.nn.Linear(2, 1).weight[0].tolist())

    assert (
        len(
            {
                create_weights(0, "a"),
                create_weights(0, "a"),
                create_weights(1, "a"),
                create_weights(0, "b"),
            }
        )
        == 3
    )


def test_load_gan_rejects_other_format_version(tmp_path):
    torch.save({"format_version": 2}, tmp_path / "gan.pt")
    with pytest.raises(ValueError, match="format version 2"):
        load_gan(tmp_path / "gan.pt")


def test_feature_embeddings_follow_the_distances_between_classes():
    gan, labels = make_gan("paper"), torch.tensor([0, 2, 3]).repeat(2)
    before = gan.discriminator.embedding.weight.clone()
    features = torch.tensor([[1.0, 0], [1.0, 0.01], [-1.0, 0]]).repeat(2, 1)
    initialise_embeddings(gan, features, labels, create_rng(0))
    for embedding in (gan.discriminator.embedding, gan.generator.blocks[0].embedding):
        near, far = (torch.dist(embedding.weight[0], embedding.weight[row]) for row in (2, 3))
        assert near < far / 2
    assert torch.equal(gan.discriminator.embedding.weight[[1, 4]], before[[1, 4]])
