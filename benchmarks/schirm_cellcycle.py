"""The SCHiRM paper's ROC on real cells (its Figure 5b), on the mouse stem cells of Buettner et al. 2015.

The target is a cell-cycle gene. Other genes of that list are the positives, and genes outside it the negatives.
The file is rich in cell-cycle genes beyond the list, so a negative must also not differ between the sorted phases.
"""

import argparse
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
from schirm_peers import SETTINGS, compare_methods, compute_auroc, draw_roc, tabulate_by_setting
from scipy import stats

CELL_CYCLE = (
    "AURKA E2F5 CCNE1 CDC25A CDC6 CDKN1A CDKN3 E2F1 MCM2 MCM6 NPAT PCNA BRCA1 BRCA2 CCNG2 CDKN2C DHFR PLK1 MSH2 NASP "
    "RRM1 RRM2 TYMS CCNA2 CCNF CENPF TOP2A BIRC5 BUB1 BUB1B CCNB1 CCNB2 CDC20 CDC25B CDC25C CDKN2D CENPA CKS2"
)
#: A negative is one of the genes nearest to a listed gene in mean and detection rate, so that neither identifies it.
N_NEIGHBOURS = 10


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="buettner_cellcycle.h5ad")
    parser.add_argument("--repeats", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--figures", type=Path, help="output directory for the figure")
    args = parser.parse_args()
    rng = np.random.default_rng(args.seed)

    adata = ad.read_h5ad(args.path)
    counts = adata.to_df()
    adata.obs["size_factor"] = counts.sum(axis=1) / counts.sum(axis=1).mean()
    expression_ranks = pd.DataFrame({"mean": counts.mean(), "detected": (counts > 0).mean()}).query("mean > 0").rank()
    is_cell_cycle_gene = expression_ranks.index.str.upper().isin(CELL_CYCLE.split())
    positives, others = expression_ranks.index[is_cell_cycle_gene], expression_ranks[~is_cell_cycle_gene]
    rates = counts[others.index].div(adata.obs["size_factor"], axis=0)
    phases = [group for _, group in rates.groupby(adata.obs["phase"], observed=True)]
    others = others[stats.kruskal(*phases).pvalue > 0.05]
    matched = {
        gene: (others - expression_ranks.loc[gene]).abs().sum(axis=1).nsmallest(N_NEIGHBOURS).index
        for gene in positives
    }
    negatives = pd.unique(np.concatenate(list(matched.values())))
    print(f"{adata.n_obs} cells, {len(positives)} cell-cycle genes and {len(negatives)} matched genes")

    tables = []
    for m, n_active in SETTINGS.items():
        for _ in range(args.repeats):
            target, *active = rng.choice(positives, 1 + n_active, replace=False)
            table = compare_methods(adata, target, [*active, *rng.choice(negatives, m - n_active, replace=False)])
            tables.append(table.assign(active=table["regulator"].isin(active)))
            del adata.uns["schirm"]
    results = pd.concat(tables, ignore_index=True)
    table = tabulate_by_setting(results, compute_auroc)
    print(f"AUROC\n{pd.concat([table, table.mean().to_frame('mean').T]).round(3).to_string()}")
    if args.figures:
        draw_roc(results, args.figures / "schirm_roc_cellcycle.png")


if __name__ == "__main__":
    main()
