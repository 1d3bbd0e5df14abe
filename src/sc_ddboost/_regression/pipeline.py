"""Posterior draws and summaries of a regression, by NUTS or the Laplace approximation."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special

from .._core.executor import Executor
from . import jackknife
from .full_model import FullPosterior
from .laplace import fit_laplace
from .model import Posterior, RegressionData
from .published_model import PublishedPosterior

MODELS: dict[str, Callable[[RegressionData], Posterior]] = {"full": FullPosterior, "paper": PublishedPosterior}
#: The default model has a parameter for each pair of regulators, and its time grows as their fifth power.
MAX_REGULATORS = 50
#: Genes times covariate columns. The curvature is a dense matrix over these, to be diagonalised.
MAX_EFFECTS = 2000
#: The sizes, as `is_sampling_feasible` measures them, that two cores sample in about a minute.
MAX_SAMPLED_SIZE = {"full": 110_000, "paper": 60_000}
_TAIL_PROBABILITY = 0.025


@dataclass(frozen=True)
class RegressionFit:
    """Variables by chain and draw, and tables of `beta`, the target's `effect` and `direct_effect`."""

    draws: dict[str, np.ndarray]
    diverging: np.ndarray
    summaries: dict[str, dict[str, np.ndarray]]


def is_sampling_feasible(data: RegressionData, model: str) -> bool:
    """Return whether NUTS takes about a minute or less. It depends on the data alone, never on the machine."""
    n_genes, n_cells = data.counts.shape
    n_columns = data.covariates.shape[1] + data.confounders.shape[1]
    cost_per_count = n_genes + n_columns / 4 if model == "full" else 1
    return n_cells * n_genes * cost_per_count <= MAX_SAMPLED_SIZE[model]


def fit_regression(
    data: RegressionData,
    model: str,
    method: str,
    *,
    samples: np.ndarray | None,
    background_correlation: float,
    draws: int,
    chains: int,
    rng: np.random.Generator,
    executor: Executor,
) -> RegressionFit:
    """Fit by ``"laplace"``, or by ``"nuts"``, which starts from that approximation.

    With each cell's index in `samples`, the summaries treat the samples as the replicates. The draws of `beta`
    include the bias that the target's `background_correlation` with other genes implies.
    """
    posterior = MODELS[model](data)
    gaussian = fit_laplace(posterior, executor)
    if method == "nuts":
        from . import nuts  # nutpie and ArviZ are slow to import

        theta, diverging = nuts.sample(posterior, gaussian, draws, chains, rng, executor)
    else:
        theta = gaussian.transform(rng.standard_normal((chains, draws, len(gaussian.mean))))
        diverging = np.zeros((chains, draws), bool)
    sampled = _select_reported(posterior.extract_variables(theta)) if method == "nuts" else {}
    bias_root = np.zeros((data.n_regulators, data.n_regulators))
    if isinstance(posterior, FullPosterior):
        # The effects of the covariates include the slopes of the confounders on them, which have sampling error.
        shape = (*diverging.shape, len(data.confounder_basis.columns), len(data.covariate_basis.columns))
        theta = posterior.add_confounder_effects(theta, rng.normal(0, data.counts.shape[1] ** -0.5, shape))
        bias_root = background_correlation * posterior.compute_bias_root(gaussian.mean)
        theta[..., posterior.beta] += rng.standard_normal((*diverging.shape, len(bias_root))) @ bias_root
    variables = {name: values for name, values in posterior.extract_variables(theta).items() if values.size}

    reported = _select_reported(variables)
    summaries = {name: _summarize_draws(values) for name, values in reported.items()}
    if method == "laplace":  # `beta` is exactly Gaussian, so it needs no Monte Carlo estimate
        sd = np.linalg.norm(np.column_stack([gaussian.root[posterior.beta], bias_root.T]), axis=1)
        summaries["beta"] = _summarize_t_distribution(gaussian.mean[posterior.beta], sd, np.inf)
    if samples is not None and isinstance(posterior, FullPosterior):
        deleted = jackknife.fit_without_each_sample(posterior, gaussian, samples, executor)
        at_mode, leave_one_out = (_select_reported(posterior.extract_variables(x)) for x in (gaussian.mean, deleted))
        for name, summary in summaries.items():
            # Few samples can agree by chance, and the error is never below that of the cells.
            sd = np.maximum(summary["sd"], jackknife.compute_standard_error(at_mode[name], leave_one_out[name]))
            summaries[name] = _summarize_t_distribution(summary["mean"], sd, len(deleted) - 1)
    for name, summary in summaries.items():
        summary["score"] = np.maximum(summary["prob_positive"], 1 - summary["prob_positive"])
        missing = np.full((2, len(summary["mean"])), np.nan)
        summary["r_hat"], summary["ess"] = nuts.compute_diagnostics(sampled[name]) if method == "nuts" else missing
    return RegressionFit(variables, diverging, summaries)


def _select_reported(variables: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the variables that have a summary table. Of `effect`, that is the target's row."""
    reported = {"beta": variables["beta"]}
    if "effect" in variables:
        reported |= {"effect": variables["effect"][..., -1, :], "direct_effect": variables["direct_effect"]}
    return reported


def _summarize_draws(values: np.ndarray) -> dict[str, np.ndarray]:
    pooled = values.reshape(-1, values.shape[-1])
    lower, upper = np.quantile(pooled, [_TAIL_PROBABILITY, 1 - _TAIL_PROBABILITY], axis=0)
    estimates = {"mean": pooled.mean(0), "sd": pooled.std(0), "lower": lower, "upper": upper}
    return estimates | {"prob_positive": (pooled > 0).mean(0)}


def _summarize_t_distribution(mean: np.ndarray, sd: np.ndarray, degrees_of_freedom: float) -> dict[str, np.ndarray]:
    half_width = special.stdtrit(degrees_of_freedom, 1 - _TAIL_PROBABILITY) * sd
    estimates = {"mean": mean, "sd": sd, "lower": mean - half_width, "upper": mean + half_width}
    return estimates | {"prob_positive": special.stdtr(degrees_of_freedom, mean / sd)}
