import cv2
import pytest

from edgekit.bundle.store import open_bundle

pytestmark = pytest.mark.slow


def read_tracker_setting(bundle_path, section, key):
    text = open_bundle(bundle_path).read("deepstream_tracker.yml").decode()
    config = cv2.FileStorage(text, cv2.FILE_STORAGE_READ | cv2.FILE_STORAGE_MEMORY)
    node = config.getNode(section).getNode(key)
    assert not node.empty(), f"{section}.{key} is missing"
    return node.real()


def test_re_association_gives_weight_to_the_embeddings(untrained_osnet):
    assert read_tracker_setting(untrained_osnet, "TrajectoryManagement", "enableReAssoc") == 1
    assert (
        read_tracker_setting(untrained_osnet, "TrajectoryManagement", "matchingScoreWeight4ReidSimilarity")
        > 0
    )


def test_tracker_config_overrides_nvdcf_defaults(untrained_osnet):
    assert read_tracker_setting(untrained_osnet, "TargetManagement", "maxTargetsPerStream") == 150
    assert read_tracker_setting(untrained_osnet, "TargetManagement", "minTrackerConfidence") <= 0.4
    assert read_tracker_setting(untrained_osnet, "DataAssociator", "associationMatcherType") == 1
    assert read_tracker_setting(untrained_osnet, "DataAssociator", "matchingScoreWeight4VisualSimilarity") > 0
