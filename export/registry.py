"""Every model that edgekit exports. Nothing here imports torch, so listing them is quick."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from edgekit.bundle.settings import Pixels, ReidSettings, Settings, Task
from edgekit.errors import EdgekitError
from edgekit.sot.families.edgetrack import EdgeTrackSettings
from edgekit.sot.families.memtrack import MemTrackSettings
from edgekit.sot.families.siamfc import SiamFCSettings
from edgekit.sot.families.siamrpn import SiamRPNSettings

RANDOM = "random"
IMAGENET_PIXELS = Pixels("rgb", 1, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


@dataclass(frozen=True)
class Starter:
    """Weights that ship in export/starter/, and the preset that suits them."""

    file: str
    preset: str
    origin: str
    license: str

    @property
    def path(self) -> Path:
        return Path(__file__).parent / "starter" / self.file


@dataclass(frozen=True)
class ModelSpec:
    """A model's network, training recipe and presets.

    `network` names a `Network`, which is built with `arguments`, and `recipe` names a `Recipe`. Both are
    written as module:Class, because importing them imports torch.
    """

    summary: str
    network: str
    recipe: str
    presets: Mapping[str, Settings]
    published_at: str | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)
    pixels: Pixels = field(default_factory=Pixels)
    starter: Starter | None = None
    # The authors' own weights, as hf://OWNER/REPO/FILE.
    download: str | None = None

    @property
    def task(self) -> Task:
        return self.presets["default"].task


_OSNET_WIDTHS = {
    "x1_0": (64, 256, 384, 512),
    "x0_75": (48, 192, 288, 384),
    "x0_5": (32, 128, 192, 256),
    "x0_25": (16, 64, 96, 128),
}
_ALL_MSMT17 = (
    "msmt17_combineall_256x128_amsgrad_ep150_stp60_lr0.0015_b64_fb10_softmax_labelsmooth_flip_jitter"
)
_AIN_MSMT17 = "msmt17_256x128_amsgrad_ep50_lr0.0015_coslr_b64_fb10_softmax_labsmth_flip_jitter"


def _create_osnet_spec(family: str, width: str, training: str | None) -> tuple[str, ModelSpec]:
    name = f"osnet_{width}" if family == "plain" else f"osnet_{family}_{width}"
    title = "OSNet" if family == "plain" else f"OSNet-{family.upper()}"
    return name, ModelSpec(
        summary=f"{title}, width {width[1:].replace('_', '.')}",
        network="edgekit.export.models.osnet:OSNet",
        recipe="edgekit.export.training.osnet:OSNetRecipe",
        arguments={"widths": _OSNET_WIDTHS[width], "family": family},
        presets={"default": ReidSettings()},
        pixels=IMAGENET_PIXELS,
        published_at="https://github.com/KaiyangZhou/deep-person-reid (docs/MODEL_ZOO.md)",
        download=training and f"hf://kaiyangzhou/osnet/{name}_{training}.pth",
    )


_SIAMDW = "https://github.com/researchmm/SiamDW"
_BENCHMARKS = ("otb2013", "otb2015", "vot2015", "vot2016", "vot2017")


def _create_siamfc_spec(backbone: str, design: Mapping[str, Any], *tuned: SiamFCSettings) -> ModelSpec:
    """`tuned` are the authors' settings for each benchmark."""
    presets = {"default": SiamFCSettings(), **dict(zip(_BENCHMARKS, tuned, strict=False))}
    return ModelSpec(
        f"SiamFC+ on {backbone}",
        "edgekit.export.models.siamfc:SiamFC",
        "edgekit.export.training.siamfc:SiamFCRecipe",
        presets,
        _SIAMDW,
        design,
    )


# Scale step, scale rate, scale penalty, window influence, search size.
_RES22 = _create_siamfc_spec(
    "CIResNet-22",
    {},
    SiamFCSettings(1.0482, 0.3629, 0.9997, 0.3896),
    SiamFCSettings(1.1897, 0.2226, 0.9370, 0.2897),
    SiamFCSettings(1.1190, 0.4373, 0.9811, 0.2569),
    SiamFCSettings(1.1535, 0.4596, 0.9259, 0.3309),
    SiamFCSettings(1.1466, 0.2061, 0.9994, 0.3242),
)
# The preset of each model's included weights, whose data and training are described in export/starter/weights.md.
_TUNED = "tuned"
_RESNET50_ORIGIN = "edgekit's own weights, trained on COCO from timm/resnet50.tv_in1k"
_RESNET50_LICENSE = (
    "Apache-2.0; trained on COCO (Flickr's terms), from ImageNet weights (non-commercial research)"
)

MODELS: dict[str, ModelSpec] = {
    "edgetrack": ModelSpec(
        "edgekit's own tracker, and its default",
        "edgekit.export.models.edgetrack:EdgeTrack",
        "edgekit.export.training.edgetrack:EdgeTrackRecipe",
        {"default": EdgeTrackSettings(), _TUNED: EdgeTrackSettings(size_rate=0.45, lost_below=0.45)},
        starter=Starter(
            file="edgetrack.safetensors",
            preset=_TUNED,
            origin="edgekit's own weights, trained mostly on COCO, with features distilled from timm/resnet18.tv_in1k",
            license="Apache-2.0; trained on COCO, DAVIS, Market-1501 and other data, some for non-commercial research",
        ),
    ),
    "siamfc_res22": replace(
        _RES22,
        presets={
            **_RES22.presets,
            _TUNED: SiamFCSettings(
                1.05, 0.35, 0.99, 0.2, scale_search="local", unit_cells=True, lost_below=0.3
            ),
            # For an ImageNet backbone that has had little training for tracking.
            "starter": SiamFCSettings(
                1.0482, 0.5, 0.985, 0.2, scale_search="local", unit_cells=True, lost_below=0.4
            ),
        },
        starter=Starter("siamfc_res22.safetensors", _TUNED, _RESNET50_ORIGIN, _RESNET50_LICENSE),
    ),
    "siamfc_res22w": _create_siamfc_spec("CIResNet-22W", {"widths": (64, 128, 256)}),
    "siamfc_incep22": _create_siamfc_spec(
        "CIResInception-22",
        {"family": "incep"},
        SiamFCSettings(1.1767, 0.2702, 0.9370, 0.2376, 263),
        SiamFCSettings(1.1832, 0.3035, 0.9453, 0.2496, 263),
        SiamFCSettings(1.1755, 0.3407, 0.9807, 0.3254),
        SiamFCSettings(1.1859, 0.5921, 0.9359, 0.2616),
        SiamFCSettings(1.1679, 0.6782, 0.9285, 0.2566),
    ),
    "siamfc_next22": _create_siamfc_spec(
        "CIResNeXt-22",
        {"family": "next", "widths": (128, 128, 256)},
        SiamFCSettings(1.0921, 0.4428, 0.9617, 0.2913, 263),
        SiamFCSettings(1.1390, 0.1775, 0.9593, 0.2094, 263),
        SiamFCSettings(1.1849, 0.3373, 0.9417, 0.2518, 263),
        SiamFCSettings(1.1561, 0.1615, 0.9593, 0.2548, 263),
        SiamFCSettings(1.1531, 0.5706, 0.9489, 0.2581),
    ),
    **{
        f"siamfc_res{layers}": replace(
            _create_siamfc_spec(f"CIResNet-{layers}", {"depths": depths}), published_at=None
        )
        for layers, depths in ((16, (1, 4)), (19, (2, 4)), (43, (14,)))
    },
    "siamrpn_res22": ModelSpec(
        "SiamRPN+ on CIResNet-22",
        "edgekit.export.models.siamrpn:SiamRPN",
        "edgekit.export.training.siamrpn:SiamRPNRecipe",
        {
            # Penalty, size rate, window influence, search sizes.
            "default": SiamRPNSettings(),
            "otb2013": SiamRPNSettings(0.256, 0.439, 0.074),
            "otb2015": SiamRPNSettings(0.841, 0.714, 0.390),
            "vot2015": SiamRPNSettings(0.895, 0.654, 0.370),
            "vot2016": SiamRPNSettings(0.711, 0.701, 0.355),
            "vot2017": SiamRPNSettings(0.038, 0.388, 0.347, 271, 287),
            # For a head from a short training, whose boxes are rough.
            "cautious": SiamRPNSettings(0.5, 0.1, 0.25),
            _TUNED: SiamRPNSettings(0.15, 0.5, 0.3, lost_below=0.25),
        },
        _SIAMDW,
        starter=Starter("siamrpn_res22.safetensors", _TUNED, _RESNET50_ORIGIN, _RESNET50_LICENSE),
    ),
    "memtrack": ModelSpec(
        "MemTrack",
        "edgekit.export.models.memtrack:MemTrack",
        "edgekit.export.training.memtrack:MemTrackRecipe",
        {
            "default": MemTrackSettings(),
            "exact": MemTrackSettings(float_crops=True),
            _TUNED: MemTrackSettings(scale_penalty=0.99, lost_below=0.2),
        },
        "https://github.com/skyoung/MemTrack",
        pixels=Pixels("rgb", 1),
        starter=Starter(
            file="memtrack.safetensors",
            preset=_TUNED,
            origin="edgekit's own weights, trained on COCO",
            license="Apache-2.0; trained on COCO, whose images are under Flickr's terms",
        ),
    ),
    **dict(_create_osnet_spec("plain", width, _ALL_MSMT17) for width in _OSNET_WIDTHS),
    **dict([_create_osnet_spec("ibn", "x1_0", _ALL_MSMT17)]),
    # The narrow AIN models are published with ImageNet weights only, which do not tell people apart.
    **dict(
        _create_osnet_spec("ain", width, _AIN_MSMT17 if width == "x1_0" else None) for width in _OSNET_WIDTHS
    ),
}


def find_model(name: str) -> ModelSpec:
    if name in MODELS:
        return MODELS[name]
    close = difflib.get_close_matches(name, MODELS, 1)
    guess = f"Did you mean {close[0]}? " if close else ""
    raise EdgekitError(f"There is no model named {name!r}.", f"{guess}`edgekit models` lists them all.")
