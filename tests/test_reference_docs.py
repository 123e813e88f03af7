"""The reference pages agree with the code.

In docs/api.md and docs/pipeline.md, a table whose first header cell is a class name lists that class's members
in its first column. Elsewhere, a member is written as `Class.member`.
"""

import ast
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import edgekit

pytestmark = pytest.mark.checkout

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
API_PAGES = [DOCS_DIRECTORY / "api.md", DOCS_DIRECTORY / "pipeline.md"]
# The documented classes that calls return, and that `edgekit` does not export.
RETURNED_CLASS_MODULES = {
    "Box": "arrays",
    "BuildReport": "validation.building",
    "Captured": "media.streams",
    "Classes": "datasets.classes",
    "Detector": "detection.detector",
    "Embedder": "reid.embedder",
    "GraphModel": "backends.graph_model",
    "Model": "backends.model",
    "Result": "sot.tracker",
    "SourceInfo": "pipeline.results",
    "SourceSummary": "pipeline.results",
    "Stream": "media.streams",
    "Track": "mot.track",
    "Tracker": "sot.tracker",
    "VariantReport": "validation.building",
}
CODE_SPAN = re.compile(r"`([^`]+)`")
CALL = re.compile(r"([\w.]+)\((.*)\)")
QUALIFIED_NAME = re.compile(r"(edgekit|[A-Z][a-z]\w+)(\.\w+)+")


def find_references(text):
    """Yield each call and each member that the Markdown `text` documents, with its qualified name."""
    for block in re.sub(r"```.*?```", "", text, flags=re.DOTALL).split("\n\n"):
        if owner := re.match(r"\| `(\w+)` \|", block):
            _, _, *rows = block.splitlines()
            cells = [row.split("|", 2) for row in rows]
            yield from (f"{owner[1]}.{span}" for row in cells for span in CODE_SPAN.findall(row[1]))
            block = "\n".join(row[2] for row in cells)
        spans = CODE_SPAN.findall(block)
        yield from (span for span in spans if CALL.fullmatch(span) or QUALIFIED_NAME.fullmatch(span))


def resolve_name(name):
    """Return the object that the dotted `name` refers to."""
    name = name.removeprefix("edgekit.")
    module = RETURNED_CLASS_MODULES.get(name.partition(".")[0])
    return pkgutil.resolve_name(f"edgekit.{module}:{name}" if module else f"edgekit.{name}")


def is_instance_attribute(owner, name):
    """Return whether the class `owner` or one of its bases annotates `name`, or assigns `self.name`."""
    bases = [base for base in owner.__mro__ if base.__module__.startswith("edgekit")]
    assignment = re.compile(rf"\bself\.{name}\b[^\n(]* = ")
    return any(
        name in inspect.get_annotations(base) or assignment.search(inspect.getsource(base)) for base in bases
    )


def parse_parameters(text, namespace):
    """Return the parameters of the documented list `text`. A final `...` stands for further optional ones."""
    (function,) = ast.parse(f"def documented({text.removesuffix(', ...')}): pass").body
    scope = dict(namespace)
    exec(compile(ast.Module([function], []), "<docs>", "exec"), scope)
    return inspect.signature(scope["documented"]).parameters


def assert_signature_matches(function, parameter_text):
    actual = dict(inspect.signature(function).parameters)
    actual.pop("self", None)
    documented = parse_parameters(parameter_text, vars(inspect.getmodule(function)))
    for index, (name, parameter) in enumerate(documented.items()):
        assert name in actual, f"{name} is not one of the parameters {list(actual)}"
        assert parameter.default == actual[name].default, f"the default of {name} differs"
        if parameter.kind != parameter.KEYWORD_ONLY:
            assert actual[name].kind == parameter.kind, f"{name} cannot be passed both ways"
            assert list(actual).index(name) == index, f"{name} is not at index {index}"
    required = {name for name, parameter in actual.items() if parameter.default is parameter.empty}
    assert required <= documented.keys(), "a required parameter is not documented"


def assert_reference_matches(reference):
    if call := CALL.fullmatch(reference):
        assert_signature_matches(resolve_name(call[1]), call[2])
        return
    owner_name, _, member = reference.rpartition(".")
    if owner_name != "edgekit" and inspect.isclass(owner := resolve_name(owner_name)):
        assert hasattr(owner, member) or is_instance_attribute(owner, member), f"{member} does not exist"
    else:
        resolve_name(reference)


REFERENCES = sorted({reference for page in API_PAGES for reference in find_references(page.read_text())})


@pytest.mark.parametrize("reference", REFERENCES, ids=lambda reference: reference.partition("(")[0])
def test_documented_reference_matches_the_code(reference):
    assert_reference_matches(reference)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("`remove(target_id)`", "target_id is not one of the parameters"),
        ("`update(frame, timestamp=0)`", "the default of timestamp differs"),
        ("`update(frame, timestamp)`", "the default of timestamp differs"),
        ("`add(box, frame)`", "box is not at index 0"),
        ("`add(frame)`", "a required parameter is not documented"),
        ("`results`, `lost_above`", "lost_above does not exist"),
        ("`delete(id)`", "has no attribute 'delete'"),
    ],
)
def test_incorrect_member_is_detected(row, message):
    *_, reference = find_references(f"| `Tracker` | Meaning |\n|---|---|\n| {row} | Text |")
    with pytest.raises((AssertionError, AttributeError), match=message):
        assert_reference_matches(reference)


def test_every_exported_name_is_documented():
    documented = {re.match(r"(?:edgekit\.)?(\w+)", reference)[1] for reference in REFERENCES}
    assert set(edgekit.__all__) - documented == set()


def test_cli_reference_is_up_to_date():
    from docs.generate_cli_reference import REFERENCE_PATH, render_reference

    assert REFERENCE_PATH.read_text() == render_reference(), "Run: python -m docs.generate_cli_reference"
