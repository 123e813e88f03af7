"""edgetrack: a small backbone, one scale, a gated memory of templates, and a head that regresses the box."""

from collections.abc import Mapping

import msgspec
import torch
from torch import Tensor, nn

from edgekit.bundle.settings import Pixels
from edgekit.export.family import GraphSpec, Network, NormalisedNetwork
from edgekit.export.models.basic_cir import CHANNELS, STRIDE, BasicCIRNet
from edgekit.export.models.compact import CompactNet
from edgekit.export.models.edgetrack_head import (
    HEADS,
    KEY_WIDTH,
    VIEW_CELLS,
    EdgeTrackHead,
    Maps,
    create_cell_positions,
    pool_view,
)
from edgekit.export.models.edgetrack_memory import VIEW_SIZE, Slots
from edgekit.export.models.edgetrack_verifier import Verifier, load_packaged_verifier
from edgekit.export.models.siamese import compute_update_gate, to_nchw
from edgekit.sot.families.edgetrack import EdgeTrackSettings

# The cells along one side of the maps that the head is trained on.
MAP_SIDE = 15
_INNER_WIDTHS = (32, 32, 128, 128)
_LARGEST_LOG_GROWTH = 1.0


class EdgeTrack(Network):
    """`compact` selects the backbone. Weights without `has_verifier` are exported with a verifier from the package."""

    def __init__(self, deformable: bool = False, compact: bool = True, has_verifier: bool = False) -> None:
        super().__init__()
        self.backbone = CompactNet() if compact else BasicCIRNet(_INNER_WIDTHS)
        self.head = EdgeTrackHead(CHANNELS)
        self.verifier = Verifier() if has_verifier else None
        if deformable:
            self.head.tower.make_deformable()

    @staticmethod
    def infer_arguments(tensors: Mapping[str, Tensor]) -> dict[str, bool]:
        return {
            "deformable": any(".conv_offset." in key for key in tensors),
            "compact": "backbone.stem.weight" not in tensors,
            "has_verifier": "verifier.regions" in tensors,
        }

    @property
    def smallest_search(self) -> int:
        return self.backbone.first_cell + STRIDE * (MAP_SIDE - 1)

    def adapt_settings(self, settings: EdgeTrackSettings) -> EdgeTrackSettings:
        return msgspec.structs.replace(settings, search_size=max(settings.search_size, self.smallest_search))

    def map_side(self, search_size: int) -> int:
        """The cells along one side of the backbone's output."""
        return (search_size - self.backbone.first_cell) // STRIDE + 1

    def wrap_backbone(self, pixels: Pixels) -> nn.Module:
        return self.backbone if pixels == Pixels() else NormalisedNetwork(self.backbone, pixels)

    def create_graphs(self, settings: EdgeTrackSettings, pixels: Pixels, form: str) -> dict[str, GraphSpec]:
        backbone = self.wrap_backbone(pixels)
        verifier = (self.verifier or load_packaged_verifier(self.backbone)) if settings.verifier else None
        side = self.map_side(settings.search_size)
        init = EdgeTrackInitGraph(backbone, self.head, verifier, settings, side)
        step = EdgeTrackStepGraph(backbone, self.head, verifier, settings, side)
        carried = ((), ("memory",), Slots._fields)[min(settings.memory_slots, 2)]
        state = ("learn", "template", *carried) if carried else ("template",)
        identity = ("embedding",) if verifier else ()
        outputs = ("response", "shift", "growth", "score", *identity, *(f"next_{name}" for name in carried))
        tower = self.head.tower
        low_precision = (backbone, self.head.neck, tower, *([verifier.cells] if verifier else []))
        # Sampling positions need more digits than FP16 has.
        keep_fp32 = (tower.blocks[-1],) if self.infer_arguments(self.state_dict())["deformable"] else ()
        return {
            "init": GraphSpec(init, ("exemplar", "shape"), ("template", *identity, *carried), (backbone,)),
            "step": GraphSpec(step, ("search", "shape", *state), outputs, low_precision, keep_fp32),
        }


class FeatureExtractor(nn.Module):
    """`shape` is the target's size in pixels of the crop. Views are [batch, 1, flat]."""

    def __init__(
        self,
        backbone: nn.Module,
        head: EdgeTrackHead,
        verifier: Verifier | None,
        settings: EdgeTrackSettings,
        side: int,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head
        self.verifier = verifier
        self.settings = settings
        self.side = side

    def extract_features(self, crop: Tensor) -> Tensor:
        return self.backbone(to_nchw(crop, self.settings.search_size))

    def pool_flat_view(self, keys: Tensor, centre: Tensor, size: Tensor) -> Tensor:
        return pool_view(keys, centre, size, self.side).reshape(-1, 1, VIEW_SIZE)


class EdgeTrackInitGraph(FeatureExtractor):
    def forward(self, exemplar: Tensor, shape: Tensor) -> tuple[Tensor, ...]:
        features = self.extract_features(exemplar)
        keys, _ = self.head.describe(features, self.side)
        centre = shape * 0
        size = shape / STRIDE
        template = self.pool_flat_view(keys, centre, size)
        outputs = [template]
        if self.verifier:
            outputs.append(self.verifier(features, centre, size, self.side))
        if slots := self.settings.memory_slots:
            filled = Slots.from_view(template, slots)
            outputs += filled if slots > 1 else [filled.memory]
        return tuple(outputs)


class EdgeTrackStepGraph(FeatureExtractor):
    window: Tensor
    cells: Tensor

    def __init__(
        self,
        backbone: nn.Module,
        head: EdgeTrackHead,
        verifier: Verifier | None,
        settings: EdgeTrackSettings,
        side: int,
    ) -> None:
        super().__init__(backbone, head, verifier, settings, side)
        cells = create_cell_positions(self.side)
        self.register_buffer("window", -settings.window_pull * cells.square().sum(1))
        self.register_buffer("cells", cells)

    def forward(self, search: Tensor, shape: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        settings = self.settings
        slots = settings.memory_slots
        # With no memory there is no `learn` input, and the template also serves as the memory.
        learn, template, *carried = state if slots else (shape, *state, *state)
        recalled = Slots(*carried).read_memory() if slots > 1 else carried[0]
        views = torch.cat([template, recalled], 1).reshape(-1, 2, HEADS, VIEW_CELLS, KEY_WIDTH)
        features = self.extract_features(search)
        keys, plain = self.head.describe(features, self.side)
        maps = self.head(keys, plain, views, shape, self.side)

        centre, log_growth, predicted_iou = self.decode_maps(maps)
        growth = log_growth.clamp(-_LARGEST_LOG_GROWTH, _LARGEST_LOG_GROWTH).exp()
        score = predicted_iou.reshape(-1)
        size = shape * growth / STRIDE
        outputs = [maps.logit, centre * STRIDE, growth, score]
        if self.verifier:
            outputs.append(self.verifier(features, centre, size, self.side))
        if not slots:
            return tuple(outputs)

        view = self.pool_flat_view(keys, centre, size)
        trust = (
            predicted_iou
            * compute_update_gate(learn, score, max(settings.learn_above, settings.lost_below))[:, None]
        )
        if slots > 1:
            return *outputs, *Slots(*carried).write_view(view, trust, settings.memory_rate, slots)
        return *outputs, recalled + settings.memory_rate * trust[:, :, None] * (view - recalled)

    def decode_maps(self, maps: Maps) -> list[Tensor]:
        """Return the centre, log growth and predicted IoU, as a weighted mean over the 3x3 cells at the peak."""
        windowed = maps.logit + self.window
        best = self.cells[windowed.argmax(1)]
        distance_past_neighbours = ((self.cells - best[:, None]).abs().amax(2) - 1).relu()
        weights = (windowed - 1e3 * distance_past_neighbours).softmax(1)[:, :, None]
        predictions = torch.cat([maps.centre, maps.log_growth, maps.quality.sigmoid()[:, :, None]], 2)
        return (weights * predictions).sum(1).split([2, 2, 1], 1)
