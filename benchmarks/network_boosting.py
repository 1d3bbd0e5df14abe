"""The network beside GRNBoost2's settings in scikit-learn: ranking and time, on one core.

python benchmarks/network_boosting.py [DATA_DIRECTORY]
"""

import sys
import time
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.metrics import average_precision_score

import sc_ddboost as sdd

BOOSTED_TARGETS = 30
SEEDS = 3


def pivot_edges(edges, column, like):
    """Return a column of the edges in the layout of the table `like`, with zeros for the pairs that are absent."""
    table = edges.pivot(index="regulator", columns="target", values=column)
    return table.reindex(index=like.index, columns=like.columns).fillna(0).to_numpy()


def log_normalize(adata, genes):
    totals = np.asarray(adata.X.sum(1))
    return np.log1p(adata[:, genes].X.toarray() / totals * totals.mean())


def fit_boosting(x, y):
    """Return regulators-by-targets importances, and the seconds per target."""

    def has_stalled(i, model, _):
        return i >= 24 and model.oob_improvement_[i - 24 : i + 1].mean() < 0

    start, importances = time.perf_counter(), []
    for column in y.T:
        model = GradientBoostingRegressor(
            learning_rate=0.01, n_estimators=5000, max_features=0.1, subsample=0.9, random_state=0
        ).fit(x, column, monitor=has_stalled)
        importances.append(model.feature_importances_ * len(model.estimators_))
    return np.transpose(importances), (time.perf_counter() - start) / y.shape[1]


def compare_methods(adata, truth, n_boosted):
    start = time.perf_counter()
    sdd.tl.schirm_network(adata, truth.index, truth.columns, n_jobs=1)
    seconds = time.perf_counter() - start
    prob, true = pivot_edges(sdd.get.network(adata, kind="direct"), "prob", truth), truth.to_numpy() != 0
    importance, per_target = fit_boosting(
        log_normalize(adata, truth.index), log_normalize(adata, truth.columns[:n_boosted])
    )
    return {
        "AUPR, all targets": average_precision_score(true.ravel(), prob.ravel()),
        "AUPR, boosted targets": average_precision_score(true[:, :n_boosted].ravel(), prob[:, :n_boosted].ravel()),
        "AUPR of boosting": average_precision_score(true[:, :n_boosted].ravel(), importance.ravel()),
        "seconds": seconds,
        "seconds of boosting, scaled to all targets": per_target * truth.shape[1],
    }


if __name__ == "__main__":
    sdd.tl.schirm_network(sdd.datasets.simulate_network(n_cells=300, n_regulators=20, n_targets=50), ["r0"])  # warm up
    runs = []
    for seed in range(SEEDS):
        adata = sdd.datasets.simulate_network(rng=seed)
        beta = adata.varm["beta"].T
        runs.append(compare_methods(adata, beta.iloc[:, len(beta) :], BOOSTED_TARGETS))
    table = {"simulation": pd.DataFrame(runs).mean()}
    for directory in sys.argv[1:]:
        adata = ad.read_h5ad(Path(directory) / "sergio_grn.h5ad")
        truth = pd.DataFrame(sparse.csr_array(adata.varp["true_network"]).toarray(), adata.var_names, adata.var_names)
        regulators = adata.var["is_regulator"].to_numpy(bool)
        table["SERGIO"] = compare_methods(adata, truth.loc[regulators, ~regulators], (~regulators).sum())
    print(pd.DataFrame(table).round(3).to_string())
