import numpy as np

from sc_ddboost._dd import compact_arrays
from sc_ddboost._dd.compact_arrays import GeneTables


def test_large_tables_are_float16_unless_they_need_a_wide_range(monkeypatch):
    monkeypatch.setattr(compact_arrays, "MAX_FLOAT32_ENTRIES", 5)
    tables, values = GeneTables(2, 3, ("wide",)), np.array([1e-20, 0.123456, 40.0])
    for comparison, genes in enumerate([np.arange(3), np.array([0, 2])]):
        tables.insert_rows(comparison, genes, {"wide": values[genes], "narrow": values[genes], "absent": None})
    expected = np.array([values, values * [1, np.nan, 1]])
    assert {name: table.dtype for name, table in tables.tables.items()} == {"wide": np.float32, "narrow": np.float16}
    np.testing.assert_allclose(tables.tables["wide"], expected, rtol=1e-6)
    np.testing.assert_allclose(tables.tables["narrow"], expected, rtol=1e-3, atol=1e-7)
