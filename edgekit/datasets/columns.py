"""The column names that edgekit recognises in any table, and the mapping of a header to column indices."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from edgekit.arrays import Array
from edgekit.errors import EdgekitError

# Each role's names, in lower case, without punctuation, units, or a prefix such as bb_ or bbox.
_NAMES = {
    "frame": "frame frameid framenumber framenum frameno fn frame0 frame0based frame1 frame1based frameidx frameindex",
    "track_id": "trackid track trackerid objectid targetid identity",
    "id": "id",
    "left": "left x1 xmin minx xtl tlx xleft topleftx",
    "top": "top y1 ymin miny ytl tly ytop toplefty",
    "right": "right x2 xmax maxx xbr brx xright",
    "bottom": "bottom y2 ymax maxy ybr bry ybottom",
    "cx": "cx xc xcenter xcentre centerx centrex",
    "cy": "cy yc ycenter ycentre centery centrey",
    "x0": "x0",
    "y0": "y0",
    "x": "x",
    "y": "y",
    "w": "w width",
    "h": "h height",
    "rotation": "x3 angle rotation",
    "score": "conf confidence score prob probability detscore detconf detectionscore confidencescore flag "
    "confpercent confidencepercent scorepercent",
    "class": "classname clsname categoryname labelname classlabel objectclass class classid classidx classindex "
    "cls clsid category categoryid objectcategory label labelid name type",
    "unused": "z visibility vis truncation occlusion time timestamp seconds image file filename index unnamed0",
}
_ROLES = {name: role for role, names in _NAMES.items() for name in names.split()}
# Any other text in brackets may change a column's meaning, as in "x (centre)" or "x (%)".
_UNIT = re.compile(r"[ _(\[](px|pix|pixels?|norm|normali[sz]ed|0-1|m?s|sec)[)\]]?$")
_BOX_PREFIX = re.compile(r"^(bbox|box|bb)")
# In order of precedence: a width beside corners is the image's, and x and y beside left and top are world coordinates.
_BOX_ROLES = (
    ("x0", "y0", "left", "top"),
    ("x0", "y0", "w", "h"),
    ("left", "top", "right", "bottom"),
    ("left", "top", "w", "h"),
    ("cx", "cy", "w", "h"),
    ("x", "y", "right", "bottom"),
    ("x", "y", "w", "h"),
)
_REMEDY = (
    "Name the columns frame; left, top, w, h or x1, y1, x2, y2 or cx, cy, w, h; and optionally id, score and class. "
    "If that line is a title, start it with '# '."
)


@dataclass(frozen=True)
class Header:
    """The column `names` of the table at `path`."""

    path: Path
    names: tuple[str, ...]

    def find_indices(self, role: str) -> list[int]:
        """Return the indices of the columns that have `role`. Names such as bbox_width take precedence over width."""
        names = _NAMES[role].split()
        indices = [index for index, name in enumerate(self.names) if normalise_column_name(name) in names]
        indices.sort(key=lambda index: names.index(normalise_column_name(self.names[index])))
        return [index for index in indices if _BOX_PREFIX.match(self.names[index].lower())] or indices

    def find_index(self, role: str) -> int | None:
        """Return the index of the column that has `role`, or None. Two such columns are an error."""
        indices = self.find_indices(role)
        if len(indices) > 1:
            raise self.create_error(f"has both {self.names[indices[0]]!r} and {self.names[indices[1]]!r}")
        return indices[0] if indices else None

    def find_track_id_index(self) -> int | None:
        """Return the index of the track id column, or None. Beside a track_id, an id numbers the rows."""
        return self.find_index("track_id" if self.find_indices("track_id") else "id")

    def find_box(self) -> tuple[tuple[str, ...], list[int]]:
        """Return the roles of the box's four columns, and their indices."""
        if self.find_indices("rotation"):
            raise self.create_error("describes rotated boxes", "Give their upright enclosing boxes instead.")
        for roles in _BOX_ROLES:
            if all(map(self.find_indices, roles)):
                return roles, [index for index in map(self.find_index, roles) if index is not None]
        raise self.create_error("does not name a whole box")

    def require_no_unknown_alias(self, role: str, pattern: str) -> None:
        """Raise if no column has `role`, and an unknown name matches `pattern`. An unnamed first column is an index."""
        if self.find_indices(role):
            return
        for name in self.names if self.names[0] else self.names[1:]:
            if normalise_column_name(name) not in _ROLES and re.search(pattern, name.lower()):
                raise self.create_error(f"names no {role}, and {name[:40]!r} may be one")

    def create_error(self, problem: str, remedy: str = _REMEDY) -> EdgekitError:
        """Return an error that states `problem` and lists the columns."""
        columns = ", ".join(self.names)[:200]
        return EdgekitError(f"The header of {self.path} {problem}: its columns are {columns}.", remedy)


def count_known_names(names: Sequence[str]) -> int:
    """Return how many of `names` have a role."""
    return sum(normalise_column_name(name) in _ROLES for name in names)


def normalise_column_name(name: str) -> str:
    """Return `name` in lower case, without a unit, punctuation or a box prefix."""
    without_unit = _UNIT.sub("", name.lower()).replace("%", "percent")
    return _BOX_PREFIX.sub("", re.sub(r"[\W_]", "", without_unit))


def convert_to_xywh(boxes: Array, roles: Sequence[str]) -> None:
    """Convert `boxes`, [N, 4] with the column `roles`, to left, top, width, height, in place."""
    if "cx" in roles:
        boxes[:, :2] -= boxes[:, 2:] / 2
    elif "w" not in roles:
        boxes[:, 2:] -= boxes[:, :2]
