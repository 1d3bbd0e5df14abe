"""Every differential distribution plot, on data as users keep them."""

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from matplotlib.patches import StepPatch
from matplotlib.text import Text

import sc_ddboost as sdd
from sc_ddboost.pl._style import escape_label

PLOTS = (
    "subtypes",
    "proportions",
    "distributions",
    "heatmap",
    "volcano",
    "decomposition",
    "patterns",
    "subtype_effects",
    "diagnostics",
)

pytestmark = [
    pytest.mark.filterwarnings("error::RuntimeWarning"),
    pytest.mark.filterwarnings("error:(constrained_layout|Glyph|Attempting to set)"),
    pytest.mark.filterwarnings("ignore:Variable names are not unique"),
]


def simulate_counts(n_cells=400, n_genes=150, **options):
    return sdd.datasets.simulate_dd(n_cells, n_genes, **{"n_subtypes": 3, "depth": 600, "expression": 0.1} | options)


def fit_model(adata, **options):
    sdd.tl.ddboost(adata, "condition", **{"subtype_key": "subtype"} | options)
    return adata


def extract_content(figure):
    """Return a figure's texts and numbers."""
    texts = [text.get_text() for text in figure.findobj(Text) if text.get_text()]
    numbers = []
    for ax in figure.axes:
        numbers += [dots.get_offsets() for dots in ax.collections] + [image.get_array() for image in ax.images]
        numbers += [line.get_xydata() for line in ax.lines] + [bars.datavalues for bars in ax.containers]
        numbers += [patch.get_data().values for patch in ax.patches if isinstance(patch, StepPatch)]
    return texts, np.concatenate([[], *map(np.ravel, numbers)])


def draw_plots(adata, plots=PLOTS, *, render=False, **options):
    drawn = {}
    for name in plots:
        getattr(sdd.pl, name)(adata, show=False, **options)
        figure = plt.gcf()
        drawn[name] = extract_content(figure)
        assert np.isfinite(drawn[name][1]).all()
        if render:
            figure.draw_without_rendering()
            assert figure.bbox_inches.padded(0.05).count_contains(figure.get_tightbbox().get_points()) == 2, name
        plt.close(figure)
    return drawn


def assert_same_content(drawn, expected):
    for name, (texts, numbers) in drawn.items():
        assert texts == expected[name][0], name
        np.testing.assert_allclose(numbers, expected[name][1], rtol=1e-4, atol=1e-4, err_msg=name)


@pytest.fixture(scope="module")
def baseline():
    return draw_plots(fit_model(simulate_counts()))


def test_the_contrast_is_named_with_the_control_as_reference():
    adata = simulate_counts()
    adata.obs["condition"] = np.where(adata.obs["condition"] == "control", "normal", "COVID-19")
    before = adata.obs["condition"].copy()
    drawn = {
        name: "|".join(texts)
        for name, (texts, _) in draw_plots(fit_model(adata, subtype_key=None), render=True).items()
    }
    assert "normal (reference)|COVID-19" in drawn.pop("subtypes")
    assert "normal: " in drawn.pop("distributions")
    assert all("COVID-19 vs normal" in texts for texts in drawn.values())
    pd.testing.assert_series_equal(adata.obs["condition"], before)


@pytest.mark.parametrize("levels", [(0, 1), (False, True), (0.0, 1.0)])
def test_conditions_need_not_be_text(baseline, levels):
    adata = simulate_counts()
    adata.obs["condition"] = np.array(levels)[adata.obs["condition"].cat.codes]
    drawn = draw_plots(fit_model(adata), ["distributions", "heatmap"], group=levels[1])
    for name, (_, numbers) in drawn.items():
        np.testing.assert_allclose(numbers, baseline[name][1])


@pytest.mark.parametrize("name", PLOTS)
def test_plot_draws_only_in_the_passed_axes(name):
    figure, (left, right) = plt.subplots(1, 2)
    assert getattr(sdd.pl, name)(fit_model(simulate_counts()), ax=left, show=False) is left
    assert left.has_data()
    assert not right.has_data()
    assert plt.get_fignums() == [figure.number]


def test_saved_results_draw_the_same(baseline, reload):
    adata = fit_model(simulate_counts())
    draw_plots(adata, ["subtypes"])  # stores the colors
    assert_same_content(draw_plots(reload(adata)), baseline)


@pytest.mark.parametrize("storage", ["dense", "csc", "backed", "lazy", "layer"])
def test_plots_are_independent_of_storage(baseline, storage, tmp_path):
    adata, options = simulate_counts(), {}
    if storage in ("backed", "lazy"):
        adata.write_h5ad(path := tmp_path / "data.h5ad")
        adata = ad.read_h5ad(path, backed="r") if storage == "backed" else ad.experimental.read_lazy(path)
    elif storage == "layer":
        adata.layers["counts"], adata.X, options = adata.X, -adata.X, {"layer": "counts"}
    else:
        adata.X = adata.X.toarray().astype(np.int16) if storage == "dense" else adata.X.tocsc()
    assert_same_content(draw_plots(fit_model(adata, **options), ["subtypes", "distributions", "heatmap"]), baseline)


def test_raw_counts_with_symbols_draw_the_same(baseline, tmp_path):
    adata = simulate_counts()
    adata.var["symbol"], adata.var_names = adata.var_names, [f"ENSG{i:05}" for i in range(adata.n_vars)]
    adata.raw = adata.copy()
    sc.pp.log1p(adata)
    adata[:, 20:50].copy().write_h5ad(tmp_path / "data.h5ad")
    adata = fit_model(ad.read_h5ad(tmp_path / "data.h5ad", backed="r"), use_raw=True, gene_symbols="symbol")
    assert_same_content(draw_plots(adata), baseline)


def test_reordered_cells_and_genes_draw_the_same(baseline):
    rng = np.random.default_rng(0)
    adata = fit_model(simulate_counts())[rng.permutation(400), rng.permutation(150)].copy()
    adata.obs["condition"] = adata.obs["condition"].cat.reorder_categories(["treated", "control"])
    assert_same_content(draw_plots(adata, ["proportions", "distributions", "volcano", "patterns"]), baseline)


def test_view_draws_its_cells_without_mutating_its_parent():
    adata = fit_model(simulate_counts())
    first, second = sdd.get.dd_genes(adata).index[:2]
    cells = (adata.obs["subtype"] != "type1") & (adata.obs["condition"] == "treated")
    view, entries = adata[cells, adata.var_names != first], set(adata.uns)
    drawn = draw_plots(view)
    assert f"{second}\nP(DD) > 0.99" in drawn["distributions"][0]
    assert not {first, "type1"} & set(drawn["heatmap"][0] + drawn["subtypes"][0])
    assert f"treated\n{cells.sum()} cells" in drawn["heatmap"][0]
    assert view.is_view
    assert set(adata.uns) == entries


def test_a_matrix_that_was_logged_or_scaled_after_the_fit(baseline):
    adata = fit_model(simulate_counts())
    adata.layers["counts"] = adata.X.copy()
    sc.pp.normalize_total(adata, target_sum=100)
    gene = sdd.get.dd_genes(adata).index[0]
    highest = np.log2(1 + adata[:, gene].X.max())
    sc.pp.log1p(adata)
    ax = sdd.pl.distributions(adata, gene, show=False)
    edges = ax.patches[0].get_data().edges
    assert edges[-2] <= highest <= edges[-1]
    assert not ax.lines
    adata.X = adata.X.toarray() - 1
    with pytest.raises(ValueError, match="layer='counts'"):
        sdd.pl.heatmap(adata)
    assert_same_content(draw_plots(adata, ["distributions", "heatmap"], layer="counts"), baseline)


def test_stored_size_factors_apply_after_genes_are_removed():
    adata, options = fit_model(simulate_counts()), {"genes": ["gene3", "gene4"], "plots": ["distributions", "heatmap"]}
    assert_same_content(draw_plots(adata[:, :5].copy(), **options), draw_plots(adata, **options))


def test_fractional_values_get_no_count_model():
    adata = simulate_counts()
    sc.pp.normalize_total(adata, target_sum=1e6)
    texts = draw_plots(fit_model(adata), ["distributions"])["distributions"][0]
    assert any("zeros" in text for text in texts)
    assert "fitted mixture" not in texts


def test_duplicate_gene_names_are_matched_by_index(baseline):
    adata = simulate_counts()
    top_gene = sdd.get.dd_genes(fit_model(simulate_counts())).index[0]
    adata.var_names = [top_gene, *adata.var_names[1:]]
    drawn = draw_plots(fit_model(adata), ["distributions"])
    np.testing.assert_allclose(drawn["distributions"][1], baseline["distributions"][1])
    with pytest.raises(ValueError, match="Several genes"):
        sdd.pl.distributions(adata, top_gene)


def test_cells_without_labels_and_genes_without_counts():
    adata = simulate_counts()
    adata.X = adata.X.toarray() * (np.arange(150) > 0)
    adata.X[:200, 1] = adata.X[-1] = 0
    adata.obs.loc[adata.obs_names[:10], "condition"] = np.nan
    adata.obs.loc[adata.obs_names[10:15], "subtype"] = np.nan
    adata.obs["subtype"] = adata.obs["subtype"].cat.add_categories(["lone", "unused"])
    adata.obs.loc["cell300", "subtype"] = "lone"
    drawn = draw_plots(fit_model(adata))
    assert {"control\n185 cells", "treated\n199 cells", "lone"} <= set(drawn["heatmap"][0])
    for by_subtype in (False, True):
        texts = draw_plots(adata, ["distributions"], genes=["gene1", "gene2"], by_subtype=by_subtype)["distributions"][
            0
        ]
        assert "gene1\nnot tested" in texts
    assert "gene1" in draw_plots(adata, ["heatmap"], genes=["gene1", "gene2"])["heatmap"][0]


def test_names_are_escaped(reload):
    adata = simulate_counts()
    adata.var_names = [f"_$\\bad{{$/é {i}" for i in range(adata.n_vars)]
    adata.obs["subtype"] = adata.obs["subtype"].cat.rename_categories(["_T/NK", "$\\frac$", "=B é"])
    adata.obs["condition"] = adata.obs["condition"].cat.rename_categories(["_no $\\x$", "_5 $/kg$"])
    drawn = draw_plots(reload(fit_model(adata)), render=True)  # rendering would fail on such mathematics
    for name in ("subtypes", "proportions", "heatmap", "patterns"):
        assert {"\u200b_T/NK", r"\$\frac\$", "=B é"} <= set(drawn[name][0])
    assert "\u200b_5 \\$/kg\\$" in drawn["proportions"][0]


def test_forty_long_names_fit_and_stay_distinct():
    adata = simulate_counts(2000, 200, n_subtypes=40, markers=0.9)
    adata.obs["subtype"] = adata.obs["subtype"].cat.rename_categories(
        "CD4-positive, alpha {} effector memory T cell".format
    )
    adata.obs["condition"] = adata.obs["condition"].cat.rename_categories("{} with anti-PD1 for six long weeks".format)
    drawn = draw_plots(fit_model(adata), render=True)
    for name in ("subtypes", "proportions", "heatmap", "patterns"):
        assert len({text for text in drawn[name][0] if "T cell" in text}) == len(adata.uns["ddboost"]["subtypes"])


def test_default_group_has_the_most_significant_genes():
    adata = fit_model(simulate_counts(2200, n_groups=21))
    calls = sdd.get.dd_genes(adata).groupby("group", observed=True)["is_dd"].sum()
    drawn = draw_plots(adata, ["subtypes", "volcano", "diagnostics"])
    assert f"{calls.idxmax()} vs control\n{calls.max()} DD genes at 5% FDR" in drawn["volcano"][0]
    assert "21 other groups" in drawn["subtypes"][0]
    for texts, _ in draw_plots(adata, PLOTS[1:-1], group="treated7").values():
        assert any("treated7" in text for text in texts)


def test_one_subtype_and_no_significant_gene(reload):
    adata = reload(fit_model(simulate_counts(n_subtypes=1, expression=0), subtype_key=None, fdr=0.001))
    drawn = {name: "|".join(texts) for name, (texts, _) in draw_plots(adata).items()}
    assert all("no DD gene at 0.1% FDR" in drawn[name] for name in ("heatmap", "volcano", "decomposition"))
    assert "No gene differs" in drawn["patterns"]


def test_the_published_model_fits_one_set_of_components():
    adata = simulate_counts(300, composition=0, n_subtypes=1, expression=0.5, expression_log2fc=2)
    gene = adata.var["log2fc"].abs().idxmax()
    adata.obs["size_factor"] = 1.0
    fit_model(adata, model="paper", size_factor_key="size_factor")
    control, treated = sdd.pl.distributions(adata, gene, show=False).lines
    np.testing.assert_allclose(control.get_ydata(), treated.get_ydata())
    adata = fit_model(simulate_counts(200), model="paper", subtype_key=None, n_subtypes=3, n_draws=3)
    with pytest.raises(ValueError, match="nothing changes within a subtype"):
        sdd.pl.subtype_effects(adata)
    drawn = draw_plots(adata, [name for name in PLOTS if name != "subtype_effects"])
    assert {"0", "1", "2"} <= set(drawn["subtypes"][0])


@pytest.mark.parametrize(("n_cells", "n_genes"), [(20, 30), (200, 1)])
def test_tiny_data(n_cells, n_genes):
    drawn = draw_plots(fit_model(simulate_counts(n_cells, n_genes), subtype_key=None, size_factor_key="size_factor"))
    assert f"control\n{n_cells // 2} cells" in drawn["heatmap"][0]


def test_large_inputs_are_binned_and_rasterized():
    adata = fit_model(simulate_counts(100_000, 30, depth=60))
    assert [image.get_array().shape[1] for image in sdd.pl.heatmap(adata, show=False).images] == [250, 250]
    dots = sdd.pl.subtypes(adata, panels="subtype", show=False).collections[0]
    assert (len(dots.get_offsets()), dots.get_rasterized()) == (10_000, True)


def test_a_truncated_label_shows_that_subtypes_were_merged():
    assert escape_label("atrial cardiomyocyte + ventricular cardiomyocyte") == "atrial cardio… + ventricular c…"
