"""The short form of a design: each level of a condition against a reference, with covariates."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from .._stats.design import Comparison, Design
from .annotations import find_level, read_categorical
from .design import MIN_GROUP_CELLS, DesignSpecification, LabeledDesign, expand_rows
from .names import format_names
from .reference import choose_reference
from .replicates import read_replicate_codes
from .variables import check_discrete_condition, encode_combinations, find_cell_variables, read_variables

MAX_GROUPS = 20_000
#: The value of `reference` that compares each group with all other cells, unless a level has that name.
REST = "rest"
#: Each comparison with the rest involves all samples, so its cost grows with the square of the number of groups.
MAX_REST_GROUPS = 200


@dataclass(kw_only=True)
class ConditionSpecification(DesignSpecification):
    """A condition column, and covariates."""

    condition_key: str | None
    groups: object = None
    reference: object = None
    covariates: Sequence[str] = ()
    #: Further covariates, which are categorical even if their labels are numbers.
    batch_keys: Sequence[str] = ()
    #: False for a design that only labels the cells, as for inferring subtypes.
    is_compared: bool = True

    def build_design(self, has_counts: np.ndarray | None = None) -> LabeledDesign:
        """Build the design, and check that each comparison is estimable."""
        condition = self._condition
        missing_masks = {
            f"no label in {self.condition_key!r}": condition.codes < 0,
            **{f"a missing value in {key!r}": values.isna().to_numpy() for key, values in self._covariates.items()},
        }
        is_used, warnings = self._select_cells(missing_masks, has_counts)
        cell_counts = pd.Series(condition[is_used]).value_counts(sort=False)
        if not self.is_compared:
            levels = list(cell_counts[cell_counts > 0].nlargest(len(cell_counts)).index)
            return self._build_labeled_design(levels, is_used, warnings)
        if self.groups is None:
            check_discrete_condition(condition, str(self.condition_key), self._iterate_unit_codes())
        groups = self._choose_groups(cell_counts, warnings)
        labeled = self._compare_groups(groups, cell_counts, is_used, warnings)
        is_confounded = np.array([comparison.confounded for comparison in labeled.design.comparisons])
        if self.groups is None and 0 < is_confounded.sum() < len(groups):
            names = np.array(groups, object)
            warnings.append(
                f"Excluding the groups that are confounded with covariates: {', '.join(names[is_confounded])}."
            )
            labeled = self._compare_groups(list(names[~is_confounded]), cell_counts, is_used, warnings)
        self._check_comparisons(labeled)
        return labeled

    @property
    def tested_keys(self) -> list[str]:
        """The condition column, if there is one."""
        return [] if self.condition_key is None else [self.condition_key]

    @property
    def variable_keys(self) -> list[str]:
        """The condition and the covariates."""
        return [*self.tested_keys, *self.covariates, *self.batch_keys]

    @cached_property
    def variables(self) -> pd.DataFrame:
        """The condition and the covariates of all cells."""
        return self._covariates.assign(**dict.fromkeys(self.tested_keys, self._condition))

    def _compare_groups(
        self, groups: list[str], cell_counts: pd.Series, is_used: np.ndarray, warnings: list[str]
    ) -> LabeledDesign:
        if self.is_against_rest:
            has_other_levels = cell_counts[groups].sum() < cell_counts.sum()
            labeled = self._build_labeled_design([REST] * int(has_other_levels) + groups, is_used, warnings)
            return replace(labeled, design=_compare_with_rest(labeled.design, len(groups)), groups=[REST, *groups])
        return self._build_labeled_design([self._reference_level, *groups], is_used, warnings)

    @cached_property
    def _condition(self) -> pd.Categorical:
        if self.condition_key is None and not self.is_compared:
            return self._single_level
        return read_categorical(self.adata, self.condition_key)

    @cached_property
    def _covariates(self) -> pd.DataFrame:
        batches = {key: read_categorical(self.adata, key) for key in self.batch_keys}
        return read_variables(self.adata, self.covariates).assign(**batches)

    @cached_property
    def is_against_rest(self) -> bool:
        """Whether each group is compared with all other cells."""
        levels = self._condition.categories
        return isinstance(self.reference, str) and self.reference == REST and REST not in levels and len(levels) > 1

    @cached_property
    def _reference_level(self) -> str:
        if self.is_against_rest:
            return REST
        return choose_reference(self._condition, self.reference, str(self.condition_key))

    def _iterate_unit_codes(self) -> Iterator[np.ndarray]:
        """Yield the cells' codes for each candidate unit of replication."""
        yield np.arange(self.adata.n_obs)
        if self._is_replicated:
            yield self._donor.codes
        elif self.sample_key is None:
            yield from read_replicate_codes(self.adata).values()

    def _choose_groups(self, cell_counts: pd.Series, warnings: list[str]) -> list[str]:
        """List the levels that are compared with the reference."""
        condition, reference, requested = self._condition, self._reference_level, self.groups
        if requested is None or (
            isinstance(requested, str) and requested == "all" and "all" not in condition.categories
        ):
            groups = [level for level in condition.categories if level != reference]
            small = [level for level in groups if cell_counts[level] < MIN_GROUP_CELLS]
            if 0 < len(small) < len(groups):
                warnings.append(f"Excluding the groups with fewer than {MIN_GROUP_CELLS} cells: {', '.join(small)}.")
                groups = [level for level in groups if cell_counts[level] >= MIN_GROUP_CELLS]
        else:
            values = np.atleast_1d(np.array(requested, object))
            levels = (find_level(condition, value, str(self.condition_key)) for value in values)
            groups = [level for level in dict.fromkeys(levels) if level != reference]
        if not groups:
            raise ValueError(f"`groups` must name a level other than the reference, {reference!r}.")
        limit, scope = (MAX_REST_GROUPS, " for `reference='rest'`") if self.is_against_rest else (MAX_GROUPS, "")
        if len(groups) > limit:
            raise ValueError(
                f"{len(groups):,} groups exceed the limit of {limit:,}{scope}. Pass them in batches as `groups`."
            )
        reference_count = (
            cell_counts.sum() - cell_counts[groups].max() if self.is_against_rest else cell_counts[reference]
        )
        for level, cell_count in [(reference, reference_count), *cell_counts[groups].items()]:
            if cell_count < MIN_GROUP_CELLS:
                raise ValueError(
                    f"The condition {level!r} has too few cells: {cell_count}, and at least {MIN_GROUP_CELLS} "
                    f"are required. {' '.join(warnings)}".strip()
                )
        return groups

    def _build_labeled_design(self, levels: list[str], is_used: np.ndarray, warnings: list[str]) -> LabeledDesign:
        """Make a group of each of `levels`. Against the rest, the first also holds the cells of all other levels."""
        level_group = pd.Index(levels).get_indexer(self._condition.categories)
        cell_group = np.maximum(level_group, 0 if self.is_against_rest else -1)[self._condition.codes]
        cell_group[~is_used] = -1
        if self.is_compared:
            self._check_replicates(cell_group)
        design = self._assign_samples(cell_group)
        samples = self._donor.categories[design.donor] if design.replicated else np.array(levels, object)[design.group]
        return LabeledDesign(design, levels, list(samples), self._select_subtypes(cell_group >= 0), warnings)

    def _assign_samples(self, cell_group: np.ndarray) -> Design:
        """Define a sample as a combination of the group, the donor, and the covariates that do not vary by cell."""
        is_used = cell_group >= 0
        group, donor, covariates = cell_group[is_used], self._donor.codes[is_used], self._covariates[is_used]
        units = encode_combinations([group, donor])
        cell_keys = find_cell_variables(covariates, units)
        covariates = covariates.drop(columns=cell_keys)
        codes = encode_combinations([units, *(covariates[key] for key in covariates)])
        first_cells = np.unique(codes, return_index=True)[1]
        sample_counts = np.bincount(group[first_cells])
        largest = len(first_cells) if self.is_against_rest else sample_counts[0] + sample_counts[1:].max(initial=0)
        self._check_sample_count(largest, [str(self.condition_key), *covariates])
        values = covariates.iloc[first_cells]
        return Design(
            sample=expand_rows(codes, is_used),
            group=group[first_cells],
            donor=donor[first_cells],
            covariates=(pd.get_dummies(values, drop_first=True) if values.size else values).to_numpy(dtype=float),
            replicated=self._is_replicated,
            cell_covariates=self._covariates[cell_keys].to_numpy() if cell_keys else None,
        )

    def _check_comparisons(self, labeled: LabeledDesign) -> None:
        keys, design = format_names(self._covariates), labeled.design
        for group, comparison in zip(labeled.groups[1:], design.comparisons, strict=True):
            contrast = f"{group!r} against {labeled.groups[0]!r}"
            if design.replicated and len(comparison.samples) == 2:
                raise ValueError(
                    f"{self.sample_key!r} has only one sample per condition for {contrast}, so the condition is "
                    "confounded with the sample. Inference about the condition needs replicates. `sample_key=False` "
                    "only describes how these two samples differ, for any reason."
                )
            if comparison.confounded:
                raise ValueError(
                    f"The covariates ({keys}) are confounded with the condition for {contrast}, so its effect is not "
                    "identifiable. If a covariate only renames the condition, remove it from `covariates`. If it is a "
                    "batch, these data cannot separate the batch effect from the condition."
                )
            if design.replicated and comparison.residual_df < 1:
                raise ValueError(
                    f"{len(comparison.samples)} samples are too few for the covariates ({keys}) in {contrast}: "
                    "the design has 0 residual degrees of freedom. Add samples, or use fewer `covariates`."
                )


def _compare_with_rest(design: Design, n_compared: int) -> Design:
    """Compare each of the last `n_compared` groups with all other samples."""
    (pooled,) = replace(design, group=np.minimum(design.group, 1)).comparisons
    comparisons: list[Comparison] = []
    for group in range(design.n_groups - n_compared, design.n_groups):
        is_treatment = design.group == group
        comparisons.append(replace(pooled, tested=is_treatment[:, None].astype(float), is_treatment=is_treatment))
    return replace(design, formula_comparisons=comparisons)
