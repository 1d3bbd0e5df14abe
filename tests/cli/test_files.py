"""Files as people save them give the result of the clean data, or an error that names the cause."""

import csv
import gzip
import signal
from pathlib import Path

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.io import mmwrite

import sc_ddboost as sdd
from sc_ddboost._cli.main import main

pytestmark = pytest.mark.usefixtures("stub_figure")

OPTIONS = "--condition condition --sample donor --subtype cell_type --covariates viability -o out"
COMMAND = f"run data.h5ad --obs cells.csv {OPTIONS}"


@pytest.fixture(scope="module")
def annotated():
    """Four paired donors. A barcode's suffix numbers its sample, as after `cellranger aggr`."""
    adata = sdd.datasets.simulate_dd(320, 60, n_subtypes=2, n_donors=4, depth=500, expression=0.2)
    rng = np.random.default_rng(0)
    condition = adata.obs["condition"].cat.codes.to_numpy()
    donor = np.arange(adata.n_obs) % 4
    sample = 4 * condition + donor
    columns = {
        "condition": np.array(["control", "treated"])[condition],
        "donor": np.array(["D1", "D2", "D3", "D4"])[donor],
        "cell_type": np.array(["CD4 T cell", "naïve B"])[adata.obs["subtype"].cat.codes],
        "viability": np.array([91.5, 88.25, 95.5, 79.5, 90.5, 93.75, 85.5, 82.5])[sample],
    }
    barcodes = ["".join(rng.choice(list("ACGT"), 16)) + f"-{index + 1}" for index in sample]
    return ad.AnnData(adata.X, pd.DataFrame(columns, pd.Index(barcodes, name="barcode")), adata.var[[]])


@pytest.fixture(scope="module")
def expected(annotated):
    options = {"sample_key": "donor", "subtype_key": "cell_type", "covariates": "viability"}
    return sdd.get.dd_genes(sdd.tl.ddboost(annotated, "condition", copy=True, **options))["prob"].sort_index()


@pytest.fixture
def counts(annotated):
    adata = ad.AnnData(annotated.X, annotated.obs[[]].copy(), annotated.var)
    adata.write_h5ad("data.h5ad")
    return adata


@pytest.fixture
def table(annotated, counts):
    annotated.obs.to_csv("cells.csv")
    return annotated.obs.copy()


def assert_result(command, expected):
    """Run `command`, compare its probabilities, and return the AnnData that it wrote."""
    assert main(command.split()) == 0
    actual = pd.read_csv("out/genes.csv.gz", index_col="gene")["prob"].sort_index()
    pd.testing.assert_series_equal(actual, expected, check_index_type=False, check_dtype=False, atol=1e-5)
    return ad.read_h5ad("out/annotated.h5ad")


def append_to_rows(table, text):
    header, *rows = table.to_csv().splitlines()
    return "\n".join([header, *(row + text for row in rows)])


def number_rows(table):
    return table.reset_index().set_axis(range(1, len(table) + 1))


TEXT_VARIANTS = {
    "semicolons and decimal commas": lambda table: table.to_csv(sep=";", decimal=",", quoting=csv.QUOTE_NONNUMERIC),
    "tabs and decimal commas": lambda table: table.to_csv(sep="\t", decimal=","),
    "write.table": lambda table: table.to_csv(sep=" ", index_label=False, quoting=csv.QUOTE_NONNUMERIC),
    "row numbers": lambda table: number_rows(table).to_csv(),
    "barcode last": lambda table: table.assign(cell=table.index).iloc[::-1].to_csv(index=False),
    "surrounding spaces": lambda table: table.to_csv().replace(",", " , "),
    "trailing comma": lambda table: append_to_rows(table, ","),
    "title and comments": lambda table: "Cell annotations,,,,\n# Exported, today\n\n" + table.to_csv(),
    "units row": lambda table: table.to_csv().replace("\n", "\n,,,,%\n", 1),
    "unstorable columns": lambda table: table.assign(**{"dose (mg/kg)": 5, "_index": table.index}).to_csv(),
    "control character": lambda table: table.to_csv().replace("CD4 T", "CD4\vT"),
    "decimal donors": lambda table: table.replace({"D1": "1.1", "D2": "1.10", "D3": "2.1", "D4": "2.10"}).to_csv(),
    "other cells": lambda table: pd.concat(
        [table.assign(lane=1), table.set_axis([f"cell{i}" for i in range(320)]).assign(lane="L2")]
    ).to_csv(),
}


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
def test_table_layouts(table, expected, variant):
    Path("cells.csv").write_text(TEXT_VARIANTS[variant](table), encoding="utf-8")
    assert_result(COMMAND, expected)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("windows.csv", {"encoding": "cp1252", "lineterminator": "\r\n"}),
        ("unicode.txt", {"encoding": "utf-16", "sep": "\t"}),
        ("commas.txt", {"encoding": "utf-8-sig"}),
        ("UPPER.TSV", {"sep": "\t"}),
        ("cells.tab.gz", {"sep": "\t"}),
        ("cells.xlsx", {}),
    ],
)
def test_table_formats_keep_the_labels(table, expected, name, options):
    (table.to_excel if name.endswith("xlsx") else table.to_csv)(name, **options)
    result = assert_result(f"run data.h5ad --obs {name} {OPTIONS}", expected)
    assert list(result.obs["cell_type"]) == list(table["cell_type"])


def test_a_workbook_whose_table_is_on_a_later_sheet(table, expected):
    with pd.ExcelWriter("cells.xlsx") as workbook:
        pd.DataFrame({"note": ["Exported today"]}).to_excel(workbook, sheet_name="about")
        table.to_excel(workbook, sheet_name="cells")
    assert_result(f"run data.h5ad --obs cells.xlsx {OPTIONS}", expected)


@pytest.mark.parametrize("levels", [("00", "05"), ("0.0", "1.0"), ("None", "A")])
def test_levels_are_spelt_as_in_the_file(table, expected, levels):
    table.replace(dict(zip(["control", "treated"], levels, strict=True))).to_csv("cells.csv")
    result = assert_result(f"{COMMAND} --reference {levels[0]}", expected)
    assert sdd.get.dd_genes(result).attrs == {"reference": levels[0], "group": levels[1]}


@pytest.mark.parametrize(("column", "value"), [("donor", "<NA>"), ("viability", "#DIV/0!"), ("condition", "NA")])
def test_cells_with_a_missing_value_are_excluded(table, column, value):
    table[column] = table[column].astype(object).mask(np.arange(320) < 3, value)
    table.to_csv("cells.csv")
    assert main(COMMAND.split()) == 0
    assert np.flatnonzero(ad.read_h5ad("out/annotated.h5ad").obs["ddboost_subtype"].isna()).tolist() == [0, 1, 2]


def test_tables_by_sample(annotated, counts, table, expected, assert_command_fails):
    counts.obs = table[["cell_type"]].assign(sample="S" + table.index.str[-1])
    counts.write_h5ad("data.h5ad")
    by_sample = table.drop(columns="cell_type").set_index(counts.obs["sample"]).drop_duplicates().sort_index()
    by_sample[::-1].to_csv("cells.csv")
    assert_result(COMMAND, expected)
    by_sample.rename_axis("sample_id").assign(molecule_h5="molecule_info.h5").to_csv("cells.csv")
    assert_result(COMMAND, expected)
    pd.read_csv("cells.csv").head(7).to_csv("cells.csv", index=False)
    assert_command_fails(COMMAND, "must end in -1 to -7")


def test_a_table_may_repeat_columns_of_the_data(annotated, table, expected, assert_command_fails):
    annotated.copy().write_h5ad("data.h5ad")
    assert_result(COMMAND, expected)
    table.replace({"D1": "D2"}).to_csv("cells.csv")
    assert_command_fails(COMMAND, "column 'donor', and they differ for 80 cells")


INVALID_TABLES = {
    "the suffix '' in the table": lambda table: table.set_axis(table.index.str[:-2]).to_csv(),
    "the prefix 'D1_' in the table": lambda table: table.set_axis("D1_" + table.index).to_csv(),
    "Only 40 of 320 rows": lambda table: table.set_axis(table.index.str[:-1] + "1").to_csv(),
    "conflicting rows": lambda table: pd.concat([table, table.head(1).assign(donor="D9")]).to_csv(),
    "row 2 has 6 fields": lambda table: table.to_csv(decimal=",").replace('"', ""),
    "'Treated', 'treated'": lambda table: table.to_csv().replace("treated", "Treated", 1),
    "such as 'high'": lambda table: table.to_csv().replace("91.5", "high", 1),
    "thousands separator": lambda table: table.assign(viability="1,250").to_csv(),
    "Cannot read cells.csv as a table": lambda table: "",
}


@pytest.mark.parametrize("message", INVALID_TABLES)
def test_ambiguous_tables_are_rejected(table, message, assert_command_fails):
    Path("cells.csv").write_text(INVALID_TABLES[message](table), encoding="utf-8")
    assert_command_fails(COMMAND, message)


def test_a_truncated_table_is_rejected(table, assert_command_fails):
    Path("cells.csv.gz").write_bytes(gzip.compress(Path("cells.csv").read_bytes())[:-100])
    assert_command_fails(f"run data.h5ad --obs cells.csv.gz {OPTIONS}", "truncated")


def test_row_numbers_are_not_cell_names(counts, table, assert_command_fails):
    ad.AnnData(counts.X).write_h5ad("data.h5ad")
    number_rows(table).to_csv("cells.csv")
    assert_command_fails(COMMAND, "1..320 in the --obs table are row numbers, and the cells are named 0..319")


@pytest.mark.filterwarnings("ignore:Observation names are not unique")
def test_repeated_cell_names_match_only_by_position(counts, table, expected, assert_command_fails):
    counts.obs_names = table.index = [*table.index[:300], *table.index[:20]]
    counts.write_h5ad("data.h5ad")
    table.to_csv("cells.csv")
    assert_result(COMMAND, expected)
    table.head(300).to_csv("cells.csv")
    assert_command_fails(COMMAND, "20 cell names repeat in the counts")


@pytest.mark.parametrize(
    ("prefix", "gene_file", "suffix"),
    [
        ("", "features", ".gz"),
        ("", "features", ""),
        ("", "genes", ".gz"),
        ("GSM1_", "features", ".gz"),
        ("hg19/", "genes", ""),
    ],
)
def test_10x_directories(counts, table, expected, prefix, gene_file, suffix, assert_command_fails):
    Path("mex/hg19").mkdir(parents=True)
    with (gzip.open if suffix else open)(f"mex/{prefix}matrix.mtx{suffix}", "wb") as file:
        mmwrite(file, counts.X.T.astype(int))
    genes = pd.DataFrame({"id": counts.var_names, "name": counts.var_names, "type": "Gene Expression"})
    options = {"sep": "\t", "header": False, "index": False}
    genes.iloc[:, : 2 if gene_file == "genes" else 3].to_csv(f"mex/{prefix}{gene_file}.tsv{suffix}", **options)
    pd.Series(counts.obs_names).to_csv(f"mex/{prefix}barcodes.tsv{suffix}", **options)
    assert_command_fails(f"run mex {OPTIONS}", "--obs")
    assert_result(f"run mex --obs cells.csv {OPTIONS}", expected)


def write_10x_h5(counts, group_names, gene_fields):
    matrix = counts.X.astype(np.int32)
    fields = {"data": matrix.data, "indices": matrix.indices, "indptr": matrix.indptr, "shape": matrix.shape[::-1]}
    fields |= {name: np.array(list(text), "S") for name, text in {"barcodes": counts.obs_names, **gene_fields}.items()}
    with h5py.File("data.h5", "w") as file:
        for group_name in group_names:
            file.update({f"{group_name}/{name}": values for name, values in fields.items()})


def test_h5_files(counts, table, expected, assert_command_fails):
    command, genes = f"run data.h5 --obs cells.csv {OPTIONS}", counts.var_names
    features = {"id": genes, "name": genes, "feature_type": ["Gene Expression"] * 60, "genome": ["hg19"] * 60}
    write_10x_h5(counts, ["matrix"], {f"features/{name}": values for name, values in features.items()})
    assert_result(command, expected)
    write_10x_h5(counts, ["hg19", "mm10"], {"genes": genes, "gene_names": genes})
    assert_command_fails(command, "('hg19', 'mm10'). Choose one with --genome")
    assert_result(f"{command} --genome mm10", expected)
    Path("data.h5ad").replace("data.h5")
    assert_result(command, expected)


def test_names_with_a_slash(annotated, expected):
    adata = annotated.copy()
    adata.obs = adata.obs.rename(columns={"condition": "drug/vehicle"}).assign(**{"CD4/CD8": 1.5})
    adata.uns["a/b"], adata.layers["spliced/all"] = 1, adata.X
    adata.write_h5ad("data.h5ad", compat="0.14")
    result = assert_result(f"run data.h5ad {OPTIONS} --condition drug/vehicle", expected)
    assert {"drug_vehicle", "CD4_CD8"} <= set(result.obs)


@pytest.mark.parametrize("extension", ["h5ad", "zarr"])
@pytest.mark.parametrize("layout", [sparse.csr_matrix, sparse.csc_matrix, np.asarray])
def test_matrices_stay_on_disk_and_are_copied_to_the_output(annotated, expected, extension, layout, monkeypatch):
    adata, values = annotated.copy(), annotated.X.toarray()
    adata.X, adata.layers["doubled"] = layout(values), layout(2 * values)
    adata.raw = adata.copy()
    getattr(adata, f"write_{extension}")(f"data.{extension}")
    matrices, ddboost = [], sdd.tl.ddboost

    def record_matrices(data, **options):
        matrices.extend([data.X, data.raw.X, data.layers["doubled"]])
        ddboost(data, **options)

    monkeypatch.setattr(sdd.tl, "ddboost", record_matrices)
    monkeypatch.setattr("sc_ddboost._cli.counts.MAX_LOADED_CSC_ENTRIES", 0)
    monkeypatch.setattr("sc_ddboost._cli.output.CHUNK_ENTRIES", 5000)
    result = assert_result(f"run data.{extension} {OPTIONS}", expected)
    assert [sparse.issparse(matrix) or isinstance(matrix, np.ndarray) for matrix in matrices] == [False] * 3
    for matrix in (result.X, result.raw.X, result.layers["doubled"] / 2):
        np.testing.assert_array_equal(sparse.csr_array(matrix).toarray(), values)


def test_termination_leaves_no_files(table, monkeypatch, snapshot_files):
    def terminate(_):
        assert callable(signal.getsignal(signal.SIGTERM))
        signal.raise_signal(signal.SIGTERM)

    before = snapshot_files()
    monkeypatch.setattr("sc_ddboost._cli.output.draw_summary_figure", terminate)
    with pytest.raises(SystemExit, match="143"):
        main(COMMAND.split())
    assert snapshot_files() == before
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
