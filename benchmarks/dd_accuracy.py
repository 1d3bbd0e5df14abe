"""True positive rate and FDR of tl.ddboost beside scanpy's Wilcoxon and pseudobulk PyDESeq2, and its calibration.

python benchmarks/dd_accuracy.py [--seeds N] [--figure FILE.png]
"""

import argparse
import warnings

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import scanpy as sc
from dd_common import TARGET_FDR, compute_rates, print_table
from pydeseq2.dds import DeseqDataSet
from pydeseq2.ds import DeseqStats
from scipy import stats

import sc_ddboost as sdd

BASE_OPTIONS = {"n_cells": 2000, "n_genes": 2000, "depth": 1500, "n_subtypes": 6, "composition": 0, "expression": 0}
DONOR_OPTIONS = {"n_cells": 4000, "n_donors": 4}
DESIGNS = {
    "no change, twice the depth": {"depth_ratio": 2},
    "composition: compensating changes in siblings": {"composition": 0.4},
    "composition: all proportions change": {"proportions": [[0.3, 0.25, 0.2, 0.15, 0.1], [0.2, 0.31, 0.13, 0.2, 0.16]]},
    "composition: siblings, 400 cells, 20,000 counts each": {"n_cells": 400, "depth": 20_000, "composition": 0.6},
    "expression": {"expression": 0.1, "expression_log2fc": 0.7},
    "expression, strong": {"expression": 0.1, "expression_log2fc": 2},
    "shape": {"shape": 0.1},
    "4 donors per condition, no change": DONOR_OPTIONS,
    "4 donors per condition, expression": DONOR_OPTIONS | {"expression": 0.1},
    "4 donors per condition, expression and composition": DONOR_OPTIONS | {"expression": 0.1, "composition": 0.7},
    "4 pairs, expression": DONOR_OPTIONS | {"paired": True, "expression": 0.1, "expression_log2fc": 0.7},
    "2 donors per condition, expression": DONOR_OPTIONS | {"n_donors": 2, "expression": 0.1},
}
N_PSEUDOREPLICATES = 4


def call_ddboost(adata):
    sdd.tl.ddboost(adata, "condition", sample_key="donor" if "donor" in adata.obs else None, fdr=TARGET_FDR)
    return adata.var["ddboost_is_dd"].to_numpy(bool, na_value=False)


def call_without_direction(adata):
    """Select by `prob` from the fit that `call_ddboost` stored."""
    return adata.var_names.isin(sdd.get.dd_genes(adata, fdr=TARGET_FDR, require_direction=False).index)


def call_wilcoxon(adata):
    adata = adata.copy()
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    sc.tl.rank_genes_groups(adata, "condition", reference="control", method="wilcoxon", tie_correct=True)
    return adata.var_names.isin(sc.get.rank_genes_groups_df(adata, "treated", pval_cutoff=TARGET_FDR)["names"])


def call_pydeseq2(adata):
    """Sum all cells of a sample. Without donors, cells are assigned to pseudoreplicates in turn."""
    donor = adata.obs["donor"] if "donor" in adata.obs else np.arange(adata.n_obs) % N_PSEUDOREPLICATES
    pseudobulk = (
        adata.to_df().groupby([adata.obs["condition"].astype(str), pd.Series(donor, adata.obs_names).astype(str)]).sum()
    )
    samples = pseudobulk.index.to_frame(index=False, name=["condition", "donor"]).rename(index=str)
    paired = "donor" in adata.obs and samples["donor"].duplicated().any()
    design = "~ donor + condition" if paired else "~ condition"
    fit = DeseqDataSet(
        counts=pseudobulk.set_axis(samples.index).astype(int), metadata=samples, design=design, quiet=True, n_cpus=1
    )
    fit.deseq2()
    tests = DeseqStats(fit, contrast=["condition", "treated", "control"], alpha=TARGET_FDR, quiet=True, n_cpus=1)
    tests.summary()
    return tests.results_df["padj"] <= TARGET_FDR


def summarize_calls(calls, truths):
    if not np.any(truths):
        return f"{np.sum(calls) / len(calls):.0f} calls"
    return "{:.2f} / {:.2f}".format(*np.mean([compute_rates(*pair) for pair in zip(calls, truths, strict=True)], 0))


def draw_calibration(genes, path):
    _, ax = plt.subplots(figsize=(4.8, 4.4), layout="constrained")
    ax.plot([0, 1], [0, 1], color="0.6", linestyle=":")
    for (name, rows), colour in zip(genes.groupby("cells"), ("#0072B2", "#D55E00"), strict=True):
        bins = rows.groupby(pd.cut(rows["prob"], np.linspace(0, 1, 11), include_lowest=True), observed=True)
        n_true, n_genes = bins["dd"].sum(), bins.size()
        bounds = stats.beta.ppf([[0.025], [0.975]], n_true + 0.5, n_genes - n_true + 0.5)
        ax.errorbar(
            bins["prob"].mean(),
            n_true / n_genes,
            np.abs(bounds - (n_true / n_genes).to_numpy()),
            marker="o",
            color=colour,
            label=name,
        )
    ax.set(xlabel="posterior probability", ylabel="fraction of genes that are truly DD")
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False)
    plt.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--figure", default="calibration.png")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    rows, genes = [], []
    for name, design in DESIGNS.items():
        simulations = [
            sdd.datasets.simulate_dd(**(BASE_OPTIONS | design), rng=100 + seed) for seed in range(arguments.seeds)
        ]
        methods = {
            "sc_ddboost": call_ddboost,
            "`require_direction=False`": call_without_direction,
            "Wilcoxon": call_wilcoxon,
            "PyDESeq2": call_pydeseq2,
        }
        truths = [adata.var["dd"] for adata in simulations]
        rows.append(
            {"design": name}
            | {label: summarize_calls(list(map(method, simulations)), truths) for label, method in methods.items()}
        )
        cells = "with donors" if "n_donors" in design else "independent cells"
        genes += [pd.DataFrame({"prob": a.var["ddboost_prob"], "dd": a.var["dd"], "cells": cells}) for a in simulations]
    print_table(rows)
    draw_calibration(pd.concat(genes, ignore_index=True).dropna(), arguments.figure)


if __name__ == "__main__":
    main()
