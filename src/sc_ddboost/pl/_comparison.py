"""The comparison that a plot shows, and its cells in the current AnnData."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._inputs import read_categorical
from .._inputs.names import format_names
from .._results.contrast import FormulaContrast
from .._results.ddboost import DDBoostResult, sort_gene_table
from .._results.renaming import read_ddboost_result
from ..get._ddboost import check_subtype_results
from . import _colors
from ._style import MAX_LABEL_LENGTH, escape_label, escape_labels


def read_level_codes(adata: AnnData, key: str, names: list[str]) -> np.ndarray:
    """Return each cell's index in `names`, or -1. Matching by name supports a subset or reordered AnnData."""
    values = read_categorical(adata, key)
    return np.append(pd.Index(names).get_indexer(values.categories), -1)[values.codes]


def read_subtype_codes(adata: AnnData, key: str, labels: list[str]) -> np.ndarray:
    """Return each cell's index in the subtype `labels` of the result under `key`, or -1 if it was not fitted."""
    _check_labels(adata, f"{key}_subtype", labels, slice(None))
    return read_level_codes(adata, f"{key}_subtype", labels)


def _check_labels(adata: AnnData, key: str, names: list[str], fitted_cells: np.ndarray | slice) -> None:
    """Raise if fitted cells have labels that are not in `names`, since a plot would omit them."""
    present = read_categorical(adata, key)[fitted_cells].remove_unused_categories().categories
    if len(unmatched := present.difference(names)):
        raise ValueError(
            f"The labels {format_names(unmatched)} of `.obs[{key!r}]` cannot be matched to those of the fit "
            f"({format_names(names)}): categories were merged, or renamed in a subset. Restore them, or run "
            "`tl.ddboost` again with the new labels."
        )


@dataclass(frozen=True)
class PlotComparison:
    """One group against the reference, or one contrast of a formula; overall or within one subtype."""

    adata: AnnData
    key: str
    result: DDBoostResult
    index: int
    subtype_index: int | None = None

    @classmethod
    def read(cls, adata: AnnData, key: str, group: object, subtype: object = None) -> PlotComparison:
        """Open the comparison of `group`, or by default the one with the most significant genes."""
        result = read_ddboost_result(adata, key)
        if subtype is not None:
            check_subtype_results(result)
        return cls(
            adata,
            key,
            result,
            int(np.argmax(result.count_significant_genes())) if group is None else result.find_group(group),
            None if subtype is None else result.find_subtype(subtype, key),
        )

    @property
    def params(self) -> Mapping[str, Any]:
        """The settings of the fit."""
        return self.result.params

    @cached_property
    def contrast(self) -> FormulaContrast | None:
        """What the comparison tests, if the fit has a `design`."""
        return FormulaContrast.from_result(self.result, self.index)

    @property
    def is_against_rest(self) -> bool:
        """Whether the reference is all the other levels of `condition_key`."""
        return self.params["condition_key"] is not None and self.result.samples.term is not None

    @property
    def group_name(self) -> str:
        """The value of `group` that selects this comparison."""
        return self.result.group_names[self.index]

    @cached_property
    def condition_names(self) -> list[str]:
        """The labels of the cells in the reference and in the group."""
        return (
            [str(self.result.reference), self.group_name] if self.contrast is None else self.contrast.name_conditions()
        )

    @property
    def title(self) -> str:
        """Such as ``stim vs ctrl``, ``effect of age``, or ``stim vs ctrl (wild type)``."""
        reference, group = escape_labels(self.condition_names)
        stratum = "" if self.contrast is None else self.contrast.name_stratum()
        suffix = f" ({escape_label(stratum)})" if stratum else ""
        if self.condition_names[1] != self.group_name:
            return f"effect of {escape_label(self.group_name)}{suffix}"
        separator = " " if len(group + reference + suffix) <= MAX_LABEL_LENGTH else "\n"
        return f"{group}{separator}vs {reference}{suffix}"

    @property
    def subtype_suffix(self) -> str:
        """Such as `` in B cells``; empty for the overall comparison."""
        if self.subtype_index is None:
            return ""
        name = self.subtypes[self.subtype_index]
        return f" in {'subtype ' * name.isdigit()}{escape_label(name)}"

    @property
    def unit_suffix(self) -> str:
        """The qualifier of a fold change that is not a difference between two conditions."""
        if self.contrast is None:
            return ""
        return " per unit" if self.contrast.is_slope else " (top coefficient)" * (self.contrast.n_coefficients > 1)

    @property
    def term_range(self) -> float:
        """The factor that converts `log2fc` to the change over the range of a tested numeric variable."""
        return float(np.ptp(self.contrast.term)) if self.contrast is not None and self.contrast.is_slope else 1.0

    @property
    def subtypes(self) -> list[str]:
        """The names of the subtypes."""
        return self.result.subtype_names

    @cached_property
    def genes(self) -> pd.DataFrame:
        """The tested genes sorted by significance, with the `row` at which each is stored."""
        table = self.result.build_gene_table(self.index, subtype=self.subtype_index)
        return sort_gene_table(table.assign(row=np.arange(len(table))))

    def format_gene_count(self) -> str:
        """Return a text such as ``12 DD genes at 5% FDR``."""
        n = int(self.genes["is_dd"].sum())
        return f"{f'{n:,}' if n else 'no'} DD gene{'s' * (n > 1)} at {100 * self.params['fdr']:g}% FDR"

    def get_condition_colors(self) -> list[str]:
        """Return the colors of the reference and of the group."""
        if self.contrast is not None:
            return _colors.get_condition_colors(self.adata, None, self.condition_names)
        names = [str(self.result.reference), *self.result.group_names]
        colors = _colors.get_condition_colors(self.adata, self.params["condition_key"], names)
        return [colors[0], colors[self.index + 1]]

    def get_subtype_colors(self) -> list[str]:
        """Return the colors of the subtypes."""
        return _colors.get_subtype_colors(self.adata, self.key, self.result, self.subtypes)

    def read_cell_codes(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each cell's condition (0 for the reference, 1 for the group, -1 for neither) and its subtype."""
        subtype = read_subtype_codes(self.adata, self.key, self.result.subtype_labels)
        is_fitted, condition_key = subtype >= 0, self.params["condition_key"]
        if self.contrast is not None:
            condition = self.contrast.read_cell_conditions(self.adata, is_fitted)
        elif self.is_against_rest:
            condition = read_level_codes(self.adata, condition_key, [self.group_name]) + 1
        else:
            _check_labels(self.adata, condition_key, [self.condition_names[0], *self.result.groups], is_fitted)
            condition = read_level_codes(self.adata, condition_key, self.condition_names)
        condition = np.where(is_fitted, condition, -1)
        if condition.max(initial=-1) < 0:
            raise ValueError(f"The AnnData has no fitted cell of {format_names(self.condition_names)}.")
        return condition, subtype
