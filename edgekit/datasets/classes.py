"""Object classes by name and by id."""

import difflib
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgekit.arrays import Array
from edgekit.errors import EdgekitError
from edgekit.files import read_text

# The 80 classes of COCO's detection task, in the order of detectors' class ids.
_COCO = """
person bicycle car motorcycle airplane bus train truck boat traffic_light fire_hydrant stop_sign
parking_meter bench bird cat dog horse sheep cow elephant bear zebra giraffe backpack umbrella handbag tie
suitcase frisbee skis snowboard sports_ball kite baseball_bat baseball_glove skateboard surfboard
tennis_racket bottle wine_glass cup fork knife spoon bowl banana apple sandwich orange broccoli carrot
hot_dog pizza donut cake chair couch potted_plant bed dining_table toilet tv laptop mouse remote keyboard
cell_phone microwave oven toaster sink refrigerator book clock vase scissors teddy_bear hair_drier
toothbrush
"""
COCO_CLASS_NAMES = tuple(name.replace("_", " ") for name in _COCO.split())
_ALL_CLASSES = "all"
_PERSON_NAMES = ("person", "pedestrian", "people", "human")
_MAX_LISTED_NAMES = 12


@dataclass(frozen=True)
class Classes:
    """The classes of a detector or a detection file: `names` by class id, and their `count`. Either may be unknown."""

    names: tuple[str, ...] = ()
    count: int | None = None

    @property
    def person_id(self) -> int | None:
        """The id of the person class: 0 if the classes have no names, and None if no name means person."""
        if not self.names:
            return 0
        names = [normalise_class_name(name) for name in self.names]
        return next((names.index(name) for name in _PERSON_NAMES if name in names), None)

    def name(self, number: int) -> str:
        """Return the name of the class whose id is `number`, or that id as text if it has no name."""
        return self.names[number] if number < len(self.names) else str(number)

    def resolve_ids(self, selection: Iterable[str | int]) -> tuple[int, ...] | None:
        """Return the sorted ids of the names or ids in `selection`, or None if it includes "all"."""
        texts = [str(item).strip() for item in selection]
        if _ALL_CLASSES in map(normalise_class_name, texts):
            return None
        return tuple(sorted({self._resolve_id(text) for text in texts}))

    def find_id(self, name: str) -> int | None:
        """Return the id of the class called `name`, or None. Synonyms such as pedestrian match the person class."""
        name = normalise_class_name(name)
        names = [normalise_class_name(own_name) for own_name in self.names]
        if name in names:
            return names.index(name)
        return self.person_id if name in _PERSON_NAMES else None

    def match_labels(self, class_ids: Array, class_names: Sequence[str]) -> Array:
        """Convert labels' `class_ids`, [N], to ids of these classes, with -1 where there is no such class.

        The ids index `class_names`, and are matched by name. If `class_names` is empty they are returned as they are.
        """
        class_ids = class_ids.astype(int)
        if not class_names:
            return class_ids
        matches = {index: self.find_id(class_names[index]) for index in set(class_ids.tolist()) - {-1}}
        return np.array([-1 if matches.get(index) is None else matches[index] for index in class_ids], int)

    def _resolve_id(self, text: str) -> int:
        if text.isdecimal() and (self.count is None or int(text) < self.count):
            return int(text)
        if (class_id := self.find_id(text)) is not None:
            return class_id
        names = [normalise_class_name(name) for name in self.names]
        if not names:
            id_range = "" if self.count is None else f", from 0 to {self.count - 1}"
            remedy = f"These classes have no names, so give a number{id_range}."
        elif similar_names := difflib.get_close_matches(normalise_class_name(text), names):
            remedy = f"Did you mean {' or '.join(similar_names)}?"
        else:
            remedy = (
                f"Give a number from 0 to {len(names) - 1}, or a name: {', '.join(names[:_MAX_LISTED_NAMES])}"
            )
            remedy += "..." if len(names) > _MAX_LISTED_NAMES else "."
        raise EdgekitError(f"There is no class {text}.", remedy)


def normalise_class_name(name: str) -> str:
    """Return `name` in lower case, with single spaces in place of underscores and whitespace."""
    return " ".join(unicodedata.normalize("NFKC", name).lower().replace("_", " ").split())


def read_class_names(path: Path) -> tuple[str, ...]:
    """Read one class name from each non-blank line of `path`."""
    return tuple(line.strip() for line in read_text(path).splitlines() if line.strip())
