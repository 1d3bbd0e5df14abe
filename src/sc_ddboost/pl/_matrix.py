"""Expression values for plots, from the current matrix, which may have been subset or log-transformed since the fit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from .._core.totals import sum_counts
from .._inputs import Expression, find_names, read_expression
from .._inputs.validation import MIN_GENES
from .._results.ddboost import Genes
from .._results.subtypes import read_size_factors
from .._stats.size_factors import compute_gene_weights, compute_weighted_totals
from ._comparison import PlotComparison


@dataclass(frozen=True)
class PlotMatrix:
    """A matrix and its size factors."""

    expression: Expression
    size_factor: np.ndarray
    #: The natural log of the base, if the values are log(1 + x).
    log_base: float | None
    is_count_data: bool

    @classmethod
    def read(cls, adata: AnnData, key: str, params: Mapping[str, Any], layer: str | None, use_raw: bool) -> PlotMatrix:
        """Open the matrix of the fit, or the one that `layer` or `use_raw` selects.

        Counts are divided by the stored size factors, which stay valid if genes are removed. Normalized values, and the
        counts of a result without stored size factors, get estimated ones. Logarithms are only inverted.
        """
        source = {name: params[name] for name in ("layer", "use_raw", "gene_symbols", "size_factor_key")}
        if layer is not None or use_raw:
            source |= {"layer": layer, "use_raw": use_raw}
        expression = read_expression(adata, **source)
        totals, size_factor = sum_counts(expression.counts), np.ones(adata.n_obs)
        if totals.scale == "logged":
            return cls(expression, size_factor, np.log(adata.uns.get("log1p", {}).get("base") or np.e), False)
        if totals.scale in ("negative", "not finite"):
            totals = expression.totals  # raises, and names the layers that hold counts
        if totals.scale != "normalised" and (stored := read_size_factors(adata, key)) is not None:
            return cls(expression, stored, None, totals.scale == "counts")
        if expression.user_size_factors is not None:
            size_factor = expression.user_size_factors
        elif np.count_nonzero(totals.gene) >= MIN_GENES:
            size_factor = compute_weighted_totals(
                expression.counts, compute_gene_weights(totals.gene / np.count_nonzero(totals.cell))
            )
        size_factor = np.where(size_factor > 0, size_factor / size_factor[size_factor > 0].mean(), 1)
        return cls(expression, size_factor, None, totals.scale == "counts")

    def read_normalized(self, cells: np.ndarray, genes: np.ndarray | None = None) -> sparse.csr_array:
        """Read `cells` (a mask) and `genes` (column indices), divided by the size factors."""
        rows = self.expression.counts.select(cells, genes).astype(float)
        if self.log_base is not None:
            return (rows * self.log_base).expm1()
        return sparse.diags_array(1 / self.size_factor[cells]) @ rows

    def select_genes(self, comparison: PlotComparison, genes: int | str | Sequence[str]) -> pd.DataFrame:
        """Tabulate the named genes, or that many top-ranked genes, with the `column` of each in the matrix.

        Top-ranked genes are the significant ones, if there are any. Untested genes have NaN.
        """
        table = comparison.genes.assign(column=self._find_columns(comparison.result.genes)[comparison.genes["row"]])
        table = table[table["column"] >= 0]
        if not isinstance(genes, Integral):
            columns = pd.unique(find_names(genes, self.expression.genes))  # type: ignore[arg-type]
            selected = table.set_index("column").reindex(columns).rename_axis("column").reset_index()
            selected = selected.set_axis(self.expression.genes[columns])
        else:
            selected = (table[table["is_dd"]] if table["is_dd"].any() else table).head(max(int(genes), 0))
        if selected.empty:
            raise ValueError("There is no gene to draw: `genes` is empty, or the AnnData has none of the tested genes.")
        return selected

    def _find_columns(self, stored: Genes) -> np.ndarray:
        """Return the stored genes' columns: their stored indices if still valid, else by unique name, else -1."""
        current_names, names = self.expression.var.index, pd.Index([str(name) for name in stored.var_name])
        if stored.position.max() < len(current_names) and (current_names[stored.position] == names).all():
            return stored.position
        unique_indices = np.flatnonzero(~current_names.duplicated(keep=False))
        return np.where(
            names.duplicated(keep=False),
            -1,
            np.append(unique_indices, -1)[current_names[unique_indices].get_indexer(names)],
        )
