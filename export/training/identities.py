"""Finding images of people in Market-style directories, and splitting off validation identities."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from edgekit.datasets.media import list_subdirectories
from edgekit.errors import EdgekitError
from edgekit.evaluation.market import find_labelled_images, find_market
from edgekit.media.frames import find_images

_TRAINING_DIRECTORIES = ("bounding_box_train", "train")
_DISTRACTOR = 0
_VALIDATION_INTERVAL, _MAX_VALIDATION_IDENTITIES = 5, 60


class PersonImage(NamedTuple):
    path: Path
    camera: int


Person = list[PersonImage]


def find_training_directory(root: Path) -> Path | None:
    """The training split in `root`, or one directory further down."""
    children = list_subdirectories(root) if root.is_dir() else []
    candidates = chain(children, chain.from_iterable(map(list_subdirectories, children)))
    return next(
        (directory for directory in candidates if directory.name.lower() in _TRAINING_DIRECTORIES), None
    )


def find_people(roots: Iterable[Path], training: bool) -> list[Person]:
    """Identities are local to each root. If a root has both splits, `training` selects the one to read."""
    people: dict[tuple[Path, int], Person] = defaultdict(list)
    for root in dict.fromkeys(root.resolve() for root in roots):
        if not root.exists():
            raise EdgekitError(f"{root} does not exist.", "Check the path.")
        directory = find_training_directory(root)
        train_split = [directory] if directory else None
        test_split = find_market(root)
        directories = (train_split or test_split) if training else (test_split or train_split)
        if not (directories or find_images(root)):
            raise EdgekitError(
                f"There are no images of people in {root}.",
                "Name a directory of images such as 0002_c1_anything.jpg, or the one that holds bounding_box_train/.",
            )
        for paths, labels in map(find_labelled_images, directories or [root]):
            for path, identity, camera in zip(paths, labels.identities, labels.cameras, strict=True):
                if identity != _DISTRACTOR:
                    people[root, identity].append(PersonImage(path, camera))
    return list(people.values())


def split_validation(people: list[Person]) -> tuple[list[Person], list[Person]]:
    """Return (training, validation). Validation is every fifth identity with several images, and at least two."""
    repeated = [index for index, person in enumerate(people) if len(person) > 1]
    validation_set = select_evenly(repeated, max(len(repeated) // _VALIDATION_INTERVAL, 2))
    training = [person for index, person in enumerate(people) if index not in validation_set]
    return training, [people[index] for index in validation_set]


def select_evenly(items: list, count: int = _MAX_VALIDATION_IDENTITIES) -> list:
    """Return at most `count` evenly spaced `items`, and never more than the limit on validation identities."""
    count = min(count, _MAX_VALIDATION_IDENTITIES, len(items))
    return [items[index * len(items) // count] for index in range(count)]
