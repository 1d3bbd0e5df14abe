"""Two-dimensional coordinates of the cells: a stored basis, or a linear projection of an embedding."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from anndata import AnnData
from scipy import optimize, sparse
from scipy.spatial.distance import pdist

from .._inputs import build_unknown_name_error
from .._stats.pca import compute_exact_axes
from ._matrix import PlotMatrix

#: Where no embedding is stored, principal components are made from this many cells and genes at most.
SAMPLED_CELLS, VARIABLE_GENES, COMPONENTS = 10_000, 1000, 15


def compute_coordinates(
    adata: AnnData, key: str, params: Mapping[str, Any], basis: str | None, subtype: np.ndarray
) -> tuple[np.ndarray, list[str]]:
    """Return the cells' coordinates, which are NaN for cells without any, and the axis labels."""
    for name in ("X_umap", "X_tsne") if basis is None else (basis, f"X_{basis}"):
        if name in adata.obsm:
            return _select_two_dimensions(
                _read_embedding(adata, name), name.removeprefix("X_").upper().replace("TSNE", "t-SNE")
            )
    if basis is not None:
        raise build_unknown_name_error("`.obsm` entry", basis, adata.obsm)
    stored = next((name for name in (f"X_{key}", params["use_rep"], "X_pca") if name in adata.obsm), None)
    points = (
        _compute_principal_components(adata, key, params, subtype >= 0)
        if stored is None
        else _read_embedding(adata, stored)
    )
    return _select_two_dimensions(_project_to_separating_plane(points, subtype), "projection")


def _read_embedding(adata: AnnData, name: str) -> np.ndarray:
    values: Any = adata.obsm[name]
    return np.asarray(values.toarray() if sparse.issparse(values) else values, float).reshape(adata.n_obs, -1)


def _select_two_dimensions(points: np.ndarray, name: str) -> tuple[np.ndarray, list[str]]:
    if points.shape[1] > 1:
        return points[:, :2], [f"{name} 1", f"{name} 2"]
    return np.column_stack([points, np.random.default_rng(0).uniform(size=len(points))]), [name, "jitter"]


def _compute_principal_components(
    adata: AnnData, key: str, params: Mapping[str, Any], is_used: np.ndarray
) -> np.ndarray:
    selected = np.zeros(len(is_used), bool)
    selected[np.random.default_rng(0).permutation(np.flatnonzero(is_used))[:SAMPLED_CELLS]] = True
    logs = PlotMatrix.read(adata, key, params, None, False).read_normalized(selected).astype(np.float32).log1p()
    variance = logs.power(2).mean(0) - logs.mean(0) ** 2
    dense = logs[:, np.argsort(-variance)[:VARIABLE_GENES]].toarray()
    dense -= dense.mean(0)
    loadings = compute_exact_axes(dense, COMPONENTS)
    points = np.full((len(is_used), loadings.shape[1]), np.nan)
    points[selected] = dense @ loadings
    return points


def _project_to_separating_plane(points: np.ndarray, subtype: np.ndarray) -> np.ndarray:
    """Project orthogonally onto the plane that minimizes the overlap of the subtype centroids."""
    is_known = (subtype >= 0) & np.isfinite(points).all(1)
    present, cell_counts = np.unique(subtype[is_known], return_counts=True)
    if points.shape[1] <= 2 or len(present) < 2:
        return points
    centers = np.array([points[is_known & (subtype == k)].mean(0) for k in present])
    within_cluster_variance = (
        np.mean((points[is_known] - centers[np.searchsorted(present, subtype[is_known])]) ** 2) + 1e-12
    )
    weights = np.sqrt(np.outer(cell_counts, cell_counts))[np.triu_indices(len(cell_counts), 1)]

    def orthonormalize(flat: np.ndarray) -> np.ndarray:
        return np.linalg.qr(flat.reshape(-1, 2))[0]

    def compute_overlap(flat: np.ndarray) -> float:
        return np.log(
            np.sum(weights / (within_cluster_variance + pdist(centers @ orthonormalize(flat), "sqeuclidean")))
        )

    start = np.linalg.svd(centers - centers.mean(0))[2][:2].T
    return points @ orthonormalize(optimize.minimize(compute_overlap, start.ravel(), method="L-BFGS-B").x)
