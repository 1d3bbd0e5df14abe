import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.colors import to_hex

import sc_ddboost as sdd
from sc_ddboost.pl import _style

COLOURS = [_style.POSITIVE.lower(), _style.NEGATIVE.lower(), "#777777"]


def get_row_labels(ax):
    return [label.get_text() for label in ax.get_yticklabels()]


def get_true_value_markers(ax):
    return np.concatenate([np.ravel(line.get_xdata()) for line in ax.lines if line.get_label() == "true value"])


def test_the_forest_shows_the_table_largest_first(adata, fit_target):
    table = fit_target(adata, covariates="cell_type", size_factor_key="size_factor").loc[["R1", "R3", "R2"]]
    ax = plt.subplots()[1]
    assert sdd.pl.schirm(adata, ax=ax, truth=adata.uns["truth"], show=False) is ax
    intervals, points = ax.collections
    assert get_row_labels(ax) == ["R1", "R3", "R2"]
    assert ax.yaxis_inverted()
    np.testing.assert_allclose(np.array(intervals.get_segments())[..., 0], table[["lower", "upper"]])
    np.testing.assert_allclose(points.get_offsets(), np.column_stack([table["mean"], range(3)]))
    assert [to_hex(colour) for colour in points.get_facecolors()] == [COLOURS[0], COLOURS[2], COLOURS[1]]
    np.testing.assert_allclose(get_true_value_markers(ax), [0.9, 0, -0.9])


@pytest.mark.parametrize("options", [{"model": "paper"}, {"covariates": "cell_type"}])
def test_the_summary_shows_the_draws_and_both_scores(adata, fit_target, options):
    table, truth = fit_target(adata, draws=50, **options), adata.uns["truth"]
    panels = sdd.pl.schirm(adata, truth=truth, show=False)
    draws = sdd.get.posterior(adata).posterior

    def get_x_range(body):
        x = body.get_paths()[0].vertices[:, 0]
        return x.min(), x.max()

    shown = {"beta": draws["beta"], "mu": np.exp(draws["log_mu"]), "beta0": draws["beta0"], "alpha": draws["alpha"]}
    for name, values in shown.items():
        values = values.to_numpy().reshape(200, -1)[:, -len(panels[name].collections) :]
        expected = np.column_stack([values.min(0), values.max(0)])
        np.testing.assert_allclose([get_x_range(body) for body in panels[name].collections], expected, rtol=1e-5)
    assert len(panels["beta"].collections) == 3
    assert get_row_labels(panels["beta"]) == ["R1", "R2", "R3"]
    np.testing.assert_allclose(panels["score"].collections[1].get_offsets()[:, 0], table["score"])
    np.testing.assert_allclose(panels["size"].collections[1].get_offsets()[:, 0], table["mean"].abs())
    for name, value in (("beta", truth["beta"]), ("mu", [4, 5, 3]), ("beta0", 1), ("alpha", 0.3)):
        np.testing.assert_allclose(get_true_value_markers(panels[name]), value)


@pytest.mark.parametrize("kind", ["summary", "forest"])
def test_long_and_special_names_are_escaped_and_do_not_overlap(fit_target, kind):
    adata = sdd.datasets.simulate_schirm(60, beta=np.zeros(30), n_background=0)
    adata.var_names = ["$\\bad{$", "_x", *(f"{j} a very long name for a gene, and longer" for j in range(28)), "$^$"]
    fit_target(adata, "$^$", adata.var_names[:-1], model="paper", size_factor_key="size_factor")
    drawn = sdd.pl.schirm(adata, kind=kind, show=False)
    ax = drawn["beta"] if kind == "summary" else drawn
    ax.figure.canvas.draw()
    boxes = [label.get_window_extent() for label in ax.get_yticklabels()]
    assert len(boxes) == 30
    assert all(box.x0 >= 0 and box.count_overlaps(boxes) == 1 for box in boxes)
    assert r"\$\bad{\$" in get_row_labels(ax)


def test_the_latest_fit_is_the_default_and_showing_returns_nothing(adata, fit_target, monkeypatch):
    monkeypatch.setattr(plt, "show", lambda: None)
    fit_target(adata)
    fit_target(adata, "R1", "R2")
    assert sdd.pl.schirm(adata, show=True) is None
    assert plt.gcf().get_suptitle() == "Regulators of R1"
    with pytest.raises(ValueError, match="six panels"):
        sdd.pl.schirm(adata, kind="summary", ax=plt.gca())
