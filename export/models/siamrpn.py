"""SiamRPN+: a CIR backbone with a region-proposal head, in the authors' "thinner" or "thicker" size."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from edgekit.bundle.settings import Pixels
from edgekit.export.family import REFERENCE, GraphSpec
from edgekit.export.models.siamese import (
    Correlation,
    SiamDW,
    compute_feature_shape,
    correlate_each,
    create_hann_window,
    select_option,
    to_float_tensor,
    to_nchw,
)
from edgekit.export.models.siamrpn_factors import expand_head_factors
from edgekit.sot.families.siamrpn import SiamRPNSettings

ANCHORS = np.array([(104, 32), (88, 40), (64, 64), (40, 80), (32, 96)])
_DELTAS = 4 * len(ANCHORS)
# Keeps the product of two decoded sides within FP32.
_LARGEST_LOG_RATIO = 30.0


class RPNHead(nn.Module):
    def __init__(self, channels: int, thicker: bool) -> None:
        super().__init__()
        self.width, self.classes = (512, 2 * len(ANCHORS)) if thicker else (256, len(ANCHORS))
        self.template_cls = nn.Conv2d(channels, self.classes * self.width, 3)
        self.template_reg = nn.Conv2d(channels, _DELTAS * self.width, 3)
        self.search_cls = nn.Conv2d(channels, self.width, 3)
        self.search_reg = nn.Conv2d(channels, self.width, 3)
        self.adjust = nn.Conv2d(_DELTAS, _DELTAS, 1)

    def forward(self, template: Tensor, search: Tensor) -> tuple[Tensor, Tensor]:
        """Class and box maps, as the authors compute them on every frame."""
        cls = correlate_each(self.template_cls(template), self.search_cls(search))
        reg = correlate_each(self.template_reg(template), self.search_reg(search))
        return cls, self.adjust(reg)


class SiamRPN(SiamDW):
    def __init__(self, thicker: bool = False, **design: object) -> None:
        super().__init__(**design)
        self.connect_model = RPNHead(self.backbone.channels, thicker)

    @staticmethod
    def adapt_checkpoint(tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return expand_head_factors(SiamDW.adapt_checkpoint(tensors))

    @staticmethod
    def infer_arguments(tensors: Mapping[str, Tensor]) -> dict[str, bool]:
        weight = tensors.get("connect_model.search_cls.weight")
        return {"thicker": weight is not None and weight.shape[:1] == (512,)}

    def create_graphs(self, settings: SiamRPNSettings, pixels: Pixels, form: str) -> dict[str, GraphSpec]:
        backbone = self.create_backbone(form, pixels)
        step = SiamRPNStepGraph(backbone, self.connect_model, settings, self.backbone.stride)
        init = SiamRPNInitGraph(
            backbone, self.connect_model, settings, step.correlate.size, form == REFERENCE
        )
        state = ("kernels", "bias", "window")
        outputs = ("cls", "reg", "proposal", "penalty", "score")
        return {
            "init": GraphSpec(init, ("exemplar", "small"), state, (backbone,)),
            "step": GraphSpec(step, ("search", "aspect", *state), outputs, (backbone,)),
        }


class SiamRPNInitGraph(nn.Module):
    """The whole head, reduced for one target to a 5x5 kernel and a bias for each output map.

    Nothing between the search features and the maps is non-linear, so the search convolutions and `adjust` go
    into the template's kernels, and no weight of the head is left in the per-frame graph.
    """

    windows: Tensor

    def __init__(
        self, backbone: nn.Module, head: RPNHead, settings: SiamRPNSettings, size: int, by_jacobian: bool
    ) -> None:
        super().__init__()
        self.backbone, self.head, self.by_jacobian = backbone, head, by_jacobian
        self.channels, self.side = compute_feature_shape(backbone, settings.template_size)
        # The smaller search lies in the middle of the larger one, and cells beyond it can never win.
        margin = (settings.max_search_size - settings.search_size) // 16
        inner = np.pad(
            settings.window_influence * create_hann_window(size - 2 * margin), margin, constant_values=-2
        )
        self.register_buffer(
            "windows",
            to_float_tensor(np.stack([inner, settings.window_influence * create_hann_window(size)])),
        )

    def forward(self, exemplar: Tensor, small: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        template = self.backbone(to_nchw(exemplar, 127))
        kernels, bias = self._compute_jacobian(template) if self.by_jacobian else self._fold_head(template)
        return kernels, bias, self.windows[0] + small[:, None, None] * (self.windows[1] - self.windows[0])

    def _fold_head(self, template: Tensor) -> tuple[Tensor, Tensor]:
        head = self.head
        adjust = head.adjust.weight[:, :, 0, 0]
        reg = adjust @ head.template_reg(template).reshape(-1, _DELTAS, head.width * 9)
        kernels, biases = [], []
        for maps, source, search in (
            (head.classes, head.template_cls(template), head.search_cls),
            (_DELTAS, reg, head.search_reg),
        ):
            assert search.bias is not None
            taps = source.reshape(-1, head.width, 3, 3)
            composed = functional.conv_transpose2d(taps, search.weight).permute(0, 2, 3, 1)
            kernels.append(composed.reshape(-1, maps * self.side**2, self.channels))
            biases.append((taps * search.bias[:, None, None]).sum((1, 2, 3)).reshape(-1, maps))
        return torch.cat(kernels, 1), torch.cat([biases[0], biases[1] + head.adjust.bias], 1)

    def _compute_jacobian(self, template: Tensor) -> tuple[Tensor, Tensor]:
        """The same from the authors' head alone: an affine map's Jacobian, and its value at zero."""

        def compute_maps(search: Tensor) -> Tensor:
            return torch.cat(self.head(template, search), 1).flatten()

        zero = torch.zeros_like(template)
        kernels = torch.func.jacrev(compute_maps)(zero)[:, 0].permute(0, 2, 3, 1)
        return kernels.reshape(1, -1, self.channels), compute_maps(zero)[None]


class SiamRPNStepGraph(nn.Module):
    anchors: Tensor
    positions: Tensor

    def __init__(self, backbone: nn.Module, head: RPNHead, settings: SiamRPNSettings, stride: int) -> None:
        super().__init__()
        self.backbone, self.settings, self.classes = backbone, settings, head.classes
        channels, side = compute_feature_shape(backbone, settings.template_size)
        self.correlate = Correlation(
            channels, side, compute_feature_shape(backbone, settings.max_search_size)[1]
        )
        self.cells = self.correlate.size**2
        positions = stride * (np.indices((self.correlate.size,) * 2)[::-1] - self.correlate.size // 2)
        self.register_buffer("positions", to_float_tensor(positions.reshape(1, 2, 1, -1)))
        self.register_buffer("anchors", to_float_tensor(ANCHORS.T[None, :, :, None]))

    def forward(
        self, search: Tensor, aspect: Tensor, kernels: Tensor, bias: Tensor, window: Tensor
    ) -> tuple[Tensor, ...]:
        settings = self.settings
        anchors = len(ANCHORS)
        features = self.backbone(to_nchw(search, settings.max_search_size))
        maps = self.correlate(kernels[:, None], features, self.classes + _DELTAS) + bias[:, :, None, None]
        cls, reg = maps[:, : self.classes], maps[:, self.classes :]
        logits = cls if self.classes == anchors else cls[:, anchors:] - cls[:, :anchors]
        scores = logits.reshape(-1, anchors, self.cells).sigmoid()

        deltas = reg.reshape(-1, 4, anchors, self.cells)
        centres = deltas[:, :2] * self.anchors + self.positions
        sizes = deltas[:, 2:].clamp(-_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO).exp() * self.anchors
        w, h = (sizes[:, axis : axis + 1].reshape(-1, anchors, self.cells) for axis in (0, 1))
        margin = (w + h) / 2
        scale_change = _invert_if_below_one(((w + margin) * (h + margin)).sqrt() / 127)
        aspect_change = _invert_if_below_one(aspect[:, None, None] * h / w)
        penalties = ((1 - scale_change * aspect_change) * settings.penalty).exp()
        windowed = (1 - settings.window_influence) * penalties * scores + window.reshape(-1, 1, self.cells)

        count = anchors * self.cells
        best = windowed.reshape(-1, count).argmax(1)
        proposals = torch.cat([centres, sizes], 1).reshape(-1, 4, count).transpose(1, 2)
        candidates = proposals, penalties.reshape(-1, count), scores.reshape(-1, count)
        return cls, reg, *(select_option(values, best, count) for values in candidates)


def _invert_if_below_one(ratio: Tensor) -> Tensor:
    return torch.maximum(ratio, 1 / ratio)
