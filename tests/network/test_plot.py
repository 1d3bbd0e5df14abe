from itertools import combinations

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_hex
from matplotlib.patches import ArrowStyle

import sc_ddboost as sdd
from sc_ddboost.pl._network import _select_overview_edges
from sc_ddboost.pl._style import NEGATIVE, POSITIVE


def assert_draws_edges(ax, edges, column, kind="coexpression"):
    names = {text.get_position(): text.get_text() for text in ax.texts}
    lines = {tuple(names[end] for end in line._posA_posB): line for line in ax.patches}
    assert len(lines) == len(edges) > 1
    lines = [lines[pair] for pair in zip(edges["regulator"], edges["target"], strict=True)]
    is_positive, is_solid = list(edges[column] > 0), [line.get_linestyle() == "solid" for line in lines]
    assert [to_hex(line.get_edgecolor()) for line in lines] == [to_hex([NEGATIVE, POSITIVE][x]) for x in is_positive]
    assert np.corrcoef([line.get_linewidth() for line in lines], edges[column].abs())[0, 1] > 0.999
    has_arrow = [isinstance(line.get_arrowstyle(), ArrowStyle.CurveFilledB) for line in lines]
    if kind == "coexpression":
        assert (is_solid, any(has_arrow)) == (is_positive, False)
    else:
        assert has_arrow == is_positive
        assert is_solid == (list(edges["prior_weight"] != 0) if kind == "regulon" else [True] * len(edges))


@pytest.mark.parametrize(
    ("kind", "label", "column"),
    [
        ("coexpression", "co-expression", "correlation"),
        ("direct", "direct", "mean"),
        ("regulon", "regulon", "correlation"),
    ],
)
def test_the_top_edges_are_drawn_with_their_signs_and_sizes(fitted_with_prior, kind, label, column):
    ax = sdd.pl.network(fitted_with_prior, kind=kind, fdr=0.3, show=False)
    edges = sdd.get.network(fitted_with_prior, kind=kind, fdr=0.3)
    assert_draws_edges(ax, _select_overview_edges(edges, 30), column, kind)
    assert ax.get_title() == f"30 of {len(edges)} {label} edges\nat an FDR of 30%"
    assert [text.get_text() for text in ax.get_legend().texts][:2] == ["positive", "negative"]


def test_a_gene_is_drawn_between_its_regulators_and_its_targets(small):
    sdd.tl.schirm_network(small, small.var_names[:20])
    edges = sdd.get.network(small, fdr=0.05)
    gene = edges.loc[edges["target"].isin(edges["regulator"]), "target"].iloc[0]
    ax = sdd.pl.network(small, gene, show=False)
    assert_draws_edges(ax, edges.query("regulator == @gene or target == @gene"), "correlation")
    assert [text.get_position() for text in ax.texts if text.get_text() == gene] == [(1, 0.5)]


def test_changes_are_drawn_with_the_contrast_named(fitted):
    _, ax = plt.subplots()
    assert sdd.pl.network(fitted, changed=True, fdr=0.2, ax=ax, show=False) is ax
    assert_draws_edges(ax, sdd.get.network(fitted, change_fdr=0.2), "change")
    assert "treated against control" in ax.get_title()


@pytest.mark.parametrize("gene", [None, r"$\nonsense$ r0 with a very long description after it"])
def test_long_names_are_literal_and_neither_overlap_nor_overflow(small, gene):
    small.var_names = [rf"$\nonsense$ {name} with a very long description after it" for name in small.var_names]
    sdd.tl.schirm_network(small, small.var_names[:8])
    ax = sdd.pl.network(small, gene, n_edges=50, show=False)
    ax.figure.canvas.draw()
    boxes = [text.get_window_extent() for text in [*ax.texts, ax.title]]
    assert len(boxes) > 5
    assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))
    assert all(ax.figure.bbox.contains(*corner) for box in boxes for corner in box.corners())


def test_showing_returns_nothing(fitted, monkeypatch):
    shown = []
    monkeypatch.setattr(plt, "show", lambda: shown.append(len(plt.gca().patches)))
    assert sdd.pl.network(fitted, n_edges=4, show=True) is None
    assert shown == [4]


def test_one_regulator_does_not_fill_the_overview():
    edges = pd.DataFrame({"regulator": ["hub"] * 20 + ["a", "b", "a"], "target": range(23)})
    assert list(_select_overview_edges(edges, 6)["target"]) == [0, 1, 2, 20, 21, 22]
    assert len(_select_overview_edges(edges, 30)) == 23
