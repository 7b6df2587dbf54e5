"""The settings of DistAS. A field's docstring is its help text, and the defaults are the paper's."""

from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from ccl.config import EngineConfig, KernelBackend, Section, Share, Weight

Head = Literal["max", "predicted"]
Size = Annotated[int, Field(ge=1, le=8192)]
Dropout = Annotated[float, Field(ge=0, lt=1)]


class FeatureConfig(Section):
    backbone: str = "resnet50.tv_in1k"
    """What turns photos into features: a convolutional classifier's timm name, or an image model of ccl."""
    loader: Literal["auto", "dali", "torch"] = "auto"
    """auto is DALI on a GPU where it is installed, and torchvision otherwise."""
    workers: NonNegativeInt | None = None
    """Reading processes per rank. Unset: the rank's share of the cores on a GPU, none on the CPU."""
    batch_size: PositiveInt = 32
    """Photos in one batch of the backbone."""


class AlbumModelConfig(Section):
    encoder: Literal["cnn", "rnn"] = "rnn"
    """cnn takes the features as they are; rnn runs a bidirectional GRU over them in time order."""
    attention: Literal["att", "scalar_as", "distas", "mean"] = "distas"
    """One query, unsupervised or supervised; a query for each event; or the mean-pooling control."""
    relevance: Literal["odds", "max"] = "odds"
    """DistAS's R: m / (1 - m), or m itself, which is the paper's second ablation."""
    query_size: Size = 128
    """Width of the keys and queries."""
    state_size: Size = 512
    """Width of the GRU's state, in each direction."""
    hidden_size: Size = 300
    """Width of the classifier's two hidden layers."""
    dropout: Dropout = 0.2
    """Dropout after each hidden layer."""
    feature_dropout: Dropout = 0
    """Share of the features that a training sample loses, the same ones in all its photos."""
    standardise: bool = False
    """Give each feature mean 0 and variance 1 over the training photos. L_sim takes the raw ones."""


class AlbumLossConfig(Section):
    sharpness: Annotated[float, Field(gt=0, le=1000)] = 3.0
    """λ, the factor on scores before their softmax. The paper's scores run from -2 to 2."""
    delta: Share = 0.8
    """δ: a smaller cosine between features counts as 0; 0 is the paper's third ablation."""
    delta_quantile: Share | None = None
    """Take δ at this quantile of the cosines between photos of different events."""
    mu_cls: Weight = 1.0
    """μ_cls, the weight of the classification loss."""
    mu_as: Weight | None = None
    """μ_AS, the weight of attention supervision. Unset: 0.2 for ScalarAS and 0.8 for DistAS."""
    mu_sim: Weight = 0.01
    """μ_sim, the weight of L_sim; 0 is the paper's first ablation."""
    joint: bool = False
    """Let L_DistAS train the counterfactual table too, and not L_sim alone."""
    backend: KernelBackend = "auto"
    """Path of L_sim: Triton on a GPU and PyTorch elsewhere, or the one named."""


class AlbumTrainConfig(EngineConfig):
    epochs: PositiveInt = 50
    """Length of training. The model that is kept comes from the best epoch on validation."""
    batch_size: PositiveInt = 64
    """Samples in one optimiser step, over all ranks."""
    accumulation: PositiveInt = 1
    """Micro-steps that share one batch."""
    lr: PositiveFloat = 1e-3
    """Adam's learning rate at batch_size."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "fp32"
    """Autocast type of the GRU and the keys while training; auto is bf16 on a GPU and fp32 on the CPU."""
    decay: Weight = 0
    """Power of the learning rate's polynomial decay: 0 keeps it constant, and 1 is linear."""
    table_lr_scale: Weight = 1.0
    """Factor on lr for the counterfactual table."""
    subsets: Annotated[int, Field(ge=1, le=10_000)] = 20
    """Samples drawn from each album in an epoch."""
    subset_size: Annotated[int, Field(ge=1, le=4096)] = 16
    """Photos in a sample. A shorter album gives all that it has."""


class AlbumEvalConfig(Section):
    head: Literal["auto", "max", "predicted"] = "auto"
    """What DistAS ranks by: the maximum over events, as the paper does; the predicted event; or validation's choice."""
    select: Literal["auto", "accuracy", "last"] = "auto"
    """Which epoch is kept; auto goes by validation P@10/20/30% where there are scores, and else by accuracy."""
    holdout: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    """Share of each event's training albums kept for validation, where the data has no such split."""
    cut: Literal["wang", "floor"] = "wang"
    """How many of T photos are the top K%: floor(T (K + 1) / 100) as in Wang et al., or floor(T K / 100)."""
    tie_noise: Weight = 0.02
    """Half-width of the noise on true scores that breaks ties. At 0, only exact ties are broken at random."""


class AlbumConfig(Section):
    task: Literal["albums"] = "albums"
    """Marks a recipe as one for albums."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Fixes the weights, the samples, their partners and dropout."""
    features: FeatureConfig = FeatureConfig()
    model: AlbumModelConfig = AlbumModelConfig()
    loss: AlbumLossConfig = AlbumLossConfig()
    train: AlbumTrainConfig = AlbumTrainConfig()
    eval: AlbumEvalConfig = AlbumEvalConfig()

    @property
    def mu_as(self) -> float:
        paper = {"scalar_as": 0.2, "distas": 0.8}.get(self.model.attention, 0.0)
        return paper if self.loss.mu_as is None or not paper else self.loss.mu_as

    @property
    def mu_sim(self) -> float:
        return self.loss.mu_sim if self.model.attention == "distas" else 0.0

    @model_validator(mode="after")
    def _learns_something(self) -> Self:
        if not (self.loss.mu_cls or self.mu_as):
            raise ValueError("--loss.mu_cls is 0 and there is no attention loss, so nothing would be learnt")
        return self


class Variant(NamedTuple):
    """A row of the paper's tables."""

    title: str
    settings: dict[str, Any]


def _variant(title: str, encoder: str, attention: str, changes: dict[str, Any] | None = None) -> Variant:
    return Variant(title, {"model.encoder": encoder, "model.attention": attention} | (changes or {}))


VARIANTS = {
    "mean-pool": _variant("Mean pooling", "cnn", "mean"),
    "cnn-att": _variant("CNN-Att", "cnn", "att"),
    "rnn-att": _variant("RNN-Att", "rnn", "att"),
    "cnn-scalaras": _variant("CNN-ScalarAS", "cnn", "scalar_as"),
    "rnn-scalaras": _variant("RNN-ScalarAS", "rnn", "scalar_as"),
    "cnn-distas": _variant("CNN-DistAS", "cnn", "distas"),
    "rnn-distas": _variant("RNN-DistAS", "rnn", "distas"),
    "no-similarity": _variant("μ_sim = 0", "rnn", "distas", {"loss.mu_sim": 0}),
    "max-relevance": _variant("R = m", "rnn", "distas", {"model.relevance": "max"}),
    "no-threshold": _variant("δ = 0", "rnn", "distas", {"loss.delta": 0, "loss.delta_quantile": None}),
}
