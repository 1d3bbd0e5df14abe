"""Checks of a differential distribution fit, as tables."""

from typing import Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from .._inputs import build_unknown_name_error
from .._inputs.annotations import join_levels
from .._results.ddboost import DDBoostResult
from .._results.renaming import read_ddboost_result

#: The tolerated error in a gene's fraction of zeros, and the tolerated ratio of 1 + dispersion between subtypes.
ZERO_FRACTION_TOLERANCE, MAX_DISPERSION_RATIO = 0.05, 2.0
#: A check of the summary is poor below its threshold. These are conventions, not significance tests.
THRESHOLDS = {
    "negative_binomial_fit": 0.9,
    "constant_shape": 0.75,
    "clustering_agreement": 0.5,
    "list_agreement": 0.5,
    "sample_weight": 0.25,
}


def diagnostics(
    adata: AnnData,
    *,
    table: Literal["summary", "genes", "clusterings", "n_subtypes", "samples"] = "summary",
    key: str = "ddboost",
) -> pd.DataFrame:
    """Check the assumptions of a fit, and how much it depends on the clustering.

    Parameters
    ----------
    adata, key
        As in :func:`~sc_ddboost.get.dd_genes`.
    table
        Which table to return.

    Returns
    -------
    `"summary"`
        One `value` for each check, with its `meaning`, its `threshold`, and whether it `is_poor`: below that
        threshold. The value is NaN where a check does not apply. `sample_weight` is listed if the result has weights.
    `"genes"`
        By gene: `mean`, `dispersion`, the fractions `zeros_observed` and `zeros_expected`, and `dispersion_lowest` and
        `dispersion_highest` among the subtypes that express it well.
    `"clusterings"`
        By randomized clustering: its `adjusted_rand` index with the subtypes.
    `"n_subtypes"`
        By number of subtypes: the `calls` of all groups, how many are `shared` with the result, the `jaccard`
        index, and which number was `chosen`. Only the composition part is fitted again, on one clustering.
    `"samples"`
        One row per sample: its level of `sample_key` as `sample`, its `condition` (after `design`, its values of the
        variables), `n_cells`, and its `weight` relative to a typical sample. A sample that deviates in many genes has
        a low weight. It is NaN without `sample_key`, and for results of format version 1.
    """
    result = read_ddboost_result(adata, key)
    if table not in TABLE_BUILDERS:
        raise build_unknown_name_error("table", table, TABLE_BUILDERS)
    return TABLE_BUILDERS[table](result)


def _build_gene_table(result: DDBoostResult) -> pd.DataFrame:
    names = ("mean", "dispersion", "zeros_observed", "zeros_expected", "dispersion_lowest", "dispersion_highest")
    return pd.DataFrame({name: result.diagnostics.genes[name] for name in names}, index=result.gene_index)


def _build_clustering_table(result: DDBoostResult) -> pd.DataFrame:
    return pd.DataFrame({"adjusted_rand": result.diagnostics.agreement}).rename_axis("draw")


def _build_n_subtypes_table(result: DDBoostResult) -> pd.DataFrame:
    stored, n_calls = result.diagnostics, result.count_significant_genes(require_direction=False).sum()
    table = pd.DataFrame({"calls": stored.n_calls, "shared": stored.n_shared}, index=stored.n_subtypes)
    table.loc[len(result.subtypes)] = n_calls
    table["jaccard"] = (table["shared"] / (table["calls"] + n_calls - table["shared"])).fillna(1.0)
    return table.assign(chosen=table.index == len(result.subtypes)).sort_index().rename_axis("n_subtypes")


def has_sample_weights(result: DDBoostResult) -> bool:
    """Test whether the result has replicates and stores their weights."""
    return bool(result.params["sample_key"] and np.isfinite(result.samples.weight).any())


def _build_sample_table(result: DDBoostResult) -> pd.DataFrame:
    samples = result.samples
    if result.params["condition_key"] is None and samples.variables is not None:
        conditions = join_levels(result.current_variables)
    else:
        is_member = samples.side == 1
        conditions = list(np.where(is_member.any(0), result.groups[is_member.argmax(0)], result.reference))
    weight = samples.weight if has_sample_weights(result) else np.nan
    return pd.DataFrame(
        {"sample": samples.name, "condition": conditions, "n_cells": samples.cells.sum(1), "weight": weight}
    )


def _build_summary(result: DDBoostResult) -> pd.DataFrame:
    genes, by_subtype_count = _build_gene_table(result), _build_n_subtypes_table(result)
    dispersion_ratio = ((1 + genes["dispersion_highest"]) / (1 + genes["dispersion_lowest"])).dropna()
    rows = {
        "negative_binomial_fit": (
            ((genes["zeros_observed"] - genes["zeros_expected"]).abs() < ZERO_FRACTION_TOLERANCE).mean(),
            f"fraction of genes whose fraction of zeros is within {ZERO_FRACTION_TOLERANCE} of the model's",
        ),
        "constant_shape": (
            (dispersion_ratio < MAX_DISPERSION_RATIO).mean(),
            f"fraction of expressed genes whose 1 + dispersion varies < {MAX_DISPERSION_RATIO:g}-fold over subtypes",
        ),
        "clustering_agreement": (
            _build_clustering_table(result)["adjusted_rand"].mean(),
            "mean adjusted Rand index of the randomized clusterings with the subtypes",
        ),
        "list_agreement": (
            by_subtype_count.loc[~by_subtype_count["chosen"], "jaccard"].min(),
            "lowest Jaccard index with the significant genes under adjacent numbers of subtypes",
        ),
    }
    if has_sample_weights(result):
        rows["sample_weight"] = (result.samples.weight.min(), "lowest weight of a sample, relative to a typical one")
    table = pd.DataFrame.from_dict(rows, orient="index", columns=["value", "meaning"]).rename_axis("check")
    table.insert(1, "threshold", table.index.map(THRESHOLDS))
    table.insert(2, "is_poor", table["value"] < table["threshold"])
    return table


TABLE_BUILDERS = {
    "summary": _build_summary,
    "genes": _build_gene_table,
    "clusterings": _build_clustering_table,
    "n_subtypes": _build_n_subtypes_table,
    "samples": _build_sample_table,
}
