import pytest

import edgekit


@pytest.fixture
def edgetrack():
    with edgekit.load("edgetrack", "onnxruntime") as loaded:
        yield loaded
