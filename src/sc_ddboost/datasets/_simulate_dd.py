"""Simulated counts with known differential distribution, and the cause for each gene."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from numba import njit
from numpy.typing import ArrayLike
from scipy import sparse

CAUSES = ("none", "composition", "expression", "shape")
#: The sd of log gene means and of log size factors, as is usual for droplets.
LOG_MEAN_SD, LOG_SIZE_SD = 1.5, 0.35
#: The median dispersion (1 / size) of a gene within a subtype, and the sd of its log.
DISPERSION, LOG_DISPERSION_SD = 0.25, 0.5
#: A change of shape multiplies the dispersion by this, at the same mean.
SHAPE_FOLD = 6.0
#: The largest subtype has this many times the cells of the smallest.
SUBTYPE_SIZE_RATIO = 2.0
#: Of the markers, the fraction that two sibling subtypes have in common, and the fraction that is upregulated.
SHARED_MARKER_FRACTION, UPREGULATED_MARKER_FRACTION = 0.3, 0.75
#: Of the variance between samples, the fraction that a donor contributes to all conditions.
DONOR_VARIANCE_FRACTION = 0.7
#: Entries, zeros included, that are drawn at once.
BLOCK_ENTRIES = 2**22
#: Below this mean a count is drawn by inverting its distribution function, which costs almost nothing for a zero.
MAX_INVERSION_MEAN = 10.0


class _Condition(NamedTuple):
    means: np.ndarray  # subtypes x genes
    dispersion: np.ndarray
    cause: np.ndarray
    changed_in: np.ndarray  # 0 for nowhere, 1 for all subtypes, else 2 + the subtype


def simulate_dd(
    n_cells: int = 2000,
    n_genes: int = 2000,
    *,
    n_subtypes: int = 5,
    depth: float | None = None,
    depth_ratio: float = 1.0,
    markers: float = 0.2,
    marker_log2fc: float = 2.0,
    composition: float = 0.5,
    proportions: ArrayLike | None = None,
    expression: float = 0.05,
    expression_log2fc: float = 1.0,
    shape: float = 0.0,
    n_donors: int | None = None,
    paired: bool = False,
    donor_sd: float = 0.2,
    n_groups: int = 1,
    rng: int | np.random.Generator | None = 0,
) -> AnnData:
    """Simulate negative binomial counts of a mixture of subtypes, in a control and in treated groups.

    Subtypes come in pairs of siblings that share some markers. ``composition=0, expression=0`` gives a null.

    Parameters
    ----------
    n_cells
        The number of cells in all, split evenly over conditions and donors.
    n_genes, n_subtypes
        The numbers of genes and of subtypes.
    depth
        The mean total count of a control cell. By default one count for each gene, and at most 3,000.
    depth_ratio
        How many times deeper the treated cells are sequenced. This makes no gene DD.
    markers, marker_log2fc
        The fraction of genes that differ between subtypes, and by about how much.
    composition
        The fraction of one subtype's cells that the treatment moves to its sibling. Their shared markers are not DD.
    proportions
        The subtypes' proportions in each condition, the control first, in place of `n_subtypes`, `composition` and
        `n_groups`.
    expression, expression_log2fc
        The fraction of genes whose mean changes within subtypes, and by about how much. Half of them change in all
        subtypes, and half in one.
    shape
        The fraction of genes whose dispersion grows at the same mean. They are in the upper half by expression.
    n_donors
        Donors in each condition. By default the cells are independent.
    paired
        Whether the same donors are in every condition.
    donor_sd
        The sd between samples of each gene's log mean, and of each subtype's log proportion.
    n_groups
        Treated groups. Each has changes of its own.
    rng
        Seed or generator.

    Returns
    -------
    Sparse counts, sorted by condition and donor, with:

    `.obs["condition"]`
        ``control``, and ``treated`` or ``treated1``, ``treated2``, ...
    `.obs["subtype"]`, `.obs["size_factor"]`
        The true values.
    `.obs["donor"]`
        With `n_donors`.
    `.var["dd"]`, `.var["cause"]`
        Whether the gene is DD, and why: ``none``, ``composition``, ``expression`` or ``shape``.
    `.var["changed_in"]`, `.var["log2fc"]`
        Where its expression or shape changes (``none``, ``all`` or a subtype), and the fold change of its mean.
    `.var["is_marker"]`
        Whether it differs between subtypes.
    `.varm["dd"]`, `.varm["cause"]`, `.varm["changed_in"]`, `.varm["log2fc"]`
        With several groups, these hold a column for each. `.var["dd"]` then says whether the gene is DD in any.
    `.uns["truth"]`
        `proportions`, by condition and subtype, and the control's `means`, by subtype and gene.
    """
    if min(n_cells, n_genes, n_subtypes, n_groups, 1 if n_donors is None else n_donors) < 1:
        raise ValueError("The numbers of cells, genes, subtypes, groups and donors must be at least 1.")
    if not all(0 <= fraction <= 1 for fraction in (markers, composition, expression, shape)):
        raise ValueError("`markers`, `composition`, `expression` and `shape` must be in [0, 1].")
    depth = min(n_genes, 3000) if depth is None else depth
    if not (depth > 0 and depth_ratio > 0):
        raise ValueError("`depth` and `depth_ratio` must be positive.")
    if paired and n_donors is None:
        raise ValueError("`paired=True` needs `n_donors`.")
    proportion_matrix = (
        _build_proportions(n_subtypes, n_groups, composition)
        if proportions is None
        else _validate_proportions(proportions)
    )
    generator = np.random.default_rng(rng)

    means = _draw_subtype_means(proportion_matrix.shape[1], n_genes, markers, marker_log2fc, generator)
    means *= depth / (proportion_matrix[0] @ means).sum()
    dispersion = generator.lognormal(np.log(DISPERSION), LOG_DISPERSION_SD, n_genes)
    control = _Condition(means, dispersion, np.zeros(n_genes, int), np.zeros(n_genes, int))
    changes = (expression, expression_log2fc, shape, generator)
    conditions = [
        control,
        *(_apply_treatment(control, shift, *changes) for shift in proportion_matrix[1:] - proportion_matrix[0]),
    ]

    per_condition, sd = n_donors or 1, 0.0 if n_donors is None else donor_sd
    group, donor = np.divmod(np.arange(len(proportion_matrix) * per_condition), per_condition)
    donor += 0 if paired else group * per_condition
    sample = np.arange(n_cells) * len(group) // n_cells
    size_factors = generator.lognormal(-(LOG_SIZE_SD**2) / 2, LOG_SIZE_SD, n_cells) * np.where(
        group[sample], depth_ratio, 1
    )
    donor_effects = generator.normal(0, sd * np.sqrt(DONOR_VARIANCE_FRACTION), (donor.max() + 1, n_genes + len(means)))
    subtype, blocks = np.empty(n_cells, int), []
    for j, (g, d) in enumerate(zip(group, donor, strict=True)):
        effect = np.exp(
            donor_effects[d]
            + generator.normal(-(sd**2) / 2, sd * np.sqrt(1 - DONOR_VARIANCE_FRACTION), donor_effects.shape[1])
        )
        cells, weights = np.flatnonzero(sample == j), proportion_matrix[g] * effect[n_genes:]
        subtype[cells] = generator.choice(len(means), len(cells), p=weights / weights.sum())
        rates = conditions[g].means * effect[:n_genes]
        for rows in np.array_split(cells, len(cells) * n_genes // BLOCK_ENTRIES + 1):
            csr_arrays = _draw_rows(rates, conditions[g].dispersion, subtype[rows], size_factors[rows], generator)
            blocks.append(sparse.csr_matrix(csr_arrays, shape=(len(rows), n_genes)))

    groups = ["treated"] if len(proportion_matrix) == 2 else _build_names("treated", len(proportion_matrix) - 1)
    subtypes = _build_names("type", len(means))
    obs = pd.DataFrame(
        {
            "condition": pd.Categorical.from_codes(group[sample], ["control", *groups]),
            "subtype": pd.Categorical.from_codes(subtype, subtypes),
            "size_factor": size_factors,
        },
        index=_build_names("cell", n_cells),
    )
    if n_donors is not None:
        obs["donor"] = pd.Categorical.from_codes(donor[sample], _build_names("donor", len(donor_effects)))
    var = pd.DataFrame({"is_marker": np.ptp(means, axis=0) > 0}, index=_build_names("gene", n_genes))
    adata = AnnData(
        sparse.vstack(blocks, format="csr"), obs, var, {"truth": {"proportions": proportion_matrix, "means": means}}
    )
    _add_truth(adata, conditions, proportion_matrix, groups, subtypes)
    return adata


def _build_names(prefix: str, n: int) -> list[str]:
    return [f"{prefix}{i + 1}" for i in range(n)]


def _build_proportions(n_subtypes: int, n_groups: int, moved_fraction: float) -> np.ndarray:
    """Let each group move cells between another pair of siblings."""
    control = np.geomspace(SUBTYPE_SIZE_RATIO, 1, n_subtypes)
    proportion_matrix = np.tile(control / control.sum(), (n_groups + 1, 1))
    for g, row in enumerate(proportion_matrix[1:] if n_subtypes > 1 else ()):
        source = g * 2 % (n_subtypes // 2 * 2)
        row[[source, source + 1]] += np.array([-moved_fraction, moved_fraction]) * row[source]
    return proportion_matrix


def _validate_proportions(proportions: ArrayLike) -> np.ndarray:
    proportion_matrix = np.array(proportions, float)
    if (
        proportion_matrix.ndim != 2
        or len(proportion_matrix) < 2
        or proportion_matrix.min() < 0
        or not np.allclose(proportion_matrix.sum(1), 1)
    ):
        raise ValueError("`proportions` needs a row for each of two or more conditions, of proportions that sum to 1.")
    return proportion_matrix


def _draw_fold_changes(
    n: int, log2fc: float, upregulated_fraction: float, generator: np.random.Generator
) -> np.ndarray:
    """Draw fold changes from half to one and a half times `log2fc`, of which `upregulated_fraction` are above 1."""
    return 2 ** (log2fc * generator.uniform(0.5, 1.5, n) * np.where(generator.random(n) < upregulated_fraction, 1, -1))


def _draw_subtype_means(
    n_subtypes: int, n_genes: int, markers: float, log2fc: float, generator: np.random.Generator
) -> np.ndarray:
    marker_subtype, subtypes = generator.integers(n_subtypes, size=n_genes), np.arange(n_subtypes)[:, None]
    shared = (generator.random(n_genes) < SHARED_MARKER_FRACTION) & (n_subtypes > 2)
    marked = np.where(shared, subtypes // 2 == marker_subtype // 2, subtypes == marker_subtype) & (
        generator.random(n_genes) < markers
    )
    folds = np.where(marked, _draw_fold_changes(n_genes, log2fc, UPREGULATED_MARKER_FRACTION, generator), 1)
    return generator.lognormal(0, LOG_MEAN_SD, n_genes) * folds


def _apply_treatment(
    control: _Condition,
    shift: np.ndarray,
    expression: float,
    log2fc: float,
    shape: float,
    generator: np.random.Generator,
) -> _Condition:
    """Change some of the genes that the `shift` of the proportions does not affect, so that each has one cause."""
    means, dispersion, cause, changed_in = (values.copy() for values in control)
    for level in means:  # the total proportion of the subtypes with this mean
        cause[~np.isclose(shift @ (means == level), 0)] = CAUSES.index("composition")

    def select_genes(name: str, fraction: float, eligible: np.ndarray | bool = True) -> np.ndarray:
        genes = generator.permutation(np.flatnonzero((cause == 0) & eligible))[: round(fraction * len(cause))]
        cause[genes], changed_in[genes] = CAUSES.index(name), 1
        return genes

    dispersion[select_genes("shape", shape, means.mean(0) >= np.median(means.mean(0)))] *= SHAPE_FOLD
    global_genes, local_genes = np.array_split(select_genes("expression", expression), 2)
    changed_subtype = generator.integers(len(means), size=len(local_genes))
    means[:, global_genes] *= _draw_fold_changes(len(global_genes), log2fc, 0.5, generator)
    means[changed_subtype, local_genes] *= _draw_fold_changes(len(local_genes), log2fc, 0.5, generator)
    changed_in[local_genes] = 2 + changed_subtype
    return _Condition(means, dispersion, cause, changed_in)


def _add_truth(
    adata: AnnData, conditions: list[_Condition], proportion_matrix: np.ndarray, groups: list[str], subtypes: list[str]
) -> None:
    overall = [row @ condition.means for row, condition in zip(proportion_matrix, conditions, strict=True)]
    truth = {
        "dd": [condition.cause > 0 for condition in conditions[1:]],
        "cause": [pd.Categorical.from_codes(condition.cause, CAUSES) for condition in conditions[1:]],
        "changed_in": [
            pd.Categorical.from_codes(condition.changed_in, ["none", "all", *subtypes]) for condition in conditions[1:]
        ],
        "log2fc": [np.log2(mean / overall[0]) for mean in overall[1:]],
    }
    adata.var["dd"] = np.any(truth["dd"], axis=0)
    for name, columns in truth.items():
        if len(groups) == 1:
            adata.var[name] = columns[0]
        else:
            adata.varm[name] = pd.DataFrame(dict(zip(groups, columns, strict=True)), index=adata.var_names)


@njit(cache=True, nogil=True)
def _draw_rows(
    means: np.ndarray,
    dispersion: np.ndarray,
    subtype: np.ndarray,
    size_factors: np.ndarray,
    generator: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Draw negative binomial counts, as the data, indices and index pointer of a CSR matrix."""
    data = np.empty(len(size_factors) * len(dispersion), np.float32)
    indices, indptr = np.empty(len(data), np.int32), np.zeros(len(size_factors) + 1, np.int32)
    n = 0
    for i in range(len(size_factors)):
        row = means[subtype[i]]
        for g in range(len(row)):
            mean, u = size_factors[i] * row[g], generator.random()
            if u <= 1 - mean:  # the probability of a zero is at least that
                continue
            data[n], indices[n] = _draw_count(mean, dispersion[g], u, generator), g
            n += data[n] > 0
        indptr[i + 1] = n
    return data[:n].copy(), indices[:n].copy(), indptr


@njit(cache=True, nogil=True)
def _draw_count(mean: float, dispersion: float, u: float, generator: np.random.Generator) -> int:
    if mean >= MAX_INVERSION_MEAN:
        return generator.poisson(generator.gamma(1 / dispersion, mean * dispersion))
    variance_to_mean = 1 + mean * dispersion
    mass, count = variance_to_mean ** (-1 / dispersion), 0
    while u > mass > 0:
        u -= mass
        mass *= mean * (1 + count * dispersion) / (variance_to_mean * (count + 1))
        count += 1
    return count
