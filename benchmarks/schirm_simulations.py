"""The SCHiRM paper's ten simulation settings (its Figures 5a and 6): AUROC and coefficient error of every method."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from schirm_peers import SETTINGS, STYLES, compare_methods, compute_auroc, draw_roc, tabulate_by_setting

import sc_ddboost as sdd

K562_PRIORS = {"log_mu_mean": -1.64, "log_mu_sd": 1.84}


def run_repeat(m, rng):
    while True:
        beta = rng.uniform(-1, 1, m) * (np.arange(m) < SETTINGS[m])
        adata = sdd.datasets.simulate_schirm(beta=beta, beta0=rng.uniform(-1, 1), n_background=0, rng=rng)
        if adata[:, "target"].X.sum():  # no method can fit a target without counts
            break
    table = compare_methods(adata, "target", adata.var_names[:m], K562_PRIORS)
    return table.assign(beta=table["regulator"].map(adata.var["beta"]))


def draw_errors(results, path):
    figure, ax = plt.subplots(figsize=(7, 3.6), layout="constrained")
    active = results[results["active"]].dropna()
    for method, rows in active.groupby("method", sort=False):
        binned = rows.groupby(pd.cut(rows["beta"], np.linspace(-1, 1, 11)), observed=True)[["beta", "error"]].mean()
        colour, line = STYLES[method]
        ax.plot(binned["beta"], binned["error"], line, marker=".", color=colour, label=method.removesuffix(", mean"))
    ax.set(xlabel="true coefficient", ylabel="mean squared error", ylim=(0, None))
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--figures", type=Path, help="output directory for the two figures")
    args = parser.parse_args()
    rng = np.random.default_rng(args.seed)
    results = pd.concat([run_repeat(m, rng) for m in SETTINGS for _ in range(args.repeats)], ignore_index=True)
    results = results.assign(active=results["beta"] != 0, error=(results["estimate"] - results["beta"]) ** 2)
    measures = {
        "AUROC": compute_auroc,
        "mean squared error, all coefficients": lambda rows: rows["error"].mean(),
        "mean squared error, active coefficients": lambda rows: rows.loc[rows["active"], "error"].mean(),
    }
    for name, measure in measures.items():
        table = tabulate_by_setting(results, measure)
        best = table.idxmax(axis=1) if name == "AUROC" else table.idxmin(axis=1)
        print(f"\n{name}\n{table.round(3).assign(best=best).to_string()}")
    if args.figures:
        draw_roc(results, args.figures / "schirm_roc_simulated.png")
        draw_errors(results, args.figures / "schirm_error.png")


if __name__ == "__main__":
    main()
