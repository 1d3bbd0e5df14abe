"""scanpy's functions on exported results."""

import numpy as np
import pytest
import scanpy as sc

import sc_ddboost as sdd


def export(adata, *args, **options):
    adata = sdd.tl.ddboost(adata, *args, subtype_key="subtype", copy=True, **options)
    sdd.tl.export_rank_genes_groups(adata)
    return adata


def assert_plots_show_top_genes(adata, group, **options):
    table = sc.get.rank_genes_groups_df(adata, group, **options)
    expected = list(table[options.get("gene_symbols", "names")][:3])
    plot = sc.pl.rank_genes_groups_dotplot(adata, groups=group, n_genes=3, dendrogram=False, return_fig=True, **options)
    plot.make_figure()
    assert list(plot.var_names) == expected
    (ax,) = sc.pl.rank_genes_groups_violin(adata, groups=group, n_genes=3, show=False)
    assert [label.get_text() for label in ax.get_xticklabels()] == list(table["names"][:3])
    assert len(ax.collections) >= 6


def test_table_agrees_with_dd_genes(screen, reload):
    adata = screen.copy()
    adata.obs["target"] = adata.obs["target"].cat.rename_categories({"A": "A/é"})
    adata = reload(export(adata, "target", mask_var=np.arange(200) != 1))
    table, genes = sc.get.rank_genes_groups_df(adata, "A/é").set_index("names"), sdd.get.dd_genes(adata, group="A/é")
    assert table["scores"].is_monotonic_decreasing
    assert table.loc["g001"].tolist() == [0, 0, 1, 1]
    columns = table.loc[genes.index, ["scores", "logfoldchanges", "pvals"]]
    np.testing.assert_allclose(columns, genes[["score", "log2fc", "lfsr"]])
    assert set(sc.get.rank_genes_groups_df(adata, "A/é", pval_cutoff=0.05)["names"]) == set(genes.index[genes["is_dd"]])


def test_plots_against_a_reference(screen):
    adata = screen.copy()
    adata.var["symbol"] = adata.var_names.str.upper()
    adata = export(adata, "target", gene_symbols="symbol")
    assert adata.uns["rank_genes_groups"]["params"]["groupby"] == "target"
    assert_plots_show_top_genes(adata, "B", gene_symbols="symbol")
    # scanpy's violin plot looks up `names` among the symbols, for its own results too, unless it gets `gene_names`.
    symbols = list(sc.get.rank_genes_groups_df(adata, "B", gene_symbols="symbol")["symbol"][:3])
    (ax,) = sc.pl.rank_genes_groups_violin(adata, groups="B", gene_names=symbols, gene_symbols="symbol", show=False)
    assert [label.get_text() for label in ax.get_xticklabels()] == symbols


def test_dot_plot_of_fold_changes_against_the_rest(screen):
    adata = export(screen, "target", reference="rest")
    assert_plots_show_top_genes(adata, "A")
    sc.pp.pca(adata, 5)
    plot = sc.pl.rank_genes_groups_dotplot(adata, n_genes=2, values_to_plot="logfoldchanges", return_fig=True)
    plot.make_figure()
    assert plot.dot_color_df.loc["A"].max() == pytest.approx(1.5, abs=0.4)


def test_integer_conditions_are_left_unchanged(trial):
    adata = trial.copy()
    adata.obs["visit"] = (adata.obs["visit"] == "week 2").astype(int)
    adata = export(adata, "visit", sample_key="donor")
    assert adata.obs["visit"].dtype == int
    assert_plots_show_top_genes(adata, "1")


def test_formula(trial):
    contrast = {"age": "age", "late": "visit"}
    adata = sdd.tl.ddboost(
        trial, design="~ age + visit", contrast=contrast, sample_key="donor", n_subtypes=2, copy=True
    )
    with pytest.raises(ValueError, match="Pass one as `group`"):
        sdd.tl.export_rank_genes_groups(adata)
    sdd.tl.export_rank_genes_groups(adata, group="late")
    np.testing.assert_array_equal(adata.obs["rank_genes_groups_group"] == "late", adata.obs["visit"] == "week 2")
    assert_plots_show_top_genes(adata, "late")
