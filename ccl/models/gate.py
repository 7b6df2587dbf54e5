"""The foreground gate: one direction in a frozen backbone's features that tells object from background."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SHARPNESS, OFFSET = 3.0, 1.0
TURNS = 2


class Gate(nn.Module):
    """X to g · X, with g = sigmoid(3 s - 1) of the standardised score s. So O = F + B holds place by place.

    It is fitted once, without boxes, and is not trained: gradients from the class labels only make it worse.
    """

    direction: Tensor
    bias: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("direction", torch.zeros(width))
        self.register_buffer("bias", torch.tensor(0.0))

    def forward(self, features: Tensor) -> Tensor:
        return features * torch.sigmoid(SHARPNESS * self.scores(features) - OFFSET)[:, None]

    def scores(self, features: Tensor) -> Tensor:
        """s, [N, h, w], in float32 under autocast too."""
        return (features.permute(0, 2, 3, 1) * self.direction).sum(3) + self.bias

    def fit(self, features: Tensor, labels: Tensor) -> None:
        """Find the direction in `features` [N, d, h, w], of images with these `labels`.

        It starts as what sets the inner places apart from the border, and is then turned twice towards the directions
        in which the places of one image differ most. For one kind of object that gives the first principal component.
        Among mixed kinds no single component is the object's, and the start picks the blend that is.
        """
        places = features.flatten(2).mT
        within = places - places.mean(1, keepdim=True)
        covariance = within.flatten(0, 1).T @ within.flatten(0, 1)
        direction = _inner_minus_mean(features)
        for _ in range(TURNS):
            direction = F.normalize(covariance @ direction, dim=0)
        self.direction.copy_(direction)
        self.bias.zero_()
        raw = self.scores(features)
        spread = raw.std().clamp(min=1e-12)
        sign = object_side((raw - raw.mean()) / spread, places, labels)
        self.direction.mul_(sign / spread)
        self.bias.copy_(-sign * raw.mean() / spread)


def object_side(scores: Tensor, places: Tensor, labels: Tensor) -> int:
    """1 if objects score high and -1 if low, by the majority of three cues. In a tie the border decides.

    The object is the side that keeps off the border, that covers less, and that says more about the class.
    """
    border = _inner_minus_mean(scores[:, None])[0]
    smaller = (scores**3).mean()
    weights = torch.sigmoid(SHARPNESS * scores.flatten(1))[:, None]
    high, low = (
        _class_contrast((side @ places)[:, 0] / side.sum(2), labels) for side in (weights, 1 - weights)
    )
    votes = torch.stack([border, smaller, high - low]).nan_to_num().sign() @ scores.new_tensor([1.5, 1, 1])
    return 1 if votes >= 0 else -1


def _inner_minus_mean(maps: Tensor) -> Tensor:
    """Of [N, d, h, w], for each d. In a map too small to have a border, the first place stands in for the inside."""
    inner = maps[:, :, 1:-1, 1:-1] if min(maps.shape[2:]) > 2 else maps[:, :, :1, :1]
    return inner.mean((0, 2, 3)) - maps.mean((0, 2, 3))


def _class_contrast(vectors: Tensor, labels: Tensor) -> Tensor:
    """How much more alike two images of one class are than two of different classes."""
    units = F.normalize(vectors - vectors.mean(0), dim=1)
    cosines, same = units @ units.T, labels[:, None] == labels
    return cosines[same.clone().fill_diagonal_(False)].mean() - cosines[~same].mean()
