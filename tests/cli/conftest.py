from pathlib import Path

import matplotlib.pyplot as plt
import pytest

from sc_ddboost._cli.main import main


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def stub_figure(monkeypatch):
    """Skip the summary figure, which takes most of a run's time."""
    monkeypatch.setattr("sc_ddboost._cli.output.draw_summary_figure", lambda adata: plt.figure(figsize=(1, 1)))


@pytest.fixture
def snapshot_files():
    return lambda: {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.fixture
def assert_command_fails(capsys, snapshot_files):
    """Assert that a command fails with a one-line message, and modifies no file."""

    def check(command, message):
        before = snapshot_files()
        capsys.readouterr()
        try:
            status = main(command.split())
        except SystemExit as error:
            status = error.code
        printed = capsys.readouterr()
        assert status in (1, 2)
        assert (printed.out, printed.err.count("\n")) == ("", 1)
        assert message in printed.err
        assert snapshot_files() == before

    return check
