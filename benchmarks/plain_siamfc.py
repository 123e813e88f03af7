"""The SiamFC baseline: the paper's tracking loop in NumPy and OpenCV, with any runner for the network."""

from collections.abc import Callable

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.plain_engines import TorchRunner
from edgekit.arrays import BgrImage, Box
from edgekit.crops import compute_mean_colour, create_square_crop
from edgekit.sot.families.siamfc import SiamFCSettings
from edgekit.sot.families.target import compute_context_side


class SiamFCCorrelation(nn.Module):
    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, search: Tensor, template: Tensor) -> Tensor:
        return nn.functional.conv2d(self.backbone(search), template) * 0.1


class PlainSiamFC:
    """Caches the template's features, and uses edgekit's crop, which does not pad the whole frame."""

    def __init__(
        self,
        backbone: nn.Module,
        create_runner: Callable[..., TorchRunner],
        settings: SiamFCSettings,
        frame: BgrImage,
        box: Box,
        device: str,
    ) -> None:
        self.settings, self.fill = settings, compute_mean_colour(frame)
        self.centre, self.size = np.array(box.centre), np.array([box.w, box.h])
        side = compute_context_side(box.w, box.h)
        self.side = side * 255 / 127
        with torch.no_grad():
            self.template = backbone(self._extract_crops(frame, [side], 127)).to(device)
        self.network = create_runner(
            SiamFCCorrelation(backbone), (self._extract_crops(frame, [self.side] * 3, 255), self.template)
        )
        self.window = np.outer(np.hanning(272), np.hanning(272)).astype(np.float32)
        self.window /= self.window.sum()

    def update(self, frame: BgrImage) -> Box:
        settings = self.settings
        (responses,) = self.network(
            self._extract_crops(frame, [self.side * s for s in settings.scales], 255), self.template
        )
        maps = [cv2.resize(r[0], (272, 272), interpolation=cv2.INTER_CUBIC) for r in responses.cpu().numpy()]
        best = int(
            np.argmax([m.max() * (1 if k == 1 else settings.scale_penalty) for k, m in enumerate(maps)])
        )
        response = maps[best] - maps[best].min()
        response = (
            1 - settings.window_influence
        ) * response / response.sum() + settings.window_influence * self.window
        row, column = np.unravel_index(response.argmax(), response.shape)
        self.centre += (np.array([column, row]) - 136) / 2 * self.side / 255
        growth = 1 - settings.scale_rate + settings.scale_rate * settings.scales[best]
        self.side, self.size = self.side * growth, self.size * growth
        return Box(*(self.centre - self.size / 2), *self.size)

    def _extract_crops(self, frame: BgrImage, sides: list[float], size: int) -> Tensor:
        crops = np.stack(
            [
                create_square_crop(frame, tuple(self.centre), round(side), size, self.fill).extract()
                for side in sides
            ]
        )
        return torch.from_numpy(np.ascontiguousarray(crops.transpose(0, 3, 1, 2), np.float32))
