"""A summary of each comparison of a fit."""

import numpy as np
import pandas as pd
from anndata import AnnData

from .._results.ddboost import get_error_rates
from .._results.renaming import read_ddboost_result
from .._stats.fdr import compute_cumulative_fdr


def groups(adata: AnnData, *, key: str = "ddboost") -> pd.DataFrame:
    """Tabulate which groups differ from the reference, such as the knockouts of a screen.

    Parameters
    ----------
    adata, key
        As in :func:`~sc_ddboost.get.dd_genes`.

    Returns
    -------
    By group, sorted by `n_dd` and then by `prob`:

    `n_cells`
        The group's cells.
    `n_dd`, `n_up`, `n_down`
        Its significant genes at the FDR of the fit, and those with a positive and with a negative `log2fc`.
    `prob`, `fdr`
        A lower bound on the probability that any gene changed (``1 - lfsr`` of the top gene), and the FDR over groups.
    `effect_size`
        The Euclidean norm of the significant genes' `log2fc`.
    `prob_composition`
        The probability that the subtypes' proportions changed.
    """
    result = read_ddboost_result(adata, key)

    def summarize_genes(index: int) -> dict[str, float]:
        genes = result.build_gene_table(index)
        log2fc = genes.loc[genes["is_dd"], "log2fc"].fillna(0)
        counts = {"n_dd": len(log2fc), "n_up": (log2fc > 0).sum(), "n_down": (log2fc < 0).sum()}
        return counts | {"prob": 1 - get_error_rates(genes).min(), "effect_size": np.linalg.norm(log2fc)}

    table = pd.DataFrame(map(summarize_genes, range(len(result.groups))), pd.Index(result.group_names, name="group"))
    table.insert(0, "n_cells", [result.samples.cells[side == 1].sum() for side in result.samples.side])
    table.insert(5, "fdr", compute_cumulative_fdr(1 - table["prob"].to_numpy()))
    table["prob_composition"] = result.composition.prob_changed
    table.attrs = {"reference": str(result.reference)}
    return table.sort_values(["n_dd", "prob"], ascending=False, kind="stable")
