"""Draw the figures of the plot gallery and the README, from simulated counts and Replogle's screen."""

import argparse
from io import BytesIO
from pathlib import Path

import matplotlib.pyplot as plt
from PIL import Image

import sc_ddboost as sdd
from sc_ddboost.pl._summary import draw_summary_figure

PLOTS = ("subtypes", "proportions", "distributions", "heatmap", "volcano", "decomposition", "patterns", "diagnostics")


def save_figure(figure, path, dpi=80):
    """Write a PNG with 256 colors, which is a third of the size."""
    figure.savefig(buffer := BytesIO(), dpi=dpi)
    Image.open(buffer).convert("RGB").quantize(method=Image.Quantize.FASTOCTREE).save(path, optimize=True)
    plt.close(figure)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path, help="output directory for the figures")
    output_directory = parser.parse_args().figures

    adata = sdd.datasets.simulate_dd(
        4000, n_subtypes=6, composition=0.7, shape=0.01, n_donors=5, paired=True, donor_sd=0.1
    )
    sdd.tl.ddboost(adata, "condition", sample_key="donor")
    save_figure(draw_summary_figure(adata), output_directory / "summary.png", dpi=95)
    sdd.tl.calibrate(adata)
    for name in (*PLOTS, "samples", "subtype_effects", "calibration"):
        getattr(sdd.pl, name)(adata, show=False)
        save_figure(plt.gcf(), output_directory / f"plot_{name}.png")
    sdd.pl.distributions(adata, by_subtype=True, show=False)
    save_figure(plt.gcf(), output_directory / "plot_by_subtype.png")

    adata = sdd.datasets.replogle_crispri()
    sdd.tl.ddboost(adata, "target", sample_key=False, size_factor_key="total_umis")
    sdd.pl.groups(adata, 40, show=False)
    save_figure(plt.gcf(), output_directory / "plot_groups.png")

    adata = sdd.datasets.simulate_schirm()
    candidates = list(adata.var_names[adata.var["is_candidate"]])
    sdd.tl.schirm(adata, "target", candidates)
    sdd.pl.schirm(adata, truth=adata.uns["truth"], show=False)
    save_figure(plt.gcf(), output_directory / "plot_schirm.png")

    adata = sdd.datasets.simulate_schirm(2000, n_background=300)
    sdd.tl.schirm_network(adata, candidates)
    sdd.pl.network(adata, show=False)
    save_figure(plt.gcf(), output_directory / "plot_network.png")


if __name__ == "__main__":
    main()
