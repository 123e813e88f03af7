"""SiamRPN's head in the factored form in which it is trained from random weights."""

import copy

import torch
from torch import Tensor, nn

from edgekit.export.folding import fold_batch_norm
from edgekit.export.models.siamese import Correlation
from edgekit.export.models.siamrpn import ANCHORS
from edgekit.export.models.siamrpn_factors import FACTOR_PREFIX

_KERNEL_SIDE = 3
# An output sums 2,304 products, so `mix` is scaled down: by these gains, for a score and for a box delta.
_SCORE_GAIN, _DELTA_GAIN = 0.08, 0.008
_INITIAL_SCORE_LOGIT = -4.5


class FactoredHead(nn.Module):
    """Maps backbone features to class and box maps, as `Head` does. Its last channel is constant, for a bias."""

    gains: Tensor

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.template = nn.Sequential(nn.Conv2d(channels, width, 3, bias=False), nn.BatchNorm2d(width))
        self.search = copy.deepcopy(self.template)
        is_score = torch.arange(5 * len(ANCHORS))[:, None] < len(ANCHORS)
        self.register_buffer("gains", torch.where(is_score, _SCORE_GAIN, _DELTA_GAIN))
        self.mix = nn.Parameter(0.02 * torch.randn(len(is_score), width - 1) + 0.06 * is_score)
        self.bias = nn.Parameter(_INITIAL_SCORE_LOGIT * is_score[:, 0])

    def forward(self, template: Tensor, search: Tensor) -> tuple[Tensor, Tensor]:
        # The last channel is dropped after the convolutions, which are fastest at a multiple of 8 channels.
        template, search = self.template(template)[:, :-1], self.search(search)[:, :-1]
        with torch.autocast(search.device.type, enabled=False):
            kernels = (self.gains * self.mix)[:, None] * template.float().flatten(2).mT[:, None]
            correlate = Correlation(search.shape[1], _KERNEL_SIDE, search.shape[-1])
            maps = (
                correlate(kernels.flatten(1, 2)[:, None], search.float(), len(self.mix))
                + self.bias[:, None, None]
            )
        return maps[:, : len(ANCHORS)], maps[:, len(ANCHORS) :]

    @torch.no_grad()
    def get_factors(self) -> dict[str, Tensor]:
        """Return the tensors that `expand_head_factors` reads, on the CPU, with the batch norms folded."""
        head = copy.deepcopy(self).cpu().eval()
        factors = {"mix": torch.cat([head.gains * head.mix, head.bias[:, None] / _KERNEL_SIDE**2], 1)}
        for name, layers in (("template", head.template), ("search", head.search)):
            weight, bias = fold_batch_norm(*layers).parameters()
            weight[-1] = 0
            bias[-1] = 1
            factors |= {f"{name}.weight": weight.detach(), f"{name}.bias": bias.detach()}
        return {FACTOR_PREFIX + key: value for key, value in factors.items()}
