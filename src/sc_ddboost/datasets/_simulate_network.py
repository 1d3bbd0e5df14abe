"""Counts from a known network of regulators and targets."""

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

#: The number of cells whose latent expression is dense at one time.
BLOCK_CELLS = 2000


def simulate_network(
    n_cells: int = 5000,
    *,
    n_regulators: int = 200,
    n_targets: int = 2000,
    mean_count: float = 0.5,
    n_programs: int = 10,
    n_cell_types: int = 2,
    cell_type_sd: float = 0.5,
    gradient_sd: float = 0.0,
    cascade_fraction: float = 0.0,
    hub_fraction: float = 0.0,
    n_changed: int = 0,
    condition_sd: float = 0.0,
    depth_ratio: float = 1.0,
    rng: int | np.random.Generator | None = 0,
) -> AnnData:
    """Simulate regulators ``r0, r1, ...`` and targets ``t0, t1, ...``, each with one to five regulators.

    Parameters
    ----------
    n_cells, n_regulators, n_targets
        The size of the data set.
    mean_count
        The median over genes of the expected count.
    n_programs
        The number of latent factors through which the regulators are correlated.
    n_cell_types, cell_type_sd
        The number of cell types, and the sd of their effects on log expression.
    gradient_sd
        The sd of the effects of a continuous, unobserved confounder on log expression.
    cascade_fraction
        The fraction of the second half of the regulators that are targets of one in the first half.
    hub_fraction
        The fraction of all genes that are targets of ``r0``.
    n_changed
        The number of edges that are lost, gained or reversed in the treated cells, a third each.
    condition_sd, depth_ratio
        The sd of the treatment's effects on log expression, and the treated cells' relative sequencing depth.
    rng
        A seed or a generator.

    Returns
    -------
    Counts, with:

    `.obs["cell_type"]`, `.obs["condition"]`, `.obs["size_factor"]`
        The ground truth of the cells. The conditions are ``control`` and ``treated``.
    `.varm["beta"]`, `.varm["change"]`
        Data frames of genes by regulators: the coefficients in the control cells, and their change in treated cells.
    """
    for name, value, minimum, maximum in (
        ("n_cells", n_cells, 1, np.inf),
        ("n_regulators", n_regulators, 4 if cascade_fraction else 2, np.inf),
        ("n_targets", n_targets, 1, np.inf),
        ("n_cell_types", n_cell_types, 1, np.inf),
        ("n_changed", n_changed, 0, n_targets),
        ("cascade_fraction", cascade_fraction, 0, 1),
        ("hub_fraction", hub_fraction, 0, 1),
    ):
        if not minimum <= value <= maximum:
            raise ValueError(f"`{name}` must be in [{minimum}, {maximum}]; got {value}.")
    if not (mean_count > 0 and depth_ratio > 0):
        raise ValueError(f"`mean_count` and `depth_ratio` must be positive; got {mean_count} and {depth_ratio}.")
    rng = np.random.default_rng(rng)
    n_genes = n_regulators + n_targets
    names = [f"r{j}" for j in range(n_regulators)] + [f"t{j}" for j in range(n_targets)]

    def draw_coefficients(count: int) -> np.ndarray:
        return rng.choice([-1, 1], count) * rng.uniform(0.3, 0.8, count)

    beta, change = np.zeros((2, n_regulators, n_genes))
    for target in range(n_regulators, n_genes):
        parents = rng.choice(n_regulators, min(int(rng.integers(1, 6)), n_regulators // 4 + 1), replace=False)
        beta[parents, target] = draw_coefficients(len(parents))
    for child in n_regulators // 2 + np.flatnonzero(rng.random(n_regulators - n_regulators // 2) < cascade_fraction):
        beta[rng.integers(1, n_regulators // 2), child] = draw_coefficients(1)[0]
    hub_targets = 1 + np.flatnonzero(rng.random(n_genes - 1) < hub_fraction)
    beta[0, hub_targets] = draw_coefficients(len(hub_targets))
    for kind, target in enumerate(n_regulators + rng.choice(n_targets, n_changed, replace=False)):
        parent = rng.choice(np.flatnonzero((beta[:, target] != 0) == (kind % 3 != 1)))
        change[parent, target] = (-beta[parent, target], draw_coefficients(1)[0], -2 * beta[parent, target])[kind % 3]

    sd = np.sqrt(np.log1p(10 ** rng.uniform(-1, 0, n_genes)))
    log_mean = rng.normal(np.log(mean_count), 1, n_genes)
    loadings = rng.normal(size=(n_programs, n_regulators))
    communality = rng.uniform(0.2, 0.7, n_regulators) * (n_programs > 0)
    if hub_fraction:
        sd[0], log_mean[0], communality[0] = sd.max(), np.log(4 * mean_count), 0
    loadings *= np.sqrt(communality / np.maximum((loadings**2).sum(0), 1e-9))
    by_type, by_condition = rng.normal(0, cell_type_sd, (n_cell_types, n_genes)), rng.normal(0, condition_sd, n_genes)
    by_type, by_gradient = (
        (by_type - by_type.mean(0)) * (0.7 if n_cell_types == 2 else 1),
        rng.normal(0, gradient_sd, n_genes),
    )
    cell_type, treated = rng.integers(n_cell_types, size=n_cells), rng.random(n_cells) < 0.5
    size_factors = rng.lognormal(0, 0.4, n_cells) * np.where(treated, depth_ratio, 1)
    cascaded = np.linalg.inv(np.eye(n_regulators) - beta[:, :n_regulators])
    to_targets, changed = sparse.csc_array(beta[:, n_regulators:]), sparse.csc_array(change[:, n_regulators:])

    def draw_counts(rows: slice) -> sparse.csr_matrix:
        n = len(size_factors[rows])
        latent = rng.standard_normal((n, n_genes), np.float32)
        latent[:, :n_regulators] = (
            latent[:, :n_regulators] * np.sqrt(1 - communality) + rng.normal(size=(n, n_programs)) @ loadings
        )
        latent *= sd
        latent[:, :n_regulators] = latent[:, :n_regulators] @ cascaded
        latent[:, n_regulators:] += (
            latent[:, :n_regulators] @ to_targets + (latent[:, :n_regulators] * treated[rows, None]) @ changed
        )
        latent += log_mean + by_type[cell_type[rows]]
        latent += np.column_stack([treated[rows], rng.normal(size=n)]) @ np.stack([by_condition, by_gradient])
        return sparse.csr_matrix(rng.poisson(size_factors[rows, None] * np.exp(latent)), dtype=np.float32)

    counts = sparse.vstack(
        [draw_counts(slice(i, i + BLOCK_CELLS)) for i in range(0, n_cells, BLOCK_CELLS)], format="csr"
    )
    obs = pd.DataFrame(
        {
            "cell_type": pd.Categorical([f"type{k}" for k in cell_type]),
            "condition": pd.Categorical(np.where(treated, "treated", "control")),
            "size_factor": size_factors,
        },
        index=[f"cell{i}" for i in range(n_cells)],
    )
    truth = {"beta": beta, "change": change}
    varm = {key: pd.DataFrame(values.T, names, names[:n_regulators]) for key, values in truth.items()}
    return AnnData(counts, obs=obs, var=pd.DataFrame(index=names), varm=varm)
