"""Choice of the reference level of a condition."""

import re

import pandas as pd

from .. import _log
from .annotations import find_level
from .names import format_names

#: Names of a control, in lower case and without punctuation.
CONTROL_NAMES = frozenset(
    "control controls ctrl ctl ctr normal healthy healthycontrol hc untreated unstimulated unstim unperturbed "  # noqa: SIM905
    "uninfected vehicle veh dmso pbs saline placebo mock sham baseline wt wildtype nontargeting nontargetingcontrol nt "
    "ntc scramble scrambled reference ref".split()
)
#: Words that mark a baseline only if no level is named as a control.
BASELINE_WORDS = CONTROL_NAMES | frozenset(
    "pre before pretreatment young naive resting parental lean chow normoxia sedentary wild con cntrl "  # noqa: SIM905
    "no none non neg negative unexposed unaffected sictrl shctrl sgctrl".split()
)
_NEGATION_PREFIXES = ("non", "not", "no", "un")


def _remove_punctuation(level: str) -> str:
    return re.sub(r"[\W_]", "", level.casefold())


def _find_control_levels(levels: list[str]) -> list[str]:
    return [level for level in levels if _remove_punctuation(level) in CONTROL_NAMES]


def _find_baseline_levels(levels: list[str]) -> list[str]:
    """Return the levels with the most baseline words, counting the negation of another level as one."""
    negations = {prefix + _remove_punctuation(level) for level in levels for prefix in _NEGATION_PREFIXES}
    # Among many levels, digits belong to the word: WT1 is a CRISPR target.
    word_pattern = r"[^\W\d_]+" if len(levels) == 2 else r"[^\W_]+"
    scores = [
        len(BASELINE_WORDS.intersection(re.findall(word_pattern, level.casefold())))
        + (_remove_punctuation(level) in negations)
        for level in levels
    ]
    highest = max(scores, default=0)
    return [level for level, score in zip(levels, scores, strict=True) if score == highest > 0]


def infer_reference(values: pd.Categorical) -> str | None:
    """Return the level that is the baseline by its name or by the order of the levels, if there is one."""
    levels = list(values.categories)
    if len(controls := _find_control_levels(levels)) == 1:
        return controls[0]
    if values.ordered and levels:
        return levels[0]
    if len(baselines := _find_baseline_levels(levels)) == 1:
        return baselines[0]
    return levels[0] if len(levels) == 2 else None


def choose_reference(values: pd.Categorical, reference: object, key: str) -> str:
    """Return the user's `reference`, or infer one. Warn unless it is the only level named as a control."""
    levels = list(values.categories)
    if len(levels) < 2:
        found = f"only one condition, {levels[0]!r}" if levels else "no condition"
        raise ValueError(f"`.obs[{key!r}]` holds {found}. A comparison needs at least two.")
    if reference is not None:
        return find_level(values, reference, key)
    controls = _find_control_levels(levels)
    if (inferred := infer_reference(values)) is None:
        raise ValueError(
            f"`.obs[{key!r}]` has {len(levels)} levels ({format_names(levels)}), and "
            f"{'several are' if controls else 'none is'} named as a control. Pass the baseline as `reference`."
        )
    if controls != [inferred]:
        others = format_names(level for level in levels if level != inferred)
        _log.warning(
            f"Using {inferred!r} as the reference of {key!r}: a positive change means higher in {others}. "
            "Pass `reference` to choose the baseline."
        )
    return inferred
