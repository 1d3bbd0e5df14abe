import numpy as np
import pytest

import sc_ddboost as sdd
from sc_ddboost.pl._comparison import PlotComparison


@pytest.fixture(scope="module")
def fitted():
    adata = sdd.datasets.simulate_dd(400, 120, n_subtypes=3, expression=0.1)
    adata.obs["subtype"] = adata.obs["subtype"].cat.rename_categories(["0", "1", "2"])
    return sdd.tl.ddboost(adata, "condition", subtype_key="subtype", copy=True)


@pytest.mark.parametrize("column", ["ddboost_subtype", "subtype"])
@pytest.mark.parametrize("names", [["T", "B", "NK"], ["2", "0", "1"], ["0", "B", "2"]])
def test_tables_and_plots_follow_renamed_and_reordered_categories(fitted, column, names):
    adata = fitted.copy()
    adata.obs[column] = adata.obs[column].cat.rename_categories(names).astype(str)
    adata.obs["condition"] = np.where(adata.obs["condition"] == "control", "vehicle", "drug")
    table = sdd.get.composition(adata, group="drug")
    assert (list(table.index), table.attrs["reference"]) == (names, "vehicle")
    np.testing.assert_array_equal(table, sdd.get.composition(fitted))
    expected = sdd.get.dd_genes(fitted, subtype="1")
    np.testing.assert_array_equal(sdd.get.dd_genes(adata, subtype=names[1])["prob"], expected["prob"])
    cells, expected_cells = (PlotComparison.read(data, "ddboost", None).read_cell_codes() for data in (adata, fitted))
    np.testing.assert_array_equal(cells, expected_cells)
    ax = sdd.pl.subtypes(adata, panels="subtype", show=False)
    assert {text.get_text() for text in ax.texts} == set(names)


def test_an_annotation_that_merges_clusters_keeps_them_distinct(fitted):
    adata = fitted.copy()
    adata.obs["subtype"] = adata.obs["subtype"].map({"0": "T", "1": "T", "2": "B"})
    assert list(sdd.get.composition(adata).index) == ["T (0)", "T (1)", "B"]


def test_plots_raise_for_labels_that_cannot_be_matched(fitted):
    adata = fitted.copy()
    adata.obs["ddboost_subtype"] = adata.obs["ddboost_subtype"].map({"0": "T", "1": "T", "2": "B"})
    with pytest.raises(ValueError, match=r"'B', 'T'.*cannot be matched"):
        sdd.pl.subtypes(adata, show=False)
