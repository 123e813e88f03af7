"""The ONNX graph and config files that run a re-identification model in NVIDIA DeepStream."""

import numpy as np
from torch import Tensor, nn

from edgekit.bundle.manifest import Variant
from edgekit.bundle.probes import Probe
from edgekit.bundle.settings import ReidSettings
from edgekit.export.family import GraphSpec
from edgekit.export.tracing import trace_graph
from edgekit.reid.embedder import EMBEDDING_SIZE
from edgekit.validation.float_variants import check_graph
from edgekit.validation.outputs import ProbeSet

_MODEL_FILENAME = "deepstream.onnx"
_BATCH_SIZE = 32


class _RgbNchwAdapter(nn.Module):
    """The embedding graph with a float [batch, 3, height, width] RGB input in the range 0 to 255.

    DeepStream supports only one scale for all channels, so the graph does the per-channel normalisation.
    """

    def __init__(self, embed: nn.Module) -> None:
        super().__init__()
        # The attribute names match the bundle's own graph, so that one calibration cache applies to both.
        self.backbone, self.head = embed.backbone, embed.head
        self._embed = embed.from_nchw

    def forward(self, rgb: Tensor) -> Tensor:
        return self._embed(rgb[:, [2, 1, 0]])  # type: ignore[operator]


def create_deepstream_files(
    spec: GraphSpec, embed_probes: list[Probe], settings: ReidSettings, half: bool
) -> dict[str, bytes]:
    """Return the DeepStream graph and its two configs, by file name.

    `spec` is the bundle's `embed` graph, and the new graph is validated against its `embed_probes`.
    `settings` gives the crop size. The configs select FP16 if `half` is true, and FP32 otherwise.
    """
    probes = [
        Probe(
            {
                "input": np.ascontiguousarray(
                    probe.inputs["crops"][..., ::-1].transpose(0, 3, 1, 2), np.float32
                )
            },
            probe.outputs,
        )
        for probe in embed_probes
    ]
    content = trace_graph(
        GraphSpec(_RgbNchwAdapter(spec.module), ("input",), spec.outputs, spec.low_precision),
        probes[0].inputs,
    )
    check_graph(
        _MODEL_FILENAME,
        content,
        Variant(_MODEL_FILENAME, "fp32", "standard"),
        ProbeSet(probes, batch_sizes=(1, 2)),
    )
    return {
        _MODEL_FILENAME: content,
        "deepstream_tracker.yml": _format_tracker_config(settings, half).encode(),
        "deepstream_nvinfer.txt": _format_nvinfer_config(settings, half).encode(),
    }


def _format_tracker_config(settings: ReidSettings, half: bool) -> str:
    return f"""\
%YAML:1.0
# For nvtracker's ll-config-file. What is not set here keeps NvDCF's default.
# nvtracker needs absolute paths: prefix onnxFile and modelEngineFile with this file's directory.
# TargetManagement, DataAssociator and TrajectoryManagement use values from NVIDIA's NvDCF accuracy config,
# which was tuned for NVIDIA's own re-ID network.
TargetManagement:
  # The default is 30.
  maxTargetsPerStream: 150
  # The default is 0.6.
  minTrackerConfidence: 0.1513
  minIouDiff4NewTarget: 0.3686
  probationAge: 2
  maxShadowTrackingAge: 42
  earlyTerminationAge: 1
DataAssociator:
  dataAssociatorType: 0
  # 0 is greedy matching, the default. 1 is cascaded matching.
  associationMatcherType: 1
  checkClassMatch: 1
  # The visual similarity weight defaults to 0.
  matchingScoreWeight4VisualSimilarity: 0.3951
  matchingScoreWeight4SizeSimilarity: 0.6003
  matchingScoreWeight4Iou: 0.4033
  minMatchingScore4VisualSimilarity: 0.5043
  minMatchingScore4SizeSimilarity: 0.3552
  minMatchingScore4Iou: 0.0548
  minMatchingScore4Overall: 0.0222
  tentativeDetectorConfidence: 0.1024
  minMatchingScore4TentativeIou: 0.2852
TrajectoryManagement:
  enableReAssoc: 1
  reidExtractionInterval: 8
  # The re-ID weight defaults to 0, which computes embeddings and ignores them.
  matchingScoreWeight4ReidSimilarity: 0.3848
  matchingScoreWeight4TrackletSimilarity: 0.7981
  minMatchingScore4ReidSimilarity: 0.0771
  minTrackletMatchingScore: 0.2940
  minMatchingScore4Overall: 0.6622
VisualTracker:
  visualTrackerType: 1
StateEstimator:
  stateEstimatorType: 1
ReID:
  reidType: 2
  onnxFile: "{_MODEL_FILENAME}"
  modelEngineFile: "{_MODEL_FILENAME}_b{_BATCH_SIZE}_gpu0_{"fp16" if half else "fp32"}.engine"
  batchSize: {_BATCH_SIZE}
  workspaceSize: 1000
  # 0 is FP32, 1 is FP16, 2 is INT8. Change the suffix of modelEngineFile (_fp32, _fp16 or _int8) to match.
  networkMode: {int(half)}
  inferDims: [3, {settings.height}, {settings.width}]
  inputOrder: 0
  colorFormat: 0
  offsets: [0.0, 0.0, 0.0]
  netScaleFactor: 1.0
  keepAspc: 0
  reidFeatureSize: {EMBEDDING_SIZE}
  reidHistorySize: 100
  addFeatureNormalization: 1
  outputReidTensor: 1
"""


def _format_nvinfer_config(settings: ReidSettings, half: bool) -> str:
    return f"""\
# A secondary nvinfer that attaches an embedding to each person as tensor metadata.
[property]
onnx-file={_MODEL_FILENAME}
model-engine-file={_MODEL_FILENAME}_b{_BATCH_SIZE}_gpu0_{"fp16" if half else "fp32"}.engine
batch-size={_BATCH_SIZE}
# 0 is FP32, 1 is INT8, 2 is FP16. Change the suffix of model-engine-file (_fp32, _int8 or _fp16) to match:
# nvinfer loads the named engine whatever its precision.
network-mode={2 if half else 0}
infer-dims=3;{settings.height};{settings.width}
model-color-format=0
offsets=0;0;0
net-scale-factor=1.0
maintain-aspect-ratio=0
network-type=100
output-tensor-meta=1
process-mode=2
gie-unique-id=2
# The class that your detector gives to people.
operate-on-class-ids=0
"""
