"""False positive rate, power and coverage (`calls`), and the error of Laplace against NUTS (`laplace`)."""

import argparse

import numpy as np
import pandas as pd
from scipy import stats

import sc_ddboost as sdd

#: Options of the simulation: the published model's own data, and data with what real cells add to them.
DATA = {
    "independent": {},
    "realistic": {"correlation": 0.5, "n_cell_types": 2},
    "realistic, rare": {"correlation": 0.5, "n_cell_types": 2, "mu_range": (0.05, 1)},
}


def simulate_regression(n_cells, rng, mu_range=(0.5, 10), **options):
    """Six candidates, three of them active, and a target with a mean count near two."""
    beta = np.r_[rng.choice([-1, 1], 3) * rng.uniform(0.4, 0.9, 3), np.zeros(3)]
    log_mu = rng.uniform(*np.log(mu_range), 6)
    alpha = np.exp(rng.uniform(np.log(0.1), 0, 7)) if options else 0.3
    means = {"beta0": np.log(2) - beta @ log_mu, "mu": np.exp(log_mu)}
    return sdd.datasets.simulate_schirm(n_cells, beta=beta, alpha=alpha, n_background=0, rng=rng, **means, **options)


def fit_target(adata, model, method):
    covariates = "cell_type" if model == "full" and adata.obs["cell_type"].nunique() > 1 else None
    # The size factors are the true ones, and there are no other genes from which to estimate confounders.
    options = {"size_factor_key": "size_factor", "adjust_confounders": False, "chains": 2, "n_jobs": 2}
    sdd.tl.schirm(adata, "target", adata.var_names[:6], covariates=covariates, model=model, method=method, **options)
    return sdd.get.schirm(adata).assign(beta=adata.uns["truth"]["beta"])


def fit_least_squares(adata):
    logs = np.log1p(adata.X.toarray() / adata.obs[["size_factor"]].to_numpy())
    design = np.column_stack([logs[:, :6], pd.get_dummies(adata.obs["cell_type"])])
    mean, (residual,), *_ = np.linalg.lstsq(design, logs[:, 6])
    degrees_of_freedom = len(design) - design.shape[1]
    half_width = stats.t.ppf(0.975, degrees_of_freedom) * np.sqrt(
        residual / degrees_of_freedom * np.diag(np.linalg.inv(design.T @ design))
    )
    return pd.DataFrame({"lower": mean - half_width, "upper": mean + half_width})[:6].assign(
        beta=adata.uns["truth"]["beta"]
    )


def compute_rates(tables):
    table = pd.concat(tables)
    called, active = table["lower"] * table["upper"] > 0, table["beta"] != 0
    covered = table["beta"].between(table["lower"], table["upper"])
    return {"false positive rate": called[~active].mean(), "power": called[active].mean(), "coverage": covered.mean()}


def benchmark_calls(repeats, rng, sizes, method):
    cases = [("independent", 239), ("realistic", 239), ("realistic", 2000), ("realistic, rare", 5000)]
    for data, n_cells in (case for case in cases if sizes is None or case[1] in sizes):
        datasets = [simulate_regression(n_cells, rng, **DATA[data]) for _ in range(repeats or 100)]
        case = {"data": data, "cells": n_cells}
        for model in ("full", "paper"):
            yield case | {"method": model} | compute_rates(fit_target(adata, model, method) for adata in datasets)
        yield case | {"method": "OLS"} | compute_rates(map(fit_least_squares, datasets))


def benchmark_laplace(repeats, rng, sizes):
    for model, data in (("paper", "independent"), ("full", "realistic")):
        for n_cells in sizes or (239, 700, 2000):
            datasets = [simulate_regression(n_cells, rng, **DATA[data]) for _ in range(repeats or 4)]
            approximate, exact = (
                pd.concat(fit_target(adata, model, method) for adata in datasets) for method in ("laplace", "nuts")
            )
            shift, ratio = (approximate["mean"] - exact["mean"]).abs() / exact["sd"], approximate["sd"] / exact["sd"]
            differences = {"median shift": shift.median(), "largest": shift.max(), "median sd ratio": ratio.median()}
            yield {"model": model, "cells": n_cells} | differences | {"smallest": ratio.min()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["calls", "laplace"])
    parser.add_argument("--repeats", type=int)
    parser.add_argument("--cells", type=int, nargs="+")
    parser.add_argument("--method", choices=["laplace", "nuts"], default="laplace", help="for `calls`")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    common = (args.repeats, np.random.default_rng(args.seed), args.cells)
    rows = benchmark_calls(*common, args.method) if args.part == "calls" else benchmark_laplace(*common)
    print(pd.DataFrame(rows).round(2).to_string(index=False))


if __name__ == "__main__":
    main()
