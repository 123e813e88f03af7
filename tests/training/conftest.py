import cv2
import numpy as np
import pytest

from edgekit.media.generated import generate_clip
from tests.support import write_sequence

pytest.importorskip("torch")


@pytest.fixture(scope="session")
def clips(work_directory):
    """Three short clips, of which training keeps one out."""
    for seed in range(3):
        frames, boxes = generate_clip(16, seed)
        small = [cv2.resize(frame, (320, 240), interpolation=cv2.INTER_AREA) for frame in frames]
        write_sequence(work_directory / "clips" / f"disc{seed}", small[::2], boxes[::2] / 2)
    return work_directory / "clips"


@pytest.fixture(scope="session")
def people(work_directory):
    """Fifteen people in clothes of three colours, before changing backgrounds, as two cameras see them."""
    random = np.random.default_rng(0)
    directory = work_directory / "people" / "bounding_box_train"
    directory.mkdir(parents=True)
    for person in range(1, 16):
        clothes = random.integers(0, 256, (3, 1, 3)).repeat(16, 0)
        for shot in range(6):
            image = cv2.resize(random.integers(0, 256, (3, 2, 3), np.uint8), (32, 64))
            image[8:56, 10:22] = clothes
            cv2.imwrite(str(directory / f"{person:04d}_c{shot % 2 + 1}_{shot}.png"), image)
    return directory.parent


@pytest.fixture(scope="session")
def small_crops(work_directory):
    (work_directory / "small.toml").write_text("[crops]\nheight = 64\nwidth = 32")
    return work_directory / "small.toml"


@pytest.fixture(scope="session")
def train():
    from edgekit.export.training.pipeline import train_model

    return train_model
