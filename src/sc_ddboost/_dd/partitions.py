"""Partitions of the subtypes. A block is a boolean row over subtypes, and a pattern is a set of blocks."""

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from scipy import sparse
from scipy.cluster import hierarchy


@dataclass(frozen=True)
class Patterns:
    """Distinct partitions, the first of which is the single block."""

    #: Patterns by subtypes: the block of each subtype, numbered by first appearance.
    labels: np.ndarray

    @cached_property
    def _distinct_blocks(self) -> tuple[np.ndarray, sparse.csr_array]:
        pattern, block_label = np.nonzero(np.arange(self.labels.shape[1]) <= self.labels.max(1, keepdims=True))
        blocks, block = find_unique_rows(self.labels[pattern] == block_label[:, None])
        return blocks, sparse.csr_array((np.ones(len(pattern), np.float32), (pattern, block)))

    @property
    def blocks(self) -> np.ndarray:
        """Distinct blocks by subtypes."""
        return self._distinct_blocks[0]

    @property
    def incidence(self) -> sparse.csr_array:
        """Patterns by distinct blocks, so that a product with it sums over each pattern's blocks."""
        return self._distinct_blocks[1]


def find_unique_rows(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted unique rows and the inverse index. Sorting rows as bytes is faster than `axis=0`."""
    keys = np.ascontiguousarray(labels, ">u2").view(f"V{2 * labels.shape[1]}").ravel()
    _, first, index = np.unique(keys, return_index=True, return_inverse=True)
    return labels[first], index


def relabel_blocks(labels: np.ndarray) -> np.ndarray:
    """Label the blocks of each row by first appearance, so that equal partitions are equal rows."""
    first = (labels[:, :, None] == labels[:, None, :]).argmax(2)
    is_first = first == np.arange(labels.shape[1])
    return np.take_along_axis(is_first.cumsum(1) - 1, first, 1)


def collect_unique_patterns(labels: np.ndarray) -> Patterns:
    """Collect these partitions and the single block."""
    return Patterns(find_unique_rows(relabel_blocks(np.vstack([np.zeros(labels.shape[1], int), labels])))[0])


@cache
def enumerate_patterns(n_subtypes: int) -> Patterns:
    """List all Bell(K) partitions."""
    rows = [[0]]
    for _ in range(n_subtypes - 1):
        rows = [[*row, block] for row in rows for block in range(max(row) + 2)]
    return Patterns(np.array(rows))


@dataclass(frozen=True)
class Tree:
    """A binary tree over the subtypes. Nodes 0 to K - 1 are the subtypes, and the last node is the root."""

    children: np.ndarray

    @classmethod
    def from_profiles(cls, profiles: np.ndarray) -> Tree:
        """Build the tree by average linkage of `profiles` (subtypes by genes)."""
        if len(profiles) == 1:
            return cls(np.empty((0, 2), int))
        return cls(hierarchy.linkage(profiles, "average")[:, :2].astype(int))

    @cached_property
    def clades(self) -> np.ndarray:
        """Nodes by subtypes."""
        clades = list(np.eye(len(self.children) + 1, dtype=bool))
        for left, right in self.children:
            clades.append(clades[left] | clades[right])
        return np.array(clades)
