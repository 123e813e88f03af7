"""The tracker families. Each module holds one family's settings, crop geometry and decoding."""

from typing import Any

from edgekit.arrays import Box
from edgekit.frame import FrameLike
from edgekit.sot.families import edgetrack, imported, memtrack, siamfc, siamrpn
from edgekit.sot.families.target import Family, Target, TrackerSettings

# Keyed by the `kind` in a bundle's settings, which is the tag of the settings class.
FAMILIES: dict[str, Family[Any]] = {
    "edgetrack": Family(edgetrack.EdgeTrackSettings, edgetrack.EdgeTrackTarget),
    "imported": Family(imported.ImportedSettings, imported.ImportedTarget),
    "memtrack": Family(memtrack.MemTrackSettings, memtrack.MemTrackTarget),
    "siamfc": Family(siamfc.SiamFCSettings, siamfc.SiamFCTarget),
    "siamrpn": Family(siamrpn.SiamRPNSettings, siamrpn.SiamRPNTarget),
}


def create_target(settings: TrackerSettings, frame: FrameLike, box: Box) -> Target:
    """Return a target of the family that `settings` belongs to, at `box` in its first `frame`."""
    return FAMILIES[settings.kind].target(settings, frame, box)
