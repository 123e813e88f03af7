"""edgetrack's backbone from an ImageNet ResNet-18, by channel pruning with least squares and no training."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgekit.export.checkpoints import load_state_dict_strictly
from edgekit.export.folding import MID_GREY, fold_batch_norm, fold_pixels
from edgekit.export.models.basic_cir import WIDTHS, BasicCIRNet, BasicCIRUnit
from edgekit.export.models.cir import trim_border
from edgekit.export.registry import IMAGENET_PIXELS

_BLOCKS = ("layer1.0", "layer1.1", "layer2.0", "layer2.1")
_TAPS = 9


@torch.no_grad()
def fill_from_resnet18(backbone: BasicCIRNet, resnet: Mapping[str, Tensor], crops: Tensor) -> None:
    """Prune each unit's hidden channels by their squared error on `crops`, and refit the remaining ones.

    A unit is fitted to the outputs of the pruned units before it, so it also compensates for their errors.
    """
    original = BasicCIRNet(WIDTHS[1:])
    stem = fold_pixels(_fold_layer(original.stem, resnet, "conv1", "bn1"), IMAGENET_PIXELS)
    original.stem.load_state_dict(stem.state_dict())
    backbone.stem.load_state_dict(original.stem.state_dict())
    exact = approximate = original.compute_stem(crops - MID_GREY)
    for block, full, pruned in zip(_BLOCKS, original.units, backbone.units, strict=True):
        assert isinstance(full, BasicCIRUnit) and isinstance(pruned, BasicCIRUnit)
        layers = [
            (full.conv1, "conv1", "bn1"),
            (full.conv2, "conv2", "bn2"),
            (full.downsample, "downsample.0", "downsample.1"),
        ]
        for layer, conv, norm in layers:
            if isinstance(layer, nn.Conv2d):
                folded = _fold_layer(layer, resnet, f"{block}.{conv}", f"{block}.{norm}")
                layer.load_state_dict(folded.state_dict())
        pruned.downsample.load_state_dict(full.downsample.state_dict())
        expected = full.conv2(full.conv1(exact).relu()) + full.downsample(trim_border(exact, full.border))
        _refit_unit(
            pruned, full, approximate, expected - full.downsample(trim_border(approximate, full.border))
        )
        exact = expected.relu()
        approximate = pruned(approximate)


def _fold_layer(like: nn.Conv2d, resnet: Mapping[str, Tensor], conv: str, norm: str) -> nn.Conv2d:
    layer = nn.Conv2d(1, 1, 1, bias=False).eval()
    statistics = nn.BatchNorm2d(like.out_channels).eval()
    layer.weight = nn.Parameter(resnet[f"{conv}.weight"])
    tensors = {key.removeprefix(f"{norm}."): value for key, value in resnet.items() if key.startswith(norm)}
    load_state_dict_strictly(statistics, tensors, "ResNet-18", norm)
    return fold_batch_norm(layer, statistics)


def _refit_unit(pruned: BasicCIRUnit, full: BasicCIRUnit, inputs: Tensor, expected: Tensor) -> None:
    hidden = full.conv1(inputs).relu()
    channels = hidden.shape[1]
    gram = moments = torch.zeros(()).double()
    for sample, target in zip(hidden.split(1), expected, strict=True):
        taps = functional.pad(functional.unfold(sample, 3)[0], (0, 0, 0, 1), value=1)
        gram = gram + (taps @ taps.T).double()
        moments = moments + (taps @ target.flatten(1).T).double()
    gram = gram + 1e-4 * gram.diagonal().mean() * torch.eye(len(gram))

    selected = list(range(channels))
    while True:
        rows = [*(_TAPS * channel + tap for channel in selected for tap in range(_TAPS)), len(gram) - 1]
        inverse = gram[rows][:, rows].inverse()
        weights = inverse @ moments[rows]
        if len(selected) == pruned.conv1.out_channels:
            break
        # The rise in squared error if a channel's nine taps are removed and the rest are refitted.
        groups = weights[:-1].unflatten(0, (-1, _TAPS))
        blocks = inverse[:-1, :-1].reshape(len(selected), _TAPS, -1, _TAPS).diagonal(0, 0, 2).permute(2, 0, 1)
        del selected[int((groups * torch.linalg.solve(blocks, groups)).sum((1, 2)).argmin())]
    pruned.conv1.load_state_dict({key: value[selected] for key, value in full.conv1.state_dict().items()})
    pruned.conv2.load_state_dict({"weight": weights[:-1].T.unflatten(1, (-1, 3, 3)), "bias": weights[-1]})
