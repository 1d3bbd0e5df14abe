"""The moments of each contrast: all cells together, then each condition with the reference."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from operator import add

import numpy as np

from .._core.executor import Executor
from .moments import PassSums, ResidualMoments
from .replicates import BlockSums, estimate_design_effect

#: The prior of the variance between samples is fitted to strata of targets with about this many pairs.
STRATUM_PAIRS = 100_000


def group_by_contrast(conditions: Sequence[ResidualMoments]) -> list[list[ResidualMoments]]:
    """Return ``[[pooled], [reference, first], [reference, second], ...]``."""
    return [[reduce(add, conditions)], *([conditions[0], other] for other in conditions[1:])]


def build_contrasts(
    sources: Sequence[Sequence[ResidualMoments]], sums: PassSums, executor: Executor
) -> list[list[ResidualMoments]]:
    """Group the targets' moments by contrast, like `sources`. With samples, apply each contrast's design effect."""
    targets, blocks = group_by_contrast(sums.conditions), sums.blocks
    if not blocks:
        return targets
    pooled_blocks = {
        block: reduce(add, (each[block] for each in blocks if block in each)) for block in set().union(*blocks)
    }
    contrast_blocks = [[pooled_blocks], *([blocks[0], other] for other in blocks[1:])]
    pooled = targets[0][0]
    strata = np.array_split(np.argsort(pooled.reliability, kind="stable"), -(-pooled.cross.size // STRATUM_PAIRS))
    inflated = []
    for contrast in zip(sources, targets, contrast_blocks, strict=True):
        design_effect = np.empty(pooled.cross.shape, np.float32)
        effects = executor.local.map(partial(_estimate_stratum, *contrast), strata, "samples")
        for rows, effect in zip(strata, effects, strict=True):
            design_effect[rows] = effect
        inflated.append([_inflate(*pair, design_effect) for pair in zip(*contrast[:2], strict=True)])
    return inflated


def _estimate_stratum(
    sources: Sequence[ResidualMoments],
    targets: Sequence[ResidualMoments],
    blocks: Sequence[BlockSums],
    rows: np.ndarray,
) -> np.ndarray:
    selected = [{block: sums[:, rows] for block, sums in each.items()} for each in blocks]
    return estimate_design_effect(sources, [each[rows] for each in targets], selected)


def _inflate(sources: ResidualMoments, targets: ResidualMoments, design_effect: np.ndarray) -> ResidualMoments:
    """Return `targets` such that `compute_inflation` is multiplied by `design_effect`."""
    independent_squares = np.outer(targets.squares / targets.degrees_of_freedom, sources.squares)
    cross_squares = design_effect * targets.compute_inflation(sources) * independent_squares
    return replace(targets, cross_squares=cross_squares.astype(np.float32))
