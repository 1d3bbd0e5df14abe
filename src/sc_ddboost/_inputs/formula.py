"""Parsing of `design` and `contrast` with formulaic, which is imported on use."""

import ast
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from .annotations import is_continuous
from .names import MAX_LISTED_CHOICES, build_unknown_name_error, format_names

type Contrast = str | Mapping[str, str]

#: formulaic evaluates Python, and `tl.calibrate` reads formulas from files, so only these names may be called.
FUNCTIONS = frozenset("C I bs cr cs cc poly center scale standardize log log2 log10 exp exp2 Treatment Sum".split())  # noqa: SIM905
CONTRAST_CODINGS = frozenset({"treatment", "sum", "helmert", "diff", "poly", "SAS"})
_OPERATION_NODES = (
    *(ast.Constant, ast.List, ast.Tuple, ast.keyword, ast.BinOp, ast.UnaryOp, ast.Compare),
    *(ast.operator, ast.unaryop, ast.cmpop, ast.expr_context),
)


@dataclass(frozen=True)
class Term:
    """A term of a formula, other than the intercept."""

    #: formulaic's term.
    parsed: Any
    #: The columns of `.obs` that it reads, and those of them that `C` makes categorical.
    variables: list[str]
    discrete_variables: list[str]

    @property
    def name(self) -> str:
        """The term as formulaic prints it."""
        return str(self.parsed)


@dataclass(frozen=True)
class ModelMatrix:
    """Rows by coefficients."""

    values: np.ndarray
    coefficients: list[str]
    #: The term of each coefficient; `None` for the intercept.
    terms: list[Term | None]


@dataclass(frozen=True)
class Formula:
    """The right-hand side of a model formula."""

    text: str
    terms: list[Term]
    has_intercept: bool

    @classmethod
    def parse(cls, text: object) -> Formula:
        """Parse the value of `design`."""
        if not isinstance(text, str):
            raise ValueError(f"`design` must be a formula, such as '~ sex + age'; got a {type(text).__name__}.")
        try:
            parsed = _parse_terms(text)
        except ValueError as error:
            raise ValueError(
                f"Cannot parse `design={text!r}`: {error} Write one right-hand side, such as '~ sex + age', with "
                "backticks around names that hold spaces or operators. `sample_key` gives the random effect."
            ) from None
        terms = [_build_term(term) for term in parsed if term.degree]
        if not list_variables(terms):
            raise ValueError(f"`design={text!r}` names no column of `.obs`.")
        return cls(text, terms, len(terms) < len(parsed))

    @property
    def discrete_variables(self) -> list[str]:
        """The variables that `C` makes categorical."""
        return [key for term in self.terms for key in term.discrete_variables]

    def find_term(self, text: str) -> Term | None:
        """Return the term that `text` names, with its factors in any order, or the only term of that variable."""
        try:
            requested = [term for term in _parse_terms(text) if term.degree]
        except ValueError:
            requested = []
        matches = [term for term in self.terms if requested == [term.parsed] or text == term.name]
        matches = matches or [term for term in self.terms if term.variables == [text]]
        return matches[0] if len(matches) == 1 else None

    def list_factors(self, variables: pd.DataFrame) -> list[str]:
        """List the columns of `variables` that enter the formula as categories."""
        return [key for key in variables if key in self.discrete_variables or not is_continuous(variables[key])]

    def list_interacting_variables(self, keys: list[str]) -> list[str]:
        """List `keys`, and then the variables that share a term with one of them."""
        return list(
            dict.fromkeys(keys + list_variables(term for term in self.terms if set(term.variables) & set(keys)))
        )

    def build_matrix(self, terms: list[Term], table: pd.DataFrame) -> ModelMatrix:
        """Evaluate the intercept and some of the `terms` on the rows of `table`."""
        import formulaic

        formula = formulaic.Formula(["1"] * self.has_intercept + [term.parsed for term in terms])
        try:
            with np.errstate(all="ignore"):
                matrix = formula.get_model_matrix(table, context={}, na_action="ignore", output="numpy")
        except (formulaic.errors.FormulaicError, ValueError, TypeError) as error:
            raise ValueError(f"Cannot evaluate `design={self.text!r}`: {error}") from None
        by_parsed = {term.parsed: term for term in terms}
        owners = [by_parsed.get(term) for term, indices in matrix.model_spec.term_indices.items() for _ in indices]
        values, coefficients = np.asarray(matrix, float), list(matrix.model_spec.column_names)
        if not (is_finite := np.isfinite(values).all(0)).all():
            raise ValueError(
                f"{coefficients[is_finite.argmin()]!r} in `design` has NaN or infinite values, as the logarithm of 0 "
                "does. Use another transformation, or exclude those cells."
            )
        return ModelMatrix(values, coefficients, owners)

    def name_contrasts(self, contrast: object) -> dict[str, str]:
        """Return the text of each comparison by its name. A formula of one term needs no `contrast`."""
        if contrast is None and len(self.terms) == 1:
            contrast = self.terms[0].name
        if isinstance(contrast, str):
            return {contrast: contrast}
        if isinstance(contrast, Mapping) and contrast and all(isinstance(text, str) for text in contrast.values()):
            return {str(name): text for name, text in contrast.items()}
        raise ValueError(
            f"`contrast` must be a term of `design` ({format_names(term.name for term in self.terms)}), or map names "
            f"to linear combinations of coefficients; got {contrast!r}."
        )

    def build_contrast_rows(self, text: str, matrix: ModelMatrix) -> np.ndarray:
        """Return the rows that a term, or comma-separated linear combinations of coefficients, set to 0."""
        if (term := self.find_term(text)) is not None:
            return np.eye(len(matrix.terms))[[owner is term for owner in matrix.terms]]
        from formulaic.errors import FormulaicError
        from formulaic.utils.constraints import LinearConstraints

        # The names of coefficients hold users' labels, which the parser would read as operators.
        aliases = {name: f"coefficient_{index}" for index, name in enumerate(matrix.coefficients)}
        pattern = "|".join(map(re.escape, sorted(aliases, key=len, reverse=True)))
        aliased = re.sub(rf"(?<![\w.:])(`?)({pattern})\1(?![\w.:\[])", lambda match: aliases[match[2]], text)
        choices = (
            f"The terms are {format_names((term.name for term in self.terms), MAX_LISTED_CHOICES)}, and the "
            f"coefficients are {format_names(matrix.coefficients, 2 * MAX_LISTED_CHOICES)}."
        )
        try:
            constraints = LinearConstraints.from_spec(aliased, list(aliases.values()))
        except KeyError as error:
            names = [*(term.name for term in self.terms), *matrix.coefficients]
            unknown = text if "coefficient_" in error.args[0] else error.args[0]
            raise build_unknown_name_error("term or coefficient", unknown, names, choices) from None
        except FormulaicError, RuntimeError, ValueError, SyntaxError, ZeroDivisionError:
            raise ValueError(
                f"`contrast={text!r}` is neither a term nor a linear combination of coefficients. {choices}"
            ) from None
        rows = constraints.constraint_matrix
        if constraints.constraint_values.any() or not rows.size or np.linalg.matrix_rank(rows) < len(rows):
            raise ValueError(
                f"`contrast={text!r}` must consist of nonzero, linearly independent combinations of coefficients, "
                "without a constant."
            )
        return rows


def list_variables(terms: Iterable[Term | None]) -> list[str]:
    """List the columns of `.obs` that `terms` read, in their order."""
    return list(dict.fromkeys(key for term in terms if term is not None for key in term.variables))


def _parse_terms(text: str) -> list[Any]:
    import formulaic

    try:
        formula = formulaic.Formula(text)
    except (formulaic.errors.FormulaicError, SyntaxError) as error:
        raise ValueError(f"{str(error).splitlines()[0].rstrip('.')}.") from None
    if not isinstance(formula, formulaic.SimpleFormula):
        raise ValueError("It has a response or several parts.")
    return list(formula)


def _build_term(parsed: Any) -> Term:
    variables, discrete_variables = [], []
    for factor in parsed.factors:
        if factor.eval_method is factor.EvalMethod.LOOKUP:
            variables.append(factor.expr)
        elif factor.eval_method is factor.EvalMethod.PYTHON:
            names, is_discrete = _parse_expression(factor.expr)
            variables += names
            discrete_variables += names * is_discrete
    return Term(parsed, list(dict.fromkeys(variables)), discrete_variables)


def _parse_expression(expression: str) -> tuple[list[str], bool]:
    """Return the variables of a Python expression, and whether it has the form ``C(variable, ...)``."""
    from formulaic.utils.code import sanitize_variable_names

    aliases: dict[str, str] = {}
    root = ast.parse(sanitize_variable_names(expression, {}, aliases).strip(), mode="eval").body

    def find_variables(node: ast.AST) -> list[str]:
        match node:
            case ast.Attribute(value=ast.Name(id="contr"), attr=name) if name in CONTRAST_CODINGS:
                return []
            case ast.Name(id=name):
                return [aliases.get(name, name)]
            case ast.Call(func=function) if _is_allowed_function(function):
                children: Iterable[ast.AST] = [*node.args, *node.keywords]
            case _ if isinstance(node, _OPERATION_NODES):
                children = ast.iter_child_nodes(node)
            case _:
                raise ValueError(
                    f"{ast.unparse(node)!r} is not supported in `design`. Use arithmetic, NumPy's elementwise "
                    f"functions or one of {', '.join(sorted(FUNCTIONS))}, and put backticks around a name with a dot. "
                    "Otherwise compute the variable as a column of `.obs`."
                )
        return [name for child in children for name in find_variables(child)]

    match root:
        case ast.Call(func=ast.Name(id="C"), args=[ast.Name(), *_]):
            return find_variables(root), True
    return find_variables(root), False


def _is_allowed_function(node: ast.expr) -> bool:
    match node:
        case ast.Name(id=name):
            return name in FUNCTIONS
        case ast.Attribute(value=ast.Name(id="np"), attr=name):
            return isinstance(getattr(np, name, None), np.ufunc)
        case ast.Attribute(value=ast.Name(id="contr"), attr=name):
            return name in CONTRAST_CODINGS
    return False
