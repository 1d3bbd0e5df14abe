"""What every design reads from `.obs`: the usable cells, their donors and their subtypes."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from anndata import AnnData

from .._stats.design import Design
from .annotations import DONOR_PLACEHOLDERS, read_categorical
from .exclusions import find_repeated_cells
from .replicates import check_sample_independence, check_undeclared_replicates

MIN_GROUP_CELLS = 5
#: The limit on the samples of one comparison.
MAX_SAMPLES = 10_000


@dataclass(frozen=True)
class LabeledDesign:
    """A design, and the names of its codes."""

    design: Design
    #: A label for the reference, and then the name of each comparison.
    groups: list[str]
    samples: list[str]
    #: The annotated subtypes of the cells in the design.
    subtypes: pd.Categorical | None
    #: Messages about excluded cells and groups.
    warnings: list[str]
    #: For a formula, each sample's values of its variables.
    sample_variables: pd.DataFrame | None = None


def expand_rows(values: np.ndarray, is_used: np.ndarray) -> np.ndarray:
    """Align `values` of the used cells with all cells. Excluded cells get -1."""
    expanded = np.full((len(is_used), *values.shape[1:]), -1, values.dtype)
    expanded[is_used] = values
    return expanded


@dataclass(kw_only=True)
class DesignSpecification(ABC):
    """The options that name columns of `.obs`. Building a design is cheap, so do it before reading the counts."""

    adata: AnnData
    sample_key: str | bool | None = None
    subtype_key: str | None = None
    #: The search for replicates reads every column of `.obs`, so only the first design makes it.
    _are_replicates_checked: bool = field(default=False, init=False)

    @abstractmethod
    def build_design(self, has_counts: np.ndarray | None = None) -> LabeledDesign:
        """Build the design of the cells with complete annotations and `has_counts`, or raise if it is not estimable."""

    @property
    @abstractmethod
    def variable_keys(self) -> list[str]:
        """The columns of `.obs` that the linear model reads."""

    @property
    def keys(self) -> list[str]:
        """All columns of `.obs` that the design reads."""
        return [*self.variable_keys, *(key for key in (self.sample_key, self.subtype_key) if isinstance(key, str))]

    @cached_property
    def annotated_design(self) -> LabeledDesign:
        """The design of all cells with complete annotations."""
        return self.build_design()

    def replace_columns(self, obs: pd.DataFrame) -> Self:
        """Return the same options for other values of `.obs`."""
        return replace(self, adata=AnnData(obs=obs.set_axis(pd.RangeIndex(len(obs)).astype(str))))

    @property
    def _is_replicated(self) -> bool:
        return self.sample_key is not None and self.sample_key is not False

    @property
    def _single_level(self) -> pd.Categorical:
        return pd.Categorical.from_codes(np.zeros(self.adata.n_obs, int), ["all"])

    @cached_property
    def _donor(self) -> pd.Categorical:
        if not self._is_replicated:
            return self._single_level
        return read_categorical(self.adata, self.sample_key, DONOR_PLACEHOLDERS)

    @cached_property
    def _subtype(self) -> pd.Categorical | None:
        return None if self.subtype_key is None else read_categorical(self.adata, self.subtype_key)

    def _select_subtypes(self, is_used: np.ndarray) -> pd.Categorical | None:
        return None if self._subtype is None else self._subtype[is_used].remove_unused_categories()

    def _select_cells(
        self, missing_masks: dict[str, np.ndarray], has_counts: np.ndarray | None
    ) -> tuple[np.ndarray, list[str]]:
        """Return a mask of the usable cells, and a warning for each cause of exclusion, such as `missing_masks`."""
        is_primary = ~find_repeated_cells(self.adata)  # `Expression` reports these cells
        missing_masks = missing_masks | {
            f"no label in {self.sample_key!r} (missing, or a placeholder such as 'unknown')": self._donor.codes < 0
        }
        if self._subtype is not None:
            missing_masks[f"no label in {self.subtype_key!r}"] = self._subtype.codes < 0
        if has_counts is not None:
            missing_masks["no counts, or no size factor"] = ~has_counts & is_primary
        warnings = [
            f"Excluding {mask.sum()} cells with {cause}." for cause, mask in missing_masks.items() if mask.any()
        ]
        is_used = is_primary & ~np.any(list(missing_masks.values()), axis=0)
        if is_used.sum() < MIN_GROUP_CELLS:
            raise ValueError(
                f"Too few cells: {is_used.sum()}, and at least {MIN_GROUP_CELLS} are required. {' '.join(warnings)}"
            )
        return is_used, warnings

    def _check_replicates(self, cell_group: np.ndarray) -> None:
        if self._are_replicates_checked:
            return
        if self.sample_key is None:
            check_undeclared_replicates(self.adata, cell_group, [self.subtype_key, *self.variable_keys])
        elif isinstance(self.sample_key, str):
            check_sample_independence(self.adata, self.sample_key, self._donor.codes, cell_group, self.variable_keys)
        self._are_replicates_checked = True

    def _check_sample_count(self, sample_count: int, keys: Collection[str]) -> None:
        if sample_count > MAX_SAMPLES:
            names = ", ".join(map(repr, [*([self.sample_key] if self._is_replicated else []), *keys]))
            raise ValueError(
                f"A comparison has {sample_count:,} samples (combinations of {names}), and the limit is "
                f"{MAX_SAMPLES:,}. `sample_key` must identify donors or replicates, not cells. Use fewer or coarser "
                "categorical variables."
            )
