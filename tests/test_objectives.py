import pytest
import torch
import torch.nn.functional as F

from ccl.config import AdaptConfig, LossConfig
from ccl.objectives import adaptation_loss, training_loss


@pytest.fixture
def inputs():
    torch.manual_seed(0)
    return (
        torch.rand(5, 2, 9, dtype=torch.float64, requires_grad=True),
        torch.randint(4, (5,)),
        torch.nn.Linear(9, 4).double(),
    )


def decouple(foreground, background, labels, prototypes):
    def cos(a, b):
        return F.cosine_similarity(a[:, None], b[None], dim=2)

    drawn = (cos(foreground, prototypes) - F.one_hot(labels, len(prototypes))).abs().sum(1)
    return (
        drawn + cos(background, foreground).abs().mean(1) + cos(background, prototypes).abs().sum(1)
    ).mean()


def assert_same(ours, paper, vectors, classifier):
    leaves = vectors, classifier.weight, classifier.bias
    torch.testing.assert_close(
        (ours, *torch.autograd.grad(ours, leaves)), (paper, *torch.autograd.grad(paper, leaves))
    )


@pytest.mark.parametrize("alpha", [0, 0.3])
def test_the_training_loss_is_the_papers(inputs, alpha):
    vectors, labels, classifier = inputs
    o, f = vectors.unbind(1)
    pairs = classifier(f[:, None] + (o - f)[None]).flatten(0, 1)
    paper = F.cross_entropy(classifier(o), labels) + F.cross_entropy(classifier(f), labels)
    paper += F.cross_entropy(pairs, labels.repeat_interleave(5)) + alpha * decouple(
        f, o - f, labels, classifier.weight
    )
    assert_same(
        training_loss(vectors, labels, classifier, LossConfig(alpha=alpha))["loss"],
        paper,
        vectors,
        classifier,
    )


def test_the_baseline_is_plain_cross_entropy(inputs):
    vectors, labels, classifier = inputs
    ours = training_loss(vectors[:, :1], labels, classifier, LossConfig())["loss"]
    assert_same(ours, F.cross_entropy(classifier(vectors[:, 0]), labels), vectors, classifier)


def test_the_adaptation_loss_is_equation_8(inputs):
    vectors, labels, classifier = inputs
    o, f = vectors.unbind(1)
    teacher, student = (classifier(f) / 3).softmax(1).detach(), (classifier(o) / 3).softmax(1)
    pairs = classifier(f[:, None] + (o - f)[None]).softmax(2)
    paper = 0.3 * (teacher * (teacher / student).log()).sum(1).mean()
    paper += 0.7 * (
        -(pairs * pairs.log()).sum(2).mean() + 0.5 * decouple(f, o - f, labels, classifier.weight)
    )
    config = AdaptConfig(beta=0.3, delta=0.5, temperature=3)
    assert_same(adaptation_loss(vectors, labels, classifier, config, "auto"), paper, vectors, classifier)
