"""G1 against G2M in the mouse stem cells of Buettner et al. 2015: both DD models beside Wilcoxon's test."""

import argparse
from pathlib import Path

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import scanpy as sc

import sc_ddboost as sdd

#: The genes of the scDDboost paper's Figure 1. The file lacks the third, Hmmr.
FIGURE_GENES = ["Birc5", "Ckap2"]
MODELS = ("full", "paper")


def call_genes(adata, key, reference, group, seed):
    """Return each method's genes at 5% FDR. The fits stay in `adata`, under the models' names."""
    calls = {}
    for model in MODELS:
        sdd.tl.ddboost(adata, key, reference=reference, groups=group, model=model, key_added=model, rng=seed, n_jobs=-1)
        calls[model] = set(sdd.get.dd_genes(adata, fdr=0.05, key=model).index)
    normalized = adata.copy()
    sc.pp.normalize_total(normalized)
    sc.pp.log1p(normalized)
    sc.tl.rank_genes_groups(normalized, key, groups=[group], reference=reference, method="wilcoxon")
    return calls | {"Wilcoxon": set(sc.get.rank_genes_groups_df(normalized, group, pval_cutoff=0.05)["names"])}


def count_null_calls(cells, n_splits):
    """Count the significant genes when the cells of one phase are split in two at random."""
    call_counts = []
    for seed in range(n_splits):
        cells.obs["half"] = pd.Categorical(np.random.default_rng(seed).permutation(np.resize(["a", "b"], cells.n_obs)))
        call_counts.append({method: len(genes) for method, genes in call_genes(cells, "half", "a", "b", seed).items()})
    return pd.DataFrame(call_counts)


def draw_figure(adata, table, path):
    figure, axes = plt.subplots(2, 3, figsize=(12, 7.4), layout="constrained")
    for gene, ax in zip([*FIGURE_GENES, None], axes[0], strict=True):  # None draws the top-ranked gene
        sdd.pl.distributions(adata, gene, key="full", ax=ax, show=False)
    ax, shared = axes[1, 0], table["shared with Wilcoxon"]
    ax.bar(table.index, shared, color="#B0B0B0", label="also significant by Wilcoxon")
    bars = ax.bar(
        table.index, table["significant"] - shared, bottom=shared, color="#009E73", label="not significant by Wilcoxon"
    )
    ax.bar_label(bars, table["significant"])
    ax.set(title="Significant genes at 5% FDR", ylim=(0, 1.35 * table["significant"].max()))
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False, loc="upper right")
    for model, ax in zip(MODELS, axes[1, 1:], strict=True):
        sdd.pl.proportions(adata, key=model, ax=ax, show=False)
        ax.set_title(f'model="{model}": {ax.get_title()}')
    figure.savefig(path, dpi=80)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="buettner_cellcycle.h5ad")
    parser.add_argument("--splits", type=int, default=5, help="random splits of the G1 cells")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--figures", type=Path, help="output directory for the figure")
    args = parser.parse_args()

    adata = ad.read_h5ad(args.path)
    adata = adata[adata.obs["phase"] != "S"].copy()
    sc.pp.filter_genes(adata, min_cells=1)
    calls = call_genes(adata, "phase", "G1", "G2M", args.seed)
    null_counts = count_null_calls(adata[adata.obs["phase"] == "G1"].copy(), args.splits)
    rows = {
        method: {
            "subtypes": adata.uns[method]["params"]["n_subtypes"] if method in MODELS else "",
            "significant": len(genes),
            "shared with Wilcoxon": len(genes & calls["Wilcoxon"]),
            "Figure 1 genes": ", ".join(gene for gene in FIGURE_GENES if gene in genes),
            "significant in random splits": ", ".join(map(str, null_counts.get(method, []))),
        }
        for method, genes in calls.items()
    }
    table = pd.DataFrame.from_dict(rows, orient="index")
    print(f"{adata.n_obs} cells, {adata.n_vars} genes\n{table.to_string()}")
    if args.figures:
        draw_figure(adata, table, args.figures / "dd_cell_cycle.png")


if __name__ == "__main__":
    main()
