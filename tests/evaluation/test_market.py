import numpy as np
import pytest

from edgekit.evaluation.market import ReidLabels, rank_queries


def test_cmc_and_map_match_the_reference_implementation(golden):
    expected = np.load(golden / "reid_eval.npz")
    query, gallery = (expected[split] for split in ("query", "gallery"))
    labels = [
        ReidLabels(expected[f"{split}_ids"], expected[f"{split}_cams"]) for split in ("query", "gallery")
    ]
    ranks, precisions = rank_queries(
        query, labels[0], gallery / np.linalg.norm(gallery, axis=1, keepdims=True), labels[1]
    )
    np.testing.assert_allclose([(ranks <= k).mean() for k in range(50)], expected["cosine_cmc"], atol=1e-6)
    assert precisions.mean() == pytest.approx(float(expected["cosine_map"]))
