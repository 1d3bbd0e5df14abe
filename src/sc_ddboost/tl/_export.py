"""The export of a fit in the format of `scanpy.tl.rank_genes_groups`."""

import pandas as pd
from anndata import AnnData

from .._inputs import read_categorical, read_column
from .._results.contrast import FormulaContrast, name_reference
from .._results.ddboost import DDBoostResult
from .._results.parameters import CountSource
from .._results.rank_genes_groups import build_rank_genes_groups
from .._results.renaming import read_ddboost_result
from .._results.storage import check_writable, write_results


def export_rank_genes_groups(
    adata: AnnData,
    *,
    group: str | int | None = None,
    key: str = "ddboost",
    key_added: str = "rank_genes_groups",
    copy: bool = False,
) -> AnnData | None:
    """Store a fit where `scanpy.pl.rank_genes_groups_*` and `scanpy.get.rank_genes_groups_df` read it.

    Parameters
    ----------
    adata
        With a result of :func:`~sc_ddboost.tl.ddboost`.
    group
        The comparison to export. By default all, but a formula with several contrasts needs one.
    key
        The `key_added` of the fit.
    key_added
        The key in `.uns`, which scanpy's functions take as `key`.
    copy
        Whether to return a copy with the results, and leave `adata` unchanged.

    Returns
    -------
    The copy if `copy=True`, else `None`. Sets:

    `.uns["rank_genes_groups"]`
        `names` (from `.var_names`) in decreasing order of `scores`, and `logfoldchanges`. The model has no p-values:
        `pvals` holds `lfsr`, and `pvals_adj` the least target FDR at which the gene is significant. Untested genes
        have a score of 0 and error rates of 1.
    `.obs["rank_genes_groups_group"]`
        The conditions by which scanpy groups the cells, unless `condition_key` is a categorical column of those labels.
    """
    check_writable(adata, key_added, copy=copy)
    result = read_ddboost_result(adata, key)
    if key_added == key:
        raise ValueError(f"`key_added={key_added!r}` would replace the fit. Use another name.")
    comparisons = range(len(result.groups)) if group is None else [result.find_group(group)]
    groupby, obs = result.params["condition_key"], None
    labels = read_categorical(adata, groupby) if groupby else _label_formula_conditions(adata, result, key, comparisons)
    if not groupby or not _has_categories(read_column(adata.obs, groupby), labels.categories):
        groupby = f"{key_added}_group"
        obs = {groupby: labels}
    source = CountSource.from_result(result)
    var_names = adata.raw.var_names if source.use_raw and adata.raw is not None else adata.var_names
    exported = build_rank_genes_groups(result, comparisons, var_names, groupby, source)
    return write_results(adata, copy=copy, uns={key_added: exported}, obs=obs, stale=[f"dendrogram_{key_added}_group"])


def _has_categories(column: pd.Series, labels: pd.Index) -> bool:
    return isinstance(column.dtype, pd.CategoricalDtype) and set(column.cat.categories) == set(labels)


def _label_formula_conditions(
    adata: AnnData, result: DDBoostResult, key: str, comparisons: range | list[int]
) -> pd.Categorical:
    """Label each cell as the reference or the group of the only comparison, or as neither."""
    if len(comparisons) > 1:
        raise ValueError(
            f"Each contrast of `design` divides the cells differently. Pass one as `group`: {result.group_names}."
        )
    (index,) = comparisons
    contrast = FormulaContrast.from_result(result, index)
    assert contrast is not None
    codes = contrast.read_cell_conditions(adata, read_categorical(adata, f"{key}_subtype").codes >= 0)
    return pd.Categorical.from_codes(codes, [name_reference(result, index), result.group_names[index]])
