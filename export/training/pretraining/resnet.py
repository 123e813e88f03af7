"""The first three stages of an ImageNet ResNet-18: the segmenter's encoder, and edgetrack's feature teacher."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgekit.export.checkpoints import read_state_dict, resolve_checkpoint
from edgekit.export.registry import IMAGENET_PIXELS

RESNET18_WEIGHTS = "hf://timm/resnet18.tv_in1k/model.safetensors"
STAGE_CHANNELS = (64, 64, 128, 256)


class BasicBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        stride = out_channels // in_channels
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(out_channels)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(out_channels)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.append(nn.Conv2d(in_channels, out_channels, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(out_channels))

    def forward(self, x: Tensor) -> Tensor:
        residual = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return (residual + self.downsample(x)).relu()


class ResNet18Encoder(nn.Module):
    """Maps BGR pixels in [0, 255] to feature maps with `STAGE_CHANNELS`, at strides 2, 4, 8 and 16."""

    mean: Tensor
    std: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor(IMAGENET_PIXELS.mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(IMAGENET_PIXELS.std).view(3, 1, 1), persistent=False)
        self.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.layer1 = nn.Sequential(BasicBlock(64, 64), BasicBlock(64, 64))
        self.layer2 = nn.Sequential(BasicBlock(64, 128), BasicBlock(128, 128))
        self.layer3 = nn.Sequential(BasicBlock(128, 256), BasicBlock(256, 256))

    def load_imagenet_weights(self, location: str) -> None:
        """`location` is a path or an hf:// URL of a ResNet-18 checkpoint with torchvision's keys."""
        tensors = read_state_dict(resolve_checkpoint(location))
        self.load_state_dict({key: tensors.get(key, value) for key, value in self.state_dict().items()})

    def forward(self, bgr: Tensor) -> list[Tensor]:
        stem = self.bn1(self.conv1((bgr.flip(1) - self.mean) / self.std)).relu()
        stage1 = self.layer1(functional.max_pool2d(stem, 3, 2, 1))
        stage2 = self.layer2(stage1)
        return [stem, stage1, stage2, self.layer3(stage2)]
