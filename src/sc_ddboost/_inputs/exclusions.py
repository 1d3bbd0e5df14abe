"""Features and cells that the annotations mark as not part of an expression analysis."""

import numpy as np
import pandas as pd
from anndata import AnnData

from .annotations import convert_to_labels, read_column

FEATURE_TYPE_COLUMNS = ("feature_types", "feature_type", "modality")
GENE_EXPRESSION_TYPES = frozenset({"gene expression", "gene_expression", "gex", "rna"})
#: CELLxGENE sets this column to false for a cell that also occurs in another data set.
PRIMARY_DATA_COLUMN = "is_primary_data"


def find_other_features(var: pd.DataFrame) -> tuple[np.ndarray, str]:
    """Return a mask of the antibodies, guides, peaks and other non-RNA features, and a warning that counts them."""
    for name in var.columns.intersection(FEATURE_TYPE_COLUMNS):
        types = convert_to_labels(read_column(var, name, ".var"))
        is_rna = np.array([level.casefold() in GENE_EXPRESSION_TYPES for level in types.categories], bool)
        if is_rna.any() and not is_rna.all():
            is_other = np.append(~is_rna, False)[types.codes]
            counts = types[is_other].remove_unused_categories().value_counts()
            summary = ", ".join(f"{count} {level!r}" for level, count in counts.items())
            return is_other, f"Excluding the features whose `.var[{name!r}]` is not gene expression: {summary}."
    return np.zeros(len(var), bool), ""


def find_repeated_cells(adata: AnnData) -> np.ndarray:
    """Return a mask of the non-primary cells. It is empty if no cell is primary, as in a re-published subset."""
    if PRIMARY_DATA_COLUMN not in adata.obs.columns:
        return np.zeros(adata.n_obs, bool)
    flags = convert_to_labels(read_column(adata.obs, PRIMARY_DATA_COLUMN))
    is_repeated = np.asarray(flags.isin(["False", "FALSE", "false", "0"]))
    return is_repeated & ~is_repeated.all()
