"""Exports trained weights to ONNX, with decoding and rotated NMS in plain tensor operations."""

import argparse
import io
from pathlib import Path

import onnx
import torch
from torch import Tensor, nn

from .network import BoxDecoder, Network
from .probiou import probiou
from .scenes import CLASS_NAMES, IMAGE_SIZE

CANDIDATES = 400
SCORE_THRESHOLD = 0.3
OVERLAP_THRESHOLD = 0.5
MAX_DETECTIONS = 100


class Detector(nn.Module):
    """Maps one image to [1, 100, 7]: cx, cy, w, h, score, class, angle; best first, then zeros."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network
        self.decoder = BoxDecoder()

    def forward(self, images: Tensor) -> Tensor:
        logits = self.network(images)
        scores, classes = logits.classes[0].sigmoid().max(dim=0)
        scores, anchors = scores.topk(CANDIDATES)
        boxes, classes = self.decoder(logits)[0][anchors], classes[anchors]

        # Candidates are sorted, so above the diagonal the row is better than the column.
        same_class = classes[:, None] == classes[None, :]
        overlaps = (probiou(boxes[:, None], boxes[None, :]) * same_class.float()).triu(1)
        kept = (scores > SCORE_THRESHOLD) & (overlaps.amax(dim=0) <= OVERLAP_THRESHOLD)

        kept_scores, order = (scores * kept.float()).topk(MAX_DETECTIONS)
        columns = [boxes[:, :4], scores[:, None], classes[:, None].float(), boxes[:, 4:]]
        rows = torch.cat(columns, dim=1)[order]
        return torch.where(kept_scores[:, None] > 0, rows, 0.0)[None]


def export(network: Network) -> onnx.ModelProto:
    buffer = io.BytesIO()
    # The tracing exporter writes opset 17 directly and folds batch norm into the convolutions.
    torch.onnx.export(
        Detector(network).eval(),
        (torch.zeros(1, 3, IMAGE_SIZE, IMAGE_SIZE),),
        buffer,
        input_names=["images"],
        output_names=["detections"],
        opset_version=17,
        dynamo=False,
    )
    model = onnx.load_from_string(buffer.getvalue())
    onnx.helper.strip_doc_string(model)  # these can hold stack traces with local paths
    onnx.helper.set_model_props(model, {"names": str(dict(enumerate(CLASS_NAMES)))})
    onnx.checker.check_model(model, full_check=True)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="weights saved by the train module")
    parser.add_argument("model", type=Path, help="the ONNX file to write")
    args = parser.parse_args()
    network = Network()
    network.load_state_dict(torch.load(args.checkpoint, weights_only=True))
    onnx.save(export(network), args.model)
    print(f"wrote {args.model} ({args.model.stat().st_size} bytes)")


if __name__ == "__main__":
    main()
