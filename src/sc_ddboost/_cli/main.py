"""The `sc-ddboost` command: a thin wrapper around `tl`, `get` and `pl`."""

import argparse
import re
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import pandas as pd
from anndata import AnnData

from .. import __version__, datasets, get, tl
from .._inputs.formula import Contrast, Formula, list_variables
from .._results.contrast import name_reference
from .._results.renaming import read_ddboost_result
from .columns import add_columns, make_storable_columns, make_storable_name
from .counts import open_counts
from .join import align_table
from .output import stage_output_directory, write_outputs
from .table import read_table

#: Options whose `.obs` columns stay text, and those whose columns may be numbers.
LABEL_OPTIONS = ("condition_key", "sample_key", "subtype_key")
NUMERIC_OPTIONS = ("covariates", "size_factor_key")
VAR_OPTIONS = ("gene_symbols", "mask_var")
TERMINATION_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
SHOWN_GENES = 10
SHOWN_COLUMNS = ("group", "prob", "fdr", "log2fc", "log2fc_composition", "log2fc_expression")

#: The options of `tl.ddboost` that `run` passes on, with their flags.
OPTIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "condition_key": ("--condition", {"metavar": "KEY", "help": "the column with the conditions"}),
    "design": ("--design", {"metavar": "FORMULA", "help": "a formula of columns, such as '~ sex + age'"}),
    "contrast": (
        "--contrast",
        {
            "metavar": "TERM",
            "nargs": "+",
            "action": "extend",
            "help": "the term of the formula to test, or linear combinations of its coefficients as NAME=COMBINATION",
        },
    ),
    "reference": (
        "--reference",
        {"metavar": "LEVEL", "help": "the baseline, or 'rest' (default: the level named like a control)"},
    ),
    "groups": ("--groups", {"metavar": "LEVEL", "nargs": "+", "help": "the levels to compare with it (default: all)"}),
    "layer": ("--layer", {"metavar": "L", "help": "the layer with the counts, if they are not in X"}),
    "use_raw": ("--raw", {"action": "store_true", "help": "the counts are in .raw"}),
    "subtype_key": ("--subtype", {"metavar": "KEY", "help": "a column of cell types (default: infer subtypes)"}),
    "n_subtypes": ("--n-subtypes", {"metavar": "K", "type": int, "help": "how many subtypes to infer"}),
    "sample_key": ("--sample", {"metavar": "KEY", "help": "a column of donors or replicates"}),
    "covariates": ("--covariates", {"metavar": "KEY", "nargs": "+", "help": "columns to adjust for"}),
    "gene_symbols": ("--gene-symbols", {"metavar": "KEY", "help": "a column of .var with the names to show"}),
    "mask_var": ("--mask", {"metavar": "KEY", "help": "a boolean column of .var with the genes to test"}),
    "size_factor_key": ("--size-factor", {"metavar": "KEY", "help": "a column of size factors"}),
    "model": ("--model", {"choices": ("full", "paper"), "help": "the full model (default) or the published one"}),
    "fdr": ("--fdr", {"type": float, "help": "the false discovery rate (default: 0.05)"}),
    "rng": ("--seed", {"metavar": "N", "type": int, "help": "the random seed (default: 0)"}),
    "n_jobs": (
        "--jobs",
        {"metavar": "N", "type": int, "help": "threads, or -1 for all cores (default: scanpy's n_jobs setting)"},
    ),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="sc-ddboost", description="Find the genes whose distribution differs between conditions.")
    parser.add_argument("--version", action="version", version=f"sc-ddboost {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    output: dict[str, Any] = {"metavar": "DIR", "type": Path, "help": "the directory for the results"}
    demo = commands.add_parser("demo", help="analyse simulated counts")
    demo.add_argument("-o", "--output", default="sc-ddboost-demo", **output)

    run = commands.add_parser("run", help="analyse your own counts", argument_default=argparse.SUPPRESS)
    run.add_argument("data", metavar="DATA", type=Path, help="an .h5ad, a .zarr, or a 10x .h5 file or matrix directory")
    run.add_argument("-o", "--output", required=True, **output)
    run.add_argument("--obs", metavar="TABLE", type=Path, default=None, help="a table with a row per cell or sample")
    run.add_argument("--genome", metavar="NAME", default=None, help="the genome to read from a 10x .h5 file")
    matrix, samples = run.add_mutually_exclusive_group(), run.add_mutually_exclusive_group()
    design = run.add_mutually_exclusive_group(required=True)
    exclusive = {"layer": matrix, "use_raw": matrix, "sample_key": samples, "condition_key": design, "design": design}
    for name, (flag, settings) in OPTIONS.items():
        option_group = exclusive.get(name, run)
        option_group.add_argument(flag, dest=name, **settings)
        if option_group is samples:
            option_group.add_argument(
                "--no-samples", dest=name, action="store_false", help="treat cells as independent"
            )
    return parser


@contextmanager
def _exit_on_termination() -> Iterator[None]:
    """Turn termination signals into `SystemExit`, so that temporary directories are removed."""
    handlers = {
        number: signal.signal(number, lambda received, _: sys.exit(128 + received))
        for number in TERMINATION_SIGNALS
        if signal.getsignal(number) == signal.SIG_DFL  # `nohup` ignores SIGHUP
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    args = _build_parser().parse_args(arguments)
    try:
        with _exit_on_termination(), warnings.catch_warnings(action="ignore"):  # library warnings address programmers
            report = _run_demo(args.output) if args.command == "demo" else _run_analysis(args)
    except (ValueError, OSError, MemoryError) as error:
        message = _replace_options_with_flags(" ".join(str(error).split()))
        print(f"sc-ddboost: error: {message or 'Out of memory.'}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("sc-ddboost: interrupted", file=sys.stderr)
        return 130
    encoding = sys.stdout.encoding or "utf-8"
    print(report.encode(encoding, "backslashreplace").decode(encoding))
    return 0


def _run_demo(output: Path) -> str:
    with stage_output_directory(output, inputs=[]) as directory:
        adata = datasets.simulate_dd()
        tl.ddboost(adata, "condition")
        write_outputs(adata, directory)
    is_true, is_called = adata.var["dd"], adata.var["ddboost_is_dd"]
    return (
        f"{_format_report(adata, output)}\nThe simulation has {is_true.sum()} DD genes. "
        f"Of the {is_called.sum()} significant genes, {(is_true & is_called).sum()} are true."
    )


def _run_analysis(args: argparse.Namespace) -> str:
    options = {name: value for name, value in vars(args).items() if name in OPTIONS}
    formula_keys = list_variables(Formula.parse(options["design"]).terms) if "design" in options else []
    header_names = _list_column_names(options, LABEL_OPTIONS + NUMERIC_OPTIONS) + formula_keys
    if "design" in options:
        options["design"] = _rename_variables(options["design"], formula_keys)
    if "contrast" in options:
        options["contrast"] = _parse_contrast(options["contrast"], formula_keys)
    for name in (*LABEL_OPTIONS, *NUMERIC_OPTIONS, *VAR_OPTIONS):
        if keys := [make_storable_name(key) for key in _list_column_names(options, [name])]:
            options[name] = keys if name == "covariates" else keys[0]
    inputs = [path for path in (args.data, args.obs) if path]
    with stage_output_directory(args.output, inputs) as directory, open_counts(args.data, args.genome) as adata:
        adata.obs, adata.var = make_storable_columns(adata.obs), make_storable_columns(adata.var)
        if args.obs is not None:
            table = align_table(make_storable_columns(read_table(args.obs, header_names)), adata.obs)
            label_keys = _list_column_names(options, LABEL_OPTIONS)
            numeric_keys = _list_column_names(options, NUMERIC_OPTIONS) + list(map(make_storable_name, formula_keys))
            adata.obs = make_storable_columns(add_columns(adata.obs, table, label_keys, numeric_keys))
        if adata.obs.columns.empty:
            raise ValueError(f"{args.data} has no `.obs` columns. Pass the conditions in a table with --obs.")
        tl.ddboost(adata, **options)
        write_outputs(adata, directory)
    return _format_report(adata, args.output)


def _rename_variables(text: str, keys: Sequence[str]) -> str:
    """Give the columns `keys` their storable names in a formula or a contrast."""
    for key in keys:
        text = text.replace(key, make_storable_name(key))
    return text


def _parse_contrast(values: Sequence[str], keys: Sequence[str]) -> Contrast:
    """Read one term, or several that may each have a name, as in ``synergy=arm[T.AB] - arm[T.A] - arm[T.B]``."""
    matches = [re.fullmatch(r"([^=(\[`]+)=(.+)", value) for value in values]
    pairs = [match.groups() if match else (value, value) for value, match in zip(values, matches, strict=True)]
    contrasts = {name.strip(): _rename_variables(text.strip(), keys) for name, text in pairs}
    if len(contrasts) < len(values):
        raise ValueError("Each value of --contrast needs a distinct name.")
    return next(iter(contrasts.values())) if matches == [None] else contrasts


def _list_column_names(options: dict[str, Any], option_names: Sequence[str]) -> list[str]:
    values = [options[name] for name in option_names if options.get(name)]
    return [key for value in values for key in ([value] if isinstance(value, str) else value)]


def _format_report(adata: AnnData, output: Path) -> str:
    result, table = read_ddboost_result(adata, "ddboost"), get.dd_genes(adata)
    significant = table[table["is_dd"]].sort_values("score", key=abs, ascending=False)
    calls = (
        significant["group"].value_counts(sort=False)
        if "group" in table
        else pd.Series(len(significant), result.groups)
    )
    fdr = f"{100 * result.params['fdr']:g}% FDR"
    lines = [
        f"{group} vs {name_reference(result, i)}: {n} DD genes at {fdr}" for i, (group, n) in enumerate(calls.items())
    ]
    if len(significant):
        lines += ["", significant.head(SHOWN_GENES).filter(SHOWN_COLUMNS).to_string(float_format="{:z.3f}".format)]
    return "\n".join([*lines, "", f"Wrote the gene table, the annotated AnnData and summary.png to {output}"])


def _replace_options_with_flags(message: str) -> str:
    """Reword a message's Python options, such as ``layer='counts'``, as the command's flags."""

    def format_flag(match: re.Match[str]) -> str:
        name, value = match.groups()
        if name not in OPTIONS:
            return match[0]
        if (name, value) == ("sample_key", "False"):
            return "--no-samples"
        return OPTIONS[name][0] + ("" if value in (None, "True") else f" {value}")

    return re.sub(r"`(\w+)(?:=([^`]+))?`", format_flag, message)
