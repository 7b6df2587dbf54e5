"""The batched, padded step against the paper's equations, one album at a time, in float64."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

from ccl.albums.config import VARIANTS
from ccl.albums.network import AlbumNetwork
from ccl.albums.saved import AlbumModel
from ccl.albums.step import AlbumStep, Photos
from ccl.world import World
from tests.albums.support import album, settings

EVENTS, WIDTH = ["a", "b", "c"], 5
LENGTHS, LABELS = [4, 1, 3, 4], [0, 1, 2, 1]
ROWS = torch.tensor([[0, 1, 2, 3], [4, -1, -1, -1], [5, 7, -1, -1], [8, 9, 11, -1]])
PARTNERS = torch.tensor([[5, 6, 7, -1], [0, 1, 2, 3], [-1, -1, -1, -1], [0, 2, -1, -1]])


def make_step(changes, seed=0):
    """The third album has no scores, and the others' include 0. The table is not at its symmetric start."""
    random = np.random.default_rng(seed)
    albums = [
        album(
            str(i),
            [EVENTS[label]],
            1 + random.normal(size=(count, WIDTH)),
            None if i == 2 else random.permutation(4)[:count] - 1,
        )
        for i, (count, label) in enumerate(zip(LENGTHS, LABELS, strict=True))
    ]
    config = settings({"loss.delta": 0.5, "loss.mu_sim": 0.3, "loss.mu_cls": 0.7} | changes)
    torch.manual_seed(seed)
    network = AlbumNetwork(config.model, WIDTH, len(EVENTS))
    step = AlbumStep(network, Photos(albums, EVENTS), config, config.loss.delta, World(torch.device("cpu")))
    for parameter in step.parameters():
        nn.init.normal_(parameter, std=0.5)
    return step.double(), albums


def bidirectional(encoder, x):
    """PyTorch's own bidirectional GRU, on the two directions' weights."""
    weights = dict(encoder.onward.named_parameters())
    weights |= {f"{name}_reverse": value for name, value in encoder.reverse.named_parameters()}
    return torch.func.functional_call(nn.GRU(WIDTH, 6, bidirectional=True).double(), weights, x)[0]


def paper_terms(step, albums, rows, partner_rows):
    """Of one sample, with no padding."""
    config, network, kind = step.config, step.network, step.config.model.attention
    photos = [(each, i) for each in albums for i in range(len(each.photos))]

    def features(rows):
        return torch.tensor(np.stack([photos[row][0].features[photos[row][1]] for row in rows])).double()

    def beta_star(rows):
        scores = step.table[rows].clone()
        for i, (each, photo) in enumerate(photos[row] for row in rows):
            if each.scores:
                scores[i, EVENTS.index(each.events[0])] = each.scores[str(photo)]
        return (config.loss.sharpness * scores).softmax(0)

    def cos(a, b):
        return torch.stack([torch.stack([p @ q / p.norm() / q.norm() for q in b]) for p in a])

    own, x, terms = photos[rows[0]][0], features(rows), {}
    h = bidirectional(network.encoder, x) if config.model.encoder == "rnn" else x
    weights = torch.full((len(x),), 1 / len(x), dtype=torch.float64)
    if kind != "mean":
        u = network.key(torch.cat([h, h.mean(0).expand_as(h)], 1)).tanh()
        alpha = (u @ network.queries.weight.T).softmax(0)
        weights = alpha[:, 0]
    if kind == "scalar_as":
        scores = torch.tensor([own.scores.get(str(photos[row][1]), 0) for row in rows]).double()
        terms["attention"] = -bool(own.scores) * (config.loss.sharpness * scores).softmax(0) @ weights.log()
    if kind == "distas":
        m, beta = alpha.max(1).values, beta_star(rows)
        weights = (m if config.model.relevance == "max" or len(x) == 1 else m / (1 - m)).softmax(0)
        terms["attention"] = -((beta if config.loss.joint else beta.detach()) * alpha.log()).sum()
    if kind == "distas" and config.loss.mu_sim:
        terms["similarity"] = x.new_zeros(())
        if partner_rows:
            alike = cos(x, features(partner_rows))
            difference = alike * (alike > config.loss.delta) - cos(beta, beta_star(partner_rows))
            terms["similarity"] = difference.square().sum().sqrt()
    logits = network.classifier(network.hidden[1](network.hidden[0](weights @ h).relu()).relu())
    terms["classification"] = -logits.log_softmax(0)[EVENTS.index(own.events[0])]
    mu = {
        "classification": 0.7,
        "attention": 0.2 if kind == "scalar_as" else 0.8,
        "similarity": config.loss.mu_sim,
    }
    return terms | {"loss": sum(mu[name] * term for name, term in terms.items())}


def gradients(step, loss):
    return torch.autograd.grad(loss, list(step.parameters()), retain_graph=True, materialize_grads=True)


CASES = {name: variant.settings for name, variant in VARIANTS.items()} | {"joint": {"loss.joint": True}}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", CASES)
def test_every_loss_and_its_gradient(name, seed):
    step, albums = make_step(CASES[name], seed)
    samples = [
        paper_terms(step, albums, *([row for row in side if row >= 0] for side in sample))
        for sample in zip(ROWS.tolist(), PARTNERS.tolist(), strict=True)
    ]
    terms = step(ROWS, PARTNERS, None)
    assert terms.keys() == samples[0].keys()
    for key, term in terms.items():
        expected = sum(sample[key] for sample in samples) / len(samples)
        torch.testing.assert_close(term, expected, rtol=1e-12, atol=1e-12)
        torch.testing.assert_close(gradients(step, term), gradients(step, expected), rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("joint", [False, True])
def test_observed_scores_get_no_gradient_even_where_they_are_0(joint):
    step, _ = make_step({"loss.joint": joint})
    [gradient] = torch.autograd.grad(step(ROWS, PARTNERS, None)["loss"], step.table)
    assert 0 in step.photos.scores[:4] and not gradient[:4, 0].any()
    assert gradient[:4, 1:].all() and gradient[5:8].all()  # the album with no scores learns its own event too


@pytest.mark.parametrize("name", ["mean-pool", "rnn-att", "cnn-distas", "rnn-distas"])
def test_padding_changes_nothing_whatever_it_holds(name):
    step, albums = make_step(CASES[name])
    together = AlbumModel(step.network, step.config, EVENTS, None).predict(albums)
    for each, batched in zip(albums, together, strict=True):
        x, count = torch.from_numpy(each.features).double(), len(each.photos)
        alone = step.network(x[None], torch.ones(1, count, dtype=torch.bool))
        padded = step.network(
            torch.cat([x, torch.full((3, WIDTH), np.nan)])[None], torch.arange(count + 3)[None] < count
        )
        torch.testing.assert_close(batched, alone, rtol=0, atol=1e-13)
        torch.testing.assert_close(
            [padded.logits, *(part[:, :count] for part in padded[1:])], list(alone), rtol=0, atol=1e-13
        )
        assert not padded.weights[:, count:].any()


def test_saturated_attention_stays_finite_and_still_orders_the_photos():
    step, albums = make_step(CASES["cnn-distas"])
    step.float().network.queries.weight.data *= 1e4
    loss = step(ROWS, PARTNERS, None)["loss"]
    assert loss.isfinite() and all(gradient.isfinite().all() for gradient in gradients(step, loss))
    long = album("long", ["a"], np.random.default_rng(0).normal(size=(20, WIDTH)))
    output, single = AlbumModel(step.network, step.config, EVENTS, None).predict([long, albums[1]])
    assert len(output.weights.unique()) <= 4 and len(output.importance("max").unique()) >= 18
    assert single.weights.item() == 1 and not single.log_attention.any()


def test_dropout_drops_its_share_and_keeps_the_mean():
    network = make_step(CASES["mean-pool"] | {"model.feature_dropout": 0.25})[0].network
    seen = []
    network.hidden[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    noise = torch.rand(4000, sum(network.noise_sizes))
    network(torch.ones(4000, 1, WIDTH).double(), torch.ones(4000, 1, dtype=torch.bool), noise)
    assert seen[0].unique().tolist() == [0, pytest.approx(4 / 3)] and seen[0].mean() == pytest.approx(
        1, abs=0.02
    )


@pytest.mark.parametrize(("precision", "tolerance"), [(torch.float32, 2e-3), (torch.bfloat16, 0.1)])
def test_the_fast_paths_follow_float64(device, precision, tolerance):
    exact, _ = make_step({})
    fast = copy.deepcopy(exact).float().to(device)
    fast.config, fast.network.precision = make_step({"loss.backend": "triton"})[0].config, precision
    found, expected = fast(ROWS.to(device), PARTNERS.to(device), None), exact(ROWS, PARTNERS, None)
    assert found["loss"].dtype == torch.float32
    assert found["loss"].item() == pytest.approx(expected["loss"].item(), rel=tolerance)
    a, b = (
        parameters_to_vector(gradients(*pair)).cpu()
        for pair in ((fast, found["loss"]), (exact, expected["loss"]))
    )
    assert (a - b).norm() <= 3 * tolerance * b.norm()
