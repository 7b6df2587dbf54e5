"""Every setting, typed and frozen. A field's docstring is its help text."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

BACKBONES = ("vgg16", "inception_v3", "resnet50", "resnet18", "small")  # any other name is timm's

NetworkName = Annotated[str, Field(pattern=r"^[\w.-]+$")]
Combination = Literal["plain", "negative_quadratic", "top_minus_bottom", "linear", "quadratic"]
KernelBackend = Literal["auto", "triton", "torch"]
Protocol = Literal["whole", "crop"]
Share = Annotated[float, Field(ge=0, le=1)]
Weight = Annotated[float, Field(ge=0)]

DEFAULT_THRESHOLD = 0.2  # the original CAM's, for data with nothing to validate on

# The settings that shape a heatmap. A threshold chosen under some does not carry over to others.
HEATMAP = (
    "eval.combination", "eval.map_source", "eval.guide", "eval.flip", "eval.threshold", "model.image_size",
)  # fmt: skip


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


class ModelConfig(Section):
    backbone: NetworkName = "resnet18"
    """vgg16, inception_v3, resnet50, resnet18, small (for generated scenes), or any timm name."""
    pretrained: bool = True
    """Start the backbone from ImageNet weights."""
    weights: str | None = None
    """Start from this run folder, model file or backbone state dict instead."""
    frozen: bool = False
    """Keep the backbone as it is. With `--loader.augment none` its features are then computed once."""
    image_size: Annotated[int, Field(ge=32, le=2048)] = 224
    """Side of the network's input, in pixels."""
    non_local: bool = True
    """Insert non-local blocks; false, with the plain combination, is Table VII's CAM."""
    counterfactual: bool = True
    """Add the foreground extractor and its losses; false is Table V's baseline."""
    extractor: Literal["conv", "gate"] = "conv"
    """conv is the paper's two layers; gate splits a frozen backbone's places into object and background."""
    wide: bool = False
    """VGG16 as for ILSVRC: two more 1024-wide convolutions and no block after pool2."""

    @property
    def gated(self) -> bool:
        return self.counterfactual and self.extractor == "gate"

    @model_validator(mode="after")
    def _fits_backbone(self) -> Self:
        if self.wide and self.backbone != "vgg16":
            raise ValueError("wide is a variant of vgg16 alone: pass --model.wide false")
        if self.backbone == "inception_v3" and self.image_size < 75:
            raise ValueError("inception_v3 needs an image_size of 75 or more")
        if self.backbone == "small" and self.pretrained:
            raise ValueError("the small backbone has no pretrained weights: pass --model.pretrained false")
        if self.frozen and self.non_local:
            raise ValueError("a frozen backbone takes no non-local blocks: pass --model.non_local false")
        if self.gated and not self.frozen:
            raise ValueError(
                "the gate needs --model.frozen true: to train the backbone, pass --model.extractor conv"
            )
        return self


class LossConfig(Section):
    alpha: Weight = 0.012
    """α, the weight of the decoupled loss; 0 is Table V's middle row."""
    bank: Annotated[int, Field(ge=0, le=2_000_000)] = 0
    """Backgrounds of earlier steps that each foreground meets, besides those of its batch."""
    backend: KernelBackend = "auto"
    """Path of the fused losses: Triton on a GPU and PyTorch elsewhere, or the one named."""


class EngineConfig(Section):
    """What the loop, the engine, the schedule and the checkpoints need, for images and albums alike."""

    epochs: PositiveInt = 20
    """Length of training, and of the learning rate's decay."""
    max_steps: PositiveInt | None = None
    """Stop after this many steps, without changing the schedule."""
    batch_size: PositiveInt = 12
    """Images in one optimiser step, over all ranks."""
    batch_per_rank: PositiveInt | None = None
    """Grow the batch with the ranks, and the learning rate with the square root of that growth."""
    accumulation: PositiveInt = 1
    """Micro-steps that share one batch. Pairs are formed within a micro-step."""
    lr: PositiveFloat = 1e-4
    """Adam's peak learning rate at batch_size."""
    warmup: Share | None = None
    """Share of the steps over which the rate rises. Unset: 0.05 if batch_per_rank grew the batch, else 0."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Autocast type; auto is bf16 on a GPU (fp16 before Ampere) and fp32 on the CPU."""
    zero_stage: Annotated[int, Field(ge=0, le=2)] = 0
    """DeepSpeed's ZeRO stage."""
    checkpoint_every: PositiveInt = 1000
    """Steps between checkpoints; one is also saved after each epoch."""
    keep_checkpoints: Annotated[int, Field(ge=2)] = 3
    """How many of the newest checkpoints stay on disk."""
    log_every: PositiveInt = 20
    """Steps between rows of metrics.jsonl."""
    timeout: Annotated[float, Field(ge=5)] = 60
    """Seconds of silence after which a rank counts as dead."""


class TrainConfig(EngineConfig):
    backbone_lr_scale: Weight = 1.0
    """Factor on lr for the pretrained layers."""
    classifier_lr_scale: Weight = 1.0
    """Factor on lr for the classifier."""
    batch_norm: Literal["auto", "local", "sync", "frozen"] = "auto"
    """Whose statistics BatchNorm uses; auto is sync on several GPUs and local otherwise."""
    compile: Literal["auto", "always", "never"] = "auto"
    """torch.compile the step; auto does on a GPU, for runs of 500,000 images or more, unless BatchNorm is sync."""
    cuda_graph: bool = True
    """Replay the step as a CUDA graph, on one GPU with ZeRO 0, Triton's losses, no accumulation and no fp16."""


class LoaderConfig(Section):
    backend: Literal["auto", "dali", "torch"] = "auto"
    """auto is DALI on a GPU where it is installed, and torchvision otherwise."""
    augment: Literal["none", "shift", "crop", "rand_augment"] = "crop"
    """shift: a random 7/8 window and flip; crop: random resized crop and flip; rand_augment: crop and more."""
    min_area: Annotated[float, Field(gt=0, le=1)] = 0.2
    """Smallest share of the image that a random resized crop keeps."""
    workers: NonNegativeInt | None = None
    """Reading processes per rank. Unset: the rank's share of the cores on a GPU, none on the CPU."""
    max_bad_share: Share = 0.01
    """Share of training images that may be unreadable and left out (five always may)."""


class EvalConfig(Section):
    combination: Combination = "negative_quadratic"
    """How the class maps are weighted into one heatmap."""
    map_source: Literal["backbone", "extractor", "gate", "layer_cam"] = "backbone"
    """The class map of the backbone or of the extractor, the gate alone, or LayerCAM."""
    guide: NetworkName | None = None
    """Redraw the heatmap along a timm network's features, such as DINOv2's; `self` is the model's own."""
    flip: bool = False
    """Average each prediction with that of the mirrored image."""
    swap_backgrounds: bool = False
    """Also classify each object on a background of another class."""
    threshold: Annotated[float, Field(ge=0, lt=1)] | None = None
    """Fixed threshold for boxes. Unset: chosen on validation images."""
    holdout: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    """Share of each class's training images kept for validation, where the data has no such split."""
    resize: PositiveInt | None = None
    """Side to which the crop protocol resizes before its centre crop. If set, training reports it too."""
    batch_size: PositiveInt = 32
    """Images per rank in one evaluation batch."""
    backend: KernelBackend = "auto"
    """Path of the box kernels: Triton on a GPU and OpenCV elsewhere, or the one named."""


class AdaptConfig(Section):
    beta: Share = 0.2
    """β of Eq. 8: the weight of distillation against entropy."""
    delta: Weight = 0.012
    """δ of Eq. 8: the weight of the decoupled loss."""
    temperature: PositiveFloat = 15
    """T of Eq. 8: the distillation temperature."""
    lr: PositiveFloat = 1e-5
    """Adam's learning rate while adapting."""
    batch_size: PositiveInt = 64
    """Images in one adaptation step, over all ranks."""


class Config(Section):
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Fixes the new layers' weights, the order of the images and their augmentation."""
    model: ModelConfig = ModelConfig()
    loss: LossConfig = LossConfig()
    train: TrainConfig = TrainConfig()
    loader: LoaderConfig = LoaderConfig()
    eval: EvalConfig = EvalConfig()
    adapt: AdaptConfig = AdaptConfig()

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.eval.map_source == "extractor" and not self.model.counterfactual:
            raise ValueError("--eval.map_source extractor needs --model.counterfactual true")
        if self.eval.map_source == "gate" and not self.model.gated:
            raise ValueError(
                "this model has no gate to take the heatmap from: pass --eval.map_source backbone"
            )
        if self.eval.resize is not None and self.eval.resize < self.model.image_size:
            raise ValueError(f"--eval.resize must be at least the image size, {self.model.image_size}")
        return self
