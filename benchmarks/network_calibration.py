"""The FDR and power of direct edges and of their changes, on simulated counts.

python benchmarks/network_calibration.py
"""

import numpy as np
import pandas as pd

import sc_ddboost as sdd

SEEDS = 3
DEFAULT_SCENARIO = {"n_cells": 4000, "n_regulators": 100, "n_targets": 600}
FEW_REGULATORS = {"n_regulators": 10, "n_targets": 300, "mean_count": 1}
EDGES = {
    "one cell type": {"n_cell_types": 1},
    "2 unannotated cell types": {},
    "8 unannotated cell types": {"n_cell_types": 8},
    "a batch too weak to cluster": {"cell_type_sd": 0.15},
    "an unrecorded gradient": {"gradient_sd": 0.3},
    "regulators drive regulators": {"cascade_fraction": 0.8},
    "one regulator drives 30% of all genes": {"hub_fraction": 0.3},
    "500 cells": {"n_cells": 500},
    "50,000 cells": {"n_cells": 50000, "n_regulators": 50, "n_targets": 300},
    "mean count 0.1": {"mean_count": 0.1},
    "mean count 30": {"mean_count": 30},
    "10 regulators": FEW_REGULATORS,
    "10 regulators and a gradient": FEW_REGULATORS | {"gradient_sd": 0.3},
    "a panel of 30 genes": FEW_REGULATORS | {"n_targets": 20, "mean_count": 3},
}
PAIRED = {"n_cells": 8000, "n_regulators": 50, "n_targets": 500, "mean_count": 1}
SHIFTED = {"condition_sd": 0.5, "depth_ratio": 0.5}
CHANGES = {
    "random halves": {},
    "other means and depth, same network": SHIFTED,
    "90 changed edges": {"n_changed": 90},
    "90 changed edges, other means and depth": SHIFTED | {"n_changed": 90},
}


def get_true_values(table, edges):
    """Return each edge's entry in a regulators-by-genes table."""
    return table.to_numpy()[table.index.get_indexer(edges["regulator"]), table.columns.get_indexer(edges["target"])]


def compute_rates(truth, estimate, sd, n_true):
    is_true = truth != 0
    return {
        "significant": len(truth),
        "FDR": (~is_true).sum() / max(len(truth), 1),
        "power": is_true.sum() / n_true if n_true else np.nan,
        "coverage": (abs(estimate - truth) < 1.96 * sd)[is_true].mean(),
    }


def measure_edges(seed, scenario):
    adata = sdd.datasets.simulate_network(**DEFAULT_SCENARIO | scenario, rng=seed)
    beta = adata.varm["beta"].T
    beta = beta.iloc[:, len(beta) :]
    sdd.tl.schirm_network(adata, beta.index, beta.columns)
    significant = sdd.get.network(adata, kind="direct", fdr=0.05)
    return compute_rates(
        get_true_values(beta, significant), significant["mean"], significant["sd"], np.count_nonzero(beta)
    )


def measure_changes(seed, scenario):
    adata = sdd.datasets.simulate_network(**PAIRED | scenario, rng=seed)
    beta = adata.varm["beta"].T
    change = adata.varm["change"].T
    sdd.tl.schirm_network(adata, beta.index, condition_key="condition")
    significant = sdd.get.network(adata, kind="direct", change_fdr=0.05)
    return compute_rates(
        get_true_values(change, significant), significant["change"], significant["change_sd"], np.count_nonzero(change)
    )


def measure_mild_treatment():
    """Count the edges among genes that have none, but respond to a treatment that does not separate the cells."""
    for options in ({}, {"covariates": "condition"}, {"condition_key": "condition"}):
        significant = []
        for seed in range(SEEDS):
            adata = sdd.datasets.simulate_dd(rng=seed)
            sdd.tl.schirm_network(adata, adata.to_df().sum().nlargest(50).index, **options)
            significant.append(len(sdd.get.network(adata, kind="direct", fdr=0.05)))
        print(f"False edges under a mild treatment, with options {options}: {significant}")


if __name__ == "__main__":
    for run, scenarios in ((measure_edges, EDGES), (measure_changes, CHANGES)):
        table = {
            name: pd.DataFrame(run(seed, each) for seed in range(SEEDS)).mean() for name, each in scenarios.items()
        }
        print(pd.DataFrame(table).T.round(3).to_string(), end="\n\n", flush=True)
    measure_mild_treatment()
