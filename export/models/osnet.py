"""OSNet, OSNet-IBN and OSNet-AIN (Zhou et al., ICCV 2019 and TPAMI 2021), with Torchreid's checkpoint keys."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Literal, get_args

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgekit.bundle.settings import Pixels, ReidSettings
from edgekit.export.family import REFERENCE, GraphSpec, Network, NormalisedNetwork
from edgekit.export.folding import create_convolution, fold_batch_norm, fold_channel_scales
from edgekit.reid.embedder import EMBEDDING_SIZE

# Where a block has instance normalisation: before its residual sum, after it, or both.
Norm = Literal["none", "inside", "outside", "both"]
NORMS: tuple[Norm, ...] = get_args(Norm)
OSNetVariant = Literal["plain", "ibn", "ain"]

_NORMS_BY_VARIANT: dict[OSNetVariant, tuple[Norm, ...]] = {
    "plain": ("none",) * 6,
    "ibn": ("outside", "outside", "none", "none", "none", "none"),
    "ain": ("inside", "inside", "none", "inside", "inside", "none"),
}
STREAMS = 4


class ConvNorm(nn.Module):
    def __init__(self, conv: nn.Conv2d, norm: nn.Module, with_relu: bool) -> None:
        super().__init__()
        self.conv, self.bn, self.with_relu = conv, norm, with_relu

    def forward(self, x: Tensor) -> Tensor:
        x = self.bn(self.conv(x))
        return x.relu() if self.with_relu else x

    def fold_norm(self) -> "ConvNorm":
        """Return an equivalent layer with its batch norm, if it has one, folded into the convolution."""
        if not isinstance(self.bn, nn.BatchNorm2d):
            return self
        return ConvNorm(fold_batch_norm(self.conv, self.bn), nn.Identity(), self.with_relu)


def create_pointwise_conv(input_channels: int, output_channels: int, with_relu: bool = True) -> ConvNorm:
    """Return a 1x1 convolution from `input_channels` to `output_channels`, with batch norm and optional ReLU."""
    return ConvNorm(
        nn.Conv2d(input_channels, output_channels, 1, bias=False), nn.BatchNorm2d(output_channels), with_relu
    )


class Lite3x3(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(width, width, 1, bias=False)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, groups=width, bias=False)
        self.bn = nn.BatchNorm2d(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.bn(self.conv2(self.conv1(x))).relu()


class Gate(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc1, self.fc2 = nn.Conv2d(width, width // 16, 1), nn.Conv2d(width // 16, width, 1)

    def compute_gains(self, means: Tensor) -> Tensor:
        """Return the channel gains, from 0 to 1, for the spatial `means`. Both are [batch, channels, 1, 1]."""
        return self.fc2(self.fc1(means).relu()).sigmoid()

    def forward(self, x: Tensor) -> Tensor:
        return x * self.compute_gains(x.mean((2, 3), keepdim=True))


class OmniScaleBlock(nn.Module):
    """Streams of one to four Lite 3x3 layers, weighted by one shared gate."""

    def __init__(self, input_channels: int, output_channels: int, norm: Norm, family: OSNetVariant) -> None:
        super().__init__()
        self.width = output_channels // 4
        self.conv1 = create_pointwise_conv(input_channels, self.width)
        self.streams = [[Lite3x3(self.width) for _ in range(depth + 1)] for depth in range(STREAMS)]
        if family == "ain":
            self.conv2 = nn.ModuleList(
                nn.ModuleDict({"layers": nn.Sequential(*layers)}) for layers in self.streams
            )
        else:
            for letter, layers in zip("abcd", self.streams, strict=True):
                self.add_module(f"conv2{letter}", layers[0] if letter == "a" else nn.Sequential(*layers))
        self.gate = Gate(self.width)
        self.conv3 = create_pointwise_conv(self.width, output_channels, with_relu=False)
        self.downsample = (
            create_pointwise_conv(input_channels, output_channels, with_relu=False)
            if input_channels != output_channels
            else nn.Identity()
        )
        self.assign_norms(
            norm, self.conv3.bn, *(nn.InstanceNorm2d(output_channels, affine=True) for _ in range(2))
        )

    def assign_norms(self, norm: Norm, batch_norm: nn.Module, inner: nn.Module, outer: nn.Module) -> None:
        """Install those of `batch_norm` and the instance norms `inner` and `outer` that the placement `norm` uses.

        Torchreid names a block's single instance norm `IN`, whether it is before or after the residual sum.
        """
        self.norm = norm
        self.conv3.bn = nn.Identity() if norm in ("inside", "both") else batch_norm
        self.IN = {"none": nn.Identity(), "outside": outer}.get(norm, inner)
        self.IN_out = outer if norm == "both" else nn.Identity()

    @property
    def instance_norms(self) -> tuple[nn.Module, nn.Module]:
        """The normalisation layers before and after the residual sum."""
        return (self.IN_out, self.IN) if self.norm == "outside" else (self.IN, self.IN_out)

    def sum_gated_streams(self, x: Tensor) -> Tensor:
        """Return the sum of the gated streams for `x`, [batch, channels, height, width]."""
        reduced = self.conv1(x)
        gated = [self.gate(nn.Sequential(*layers)(reduced)) for layers in self.streams]
        return sum(gated[1:], gated[0])

    def compute_pre_activation(self, x: Tensor) -> Tensor:
        """Return the block's output for `x`, [batch, channels, height, width], before the final ReLU."""
        inner, outer = self.instance_norms
        return outer(inner(self.conv3(self.sum_gated_streams(x))) + self.downsample(x))

    def forward(self, x: Tensor) -> Tensor:
        return self.compute_pre_activation(x).relu()


class OSNet(Network):
    """OSNet with the channel counts `widths`, for the stem and the three stages.

    `family` selects the variant. `searched`, if given, overrides its instance norm placement for each of the
    six blocks.
    """

    FORMS = ("streams", "merged")

    def __init__(
        self, widths: Sequence[int], family: OSNetVariant = "plain", searched: Sequence[Norm] = ()
    ) -> None:
        super().__init__()
        stem_norm = (
            nn.BatchNorm2d(widths[0]) if family == "plain" else nn.InstanceNorm2d(widths[0], affine=True)
        )
        self.conv1 = ConvNorm(nn.Conv2d(3, widths[0], 7, stride=2, padding=3, bias=False), stem_norm, True)
        self.layers: list[nn.Module] = [self.conv1, nn.MaxPool2d(3, 2, 1)]
        norms = iter(searched or _NORMS_BY_VARIANT[family])
        for stage, input_channels, output_channels in zip((2, 3, 4), widths, widths[1:], strict=False):
            blocks = [
                OmniScaleBlock(channels, output_channels, next(norms), family)
                for channels in (input_channels, output_channels)
            ]
            transition = (
                [create_pointwise_conv(output_channels, output_channels), nn.AvgPool2d(2)]
                if stage < 4
                else []
            )
            self.layers += [*blocks, *transition]
            stage_module = nn.Sequential(*blocks)
            if transition and family == "ain":
                self.add_module(f"pool{stage}", nn.Sequential(*transition))
            elif transition:
                stage_module.append(nn.Sequential(*transition))
            self.add_module(f"conv{stage}", stage_module)
        self.conv5 = create_pointwise_conv(widths[3], widths[3])
        self.layers.append(self.conv5)
        self.fc = nn.Sequential(
            nn.Linear(widths[3], EMBEDDING_SIZE), nn.BatchNorm1d(EMBEDDING_SIZE), nn.ReLU()
        )
        if searched:
            self.record_norms()

    @staticmethod
    def adapt_checkpoint(tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return {key: value for key, value in tensors.items() if not key.startswith("classifier.")}

    @staticmethod
    def infer_arguments(tensors: Mapping[str, Tensor]) -> dict[str, list[Norm]]:
        codes = tensors["searched"].flatten().tolist() if "searched" in tensors else []
        is_valid = len(codes) == len(_NORMS_BY_VARIANT["plain"]) and set(codes) <= set(range(len(NORMS)))
        return {"searched": [NORMS[int(code)] for code in codes]} if is_valid else {}

    @property
    def norms(self) -> list[Norm]:
        return [layer.norm for layer in self.layers if isinstance(layer, OmniScaleBlock)]

    def record_norms(self) -> None:
        """Store the norm placements in a buffer, which distinguishes a searched checkpoint from an incomplete one."""
        self.register_buffer("searched", torch.tensor([float(NORMS.index(norm)) for norm in self.norms]))

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x)
        return self.fc(x.mean((2, 3)))

    def create_graphs(self, settings: ReidSettings, pixels: Pixels, form: str) -> dict[str, GraphSpec]:
        if form == REFERENCE:
            module = EmbeddingGraph(NormalisedNetwork(self, pixels), nn.Identity())
        else:
            head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), self.fc)
            module = EmbeddingGraph(FoldedBackbone(self, pixels, form), head)
        return {
            "embed": GraphSpec(
                module, ("crops",), ("embeddings",), (module.backbone,), gpu_batches=(1, 8, 32), cpu_batch=4
            )
        }


class EmbeddingGraph(nn.Module):
    """Maps [batch, height, width, 3] uint8 BGR crops to unit-length embeddings."""

    def __init__(self, backbone: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.backbone, self.head = backbone, head

    def forward(self, crops: Tensor) -> Tensor:
        return self.from_nchw(crops.float().permute(0, 3, 1, 2))

    def from_nchw(self, bgr: Tensor) -> Tensor:
        """Return the embeddings of `bgr`, float [batch, 3, height, width] in the range 0 to 255."""
        vectors = self.head(self.backbone(bgr))
        return vectors / ((vectors * vectors).sum(1, keepdim=True).sqrt() + 1e-12)


class FoldedBackbone(nn.Module):
    """OSNet's convolutional layers in the deployed `form`. The input is BGR in the range 0 to 255."""

    mean: Tensor

    def __init__(self, network: OSNet, pixels: Pixels, form: str) -> None:
        super().__init__()
        # The stem zero-pads the normalised input, so the mean cannot be folded into its bias.
        stem = network.conv1.fold_norm()
        conv, mean = fold_channel_scales(stem.conv, pixels)
        self.register_buffer("mean", mean)
        self.layers = nn.Sequential(ConvNorm(conv, stem.bn, True))
        for layer in network.layers[1:]:
            if isinstance(layer, OmniScaleBlock):
                layer = FoldedBlock(layer, merged=form == "merged")
            self.layers.append(layer.fold_norm() if isinstance(layer, ConvNorm) else layer)

    def forward(self, bgr: Tensor) -> Tensor:
        return self.layers(bgr - self.mean)


class FoldedBlock(nn.Module):
    def __init__(self, block: OmniScaleBlock, merged: bool) -> None:
        super().__init__()
        self.conv1, self.conv3 = block.conv1.fold_norm(), block.conv3.fold_norm()
        self.inner, self.outer = block.instance_norms
        self.downsample = (
            block.downsample.fold_norm() if isinstance(block.downsample, ConvNorm) else block.downsample
        )
        self.streams = (MergedStreams if merged else SeparateStreams)(block)
        if merged:
            # The sum over streams becomes part of the next convolution.
            summing_conv = create_convolution(
                self.conv3.conv.weight.repeat(1, STREAMS, 1, 1), self.conv3.conv.bias
            )
            self.conv3 = ConvNorm(summing_conv, self.conv3.bn, with_relu=False)

    def forward(self, x: Tensor) -> Tensor:
        branch = self.inner(self.conv3(self.streams(self.conv1(x))))
        return self.outer(branch + self.downsample(x)).relu()


class SeparateStreams(nn.Module):
    """The streams as they were trained. This form has the fewest operations."""

    def __init__(self, block: OmniScaleBlock) -> None:
        super().__init__()
        self.gate = block.gate
        self.streams = nn.ModuleList(
            nn.Sequential(*map(_fold_lite_layer, layers)) for layers in block.streams
        )

    def forward(self, x: Tensor) -> Tensor:
        gated = []
        for stream in self.streams:
            y = stream(x)
            gated.append(y * self.gate.compute_gains(functional.adaptive_avg_pool2d(y, 1)))
        return sum(gated[1:], gated[0])


class MergedStreams(nn.Module):
    """One dense 3x3 convolution per depth, across all streams of at least that depth, and one gate evaluation."""

    def __init__(self, block: OmniScaleBlock) -> None:
        super().__init__()
        self.width, self.gate = block.width, block.gate
        self.depths = nn.ModuleList()
        for depth in range(STREAMS):
            weights, biases = zip(
                *(_merge_lite_weights(layers[depth]) for layers in block.streams[depth:]), strict=True
            )
            self.depths.append(
                create_convolution(torch.cat(weights), torch.cat(biases), len(weights) if depth else 1)
            )

    def forward(self, x: Tensor) -> Tensor:
        stream_outputs = []
        for depth, conv in enumerate(self.depths):
            x = conv(x[:, self.width :] if depth else x).relu()
            stream_outputs.append(x[:, : self.width] if depth < STREAMS - 1 else x)
        streams = torch.cat(stream_outputs, 1)
        means = functional.adaptive_avg_pool2d(streams, 1).reshape(-1, self.width, 1, 1)
        gains = self.gate.compute_gains(means)
        return streams * gains.reshape(-1, STREAMS * self.width, 1, 1)


def _fold_lite_layer(lite: Lite3x3) -> nn.Module:
    return nn.Sequential(
        OrderedDict(mix=lite.conv1, spread=fold_batch_norm(lite.conv2, lite.bn), relu=nn.ReLU())
    )


def _merge_lite_weights(lite: Lite3x3) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of one dense 3x3 convolution that equals `lite` before its ReLU.

    This is exact because there is no bias or activation between the 1x1 and the depthwise convolution.
    """
    depthwise = fold_batch_norm(lite.conv2, lite.bn)
    assert depthwise.bias is not None
    return lite.conv1.weight * depthwise.weight, depthwise.bias
