"""What each differential distribution plot draws."""

import itertools

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from matplotlib.colors import to_hex
from matplotlib.patches import StepPatch
from matplotlib.text import Text
from scipy.spatial.distance import cdist

import sc_ddboost as sdd


@pytest.fixture(scope="module")
def fitted():
    adata = sdd.datasets.simulate_dd(1200, 600, n_subtypes=4, markers=0.4, composition=0.7, shape=0.03, depth=1500)
    sdd.tl.ddboost(adata, "condition", size_factor_key="size_factor")
    return adata


@pytest.fixture
def adata(fitted):
    return fitted.copy()


def get_texts(artists):
    return [text.get_text() for text in artists]


def sort_rows(points):
    points = np.asarray(points)
    return points[np.lexsort(points.T)]


def test_subtypes_draws_coordinates_and_colors(adata):
    adata.obsm["X_umap"] = np.column_stack([np.arange(adata.n_obs), np.zeros(adata.n_obs)])
    panels = sdd.pl.subtypes(adata, show=False)
    assert list(panels) == ["subtype", "condition", "stability"]
    cell = panels["subtype"].collections[0].get_offsets()[:, 0].astype(int)
    assert sorted(cell) == list(range(adata.n_obs))
    for panel, column in (("subtype", "ddboost_subtype"), ("condition", "condition")):
        expected = np.array([*map(to_hex, adata.uns[f"{column}_colors"])])[adata.obs[column].cat.codes][cell]
        assert [*map(to_hex, panels[panel].collections[0].get_facecolors())] == list(expected)
    stability = panels["stability"].collections[0].get_array()
    np.testing.assert_allclose(stability, adata.obs["ddboost_stability"].to_numpy()[cell])
    assert get_texts(panels["subtype"].texts) == list(adata.obs["ddboost_subtype"].cat.categories)
    assert panels["subtype"].get_xlabel() == "UMAP 1"


@pytest.mark.parametrize("options", [{}, {"subtype_key": "subtype"}])
def test_default_projection_separates_subtypes(adata, options):
    sdd.tl.ddboost(adata, "condition", **options)
    dots = sdd.pl.subtypes(adata, panels="subtype", show=False).collections[0]
    points, color = np.array(dots.get_offsets()), pd.factorize(np.array([*map(to_hex, dots.get_facecolors())]))[0]
    centers = pd.DataFrame(points).groupby(color).mean()
    assert (cdist(points, centers).argmin(1) == color).mean() > 0.9


def test_subtypes_needs_no_comparison(adata):
    sdd.tl.subtypes(adata)
    assert list(sdd.pl.subtypes(adata, show=False)) == ["subtype", "stability"]
    sdd.tl.subtypes(adata, "condition")
    legend = sdd.pl.subtypes(adata, panels="condition", show=False).get_legend()
    assert get_texts(legend.texts) == ["control", "treated"]


def test_colors_are_shared_with_scanpy(adata):
    adata.obs["condition"] = adata.obs["condition"].cat.set_categories(["unused", "treated", "control"])
    adata.uns["condition_colors"] = ["#000001", "#000002", "#000003"]
    bars = sdd.pl.proportions(adata, show=False).containers
    assert [to_hex(side[0].get_facecolor()) for side in bars] == ["#000003", "#000002"]

    our_colors = sdd.pl.subtypes(adata, panels="subtype", show=False).collections[0].get_facecolors()
    scanpy_colors = (
        sc.pl.embedding(adata, "X_ddboost", color="ddboost_subtype", show=False).collections[0].get_facecolors()
    )
    assert sorted(map(to_hex, our_colors)) == sorted(map(to_hex, scanpy_colors))


def test_annotated_subtypes_use_the_colors_of_their_column(adata):
    adata.uns["subtype_colors"] = colors = ["#110000", "#220000", "#330000", "#440000"]
    sdd.tl.ddboost(adata, "condition", subtype_key="subtype")
    legend = sdd.pl.heatmap(adata, show=False).get_legend()
    assert get_texts(legend.texts) == ["type1", "type2", "type3", "type4"]
    assert [to_hex(patch.get_facecolor()) for patch in legend.get_patches()] == colors


def test_proportions_draws_intervals_samples_and_blocks():
    adata = sdd.datasets.simulate_dd(4000, 100, n_subtypes=4, composition=0.8, n_donors=4, donor_sd=0.03)
    sdd.tl.ddboost(adata, "condition", subtype_key="subtype", sample_key="donor")
    ax = sdd.pl.proportions(adata, show=False)
    table = sdd.get.composition(adata).loc[get_texts(ax.get_yticklabels())]
    for index, (side, condition) in enumerate((("reference", "control"), ("group", "treated"))):
        np.testing.assert_allclose([bar.get_width() for bar in ax.containers[index]], table[f"proportion_{side}"])
        intervals, samples = ax.collections[index], ax.collections[2].get_offsets()[16 * index : 16 * (index + 1)]
        np.testing.assert_allclose(
            np.array(intervals.get_segments())[..., 0], table[[f"lower_{side}", f"upper_{side}"]]
        )
        obs = adata.obs[adata.obs["condition"] == condition]
        proportions = pd.crosstab(obs["donor"], obs["subtype"], normalize="index")[table.index]
        np.testing.assert_allclose(samples[:, 0].reshape(4, 4), proportions)
    before, after = table.loc[["type1", "type2"], ["proportion_reference", "proportion_group"]].sum()
    assert f"together\n{before:.0%} → {after:.0%}" in get_texts(ax.texts)
    assert ax.get_title() == "treated vs control\nP(composition changed) > 0.99"


def test_distributions_are_those_of_the_normalized_counts_and_the_fit_follows_them(adata):
    gene = adata.var_names[np.argmin(np.abs(np.ravel(adata.X.mean(0)) - 3))]
    ax = sdd.pl.distributions(adata, gene, show=False)
    size = adata.obs["size_factor"] / adata.obs["size_factor"].mean()
    logs = np.log2(1 + adata[:, gene].X.toarray()[:, 0] / size)
    steps = [patch.get_data() for patch in ax.patches if isinstance(patch, StepPatch)]
    for (name, subset), step, line in zip(
        logs.groupby(adata.obs["condition"], observed=True), steps, ax.lines, strict=True
    ):
        np.testing.assert_allclose(step.values, 100 * np.histogram(subset[subset > 0], step.edges)[0] / len(subset))
        assert step.values.sum() == pytest.approx(100 * (subset > 0).mean())
        assert f"{name}: {(subset == 0).mean():.0%} zeros" in get_texts(ax.get_legend().texts)
        assert np.abs(np.cumsum(line.get_ydata() - step.values)).max() < 5


def test_violins_mark_each_subtypes_mean(adata):
    ax = sdd.pl.distributions(adata, "gene7", by_subtype=True, show=False)
    obs = adata.obs
    value = adata[:, "gene7"].X.toarray()[:, 0] / obs["size_factor"] * obs["size_factor"].mean()
    means = value.groupby([obs["condition"], obs["ddboost_subtype"]], observed=True).mean()
    np.testing.assert_allclose([line.get_xdata()[0] for line in ax.lines], np.log2(1 + means))
    assert get_texts(ax.get_yticklabels()) == list(obs["ddboost_subtype"].cat.categories)


def test_heatmap_draws_top_genes_and_proportions(adata):
    ax = sdd.pl.heatmap(adata, 12, show=False)
    top_genes = sdd.get.dd_genes(adata).head(12)
    genes = get_texts(ax.get_yticklabels())
    assert set(genes) == set(top_genes.index)
    control, treated = (image.get_array().mean(1) for image in ax.images)
    is_large = top_genes.loc[genes, "log2fc"].abs().to_numpy() > 0.3
    np.testing.assert_array_equal((treated > control)[is_large], (top_genes.loc[genes, "log2fc"] > 0)[is_large])
    proportions = pd.crosstab(adata.obs["condition"], adata.obs["ddboost_subtype"], normalize="index")
    np.testing.assert_allclose([[bar.get_width() for bar in bars] for bars in ax.containers], proportions)
    assert get_texts(sdd.pl.heatmap(adata, ["gene9", "gene2"], show=False).get_yticklabels()) == ["gene9", "gene2"]


@pytest.mark.parametrize("subtype", [None, "1"])
def test_volcano_draws_the_table_with_nonoverlapping_labels(adata, subtype):
    ax = sdd.pl.volcano(adata, subtype=subtype, show=False)
    table = sdd.get.dd_genes(adata, subtype=subtype)
    for dots, genes in zip(ax.collections, (table[~table["is_dd"]], table[table["is_dd"]]), strict=True):
        np.testing.assert_allclose(sort_rows(dots.get_offsets()), sort_rows(np.c_[genes.log2fc, genes.score.abs()]))
    top_genes = table.loc[table.loc[table["is_dd"], "score"].abs().nlargest(10).index]
    assert get_texts(ax.texts) == list(top_genes.index)
    np.testing.assert_allclose([text.xy[0] for text in ax.texts], top_genes["log2fc"])
    ax.figure.draw_without_rendering()
    boxes = [Text.get_window_extent(text) for text in ax.texts]
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))


def test_decomposition_colors_the_genes_by_cause(adata):
    ax = sdd.pl.decomposition(adata, show=False)
    table = sdd.get.dd_genes(adata, fdr=0.05).iloc[::-1]
    dots, legend = ax.collections[-1], ax.get_legend()
    np.testing.assert_allclose(dots.get_offsets(), table[["log2fc_composition", "log2fc_expression"]])
    names = {to_hex(line.get_color()): line.get_label().split(" (")[0] for line in legend.get_lines()}
    drawn = np.array([names[to_hex(color)] for color in dots.get_facecolors()])
    ratio = table["log2fc_composition"].abs() / table["log2fc_expression"].abs()
    has_mean_change = (table["prob_composition"] > 0.5) | (table["prob_expression"] > 0.5)
    assert set(drawn[has_mean_change & (ratio > 2)]) == {"composition"}
    assert set(drawn[has_mean_change & (ratio < 0.5)]) == {"expression"}
    assert set(drawn[has_mean_change & ratio.between(0.5, 2)]) == {"composition and expression"}
    assert set(drawn[~has_mean_change & (table["prob_shape"] > 0.5)]) == {"dispersion"}
    assert {table[f"log2fc_{part}"].abs().idxmax() for part in ("composition", "expression")} <= set(
        get_texts(ax.texts)
    )


def test_patterns_counts_genes_and_compares_sets(adata):
    table = sdd.get.dd_genes(adata)
    table = table[table["pattern"].str.contains("<")]
    panels = sdd.pl.patterns(adata, n_patterns=3, compare=table.index[:5], show=False)
    counts = table["pattern"].value_counts()
    assert get_texts(panels["patterns"].texts) == [str(n) for n in counts.iloc[:3]]
    for levels, n in zip(panels["patterns"].collections[0].get_array().reshape(3, -1), counts, strict=False):
        assert counts[" < ".join(" = ".join(map(str, np.flatnonzero(levels == v))) for v in np.unique(levels))] == n

    split = table["pattern"].astype(str).map(lambda pattern: frozenset(pattern.split(" < ")))
    sizes = split.map(split.value_counts())[table["is_dd"]]
    only, both = (line.get_xdata()[1:] for line in panels["sets"].lines)
    assert (list(both), list(only)) == (sorted(sizes.iloc[:5]), sorted(sizes.iloc[5:]))


def test_diagnostics_draws_its_tables(adata):
    panels = sdd.pl.diagnostics(adata, show=False)
    genes, draws, sizes = (sdd.get.diagnostics(adata, table=name) for name in ("genes", "clusterings", "n_subtypes"))
    np.testing.assert_allclose(panels["fit"].collections[-1].get_offsets(), genes[["zeros_expected", "zeros_observed"]])
    dispersions = genes[["dispersion_lowest", "dispersion_highest"]].dropna()
    np.testing.assert_allclose(panels["shape"].collections[-1].get_offsets(), 1 + dispersions)
    np.testing.assert_allclose(panels["clusterings"].containers[0].datavalues, draws["adjusted_rand"])
    np.testing.assert_allclose(sum(bars.datavalues for bars in panels["n_subtypes"].containers), sizes["calls"])


def test_subtype_effects_draws_its_table(adata):
    ax = sdd.pl.subtype_effects(adata, 8, show=False)
    genes, subtypes = (np.array(get_texts(labels)) for labels in (ax.get_yticklabels(), ax.get_xticklabels()))
    table, dots = sdd.get.subtype_effects(adata).set_index(["gene", "subtype"]), ax.collections[0]
    columns, rows = np.array(dots.get_offsets(), int).T
    expected = table.loc[list(zip(genes[rows], subtypes[columns], strict=True))]
    assert len(genes) == 8
    assert len(expected) == len(table.loc[genes])
    np.testing.assert_allclose(dots.get_array(), expected["log2fc"])
    np.testing.assert_allclose(dots.get_alpha(), 0.25 + 0.75 * expected["prob"])
    np.testing.assert_array_equal(
        [to_hex(color) == "#000000" for color in ax.collections[1].get_edgecolors()], expected["is_dd"]
    )
    fractions = expected[["expressing_reference", "expressing_group"]].max(axis=1)
    assert np.corrcoef(dots.get_sizes(), fractions)[0, 1] == pytest.approx(1)
    named = sdd.pl.subtype_effects(adata, ["gene9", "gene2"], show=False)
    assert get_texts(named.get_yticklabels()) == ["gene9", "gene2"]


def test_subtype_effects_selects_specific_responses_before_stronger_shared_ones():
    adata = sdd.datasets.simulate_dd(1200, 200, n_subtypes=3, composition=0, expression=0, depth=1500)
    counts, is_treated = adata.X.toarray(), (adata.obs["condition"] == "treated").to_numpy()
    shared, specific = np.argsort(-counts.sum(0))[[10, 30]]
    counts[is_treated, shared] *= 8
    counts[is_treated & (adata.obs["subtype"] == "type1"), specific] *= 4
    adata.X = counts
    sdd.tl.ddboost(adata, "condition", subtype_key="subtype", size_factor_key="size_factor")
    assert get_texts(sdd.pl.subtype_effects(adata, 1, show=False).get_yticklabels()) == [adata.var_names[specific]]


def test_showing_follows_scanpy(adata, monkeypatch, request):
    request.addfinalizer(lambda: setattr(sc.settings, "autoshow", True))
    shown = []
    monkeypatch.setattr(plt, "show", lambda: shown.append(True))
    assert sdd.pl.proportions(adata) is None
    sc.settings.autoshow = False
    assert sdd.pl.proportions(adata) is plt.gcf().axes[0]
    assert shown == [True]


@pytest.mark.parametrize(
    ("plot", "options", "message"),
    [
        ("distributions", {"genes": "Gene12"}, "'gene12'"),
        ("heatmap", {"genes": []}, "no gene to draw"),
        ("volcano", {"genes": ["gene_12"]}, "'gene12'"),
        ("volcano", {"subtype": "17"}, "level '17'"),
        ("proportions", {"group": "treatd"}, "'treated'"),
        ("proportions", {"group": "control"}, "is the reference"),
        ("subtypes", {"basis": "umap"}, "no `.obsm` entry 'umap'"),
        ("diagnostics", {"panels": "fits"}, "'fit'"),
        ("patterns", {"compare": ["ENSG01"]}, "names that the tables show"),
        ("subtype_effects", {"genes": ["Gene12"]}, "'gene12'"),
        ("subtype_effects", {"genes": 0}, "no gene to draw"),
        ("samples", {}, "without `sample_key`"),
        ("groups", {}, "at least 2 groups"),
        ("subtypes", {"key": "other"}, "key='ddboost'"),
    ],
)
def test_invalid_arguments_raise_before_creating_a_figure(adata, plot, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(sdd.pl, plot)(adata, show=False, **options)
    assert not plt.get_fignums()


def test_several_panels_in_one_axes_raise(adata):
    with pytest.raises(ValueError, match="one `ax`"):
        sdd.pl.distributions(adata, 2, ax=plt.gca())
