"""Options that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

PREPROCESSING = "Preprocessing (default: what the file tells)"
_PRECISION = "Precision"
_RULES = "Rules (default: the model's own)"

Model = Annotated[Path, Argument(help="An ONNX detector.")]
Images = Annotated[
    Path | None,
    Option(help="Images that the model finds objects in, or ready .npy or .npz tensors."),
]
Head = Annotated[
    str | None, Option(metavar="FILE.toml|PRESET", help="How to decode a head that has no decode.")
]
Preprocessing = Annotated[
    str | None,
    Option(
        "--preprocess",
        metavar="FILE.toml|PRESET",
        help="How an image becomes the input.",
        rich_help_panel=PREPROCESSING,
    ),
]
KeepOutputs = Annotated[
    bool, Option("--keep-outputs", help="Return what the model's own NMS did, under its names.")
]
Force = Annotated[
    bool, Option("--force", help="Replace files that boxforge did not write, or of another kind.")
]
Dump = Annotated[Path | None, Option(help="A folder for the graph after each pass.")]
Labels = Annotated[
    Path | None, Option(help="COCO JSON, YOLO or DOTA labels of the images, to report AP.")
]
Tolerance = Annotated[
    list[str] | None,
    Option(metavar="PRECISION|KEY=N", help="Judge as fp32, fp16 or int8, or set one; repeatable."),
]
Layers = Annotated[
    bool, Option("--layers", help="Name the first tensors that drift, and what to pin to FP32.")
]
Precision = Annotated[
    str,
    Option(metavar="fp32|fp16|int8", help="Geometry is always FP32.", rich_help_panel=_PRECISION),
]
KeepFp32 = Annotated[
    list[str] | None,
    Option(
        metavar="NAME",
        help="Keep nodes in FP32, by name, output, op type or glob; repeatable.",
        rich_help_panel=_PRECISION,
    ),
]
Calibration = Annotated[
    Path | None,
    Option(help="A cache from `calibrate`, or TensorRT's own.", rich_help_panel=_PRECISION),
]
CalibImages = Annotated[
    Path | None, Option(help="Images or tensors to calibrate on.", rich_help_panel=_PRECISION)
]
Method = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="INT8 ranges by minmax, percentile, entropy or mse. Default: auto, the best of them.",
        rich_help_panel=_PRECISION,
    ),
]
Percentile = Annotated[
    float | None, Option(help="For that method. Default: 99.99.", rich_help_panel=_PRECISION)
]
MaxDrop = Annotated[
    str | None,
    Option(
        metavar="AP",
        help="What INT8 may cost, or off. The worst layers return to FP16. Default: 0.01.",
        rich_help_panel=_PRECISION,
    ),
]
ValImages = Annotated[
    Path | None,
    Option(
        help="Images to judge the budget on. Default: half of those to calibrate on.",
        rich_help_panel=_PRECISION,
    ),
]
ExtraOutputs = Annotated[
    bool, Option("--extra-outputs", help="Also return det_indices and num_overflow.")
]
ThresholdInputs = Annotated[
    bool, Option("--threshold-inputs", help="Take both thresholds as inputs, at run time.")
]
ScoreThreshold = Annotated[float | None, Option(help="Keep scores above.", rich_help_panel=_RULES)]
IouThreshold = Annotated[
    float | None, Option(help="Suppress overlaps above.", rich_help_panel=_RULES)
]
MaxDet = Annotated[int | None, Option(help="Most detections an image.", rich_help_panel=_RULES)]
Overlap = Annotated[str | None, Option(metavar="iou|probiou", rich_help_panel=_RULES)]
Suppression = Annotated[str | None, Option(metavar="greedy|fast|none", rich_help_panel=_RULES)]
MaxPerClass = Annotated[
    int | None, Option(help="Most detections of one class.", rich_help_panel=_RULES)
]
MaxCandidates = Annotated[int | None, Option(help="Most that enter NMS.", rich_help_panel=_RULES)]
ClassAgnostic = Annotated[
    bool | None, Option(help="Suppress across classes.", rich_help_panel=_RULES)
]
MultiLabel = Annotated[
    bool | None, Option(help="Keep every class of a box, not the best.", rich_help_panel=_RULES)
]

RULES = {
    "score_threshold": (ScoreThreshold, None),
    "iou_threshold": (IouThreshold, None),
    "max_det": (MaxDet, None),
    "overlap": (Overlap, None),
    "suppression": (Suppression, None),
    "max_per_class": (MaxPerClass, None),
    "max_candidates": (MaxCandidates, None),
    "class_agnostic": (ClassAgnostic, None),
    "multi_label": (MultiLabel, None),
}
REWRITING = {
    "keep_outputs": (KeepOutputs, False),
    "extra_outputs": (ExtraOutputs, False),
    "threshold_inputs": (ThresholdInputs, False),
    "calibration": (Calibration, None),
    "calib_images": (CalibImages, None),
}
LOWERING = {
    "keep_fp32": (KeepFp32, None),
    "method": (Method, None),
    "percentile": (Percentile, None),
}
