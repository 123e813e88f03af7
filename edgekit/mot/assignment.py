"""Minimum-cost assignment on a sparse matrix, in bounded memory."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.sparse import csr_matrix
from scipy.sparse.csgraph import min_weight_full_bipartite_matching

from edgekit.arrays import Array

# The limit on the entries of one cost matrix. A matrix of up to 1,000 x 1,000 is never pruned.
MAX_PAIRS = 1_000_000
# Up to this many pairs, the solver is faster than first extracting the dominant pairs.
_DIRECT_SOLVE_PAIRS = 100
# The sparse solver's costs are multiples of this.
_COST_RESOLUTION = 1e-3


@dataclass(frozen=True)
class SparseCosts:
    """The entries of a cost matrix, as three [N] arrays. A pair with no entry cannot be matched."""

    rows: Array
    columns: Array
    costs: Array

    def __getitem__(self, index: Array) -> "SparseCosts":
        return SparseCosts(self.rows[index], self.columns[index], self.costs[index])


def collect_costs(chunks: Iterable[SparseCosts], row_count: int) -> SparseCosts:
    """Concatenate `chunks`, keeping the `MAX_PAIRS // row_count` lowest costs of each row.

    There is at least one chunk. Each holds whole rows, in ascending order.
    """
    max_per_row = max(MAX_PAIRS // max(row_count, 1), 1)
    pruned = [_prune_rows(chunk, max_per_row) for chunk in chunks]
    if len(pruned) == 1:
        return pruned[0]
    return SparseCosts(
        np.concatenate([chunk.rows for chunk in pruned]),
        np.concatenate([chunk.columns for chunk in pruned]),
        np.concatenate([chunk.costs for chunk in pruned]),
    )


def iterate_similarities(row_embeddings: Array, column_embeddings: Array) -> Iterator[tuple[int, Array]]:
    """Yield the matrix of dot products in blocks of at most `MAX_PAIRS`, each with the index of its first row."""
    block_rows = max(MAX_PAIRS // len(column_embeddings), 1)
    for start in range(0, len(row_embeddings), block_rows):
        yield start, row_embeddings[start : start + block_rows] @ column_embeddings.T


def solve_assignment(pairs: SparseCosts) -> dict[int, int]:
    """Return the row of each matched column, in the matching of lowest total cost.

    All costs are negative, and leaving a row or column unmatched costs 0.
    """
    if len(pairs.costs) <= _DIRECT_SOLVE_PAIRS:
        return _solve_matrix(pairs)
    # A pair that costs less than the best alternatives of its row and its column together is in the optimum.
    row_alternatives = np.minimum(compute_alternative_costs(pairs.rows, pairs.costs), 0)
    column_alternatives = np.minimum(compute_alternative_costs(pairs.columns, pairs.costs), 0)
    dominant = pairs[pairs.costs < row_alternatives + column_alternatives]
    matches = dict(zip(dominant.columns.tolist(), dominant.rows.tolist(), strict=True))
    remaining = pairs[~(np.isin(pairs.rows, dominant.rows) | np.isin(pairs.columns, dominant.columns))]
    original_rows, rows = np.unique(remaining.rows, return_inverse=True)
    original_columns, columns = np.unique(remaining.columns, return_inverse=True)
    for column, row in _solve_matrix(SparseCosts(rows, columns, remaining.costs)).items():
        matches[int(original_columns[column])] = int(original_rows[row])
    return matches


def compute_alternative_costs(groups: Array, costs: Array) -> Array:
    """Return for each entry the lowest cost of the other entries in its group, or infinity if there are none."""
    lowest, second_lowest = np.full((2, groups.max(initial=0) + 1), np.inf)
    np.minimum.at(lowest, groups, costs)
    is_lowest = costs == lowest[groups]
    np.minimum.at(second_lowest, groups[~is_lowest], costs[~is_lowest])
    is_tied = np.bincount(groups[is_lowest], minlength=len(lowest)) > 1
    return np.where(is_lowest & ~is_tied[groups], second_lowest[groups], lowest[groups])


def _prune_rows(chunk: SparseCosts, max_per_row: int) -> SparseCosts:
    if len(chunk.costs) <= max_per_row:
        return chunk
    counts = np.bincount(chunk.rows)
    ends = np.cumsum(counts)
    keep_mask = np.ones(len(chunk.costs), bool)
    for row in np.flatnonzero(counts > max_per_row).tolist():
        start = ends[row] - counts[row]
        # Each row breaks ties from another offset. Otherwise identical rows would all keep the same few columns.
        indices = np.roll(np.arange(start, ends[row]), -row)
        keep_mask[indices[np.argsort(chunk.costs[indices], kind="stable")[max_per_row:]]] = False
    return chunk[keep_mask]


def _solve_matrix(pairs: SparseCosts) -> dict[int, int]:
    row_count = int(pairs.rows.max(initial=0)) + 1
    column_count = int(pairs.columns.max(initial=0)) + 1
    if row_count * column_count > MAX_PAIRS:
        return _solve_sparse_matrix(pairs, row_count, column_count)
    matrix = np.zeros((row_count, column_count))
    matrix[pairs.rows, pairs.columns] = pairs.costs
    rows, columns = linear_sum_assignment(matrix)
    is_matched = matrix[rows, columns] < 0
    return dict(zip(columns[is_matched].tolist(), rows[is_matched].tolist(), strict=True))


def _solve_sparse_matrix(pairs: SparseCosts, row_count: int, column_count: int) -> dict[int, int]:
    """The solver matches every row, so each row gets an extra column that stands for no match."""
    every_row = np.arange(row_count)
    rows = np.concatenate([pairs.rows, every_row])
    columns = np.concatenate([pairs.columns, column_count + every_row])
    # Integer weights make the solver terminate on near ties. They are offset, since it reads 0 as no entry.
    weights = np.concatenate([np.floor(pairs.costs / _COST_RESOLUTION), np.zeros(row_count)])
    weights += 1 - weights.min()
    rows, columns = min_weight_full_bipartite_matching(csr_matrix((weights, (rows, columns))))
    is_matched = columns < column_count
    return dict(zip(columns[is_matched].tolist(), rows[is_matched].tolist(), strict=True))
