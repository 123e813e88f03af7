"""The mark on nodes that may run in FP16 or INT8. Correlation would overflow there, and decisions would flip."""

import onnx_ir as ir

# It is kept in the doc string, since ONNX's version converter drops a node's metadata.
_MARK = "edgekit:low-precision"
# trtexec and profilers show only node names, so marked nodes also get this prefix. Format 1 has only the prefix.
_NAME_PREFIX = "/backbone"


def is_marked(node: ir.Node) -> bool:
    return node.doc_string == _MARK


def mark_node(node: ir.Node, low_precision: bool = True) -> None:
    """Set the mark and name prefix of `node` if `low_precision`, and otherwise clear them."""
    name = node.name or str(node.outputs[0].name)
    has_prefix = name.startswith(_NAME_PREFIX)
    if low_precision:
        node.doc_string = _MARK
        node.name = name if has_prefix else f"{_NAME_PREFIX}:{name}"
    else:
        node.doc_string = None if is_marked(node) else node.doc_string
        node.name = f"/fp32:{name}" if has_prefix else name


def migrate_marks(graph: ir.Graph) -> ir.Graph:
    """If `graph` has no marks, as in format 1, derive them from its node names. Return `graph`."""
    if not any(map(is_marked, graph)):
        for node in graph:
            if (node.name or "").startswith(_NAME_PREFIX):
                mark_node(node)
    return graph
