"""A design from a formula: its samples, its comparisons, and the checks that they are estimable."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import linalg

from .._stats.design import RANK_TOLERANCE, Comparison, Design
from .annotations import MAX_COVARIATE_LEVELS, find_level, format_level, is_continuous, join_levels
from .design import MIN_GROUP_CELLS, DesignSpecification, LabeledDesign, expand_rows
from .formula import Contrast, Formula, ModelMatrix, Term, list_variables
from .names import build_unknown_name_error, format_names
from .reference import choose_reference, infer_reference
from .variables import encode_combinations, find_cell_variables, read_variables, set_reference

#: The limit on the tested coefficients of all comparisons, each of which is one fit to all samples.
MAX_CONTRASTS = 200
#: With more combinations of the tested factors than this, only the comparisons' conditions define the groups.
MAX_FACTOR_GROUPS = 32
#: The label of the reference, where it is not one level of a factor.
OTHER_SAMPLES = "other samples"


@dataclass(kw_only=True)
class FormulaSpecification(DesignSpecification):
    """A formula, and the contrasts to test."""

    formula: Formula
    contrast: Contrast | None = None
    #: A level of a tested factor, or a level for each of some factors.
    reference: object = None

    def build_design(self, has_counts: np.ndarray | None = None) -> LabeledDesign:
        """Build the design, and check that each contrast is estimable."""
        missing_masks = {
            f"a missing value in {key!r}": self.variables[key].isna().to_numpy() for key in self.variable_keys
        }
        is_used, warnings = self._select_cells(missing_masks, has_counts)
        variables, donor = self.variables[is_used].apply(_remove_unused_levels), self._donor.codes[is_used]
        cell_keys = find_cell_variables(
            variables, donor, discrete=self.formula.discrete_variables, tested=self.tested_keys
        )
        self._check_tested_variables(variables, cell_keys)
        cell_terms = [term for term in self.formula.terms if set(term.variables) & set(cell_keys)]
        sample_keys = [key for key in self.variable_keys if key not in cell_keys]

        # The tested variables come first, so that the samples have the same order as in the short form.
        codes = encode_combinations(
            [*(variables[key] for key in self.tested_keys), donor, *(variables[key] for key in sample_keys)]
        )
        first_cells = np.unique(codes, return_index=True)[1]
        self._check_sample_count(len(first_cells), sample_keys)
        table = variables[sample_keys].iloc[first_cells].reset_index(drop=True)
        matrix = self.formula.build_matrix([term for term in self.formula.terms if term not in cell_terms], table)
        rows = {name: self.formula.build_contrast_rows(text, matrix) for name, text in self._contrasts.items()}
        self._check_matrix(matrix, np.vstack(list(rows.values())))
        comparisons = []
        for row in rows.values():
            comparison = _build_comparison(matrix, row, table, donor[first_cells], self._is_replicated)
            is_compared = self._find_compared_samples(matrix, row, table)
            has_both_conditions = len(set(comparison.is_treatment[is_compared])) == 2
            comparisons.append(replace(comparison, is_described=is_compared) if has_both_conditions else comparison)
        design = Design(
            sample=expand_rows(codes, is_used),
            group=_assign_groups(table[self.tested_keys], comparisons),
            donor=donor[first_cells],
            covariates=np.empty((len(table), 0)),
            replicated=self._is_replicated,
            formula_comparisons=comparisons,
            cell_covariates=self._build_cell_covariates(cell_terms, variables, is_used),
        )
        self._check_replicates(design.cell_group)
        for name, comparison in zip(rows, comparisons, strict=True):
            self._check_comparison(name, comparison, np.bincount(codes))
        names = self._donor.categories[design.donor] if design.replicated else join_levels(table)
        groups = self._name_groups(table, comparisons)
        return LabeledDesign(design, groups, list(names), self._select_subtypes(is_used), warnings, table)

    @cached_property
    def tested_keys(self) -> list[str]:
        """The variables of the tested terms."""
        terms: list[Term | None] = []
        for text in self._contrasts.values():
            if (term := self.formula.find_term(text)) is not None:
                terms.append(term)
                continue
            matrix = self._all_terms_matrix
            terms += [matrix.terms[index] for index in self.formula.build_contrast_rows(text, matrix).nonzero()[1]]
        return list_variables(terms)

    @property
    def variable_keys(self) -> list[str]:
        """The variables of the formula."""
        return list_variables(self.formula.terms)

    @cached_property
    def _contrasts(self) -> dict[str, str]:
        return self.formula.name_contrasts(self.contrast)

    @cached_property
    def _all_terms_matrix(self) -> ModelMatrix:
        """A model matrix that only names the coefficients, from one cell for each value of each variable."""
        variables = self.variables.dropna()
        rows = pd.concat(variables.drop_duplicates(key).head(MAX_COVARIATE_LEVELS) for key in variables)
        return self.formula.build_matrix(self.formula.terms, rows.reset_index(drop=True))

    @cached_property
    def variables(self) -> pd.DataFrame:
        """The variables of all cells. The first level of a factor is its reference."""
        variables = read_variables(self.adata, self.variable_keys)
        factors = {key: variables[key].array for key in variables if not is_continuous(variables[key])}
        named_terms = [self.formula.find_term(text) for text in self._contrasts.values()]
        # The sign of a term's effect depends on its references, which a linear combination names explicitly.
        signed = [key for term in named_terms if term for key in term.variables if key in term.name.split(":")]
        references = self._read_references(factors, list_variables(named_terms) or self.variable_keys)
        for key, values in factors.items():
            if key in references:
                variables[key] = set_reference(values, find_level(values, references[key], key))
            elif key in signed and infer_reference(values) is not None:
                variables[key] = set_reference(values, choose_reference(values, None, key))
        return variables

    def _read_references(self, factors: dict[str, pd.Categorical], candidates: list[str]) -> Mapping[str, object]:
        if self.reference is None:
            return {}
        if isinstance(self.reference, Mapping):
            for key in self.reference.keys() - factors.keys():
                raise build_unknown_name_error("categorical variable in `design` named", key, factors)
            return self.reference
        levels = {key: factors[key].categories for key in candidates if key in factors}
        if keys := [key for key in levels if format_level(self.reference) in levels[key]]:
            return dict.fromkeys(keys, self.reference)
        choices = [level for names in levels.values() for level in names]
        raise build_unknown_name_error("level of a tested factor named", self.reference, choices)

    def _find_compared_samples(self, matrix: ModelMatrix, rows: np.ndarray, table: pd.DataFrame) -> np.ndarray:
        """Return a mask of the samples whose combination of levels has a weight in the estimate of the contrast `rows`.

        The weights are those of least squares without the additive covariates, whose imbalance gives a small weight to
        every sample.
        """
        keys = self.formula.list_interacting_variables(list_variables(matrix.terms[i] for i in rows.nonzero()[1]))
        is_retained = [term is not None and set(term.variables) <= set(keys) for term in matrix.terms]
        scale = np.abs(matrix.values).max(0)
        values = np.column_stack([np.ones(len(table)), (matrix.values / scale)[:, is_retained]])
        weights = np.abs((rows / scale)[:, is_retained] @ np.linalg.pinv(values, RANK_TOLERANCE)[1:])
        has_weight = (weights > np.sqrt(RANK_TOLERANCE) * weights.max(1, keepdims=True)).any(0)
        factors = [table[key] for key in self.formula.list_factors(table) if key in keys]
        levels = encode_combinations([np.zeros(len(table)), *factors])
        return np.isin(levels, levels[has_weight])

    def _check_tested_variables(self, variables: pd.DataFrame, cell_keys: list[str]) -> None:
        for key in self.tested_keys:
            if key in cell_keys:
                raise ValueError(
                    f"`contrast` tests {key!r}, which varies from cell to cell. Such a variable can be adjusted for, "
                    "but not tested. Test its mean in each sample, or bin it, as with `pandas.qcut`."
                )
            if variables[key].nunique() < 2:
                raise ValueError(f"`contrast` tests {key!r}, which has only one value, {variables[key].iloc[0]}.")

    def _check_matrix(self, matrix: ModelMatrix, contrast_rows: np.ndarray) -> None:
        """Raise if the design is rank-deficient, naming the columns of `.obs` and the coefficients that cause it."""
        if len(contrast_rows) > MAX_CONTRASTS:
            raise ValueError(
                f"`contrast` tests {len(contrast_rows)} coefficients, and the limit is {MAX_CONTRASTS}. To compare "
                "many levels with a reference, use `condition_key`."
            )
        scale = np.abs(matrix.values).max(0)
        if not scale.all():
            raise ValueError(
                f"`design={self.formula.text!r}` is rank-deficient: no sample has a value for "
                f"{format_names(np.array(matrix.coefficients)[scale == 0])}. Remove that term, or merge levels."
            )
        null_space = linalg.null_space(np.linalg.qr(matrix.values / scale, mode="r"), RANK_TOLERANCE)
        if not null_space.size:
            return
        indices = np.flatnonzero(np.abs(null_space).max(1) > np.sqrt(RANK_TOLERANCE))
        keys = list_variables(matrix.terms[index] for index in indices)
        cause = f"{format_names(keys)} are confounded" if len(keys) > 1 else f"{format_names(keys)} is not identifiable"
        remedy = "Remove or simplify a term. A variable that is confounded with the tested one cannot be adjusted for."
        if any(matrix.coefficients[index].startswith(("cr(", "cs(", "cc(")) for index in indices):
            remedy = "Give a cubic spline `constraints='center'`, or fewer degrees of freedom."
        elif self.sample_key in keys:
            remedy = f"Remove {self.sample_key!r} from `design`: `sample_key` already gives it a random effect."
        raise ValueError(
            f"`design={self.formula.text!r}` is rank-deficient in {len(matrix.values)} samples: {cause}, as the "
            f"coefficients {format_names(matrix.coefficients[index] for index in indices)} are collinear. {remedy}"
        )

    def _check_comparison(self, name: str, comparison: Comparison, cell_counts: np.ndarray) -> None:
        if (cell_count := int((comparison.described_indicators @ cell_counts).min())) < MIN_GROUP_CELLS:
            raise ValueError(
                f"A condition of the contrast {name!r} has too few cells: {cell_count}, and at least "
                f"{MIN_GROUP_CELLS} are required."
            )
        if comparison.replicated and any(term.residual_df < 1 for term in comparison.split_terms()[0]):
            raise ValueError(
                f"`design={self.formula.text!r}` has 0 residual degrees of freedom for {name!r}: "
                f"{len(comparison.samples)} samples from {len(set(comparison.donor))} levels of {self.sample_key!r} "
                f"determine {comparison.matrix.shape[1]} coefficients of {format_names(self.variable_keys)}. "
                "Add replicates, or remove terms."
            )

    def _build_cell_covariates(
        self, terms: list[Term], variables: pd.DataFrame, is_used: np.ndarray
    ) -> np.ndarray | None:
        if not terms:
            return None
        return expand_rows(
            self.formula.build_matrix(terms, variables).values[:, int(self.formula.has_intercept) :], is_used
        )

    def _name_groups(self, table: pd.DataFrame, comparisons: list[Comparison]) -> list[str]:
        """Label the reference and the comparisons. A factor of two levels is labeled as in the short form."""
        names = list(self._contrasts)
        if len(self.tested_keys) > 1:
            return [OTHER_SAMPLES, *names]
        (key,) = self.tested_keys
        values, condition_codes = table[key], comparisons[0].condition_codes
        if any(((comparison.condition_codes == 0) != (condition_codes == 0)).any() for comparison in comparisons):
            return [OTHER_SAMPLES, *names]
        reference, treated = (values[condition_codes == code].drop_duplicates() for code in (0, 1))
        if is_continuous(values):
            return [f"lower {key}" if reference.max() < treated.min() else OTHER_SAMPLES, *names]
        is_difference = len(reference) == len(treated) == 1 and np.allclose(comparisons[0].ranges, 1)
        if is_difference and not isinstance(self.contrast, Mapping):
            names = list(treated)
        return [reference.iloc[0] if len(reference) == 1 else OTHER_SAMPLES, *names]


def _remove_unused_levels(column: pd.Series) -> pd.Series:
    return column if is_continuous(column) else column.cat.remove_unused_categories()


def _build_comparison(
    matrix: ModelMatrix, rows: np.ndarray, table: pd.DataFrame, donor: np.ndarray, replicated: bool
) -> Comparison:
    comparison = Comparison.from_contrast(matrix.values, rows, donor, replicated=replicated)
    if not np.allclose(comparison.nuisance @ comparison.nuisance.sum(0), 1):
        raise ValueError(
            f"The contrast of {format_names(np.array(matrix.coefficients)[rows.any(0)])} tests a level of expression, "
            "not a difference. Keep the intercept in `design`, or use weights that sum to 0."
        )
    keys = list_variables(matrix.terms[index] for index in rows.nonzero()[1])
    if len(rows) > 1 and len(keys) == 1 and is_continuous(values := table[keys[0]]):  # a curve
        return replace(comparison, is_treatment=(values > values.mean()).to_numpy())
    # Rounding error must not divide the samples that are at the mean.
    position = (comparison.tested - comparison.tested.mean(0)).sum(1)
    is_treatment = position > RANK_TOLERANCE * comparison.ranges.max()
    return replace(comparison, is_treatment=is_treatment) if is_treatment.any() else comparison


def _assign_groups(tested: pd.DataFrame, comparisons: list[Comparison]) -> np.ndarray:
    """Group the samples by the tested factors and by their condition in each comparison."""
    condition_codes = [
        values for comparison in comparisons for values in (comparison.is_treatment, comparison.condition_codes)
    ]
    groups = encode_combinations([*condition_codes, *(tested[key] for key in tested if not is_continuous(tested[key]))])
    return groups if groups.max() < MAX_FACTOR_GROUPS else encode_combinations(condition_codes)
