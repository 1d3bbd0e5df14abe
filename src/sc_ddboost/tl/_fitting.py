"""The steps that the differential distribution tools share."""

import numpy as np

from .._dd.full_model import FullModel
from .._dd.pipeline import Model, count_batch_entries
from .._dd.published_model import PublishedModel
from .._inputs.design import LabeledDesign
from .._inputs.validation import check_subtype_count
from .._stats.cells import Cells
from .._stats.design import Design
from .._subtypes.clustering import Clusterings

#: The limit on the float32 entries in the pseudobulk of one comparison.
MAX_TABLE_ENTRIES = 2_000_000_000


def build_model(cells: Cells, rng: np.random.Generator, *, published: bool) -> Model:
    """Return the published model or the full one."""
    return PublishedModel() if published else FullModel.from_cells(cells, int(rng.integers(2**31)))


def build_annotated_clusterings(labeled: LabeledDesign) -> Clusterings:
    """Return the annotated subtypes as the only clustering."""
    assert labeled.subtypes is not None
    return Clusterings(labeled.subtypes.codes.astype(np.int16))


def check_pseudobulk_size(design: Design, n_subtypes: int, n_genes: int, *, published: bool) -> None:
    """Raise if there are too many subtypes, or the pseudobulk of one comparison exceeds the memory limit."""
    check_subtype_count(n_subtypes, published=published)
    if (n_entries := count_batch_entries(design, n_subtypes, n_genes)) > MAX_TABLE_ENTRIES:
        raise ValueError(
            f"The pseudobulk arrays of one comparison, with {n_subtypes} subtypes and {n_genes:,} genes, need "
            f"{4e-9 * n_entries:.2f} GB; the limit is {4e-9 * MAX_TABLE_ENTRIES:.2f} GB. Use a coarser `subtype_key`, "
            "or filter genes."
        )
