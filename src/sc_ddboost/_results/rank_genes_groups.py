"""A differential distribution result in the stored form of `scanpy.tl.rank_genes_groups`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from .._stats.fdr import select_significant_genes
from .contrast import name_reference
from .ddboost import DDBoostResult, get_error_rates
from .parameters import CountSource

#: scanpy's fields, with their values for an untested gene. Its plots need a row for every gene.
UNTESTED_VALUES = {"scores": 0.0, "logfoldchanges": 0.0, "pvals": 1.0, "pvals_adj": 1.0}


def build_rank_genes_groups(
    result: DDBoostResult, comparisons: Sequence[int], var_names: pd.Index, groupby: str, source: CountSource
) -> dict[str, Any]:
    """Return scanpy's record arrays, with a field for each of `comparisons` and a row for each of `var_names`."""
    tables = [_rank_genes(result, index, var_names) for index in comparisons]
    groups = [result.group_names[index] for index in comparisons]
    reference = name_reference(result, comparisons[0])
    params = {"groupby": groupby, "reference": reference, "method": "ddboost", "corr_method": "posterior"}
    exported: dict[str, Any] = {"params": params | {"use_raw": bool(source.use_raw), "layer": source.layer}}
    for name, dtype in {"names": object, **dict.fromkeys(UNTESTED_VALUES, float)}.items():
        columns = [table[name].to_numpy(dtype) for table in tables]
        exported[name] = np.rec.fromarrays(columns, dtype=np.dtype([(group, dtype) for group in groups]))
    return exported


def _rank_genes(result: DDBoostResult, comparison: int, var_names: pd.Index) -> pd.DataFrame:
    table = result.build_gene_table(comparison).set_axis(pd.Index(result.genes.var_name, dtype=object))
    rates = get_error_rates(table)
    is_eligible = select_significant_genes(rates.to_numpy(), target_fdr=1)
    columns = table["score"], table["log2fc"], rates, table["fdr"].where(is_eligible, 1)
    ranked = pd.DataFrame(
        dict(zip(UNTESTED_VALUES, (column.to_numpy() for column in columns), strict=True)), table.index
    )
    # Repeated names are matched in their order.
    ranked = ranked.set_axis(_number_repeats(table.index)).reindex(_number_repeats(var_names))
    ranked = ranked.fillna(UNTESTED_VALUES).assign(names=var_names.to_numpy(object))
    return ranked.sort_values("scores", ascending=False, kind="stable")


def _number_repeats(names: pd.Index) -> pd.MultiIndex:
    values = pd.Series(names.to_numpy(object))
    return pd.MultiIndex.from_arrays([values, values.groupby(values).cumcount()])
