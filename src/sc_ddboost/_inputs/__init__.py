"""Conversion of an AnnData to validated arrays. Every error names its cause and a remedy."""

from .annotations import encode_covariates, find_level, load_dataframe, read_categorical, read_column
from .matrix import Expression, read_expression
from .names import build_unknown_name_error, find_names
from .reference import choose_reference, infer_reference

__all__ = [
    "Expression",
    "build_unknown_name_error",
    "choose_reference",
    "encode_covariates",
    "find_level",
    "find_names",
    "infer_reference",
    "load_dataframe",
    "read_categorical",
    "read_column",
    "read_expression",
]
