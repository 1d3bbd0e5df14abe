import subprocess
import sys
from pathlib import Path

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import openpyxl
import pandas as pd
import pytest
import scanpy as sc

import sc_ddboost as sdd
from sc_ddboost._cli import output as cli_output
from sc_ddboost._cli.main import main

OPTIONS = "--condition condition --subtype subtype"


def simulate_counts(**options):
    return sdd.datasets.simulate_dd(400, 120, n_subtypes=3, depth=500, expression=0.1, **options)


@pytest.fixture(scope="module")
def expected():
    return sdd.get.dd_genes(sdd.tl.ddboost(simulate_counts(), "condition", subtype_key="subtype", copy=True))


def read_table(directory="out"):
    return pd.read_csv(f"{directory}/genes.csv.gz", index_col="gene", keep_default_na=False)


def run_command(adata, options=OPTIONS):
    adata.write_h5ad("data.h5ad")
    assert main(f"run data.h5ad -o out {options}".split()) == 0
    return read_table()


def assert_same(table, expected):
    pd.testing.assert_series_equal(
        table["prob"].sort_index(), expected["prob"].sort_index(), check_index_type=False, atol=1e-6
    )


def test_the_installed_demo_finds_the_simulated_genes():
    process = subprocess.run(
        [Path(sys.executable).with_name("sc-ddboost"), "demo"], capture_output=True, text=True, check=True
    )
    assert {path.name for path in Path().glob("*/*")} == set(cli_output.OUTPUT_NAMES)
    adata, table = ad.read_h5ad("sc-ddboost-demo/annotated.h5ad"), read_table("sc-ddboost-demo")
    assert_same(table, sdd.get.dd_genes(adata))
    assert f"treated vs control: {table['is_dd'].sum()} DD genes at 5% FDR" in process.stdout
    assert all(gene in process.stdout for gene in table.index[:10])
    true = adata.var.loc[table.index[table["is_dd"]], "dd"]
    assert true.sum() > 100
    assert true.mean() > 0.85
    assert plt.imread("sc-ddboost-demo/summary.png").std() > 0.1


def test_names_stay_text_for_spreadsheets_and_scripts():
    names = ["=A1", "SEPT2", "1E5", "007", "+x", "@y", "#N/A", "NA", 'a,"b"', "é/ü $x$", "{=A1}"]
    adata = simulate_counts()
    adata.var_names = [*names, *adata.var_names[len(names) :]]
    adata.obs["condition"] = adata.obs["condition"].cat.rename_categories(["control", "=1+1"])
    adata.obs["subtype"] = adata.obs["subtype"].cat.rename_categories(["=B", "T/NK", "-é"])
    table = run_command(adata)
    assert set(table.index) == set(adata.var_names)
    rows = list(openpyxl.load_workbook("out/genes.xlsx").active.iter_rows(min_row=2))
    assert [row[0].value for row in rows] == list(table.index)
    assert {(row[1].value, row[2].value) for row in rows} == {("=1+1", "control")}
    pattern_index = 1 + table.columns.get_loc("pattern")
    assert {cell.data_type for row in rows for cell in (*row[:3], row[pattern_index])} == {"s"}
    np.testing.assert_allclose([row[3].value for row in rows], table["prob"])
    assert list(pd.read_excel("out/genes.xlsx", dtype={"gene": str}, keep_default_na=False)["gene"]) == list(
        table.index
    )


def test_groups_and_samples(capsys, monkeypatch):
    monkeypatch.setattr(cli_output, "WORKBOOK_ROWS", 50)
    table = run_command(
        simulate_counts(n_groups=3, n_donors=3), f"{OPTIONS} --sample donor --groups treated1 treated3 --fdr 0.1"
    )
    printed = capsys.readouterr().out
    assert list(table["group"].unique()) == ["treated1", "treated3"]
    for group, n in table.groupby("group")["is_dd"].sum().items():
        assert f"{group} vs control: {n} DD genes at 10% FDR" in printed
    np.testing.assert_allclose(sorted(pd.read_excel("out/genes.xlsx")["prob"]), sorted(table["prob"])[-50:])


def test_an_empty_list_is_a_result(capsys):
    table = run_command(
        sdd.datasets.simulate_dd(200, 120, composition=0, expression=0), "--condition condition --fdr 0.001"
    )
    assert len(table) > 100
    assert "treated vs control: 0 DD genes" in capsys.readouterr().out


@pytest.mark.usefixtures("stub_figure")
class TestReading:
    def test_zarr(self, expected, assert_command_fails):
        simulate_counts().write_zarr("data.zarr")
        assert_command_fails(f"run data.zarr {OPTIONS} -o data.zarr/out", "into the input")
        assert main(f"run data.zarr {OPTIONS} -o out".split()) == 0
        assert_same(read_table(), expected)

    def test_counts_in_a_layer_or_in_raw(self, expected, assert_command_fails):
        adata = simulate_counts()
        adata.var["symbol"], adata.var_names = adata.var_names, [f"ENSG{i}" for i in range(120)]
        adata.raw, adata.layers["counts"] = adata.copy(), adata.X.toarray()
        sc.pp.normalize_total(adata)
        sc.pp.log1p(adata)
        adata.write_h5ad("data.h5ad")
        assert_command_fails(f"run data.h5ad {OPTIONS} -o out", "--layer 'counts' or --raw")
        assert_same(run_command(adata, f"{OPTIONS} --layer counts --gene-symbols symbol"), expected)
        assert_same(run_command(adata[:, :30].copy(), f"{OPTIONS} --raw --gene-symbols symbol"), expected)

    def test_integer_conditions_in_any_order_are_left_as_they_are(self, expected):
        adata = simulate_counts()[np.random.default_rng(0).permutation(400)].copy()
        adata.obs["condition"] = 1 - adata.obs["condition"].cat.codes
        assert_same(run_command(adata, f"{OPTIONS} --reference 1"), expected)
        pd.testing.assert_series_equal(
            ad.read_h5ad("out/annotated.h5ad").obs["condition"], ad.read_h5ad("data.h5ad").obs["condition"]
        )

    @pytest.mark.filterwarnings("ignore:Variable names are not unique")
    def test_duplicate_names_unexpressed_genes_and_missing_labels(self):
        adata = simulate_counts()
        adata.X = adata.X.toarray() * (np.arange(120) != 2)
        adata.var_names = ["twin", "twin", "silent", *adata.var_names[3:]]
        adata.obs.loc[adata.obs_names[:7], "condition"] = np.nan
        genes = list(run_command(adata).index)
        assert (genes.count("twin"), genes.count("silent")) == (2, 0)
        assert ad.read_h5ad("out/annotated.h5ad").obs["ddboost_subtype"].isna().sum() == 7

    def test_replicates_must_be_declared(self, assert_command_fails):
        adata = simulate_counts(n_donors=2)
        adata.write_h5ad("data.h5ad")
        assert_command_fails(
            f"run data.h5ad {OPTIONS} -o out",
            "--sample 'donor' (a level in both conditions is a pair), or --no-samples",
        )
        run_command(adata, f"{OPTIONS} --no-samples")
        assert not ad.read_h5ad("out/annotated.h5ad").uns["ddboost"]["params"]["sample_key"]

    def test_the_input_is_never_overwritten(self, assert_command_fails):
        run_command(simulate_counts())
        Path("link").symlink_to("out")
        assert_command_fails(f"run out/annotated.h5ad {OPTIONS} -o link", "over or into the input")

    @pytest.mark.parametrize(
        ("failure", "status"), [(OSError("No space left on device"), 1), (KeyboardInterrupt(), 130)]
    )
    @pytest.mark.parametrize("output", ["out", "new/deep"])
    def test_a_failure_while_writing_changes_nothing(self, monkeypatch, snapshot_files, failure, status, output):
        run_command(simulate_counts())
        before = snapshot_files()

        def fail(adata, path, **options):
            path.write_bytes(b"half")
            raise failure

        monkeypatch.setattr(ad.AnnData, "write_h5ad", fail)
        assert main(f"run data.h5ad {OPTIONS} --fdr 0.2 -o {output}".split()) == status
        assert snapshot_files() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.h5ad --condition condition", "no file absent.h5ad"),
        ("broken.h5ad --condition condition", "Cannot read broken.h5ad"),
        ("cells.csv --condition condition", "expected an .h5ad"),
        (". --condition condition", "Cannot read ."),
        ("data.h5ad", "--condition --design is required"),
        ("data.h5ad --condition conditon", "'condition'"),
        ("data.h5ad --condition condition --reference contrl", "'control'"),
        ("data.h5ad --condition batch", "only one condition"),
        ("data.h5ad --condition condition --sample condition", "one sample per condition"),
        ("data.h5ad --condition condition --covariates condition", "confounded"),
        ("data.h5ad --condition condition --layer negative", "negative values"),
        ("data.h5ad --condition condition --layer missing", "NaN"),
        ("data.h5ad --condition condition --layer missing --raw", "not allowed with"),
        ("data.h5ad --condition condition --raw", "no `.raw`"),
        ("data.h5ad --condition condition --fdr 5", "--fdr"),
        ("data.h5ad --condition condition --model paper --n-subtypes 30", "limit"),
        ("data.h5ad --condition condition --obs cells.csv", "Only 0 of 1 rows"),
        ("data.h5ad --condition condition -o cells.csv", "must be a directory"),
    ],
)
def test_bad_input_gets_one_line(assert_command_fails, arguments, message):
    adata = simulate_counts()
    adata.obs["batch"], adata.layers["negative"], adata.layers["missing"] = "one", -adata.X, adata.X * np.nan
    adata.write_h5ad("data.h5ad")
    Path("broken.h5ad").write_bytes(Path("data.h5ad").read_bytes()[:5000])
    Path("cells.csv").write_text("cell,dose\nAAAC,1\n")
    assert_command_fails(f"run -o out {arguments}", message)
