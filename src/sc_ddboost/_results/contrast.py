"""What a contrast of a formula tests, and the labels of the two conditions into which it divides the samples."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from anndata import AnnData

from .._inputs.annotations import is_continuous, join_levels
from .._inputs.formula import Formula, list_variables
from .._inputs.formula_design import OTHER_SAMPLES
from .._inputs.names import format_names
from .._inputs.variables import read_variables
from .ddboost import DDBoostResult
from .encoding import decode_contrast

#: The longest list of levels that labels a condition.
MAX_LABEL_LENGTH = 32


@dataclass(frozen=True)
class FormulaContrast:
    """One comparison of a fit with `design`. Arrays run over its samples."""

    #: All variables that describe samples, with the current names of their levels.
    variables: pd.DataFrame
    tested_keys: list[str]
    #: The other variables that select the compared samples, as the reference genotype does for the effect of
    #: `treatment` in ``~ genotype * treatment``.
    stratum_keys: list[str]
    n_coefficients: int
    #: 0 for the reference, 1 for the group, and -1 for the levels that the contrast does not involve.
    condition: np.ndarray
    #: The regressor that `log2fc` multiplies, if there is one coefficient.
    term: np.ndarray

    @classmethod
    def from_result(cls, result: DDBoostResult, index: int) -> FormulaContrast | None:
        """Describe the comparison `index`, or return None for a fit with `condition_key`."""
        variables, terms = result.samples.variables, result.samples.term
        if result.params["design"] is None or variables is None or terms is None:
            return None
        formula = Formula.parse(result.params["design"])
        text = list(formula.name_contrasts(decode_contrast(result.params["contrast"])).values())[index]
        sample_terms = [term for term in formula.terms if set(term.variables) <= set(variables)]
        matrix = formula.build_matrix(sample_terms, variables)
        rows = formula.build_contrast_rows(text, matrix)
        tested_keys = list_variables(matrix.terms[column] for column in np.flatnonzero(rows.any(0)))
        condition = result.samples.side[index]
        factors = formula.list_factors(variables)
        stratum_keys = [
            key
            for key in formula.list_interacting_variables(tested_keys)[len(tested_keys) :]
            if key in factors and variables[key][condition >= 0].nunique() < variables[key].nunique()
        ]
        return cls(result.current_variables, tested_keys, stratum_keys, len(rows), condition, terms[index])

    @property
    def continuous_key(self) -> str | None:
        """The tested variable that is numeric, if exactly one is."""
        keys = [key for key in self.tested_keys if is_continuous(self.variables[key])]
        return keys[0] if len(keys) == 1 else None

    @property
    def is_slope(self) -> bool:
        """Whether a single coefficient of a single numeric variable is tested."""
        return self.n_coefficients == 1 and self.tested_keys == [self.continuous_key]

    def name_conditions(self) -> list[str]:
        """Label the reference and the group by their values of the tested variables."""
        tables = [self.variables.loc[self.condition == code, self.tested_keys] for code in (0, 1)]
        if (key := self.continuous_key) is not None and len(self.tested_keys) == 1:
            lower, upper = sorted(tables, key=lambda table: table[key].min())
            if lower[key].max() < upper[key].min():
                names = [f"{key} ≤ {lower[key].max():.4g}", f"{key} ≥ {upper[key].min():.4g}"]
                return names if lower is tables[0] else names[::-1]
        levels = [join_levels(table.drop_duplicates().sort_values(self.tested_keys)) for table in tables]
        is_listed = [len(names) == 1 or len(" / ".join(names)) <= MAX_LABEL_LENGTH for names in levels]
        if not any(is_listed):
            return ["lower values of the term", "higher values of the term"]
        return [" / ".join(names) if flag else OTHER_SAMPLES for names, flag in zip(levels, is_listed, strict=True)]

    def name_stratum(self) -> str:
        """Label the compared samples by their values of `stratum_keys`. The label is empty if there are none."""
        table = self.variables.loc[self.condition >= 0, self.stratum_keys]
        return " / ".join(join_levels(table.drop_duplicates())) if self.stratum_keys else ""

    def read_cell_conditions(self, adata: AnnData, is_fitted: np.ndarray) -> np.ndarray:
        """Return each cell's condition, from its values of the tested variables. It is -1 outside `is_fitted`."""
        keys = self.tested_keys + self.stratum_keys
        stored = pd.MultiIndex.from_frame(self.variables[keys].astype(object))
        current = pd.MultiIndex.from_frame(read_variables(adata, keys))
        is_first = ~stored.duplicated()
        rows = stored[is_first].get_indexer(current)
        if (rows[is_fitted] < 0).any():
            raise ValueError(
                f"The values of {format_names(keys)} in `.obs` differ from those of the fit. Restore them, "
                "or run `tl.ddboost` again."
            )
        return np.where(is_fitted, self.condition[is_first][rows], -1)


def name_reference(result: DDBoostResult, index: int) -> str:
    """Label the reference of the comparison `index`. Each contrast of a formula may have its own."""
    if result.reference != OTHER_SAMPLES or (contrast := FormulaContrast.from_result(result, index)) is None:
        return str(result.reference)
    name = contrast.name_conditions()[0]
    return OTHER_SAMPLES if name == result.group_names[index] else name
