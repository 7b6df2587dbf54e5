"""`ccl export`: one ONNX file that gives class scores and the heatmap."""

import json
import logging
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch import Tensor, nn

from ccl.errors import CclError, UserError
from ccl.files import atomic, make_folder
from ccl.models.heatmaps import predict
from ccl.models.lookup import load_model
from ccl.models.saved import TrainedModel
from ccl.results import publish

TOLERANCE = 0.01  # on values from 0 to 1; two nearly equal classes may swap ranks


class _Exported(nn.Module):
    """Float RGB [N, 3, S, S] from 0 to 1 in; probabilities [N, C] and heatmaps [N, S, S] from 0 to 1 out."""

    def __init__(self, model: TrainedModel) -> None:
        super().__init__()
        self.network, self.config = model.network, model.config.eval

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        prediction = predict(self.network, images, self.config)
        maps = nn.functional.interpolate(prediction.heatmaps[:, None], images.shape[2:], mode="bicubic")[:, 0]
        maps = maps - maps.amin((1, 2), keepdim=True)
        return prediction.log_probabilities.exp(), maps / maps.amax((1, 2), keepdim=True).clamp(min=1e-30)


def export(model: str, out: Path, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    if out.suffix.lower() != ".onnx":
        raise UserError(f"--out must name an .onnx file, not {out}")
    trained = load_model(model, overrides).evaluating(torch.device("cpu"))
    if trained.config.eval.map_source == "layer_cam":
        raise UserError("ONNX cannot hold LayerCAM, which needs gradients: pass --eval.map_source backbone")
    make_folder(out.parent)
    size, module = trained.config.model.image_size, _Exported(trained).eval()
    noise = torch.rand(3, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    images = nn.functional.interpolate(noise, (size, size), mode="bilinear")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = torch.onnx.export(
            module,
            (images[:2],),
            input_names=["images"],
            output_names=["scores", "heatmap"],
            dynamic_shapes=[{0: torch.export.Dim("batch")}],
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.model.metadata_props.update(
        classes=json.dumps(trained.names), threshold=str(trained.threshold.value)
    )
    encoded = program.model_proto.SerializeToString()

    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(encoded, providers=["CPUExecutionProvider"])
    with torch.no_grad():
        pairs = zip(session.run(None, {"images": images.numpy()}), module(images), strict=True)
        error = max(float(np.abs(exported - own.numpy()).max()) for exported, own in pairs)
    if not error <= TOLERANCE:
        raise CclError(
            f"in onnxruntime the exported model differs from PyTorch by {error:.2g}; nothing was written"
        )
    with atomic(out) as partial:
        partial.write_bytes(encoded)
    return publish(
        {"file": str(out), "input": f"float32 [batch, 3, {size}, {size}]", "largest_error": error}, None
    )
