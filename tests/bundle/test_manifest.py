import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgekit.bundle import manifest
from edgekit.bundle.manifest import Graph, Manifest, Variant, Weights
from edgekit.bundle.settings import ReidSettings

NUMBERS = st.floats(0, 1e6)
FILES = st.from_regex(r"[a-z][a-z0-9.]{0,8}", fullmatch=True)
VARIANTS = st.builds(
    Variant,
    FILES,
    st.sampled_from(["fp32", "fp16", "int8"]),
    st.text(),
    tolerances=st.dictionaries(st.text(), NUMBERS, max_size=2),
    margins=st.tuples(NUMBERS),
)
GRAPHS = st.builds(Graph, st.tuples(VARIANTS), FILES, st.just({"batch": (1, 1, 8)}), st.integers(1, 8))
MANIFESTS = st.builds(
    Manifest,
    model=st.text(),
    precision=st.just("fp32"),
    settings=st.just(ReidSettings()),
    weights=st.builds(Weights, st.text(), st.text()),
    graphs=st.dictionaries(st.text(), GRAPHS, max_size=2),
)


@given(MANIFESTS)
def test_manifest_round_trips_with_any_key_order_and_line_endings(original):
    text = manifest.encode_manifest(original).replace(b"\n", b"\r\n")
    fields = dict(reversed(json.loads(text).items()))
    assert manifest.decode_manifest(fields) == original


@given(MANIFESTS, st.sampled_from([field.encode_name for field in msgspec.structs.fields(Manifest)][1:]))
def test_edit_to_any_field_is_rejected(original, name):
    fields = json.loads(manifest.encode_manifest(original))
    fields[name] = [fields[name]]
    with pytest.raises(ValueError, match="changed after it was written"):
        manifest.decode_manifest(fields)
