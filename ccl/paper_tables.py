"""The rows of the paper's Tables I to VII: the settings of each, and the figures that Shao et al. report."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ccl.evaluation.adaptation import Method


class Variant(NamedTuple):
    name: str
    training: Mapping[str, Any] = {}
    heatmap: Mapping[str, Any] = {}
    adapt: Method | None = None


class Table(NamedTuple):
    metrics: tuple[str, ...]
    variants: tuple[Variant, ...]
    figures: dict[str, list[tuple[float, ...]]]  # by recipe: for each variant, its metrics


_NO_EXTRACTOR = {"model.counterfactual": False, "eval.map_source": "backbone"}
_NO_BLOCKS, _PLAIN = {"model.non_local": False}, {"eval.combination": "plain", "eval.map_source": "backbone"}
_VALIDATED = {"eval.threshold": None, "eval.holdout": 0.1}  # the paper gives no thresholds for plain CAM
_CCL = Variant("CCL")
_ACCURACIES = ("top1_cls", "top1_loc", "gt_known")

TABLES = {
    "I": Table(_ACCURACIES, (_CCL,), {
        "cub/vgg16": [(79.4, 74.1, 92.8)],
        "cub/inception_v3": [(82.2, 78.3, 95.0)],
        "cub/resnet50": [(84.9, 81.7, 96.0)],
    }),
    "II": Table(("max_box_acc_v2",), (_CCL,), {
        "cub/vgg16": [(66.6,)], "cub/inception_v3": [(67.4,)], "cub/resnet50": [(76.5,)],
    }),
    "III": Table(_ACCURACIES, (_CCL,), {
        "ilsvrc/vgg16": [(72.5, 52.1, 68.4)],
        "ilsvrc/inception_v3": [(73.5, 55.0, 71.5)],
        "ilsvrc/resnet50": [(75.8, 54.9, 69.3)],
    }),
    "IV": Table(("pxap",), (_CCL,), {"openimages/inception_v3": [(65.4,)]}),
    "V": Table(
        _ACCURACIES,
        (Variant("baseline", _NO_EXTRACTOR), Variant("+ counterfactual", {"loss.alpha": 0}), Variant("+ decoupled")),
        {
            "cub/vgg16": [(75.6, 68.5, 90.0), (79.2, 73.7, 92.6), (79.4, 74.1, 92.8)],
            "cub/inception_v3": [(79.1, 75.2, 94.6), (82.2, 77.2, 93.8), (82.2, 78.3, 95.0)],
            "cub/resnet50": [(80.6, 75.5, 93.3), (84.7, 81.6, 96.0), (84.9, 81.7, 96.0)],
        },
    ),
    "VI": Table(
        ("top1_loc", "gt_known"),
        (Variant("no adaptation"), Variant("tent", adapt="tent"), Variant("CCL's adaptation", adapt="ccl")),
        {
            "cub/vgg16": [(74.1, 92.8), (74.4, 94.0), (74.9, 94.0)],
            "cub/inception_v3": [(78.3, 95.0), (78.7, 95.8), (78.9, 96.0)],
        },
    ),
    "VII": Table(
        (*_ACCURACIES, "max_box_acc_v2"),
        (
            Variant("CAM", _NO_BLOCKS | _VALIDATED | _NO_EXTRACTOR, _PLAIN),
            Variant("CAM + CCL", _NO_BLOCKS | _VALIDATED, _PLAIN),
        ),
        {
            "cub/vgg16": [(76.3, 56.7, 71.3, 43.3), (79.7, 68.4, 84.0, 58.1)],
            "cub/inception_v3": [(77.6, 59.1, 74.9, 48.7), (81.5, 66.6, 81.2, 52.3)],
            "cub/resnet50": [(79.7, 61.5, 75.6, 47.3), (84.8, 71.1, 82.2, 55.5)],
        },
    ),
}  # fmt: skip
