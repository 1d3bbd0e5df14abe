"""Simulated counts of a target gene and its candidate regulators."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse, stats

#: The example of the SCHiRM paper (its Figure 3).
EXAMPLE_BETA, EXAMPLE_MU = (0.7, 0.8, -0.75, 0.0, 0.0, 0.0), (2.0, 4.0, 3.0, 2.0, 5.0, 4.0)
#: The log gene means of the paper's K562 cells: their mean and sd, and the range that its simulations keep.
LOG_MU_MEAN, LOG_MU_SD, MU_RANGE = -1.64, 1.84, (0.5, 100.0)
#: The sd of log size factors, as is usual for droplets.
LOG_SIZE_SD = 0.56


def simulate_schirm(
    n_cells: int = 239,
    *,
    beta: Sequence[float] = EXAMPLE_BETA,
    beta0: float = -1.0,
    mu: Sequence[float] | None = None,
    alpha: float | Sequence[float] = 0.3,
    correlation: float = 0.0,
    n_cell_types: int = 1,
    n_background: int = 2000,
    rng: int | np.random.Generator | None = 0,
) -> AnnData:
    """Simulate a target gene and its candidate regulators. The defaults are the example of the SCHiRM paper.

    Parameters
    ----------
    n_cells
        The number of cells.
    beta
        A coefficient for each candidate. Zero means no effect.
    beta0
        The intercept of the target's log rate.
    mu
        The candidates' mean counts. By default those of the paper's example if `beta` is, and otherwise drawn as in
        its simulations, between 0.5 and 100.
    alpha
        The dispersion: one for all, or one for each candidate and then the target.
    correlation
        Between the log rates of any two candidates, from 0 to below 1.
    n_cell_types
        Each type but the first shifts the log rates of the candidates and the target by standard normal amounts.
    n_background
        Unrelated genes, from which size factors and priors can be estimated. With few, pass
        ``size_factor_key="size_factor"`` to the tools.
    rng
        Seed or generator.

    Returns
    -------
    Counts of the genes ``R1``, ``R2``, ..., ``target``, ``G1``, ``G2``, ..., with:

    `.obs["size_factor"]`, `.obs["cell_type"]`
        The true values.
    `.var["is_candidate"]`, `.var["beta"]`
        Which genes are candidates, and their true coefficients (NaN for the others).
    `.uns["truth"]`
        `beta0`, `beta`, `log_mu` and `alpha`.
    """
    generator = np.random.default_rng(rng)
    coefficients, m = np.asarray(beta, dtype=float), len(beta)
    if mu is None:
        mu = EXAMPLE_MU if np.array_equal(coefficients, EXAMPLE_BETA) else tuple(np.exp(_draw_log_mu(m, generator)))
    if len(mu) != m or np.size(alpha) not in (1, m + 1):
        raise ValueError(f"For {m} coefficients, `mu` needs {m} values, and `alpha` one or {m + 1}.")
    if not 0 <= correlation < 1 or min(mu) <= 0 or np.min(alpha) < 0:
        raise ValueError("`correlation` must be in [0, 1), `mu` positive, and `alpha` not negative.")

    variance = np.broadcast_to(np.log1p(alpha), m + 1)
    shared, specific = generator.normal(size=(n_cells, 1)), generator.normal(size=(n_cells, m))
    noise = np.sqrt(correlation) * shared + np.sqrt(1 - correlation) * specific
    inputs = np.log(mu) - variance[:m] / 2 + noise * np.sqrt(variance[:m])
    target = beta0 + inputs @ coefficients + generator.normal(0, np.sqrt(variance[m]), n_cells)
    cell_type = generator.integers(n_cell_types, size=n_cells)
    shifts = np.vstack([np.zeros(m + 1), generator.normal(size=(n_cell_types - 1, m + 1))])
    size_factors = generator.lognormal(0, LOG_SIZE_SD, n_cells)
    size_factors /= size_factors.mean()
    counts = generator.poisson(size_factors[:, None] * np.exp(np.column_stack([inputs, target]) + shifts[cell_type]))
    blocks = [sparse.csc_matrix(counts, dtype=np.float32)]
    for log_mean in generator.normal(LOG_MU_MEAN, LOG_MU_SD, n_background):  # gene by gene, never dense
        rate = size_factors * generator.lognormal(log_mean - variance.mean() / 2, np.sqrt(variance.mean()), n_cells)
        blocks.append(sparse.csc_matrix(generator.poisson(rate)[:, None], dtype=np.float32))

    names = [*(f"R{j + 1}" for j in range(m)), "target", *(f"G{j + 1}" for j in range(n_background))]
    types = pd.Categorical.from_codes(cell_type, [f"type{k + 1}" for k in range(n_cell_types)])
    true_beta = np.append(coefficients, np.full(n_background + 1, np.nan))
    return AnnData(
        sparse.hstack(blocks, format="csc").tocsr(),
        obs=pd.DataFrame({"size_factor": size_factors, "cell_type": types}, index=[f"cell{i}" for i in range(n_cells)]),
        var=pd.DataFrame({"is_candidate": ~np.isnan(true_beta), "beta": true_beta}, index=names),
        uns={"truth": {"beta0": beta0, "beta": coefficients, "log_mu": np.log(mu), "alpha": np.asarray(alpha)}},
    )


def _draw_log_mu(n: int, generator: np.random.Generator) -> np.ndarray:
    low, high = (np.log(MU_RANGE) - LOG_MU_MEAN) / LOG_MU_SD
    return stats.truncnorm.rvs(low, high, LOG_MU_MEAN, LOG_MU_SD, size=n, random_state=generator)
