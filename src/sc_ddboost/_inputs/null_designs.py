"""Variants of a design in which the tested variable has no effect: permuted labels, and splits of control guides."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import sparse

from .annotations import is_continuous, load_dataframe
from .condition_design import ConditionSpecification
from .design import DesignSpecification
from .formula_design import FormulaSpecification
from .variables import encode_combinations

#: Permutations of samples that are drawn. The half that is least associated with the true labels is used.
N_CANDIDATES = 200


def iterate_permuted_designs(
    specification: ConditionSpecification | FormulaSpecification, rng: np.random.Generator
) -> Iterator[DesignSpecification]:
    """Yield distinct, estimable designs in which a tested variable is permuted within pairs and strata."""
    design = specification.annotated_design.design
    is_used = design.sample >= 0
    variables = specification.variables[is_used]
    donor = design.donor[design.sample[is_used]] if design.replicated else np.arange(len(variables))
    # An interaction is tested by permuting the factor that distinguishes donors, so that the pairs keep their effect.
    key = min(specification.tested_keys, key=lambda name: not _is_constant(variables[name], donor))
    units = encode_combinations([donor, variables[key]])
    first_cells = np.unique(units, return_index=True)[1]
    strata = [
        values.iloc[first_cells]
        for name, values in variables.items()
        if name != key and not is_continuous(values) and _is_constant(values, units)
    ]
    is_paired = np.bincount(donor[first_cells])[donor[first_cells]] > 1
    stratum = encode_combinations([is_paired, *strata])
    blocks = np.where(is_paired, -1 - donor[first_cells].astype(int), stratum)
    labels, obs = variables[key].iloc[first_cells], load_dataframe(specification.adata.obs)
    orders = _select_permutations(labels, blocks, rng) if design.replicated else _draw_permutations(blocks, rng)
    for order in orders:
        column = specification.variables[key].copy()
        column[is_used] = labels.array[order[units]]
        yield from _keep_if_estimable(specification.replace_columns(obs.assign(**{key: column.array})))


def iterate_control_designs(
    specification: ConditionSpecification, guides: pd.Categorical, rng: np.random.Generator
) -> Iterator[DesignSpecification]:
    """Yield designs that compare sets of the reference's `guides` with its other guides.

    A set has as many guides as a typical group, or more if it needs them for as many cells. At least half of the
    guides remain the reference.
    """
    design, key = specification.annotated_design.design, str(specification.condition_key)
    cells = pd.DataFrame({"group": design.cell_group, "guide": guides.codes}).query("group >= 0 and guide >= 0")
    control_sizes = cells.loc[cells["group"] == 0, "guide"].value_counts()
    if len(control_sizes) < 2:
        raise ValueError(
            f"`controls` must name a column with at least 2 guides among the reference's cells; it has "
            f"{len(control_sizes)}."
        )
    guide_counts = cells[cells["group"] > 0].groupby("group")["guide"].nunique()
    group_size = np.median(np.bincount(design.cell_group[design.cell_group > 0])[1:])
    set_size = max(
        round(group_size / control_sizes.median()), round(guide_counts.median()) if len(guide_counts) else 1, 1
    )
    set_size = min(set_size, len(control_sizes) // 2)
    n_sets = len(control_sizes) // 2 // set_size
    names = ["controls", *(f"control set {index + 1}" for index in range(n_sets))]
    obs, splits = load_dataframe(specification.adata.obs), set()
    for _ in range(N_CANDIDATES):
        selected = rng.permutation(control_sizes.index)[: n_sets * set_size]
        if (split := frozenset(map(frozenset, selected.reshape(n_sets, set_size)))) in splits:
            continue
        splits.add(split)
        guide_group = np.append(np.zeros(len(guides.categories), int), -1)
        guide_group[selected] = 1 + np.arange(n_sets).repeat(set_size)
        labels = pd.Categorical.from_codes(np.where(design.cell_group == 0, guide_group[guides.codes], -1), names)
        controls = replace(specification, groups=None, reference=names[0])
        yield from _keep_if_estimable(controls.replace_columns(obs.assign(**{key: labels})))


def _keep_if_estimable(specification: DesignSpecification) -> list[DesignSpecification]:
    with suppress(ValueError):
        specification.annotated_design  # noqa: B018
        return [specification]
    return []


def _is_constant(values: pd.Series, units: np.ndarray) -> bool:
    return bool(values.groupby(units).nunique().max() == 1)


def _draw_permutations(blocks: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield `N_CANDIDATES` random orders that keep each index in its block."""
    ranks = np.argsort(np.argsort(blocks, kind="stable"))
    for _ in range(N_CANDIDATES):
        yield np.lexsort([rng.random(len(blocks)), blocks])[ranks]


def _select_permutations(labels: pd.Series, blocks: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """Return distinct orders that remove the true effect. With few samples, many random ones retain most of it."""
    codes = pd.factorize(labels)[0]
    orders = {}
    for order in _draw_permutations(blocks, rng):
        # Exchanging two labels throughout gives the same test.
        orders[(codes[order] ^ codes[order[0]] if codes.max() == 1 else codes[order]).tobytes()] = order
    associations = np.array([_measure_association(labels, order) for order in orders.values()]).round(9)
    if not (is_new := associations < 1).any():
        return []
    is_selected = associations <= np.median(associations[is_new])
    return [order for order, flag in zip(orders.values(), is_selected, strict=True) if flag]


def _measure_association(labels: pd.Series, order: np.ndarray) -> float:
    """Return the squared correlation, or for a factor the squared Cramér's V, of `labels` with their permutation."""
    if is_continuous(labels):
        return float(np.corrcoef(labels, labels.iloc[order])[0, 1] ** 2)
    codes = pd.factorize(labels)[0]
    table, sizes = sparse.csr_array((np.ones(len(codes)), (codes, codes[order]))), np.bincount(codes)
    return float(((1 / sizes) @ table.power(2) @ (1 / sizes) - 1) / codes.max())
