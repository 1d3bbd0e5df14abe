"""Differential distribution results as tables."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from .._inputs import build_unknown_name_error
from .._inputs.validation import check_fdr
from .._results.contrast import name_reference
from .._results.ddboost import DDBoostResult, get_error_rates, sort_gene_table
from .._results.renaming import read_ddboost_result
from .._stats.fdr import compute_cumulative_fdr, select_significant_genes


def _stack_groups(result: DDBoostResult, group: object, build_table: Callable[[int], pd.DataFrame]) -> pd.DataFrame:
    """Tabulate one comparison, or stack them all under a `group` column."""
    names = result.group_names
    indices = range(len(names)) if group is None else [result.find_group(group)]
    tables = [build_table(index) for index in indices]
    stacked = pd.concat(tables)
    if len(tables) > 1:
        stacked.insert(0, "group", pd.Categorical.from_codes(np.repeat(indices, list(map(len, tables))), names))
        stacked.attrs = {"reference": str(result.reference)}
    else:
        stacked.attrs = {"reference": name_reference(result, indices[0]), "group": names[indices[0]]}
    return stacked


def check_subtype_results(result: DDBoostResult) -> None:
    """Raise if the model has no tests within subtypes."""
    if result.params["model"] == "paper":
        raise ValueError('`model="paper"` assumes that nothing changes within a subtype. Fit `model="full"` for that.')


def dd_genes(
    adata: AnnData,
    *,
    group: str | int | None = None,
    subtype: str | int | None = None,
    fdr: float | None = None,
    min_log2fc: float = 0.0,
    require_direction: bool = True,
    fdr_scope: Literal["group", "all"] = "group",
    key: str = "ddboost",
) -> pd.DataFrame:
    """Tabulate the tested genes, sorted by significance.

    Parameters
    ----------
    adata
        With a result of :func:`~sc_ddboost.tl.ddboost`.
    group
        One of the compared groups, or a name in `contrast`. With several and `None`, they are stacked under a `group`
        column.
    subtype
        Test the change within this subtype, on its own evidence.
    fdr
        Return only the genes that are significant at this false discovery rate.
    min_log2fc
        Test whether the fold change exceeds this size. `prob`, `lfsr`, `fdr` and `is_dd` then refer to that claim.
    require_direction
        Whether `fdr` and `is_dd` follow from `lfsr`, so that a wrong sign is a false discovery. Otherwise they follow
        from `prob`, as they always do for `model="paper"` and for results of format version 1.
    fdr_scope
        `"group"` controls the FDR within each group, and `"all"` over the genes of all groups together.
    key
        The `key_added` of the fit.

    Returns
    -------
    By gene, the `.var` columns of :func:`~sc_ddboost.tl.ddboost` without their prefix; `log2fc_lower` and
    `log2fc_upper` (95%); and the normalized means `mean_reference` and `mean_group` with their unshrunk `log2fc_raw`.
    With `subtype`: `prob`, `lfsr`, `fdr`, `is_dd`, `score`, `log2fc` with its interval, and the fractions of expressing
    cells, `expressing_reference` and `expressing_group`. `.attrs` names the contrast.
    """
    result = read_ddboost_result(adata, key)
    if fdr is not None:
        check_fdr(fdr)
    if not min_log2fc >= 0:
        raise ValueError(f"`min_log2fc` applies to both directions, and must be at least 0; got {min_log2fc!r}.")
    if fdr_scope not in ("group", "all"):
        raise build_unknown_name_error("`fdr_scope`", fdr_scope, ("group", "all"))
    if subtype is not None:
        check_subtype_results(result)
    subtype_index = None if subtype is None else result.find_subtype(subtype, key)
    build_table = partial(
        result.build_gene_table,
        fdr=fdr,
        subtype=subtype_index,
        min_log2fc=min_log2fc,
        require_direction=require_direction,
    )
    if fdr_scope == "all":
        rates = np.array([get_error_rates(build_table(index)) for index in range(len(result.groups))])
        overall_fdr = compute_cumulative_fdr(rates)
        is_significant = select_significant_genes(rates, target_fdr=fdr or result.params["fdr"])

    def select_genes(index: int) -> pd.DataFrame:
        table = build_table(index)
        if fdr_scope == "all":
            table = table.assign(fdr=overall_fdr[index], is_dd=is_significant[index])
        return sort_gene_table(table if fdr is None else table[table["is_dd"]])

    return _stack_groups(result, group, select_genes)


def subtype_effects(adata: AnnData, *, group: str | int | None = None, key: str = "ddboost") -> pd.DataFrame:
    """Tabulate each gene's change in every subtype, and test whether the subtypes respond differently.

    Parameters
    ----------
    adata, group, key
        As in :func:`~sc_ddboost.get.dd_genes`.

    Returns
    -------
    One row for each `gene` and each `subtype` in which it was tested, with the most subtype-specific genes first. The
    columns are those of :func:`~sc_ddboost.get.dd_genes` with `subtype`, and:

    `specific_prob`, `specific_fdr`
        The probability that the gene's fold change differs among the subtypes that express it, and the FDR over genes.
        Both are NaN for results of format version 1.
    """
    result = read_ddboost_result(adata, key)
    check_subtype_results(result)
    n_subtypes, n_genes = len(result.subtypes), len(result.gene_index)

    def build_table(index: int) -> pd.DataFrame:
        if (local_fdr := result.get_specific_local_fdr(index)) is None:
            local_fdr = np.full(n_genes, np.nan)
        specific = {"specific_prob": 1 - local_fdr, "specific_fdr": compute_cumulative_fdr(local_fdr)}
        table = pd.concat([result.build_gene_table(index, subtype=k).assign(**specific) for k in range(n_subtypes)])
        table.insert(
            0, "subtype", pd.Categorical.from_codes(np.arange(n_subtypes).repeat(n_genes), result.subtype_names)
        )
        rows = (np.argsort(local_fdr, kind="stable")[:, None] + n_genes * np.arange(n_subtypes)).ravel()
        return table.iloc[rows].dropna(subset="prob").reset_index()

    return _stack_groups(result, group, build_table).reset_index(drop=True)


def composition(adata: AnnData, *, group: str | int | None = None, key: str = "ddboost") -> pd.DataFrame:
    """Tabulate the subtypes' proportions in the reference and in a group.

    Parameters
    ----------
    adata, group, key
        As in :func:`~sc_ddboost.get.dd_genes`.

    Returns
    -------
    By subtype:

    `cells_reference`, `proportion_reference`, `lower_reference`, `upper_reference`
        Cells, and their proportion with a 95% interval; likewise for `_group`. With replicates, the mean over samples.
    `log2fc`
        The change of the proportion, adjusted for pairs and covariates.
    `prob`
        The probability that this subtype's proportion changed.
    `block`
        Subtypes with the same value more likely than not keep their total proportion.
    `prob_any`
        The probability that composition changed at all.
    """
    result = read_ddboost_result(adata, key)
    stored, samples = result.composition, result.samples

    def build_table(index: int) -> pd.DataFrame:
        columns = {}
        for code, side in enumerate(("reference", "group")):
            columns[f"cells_{side}"] = samples.cells[samples.side[index] == code].sum(0)
            intervals = {"proportion": stored.proportion, "lower": stored.lower, "upper": stored.upper}
            columns |= {f"{name}_{side}": values[index, code] for name, values in intervals.items()}
        columns |= {"log2fc": stored.log2fc[index], "prob": stored.prob_subtype_changed[index]}
        columns |= {"block": stored.block[index], "prob_any": stored.prob_changed[index]}
        return pd.DataFrame(columns, index=pd.Index(result.subtype_names, name="subtype"))

    return _stack_groups(result, group, build_table)
