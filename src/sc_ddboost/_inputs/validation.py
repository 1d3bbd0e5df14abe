"""Validation of the options of the differential distribution tools, and their limits."""

from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from .. import _log
from .._stats.cells import Cells
from .._stats.design import Design
from .._subtypes.medoids import LANDMARKS, MAX_PUBLISHED_SUBTYPES
from .._subtypes.pipeline import ClusteringOptions
from .annotations import read_column
from .design import DesignSpecification, LabeledDesign
from .matrix import Expression
from .names import build_unknown_name_error

MAX_SUBTYPES, MAX_DRAWS = 200, 500
#: The published distance compares all pairs of cells over all genes.
MAX_PUBLISHED_CELLS = 5000
#: A total over fewer expressed genes reflects their regulation, not the sequencing depth.
MIN_GENES = 10


def is_published(model: str) -> bool:
    """Return whether `model` is the published one, and raise for an unknown name."""
    if model not in ("full", "paper"):
        raise build_unknown_name_error("model", model, ("full", "paper"))
    return model == "paper"


def check_fdr(fdr: float) -> None:
    """Raise unless `fdr` is in (0, 1]."""
    if not 0 < fdr <= 1:
        raise ValueError(f"`fdr` must be in (0, 1], such as 0.05; got {fdr!r}.")


def check_subtype_count(n_subtypes: int, *, published: bool) -> None:
    """Raise if `n_subtypes` exceeds the model's limit."""
    if published and n_subtypes > MAX_PUBLISHED_SUBTYPES:
        raise ValueError(
            f'{n_subtypes} subtypes exceed the limit of {MAX_PUBLISHED_SUBTYPES} for `model="paper"`. '
            'Use `model="full"`, or merge subtypes.'
        )
    if n_subtypes > MAX_SUBTYPES:
        raise ValueError(f"{n_subtypes} subtypes exceed the limit of {MAX_SUBTYPES}. Use a coarser annotation.")


def check_integer(name: str, value: object, minimum: int, maximum: int) -> None:
    """Raise unless `value` is `None`, or an integer from `minimum` to `maximum`."""
    if value is not None and not (isinstance(value, Integral) and minimum <= int(value) <= maximum):
        raise ValueError(f"`{name}` must be an integer from {minimum} to the limit of {maximum}; got {value!r}.")


def build_clustering_options(
    adata: AnnData,
    design: Design,
    *,
    published: bool,
    n_subtypes: int | None,
    n_draws: int | None,
    use_rep: str | None,
    clusterer: Any,
) -> ClusteringOptions:
    """Validate the options for inferring subtypes."""
    used = design.sample >= 0
    check_integer("n_subtypes", n_subtypes, 1, min(MAX_SUBTYPES, LANDMARKS))
    check_integer("n_draws", n_draws, 0, MAX_DRAWS)
    if n_subtypes is not None and n_subtypes > used.sum() // 2:
        raise ValueError(f"{used.sum()} cells are too few for `n_subtypes={n_subtypes}`. Use a smaller value.")
    check_subtype_count(n_subtypes or getattr(clusterer, "n_clusters", None) or 1, published=published)
    if published and used.sum() > MAX_PUBLISHED_CELLS:
        raise ValueError(
            f'{used.sum()} cells exceed the limit of {MAX_PUBLISHED_CELLS} for clustering with `model="paper"`, '
            'which compares all pairs of cells. Use `model="full"`, pass `subtype_key`, or subsample.'
        )
    if clusterer is not None and not (hasattr(clusterer, "fit_predict") and hasattr(clusterer, "get_params")):
        raise ValueError("`clusterer` must be a scikit-learn-style estimator, with `fit_predict` and `get_params`.")
    if getattr(clusterer, "metric", "precomputed") != "precomputed":
        raise ValueError('`clusterer` is given distances between cells. Build it with `metric="precomputed"`.')
    n_subtypes, n_draws = (None if value is None else int(value) for value in (n_subtypes, n_draws))
    return ClusteringOptions(published, n_subtypes, n_draws, clusterer, *_read_representation(adata, use_rep, used))


def _read_representation(
    adata: AnnData, key: str | None, used: np.ndarray
) -> tuple[np.ndarray | None, np.ndarray | None]:
    """Read an embedding or a distance matrix."""
    if key is None:
        return None, None
    if key not in adata.obsm and key not in adata.obsp:
        raise build_unknown_name_error("`.obsm` or `.obsp` entry", key, [*adata.obsm, *adata.obsp])
    values: Any = adata.obsm[key] if key in adata.obsm else adata.obsp[key]
    if sparse.issparse(values):
        if key not in adata.obsm and values.nnz < adata.n_obs * (adata.n_obs - 1) // 2:
            raise ValueError(
                f"`.obsp[{key!r}]` is a neighbour graph, not the distances between all cells. "
                "Pass the embedding that it was built from, such as `use_rep='X_pca'`."
            )
        values = values.toarray()
    values = np.asarray(values, float).reshape(adata.n_obs, -1)[used]
    values = values if key in adata.obsm else values[:, used]
    if not np.isfinite(values).all():
        raise ValueError(f"`use_rep={key!r}` holds NaN or infinite values. Exclude those cells, or recompute it.")
    if key in adata.obsm:
        return values, None
    if (
        values.min() < 0
        or not np.allclose(values, values.T, atol=1e-6)
        or values.diagonal().max() > 1e-3 * values.max()
    ):
        raise ValueError(f"`.obsp[{key!r}]` is not a distance matrix: it must be symmetric, with 0 on its diagonal.")
    return None, np.ascontiguousarray(values)


def read_gene_mask(expression: Expression, mask_var: Any) -> np.ndarray:
    """Read which genes to test. With `use_raw`, a mask over `.var` is matched by name."""
    adata, index = expression.adata, expression.var.index
    if mask_var is None:
        return np.ones(len(index), bool)
    if isinstance(mask_var, str):
        mask_var = read_column(adata.var if mask_var in adata.var.columns else expression.var, mask_var, ".var")
    if isinstance(mask_var, pd.Series) and mask_var.index.is_unique and mask_var.index.isin(index).all():
        mask_var = mask_var.reindex(index, fill_value=False)
    mask = pd.Series(mask_var).infer_objects()
    if not pd.api.types.is_bool_dtype(mask) or len(mask) not in (len(index), adata.n_vars):
        raise ValueError(f"`mask_var` must be a boolean column of `.var`, or {len(index)} booleans.")
    selected = mask.to_numpy(dtype=bool, na_value=False)
    if not selected.any():
        raise ValueError("`mask_var` selects no gene.")
    return selected if len(selected) == len(index) else index.isin(adata.var_names[selected])


def read_cells(
    expression: Expression, specification: DesignSpecification, *, is_logged: bool = True
) -> tuple[Cells, LabeledDesign]:
    """Make the first pass over the counts, and build the design of the cells that have any."""
    labeled = specification.annotated_design
    if expression.design is None and labeled.design.n_samples > 1:
        expression.design = labeled.design
    totals, user_size_factors = expression.totals, expression.user_size_factors
    if user_size_factors is None and (n_genes := np.count_nonzero(totals.gene)) < MIN_GENES:
        raise ValueError(
            f"Too few genes to estimate size factors: {n_genes} are expressed, and at least {MIN_GENES} are required. "
            "Keep all genes and select with `mask_var`, or pass the cells' total counts as `size_factor_key`."
        )
    if not (has_counts := expression.size_factors > 0).all():
        labeled = specification.build_design(has_counts)
    for warning in labeled.warnings if is_logged else ():
        _log.warning(warning)
    return Cells.from_counts(expression.counts, totals, labeled.design, user_size_factors), labeled
