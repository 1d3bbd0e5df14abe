"""Plots and diagnostics of replicated designs: pairs, slopes, interactions and `reference="rest"`."""

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import sc_ddboost as sdd

FITS = {
    "paired": {"condition_key": "condition"},
    "slope": {"design": "~ condition + np.log2(age)", "contrast": "age"},
    "spline": {"design": "~ condition + poly(age, 2)", "contrast": "age"},
    "interaction": {"design": "~ sex * condition", "contrast": {"sex by drug": "sex:condition"}},
    "rest": {"condition_key": "site", "reference": "rest"},
}
OUTLIER = "d5"

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(scope="module")
def fitted():
    """Twelve paired donors. gene0 is proportional to age, gene1 responds, and one sample is an outlier."""
    rng, n_genes = np.random.default_rng(0), 120
    donor, treated = np.arange(12).repeat(60), np.tile(np.arange(2).repeat(30), 12)
    obs = pd.DataFrame(
        {
            "donor": [f"d{index}" for index in donor],
            "condition": np.array(["control", "drug"])[treated],
            "age": 20.0 + 5 * donor,
            "sex": np.array(["f", "m"])[donor % 2],
            "site": np.array(["a", "b", "c"])[donor % 3],
            "subtype": rng.choice(["B", "T"], len(donor)),
        },
        index=[f"cell{index}" for index in range(len(donor))],
    )
    mean = 5 * rng.lognormal(0, 0.1, (24, n_genes))[2 * donor + treated]
    mean[:, 0] *= obs["age"] / 40
    mean[:, 1] *= 1 + 3 * treated
    mean[(obs["donor"] == OUTLIER) & (treated == 1), 2:] *= rng.lognormal(0, 0.8, n_genes - 2)
    adata = ad.AnnData(rng.poisson(mean).astype(np.float32), obs)
    adata.var_names = [f"gene{index}" for index in range(n_genes)]
    for key, options in FITS.items():
        sdd.tl.ddboost(adata, **options, sample_key="donor", subtype_key="subtype", key_added=key)
    return adata


def compute_log_means(adata, key, gene, by):
    cells = adata.obs.assign(count=adata.to_df()[gene])
    sums = cells.groupby(by, observed=True)[["count", f"{key}_size_factor"]].sum()
    return np.log2((sums["count"] + 0.5) / sums[f"{key}_size_factor"])


def get_texts(artists):
    return [artist.get_text() for artist in artists]


@pytest.mark.parametrize("subtype", [None, "T"])
def test_samples_connects_the_pseudobulk_means_of_each_donor(fitted, subtype):
    ax = sdd.pl.samples(fitted, subtype=subtype, key="paired", ax=plt.gca(), show=False)
    cells = fitted if subtype is None else fitted[fitted.obs["subtype"] == subtype]
    expected = compute_log_means(cells, "paired", "gene1", ["donor", "condition"]).unstack().to_numpy()
    segments = np.array(ax.collections[1].get_segments())
    np.testing.assert_allclose(sorted(segments[..., 1].tolist()), sorted(expected.tolist()), rtol=1e-5)
    np.testing.assert_array_equal(segments[..., 0].round(), [[0, 1]] * 12)
    np.testing.assert_allclose(np.sort(ax.collections[0].get_offsets()[:, 1]), np.sort(expected, None), rtol=1e-5)
    assert get_texts(ax.get_xticklabels()) == ["control", "drug"]
    assert f"{sdd.get.dd_genes(fitted, subtype=subtype, key='paired').loc['gene1', 'log2fc']:.2g}" in ax.get_title()


def test_samples_draws_the_stored_slope_of_a_transformed_variable(fitted, reload):
    ax = sdd.pl.samples(reload(fitted), "gene0", key="slope", show=False)
    (line,), (x, y) = ax.lines, np.array(ax.collections[0].get_offsets()).T
    slope = np.diff(line.get_ydata()) / np.diff(np.log2(line.get_xdata()))
    np.testing.assert_allclose(slope, sdd.get.dd_genes(fitted, key="slope").loc["gene0", "log2fc"], rtol=1e-5)
    np.testing.assert_array_equal(np.sort(x), np.unique(fitted.obs["age"]).repeat(2))
    assert np.median(np.abs(y - np.interp(x, *line.get_data()))) < 0.2
    assert not sdd.pl.samples(fitted, "gene0", key="spline", show=False).lines


def test_samples_draws_each_combination_of_an_interaction(fitted):
    ax = sdd.pl.samples(fitted, "gene1", key="interaction", show=False)
    assert get_texts(ax.get_xticklabels()) == ["f\ncontrol", "f\ndrug", "m\ncontrol", "m\ndrug"]
    x, y = np.array(ax.collections[0].get_offsets()).T
    expected = compute_log_means(fitted, "interaction", "gene1", ["sex", "condition", "donor"])
    np.testing.assert_allclose(pd.Series(y).groupby(x.round()).mean(), expected.groupby(level=[0, 1]).mean(), rtol=1e-5)


def test_proportions_connects_paired_samples_only(fitted):
    segments = np.array(sdd.pl.proportions(fitted, key="paired", show=False).collections[-1].get_segments())
    is_b = (fitted.obs["subtype"] == "B").groupby([fitted.obs["donor"], fitted.obs["condition"]]).mean().unstack()
    expected = np.vstack([is_b, 1 - is_b])
    np.testing.assert_allclose(*(sorted(pairs.round(9).tolist()) for pairs in (segments[..., 0], expected)))
    legend = sdd.pl.proportions(fitted, key="slope", show=False).get_legend()
    assert get_texts(legend.texts) == ["age ≤ 40", "age ≥ 45", "95% interval", "sample"]


@pytest.mark.parametrize(
    ("key", "group", "title", "labels"),
    [
        ("spline", None, "effect of age", ["age ≤ 45\n360 cells", "age ≥ 50\n360 cells"]),
        ("interaction", None, "effect of sex by drug", ["other samples\n540 cells", "m, drug\n180 cells"]),
        ("rest", "b", "b vs rest", ["rest\n480 cells", "b\n240 cells"]),
    ],
)
def test_every_plot_names_the_comparison_and_its_conditions(fitted, key, group, title, labels):
    options = {"key": key, "group": group, "show": False}
    assert get_texts(sdd.pl.heatmap(fitted, 3, **options).get_xticklabels()) == labels
    for plot in (sdd.pl.volcano, sdd.pl.decomposition, sdd.pl.proportions, sdd.pl.subtype_effects):
        assert plot(fitted, **options).get_title().startswith(title)
    assert sdd.pl.patterns(fitted, panels="sets", **options).get_title().endswith(title)
    assert get_texts(sdd.pl.distributions(fitted, 1, **options).get_legend().texts)[1].startswith(labels[1][:-10])
    assert len(sdd.pl.subtypes(fitted, key=key, show=False)["condition"].collections[0].get_offsets()) == 720
    assert list(sdd.pl.diagnostics(fitted, key=key, show=False)) == ["fit", "shape", "samples"]


def test_changed_variables_and_groups_of_a_formula_raise(fitted):
    adata = fitted.copy()
    adata.obs["age"] /= 10
    with pytest.raises(ValueError, match=r"'age' in `\.obs` differ from those of the fit"):
        sdd.pl.samples(adata, key="slope")
    with pytest.raises(ValueError, match="does not support a fit with `design`"):
        sdd.pl.groups(adata, key="slope")


def test_diagnostics_identify_the_outlying_sample(fitted):
    table, summary = (sdd.get.diagnostics(fitted, table=name, key="paired") for name in ("samples", "summary"))
    assert table["condition"].value_counts().to_dict() == {"control": 12, "drug": 12}
    assert (table["n_cells"] == 30).all()
    assert set(table.loc[table["weight"] < summary.loc["sample_weight", "threshold"], "sample"]) == {OUTLIER}
    assert summary.loc[["sample_weight", "negative_binomial_fit"], "is_poor"].tolist() == [True, False]
    ax = sdd.pl.diagnostics(fitted, panels="samples", key="paired", show=False)
    np.testing.assert_allclose(ax.containers[0].datavalues, np.sort(table["weight"])[:20])
    assert ax.get_yticklabels()[0].get_text().startswith(OUTLIER)
    assert sdd.get.diagnostics(fitted, table="samples", key="interaction")["condition"].iloc[-1] == "m, drug"
