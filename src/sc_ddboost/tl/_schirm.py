"""`tl.schirm`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from .. import _inputs, _log
from .._core.executor import single_blas_thread
from .._inputs.regression import RegressionInputs, find_regression_genes, read_regression_inputs
from .._regression import full_model, pipeline, published_model
from .._regression.confounders import Confounders, estimate_confounders
from .._regression.model import RegressionData
from .._results import storage
from .._results.schirm import SchirmResult, TargetFit
from .._stats.covariates import standardize_covariates

#: The paper's priors. Those of `log_mu` come from the data.
DEFAULT_PRIORS = {"beta_sd": 1.0, "beta0_sd": 10.0, "alpha_sd": 0.15}
#: The sd of the log gene means exceeds this in any transcriptome. A small panel must not make the prior narrower.
MIN_LOG_MU_SD = 1.0


def schirm(
    adata: AnnData,
    target: str,
    regulators: str | Iterable[str],
    *,
    covariates: str | Sequence[str] | None = None,
    sample_key: str | Literal[False] | None = None,
    adjust_confounders: bool = True,
    model: Literal["full", "paper"] = "full",
    method: Literal["auto", "nuts", "laplace"] = "auto",
    draws: int = 1000,
    chains: int = 4,
    priors: Mapping[str, float] | None = None,
    layer: str | None = None,
    use_raw: bool = False,
    gene_symbols: str | None = None,
    size_factor_key: str | None = None,
    key_added: str = "schirm",
    rng: int | np.random.Generator | None = 0,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Regress one gene on its candidate regulators, modelling the Poisson sampling noise of all of them (SCHiRM).

    Counts are Poisson around a latent rate for each gene and cell. The target's log rate is linear in the regulators'
    log rates, with coefficients `beta`: a regulator that doubles multiplies the target by ``2 ** beta``. The
    coefficients are associations given the other regulators, not proof of regulation.

    Parameters
    ----------
    adata
        Raw counts of all genes, in memory, backed or lazy.
    target
        The response gene.
    regulators
        Up to 50 other genes. For more, use :func:`~sc_ddboost.tl.schirm_network`.
    covariates
        Columns of `.obs`, such as cell type, batch or CRISPR guide, that may shift every gene. Numeric columns are
        continuous. The levels of any other are compared with the one that has a usual name for a control, or else
        with the first. Cells with a missing value are excluded.
    sample_key
        The column of `.obs` with the donors or other biological replicates, of which at least three are required.
        Each gets its own mean for every gene, and intervals and scores cover the variation between them. By default
        cells are treated as independent, so the result describes these samples only.
    adjust_confounders
        Adjust for what the other genes reveal: sequencing depth, unannotated cell types, principal components above
        the noise, and error in the size factors. The intervals also cover the target's remaining correlation with
        typical genes. `False` has more power for a regulator that drives a large fraction of the measured genes, but
        reports genes that only share a cell type or state. ``model="paper"`` ignores it.
    model
        ``"full"`` has correlated regulators, a dispersion for each gene, and covariates. ``"paper"`` is the published
        model, which has none of these, and reports genes that are only correlated with a true regulator.
    method
        ``"nuts"`` samples with PyMC and nutpie, and ``"laplace"`` is a quick Gaussian approximation. ``"auto"``
        samples up to about a minute's work: while ``cells * genes * (genes + columns / 4)`` is at most 110,000, or
        ``cells * genes`` at most 60,000 for the published model. The genes include the target, and the columns are
        those of the covariates, samples and confounders.
    draws
        Draws to keep from each chain. NUTS takes more by itself where it has not converged.
    chains
        Two or more.
    priors
        `beta_sd` (1) and `beta0_sd` (10). The published model also has `alpha_sd` (0.15), and `log_mu_mean` and
        `log_mu_sd` (those of the log means of all genes with counts).
    layer
        The layer that holds the counts, if `.X` does not.
    use_raw
        Take the counts from `.raw`.
    gene_symbols
        A column of `.var` whose names `target` and `regulators` use.
    size_factor_key
        A column of `.obs` with each cell's size factor, on any scale. By default it is the library size, which with
        `adjust_confounders` excludes the target and the regulators.
    key_added
        Where in `.uns` the fits go.
    rng
        Seed or generator.
    n_jobs
        Threads; by default `scanpy.settings.n_jobs`. The result does not depend on it.
    copy
        Return a copy, and leave `adata` as it is.

    Returns
    -------
    `None`, or the copy. ``.uns[key_added]`` holds `tool`, `format_version` and `fits`, in which each target has a
    numbered entry. A new fit of a target replaces its old one. An entry has:

    `target`, `regulators`, `covariates`
        The names of the genes and of the covariates' columns.
    `params`
        The options, with the `method` that was used, the `draws` that were taken, all `priors`, `n_cells`, and
        with `adjust_confounders` `n_latent_clusters`, `n_components` and `background_correlation`.
    `summary`
        The tables of :func:`~sc_ddboost.get.schirm`.
    `draws`, `diverging`
        What :func:`~sc_ddboost.get.posterior` returns.
    `data`
        The counts of these genes, size factors, covariates and confounders, for :func:`~sc_ddboost.get.schirm_model`.

    Raises
    ------
    RuntimeError
        If the fit does not converge. Nothing is stored.

    Examples
    --------
    >>> adata = sdd.datasets.simulate_schirm()
    >>> sdd.tl.schirm(adata, "target", adata.var_names[adata.var["is_candidate"]])
    >>> sdd.get.schirm(adata)
    """
    storage.check_writable(adata, key_added, copy=copy)
    result = SchirmResult.read(adata, key_added, missing_ok=True)
    keys = [covariates] if isinstance(covariates, str) else [] if covariates is None else covariates
    keys = [key for key in dict.fromkeys(keys) if key != sample_key]
    sample_key = sample_key or None
    _check_options(model, method, draws, chains, keys, sample_key)
    user_priors = _check_priors(priors or {}, model)
    adjust_confounders = bool(adjust_confounders) and model == "full"
    generator = np.random.default_rng(rng)
    options: dict[str, Any] = {
        "layer": layer,
        "use_raw": use_raw,
        "gene_symbols": gene_symbols,
        "size_factor_key": size_factor_key,
    }
    expression = _inputs.read_expression(adata, **options, n_jobs=n_jobs)
    genes = find_regression_genes(expression, target, regulators)
    inputs = read_regression_inputs(expression, genes, keys, sample_key, use_other_totals=adjust_confounders)

    cell_mask = inputs.size_factors > 0
    size_factors = inputs.size_factors / inputs.size_factors[cell_mask].mean()
    all_priors = DEFAULT_PRIORS | _estimate_log_mu_prior(expression, cell_mask) | user_priors
    samples = inputs.samples
    columns = np.empty((cell_mask.sum(), 0)) if samples is None else np.eye(samples.max() + 1)[samples]
    size_factor_variance = background_correlation = 0.0
    with single_blas_thread():  # the matrices are small, and the result must not depend on the threads
        if adjust_confounders:
            confounders = _estimate_confounders(expression, genes, inputs, size_factors, columns[:, 1:])
            columns = np.column_stack([columns, confounders.columns])
            size_factor_variance = confounders.size_factor_variance
            options["background_correlation"] = background_correlation = confounders.background_correlation
            options |= {"n_latent_clusters": confounders.n_clusters, "n_components": confounders.n_components}
        data = RegressionData(
            counts=inputs.counts,
            log_size_factors=np.log(size_factors[cell_mask]),
            covariates=inputs.covariates,
            covariate_keys=inputs.covariate_keys,
            priors={name: all_priors[name] for name in _get_prior_names(model)},
            confounders=columns,
            size_factor_variance=size_factor_variance,
        )
        if method == "auto":
            method = "nuts" if pipeline.is_sampling_feasible(data, model) else "laplace"
        _log.info(f"Fitting {target} on {len(genes) - 1} regulators in {cell_mask.sum()} cells, by method={method!r}")
        fit = pipeline.fit_regression(
            data,
            model,
            method,
            samples=samples,
            background_correlation=background_correlation,
            draws=int(draws),
            chains=int(chains),
            rng=generator,
            executor=expression.counts.executor.local,
        )

    options |= {"model": model, "method": method, "covariates": np.array(keys, dtype=object)}
    options |= {"sample_key": sample_key, "adjust_confounders": adjust_confounders}
    options |= {"nuts_sampler": "nutpie"} if method == "nuts" else {}
    options |= {"rng": str(rng)} if isinstance(rng, Integral) else {}  # as text: a seed may be too long for a file
    target_fit = TargetFit.from_regression(
        fit, data, genes=list(expression.genes[genes]), reference_levels=inputs.reference_levels, options=options
    )
    return storage.write_results(adata, copy=copy, uns={key_added: result.add_fit(target_fit).to_uns()})


def _check_options(model: str, method: str, draws: int, chains: int, keys: list[str], sample_key: str | None) -> None:
    if model not in pipeline.MODELS:
        raise _inputs.build_unknown_name_error("model", model, pipeline.MODELS)
    if model == "paper" and (keys or sample_key):
        raise ValueError("`model='paper'` does not support `covariates` or `sample_key`. Use `model='full'`.")
    if method not in (methods := ("auto", "nuts", "laplace")):
        raise _inputs.build_unknown_name_error("method", method, methods)
    for name, value, minimum in (("draws", draws, 10), ("chains", chains, 2)):
        if not isinstance(value, Integral) or value < minimum:
            raise ValueError(f"`{name}` must be an integer of at least {minimum}; got {value!r}.")


def _get_prior_names(model: str) -> tuple[str, ...]:
    return published_model.PRIOR_NAMES if model == "paper" else full_model.PRIOR_NAMES


def _check_priors(priors: Mapping[str, float], model: str) -> dict[str, float]:
    for name, value in priors.items():
        if name not in _get_prior_names(model):
            remedy = "Only `model='paper'` has it." if name in published_model.PRIOR_NAMES else ""
            raise _inputs.build_unknown_name_error("prior", name, _get_prior_names(model), remedy)
        if not isinstance(value, Real) or not np.isfinite(value) or (name.endswith("_sd") and value <= 0):
            raise ValueError(f"The prior {name!r} must be a finite number, and an sd must be positive, not {value!r}.")
    return {name: float(value) for name, value in priors.items()}


def _estimate_log_mu_prior(expression: _inputs.Expression, cell_mask: np.ndarray) -> dict[str, float]:
    mean_size_factor = expression.size_factors[cell_mask].mean()
    totals = expression.totals.gene
    log_means = np.log(totals[totals > 0] * mean_size_factor / expression.size_factors.sum())
    return {"log_mu_mean": float(log_means.mean()), "log_mu_sd": max(float(log_means.std()), MIN_LOG_MU_SD)}


def _estimate_confounders(
    expression: _inputs.Expression,
    genes: np.ndarray,
    inputs: RegressionInputs,
    size_factors: np.ndarray,
    known: np.ndarray,
) -> Confounders:
    """Estimate the confounders from all genes except `genes`, given the covariates and the `known` columns."""
    gene_mask = ~np.isin(np.arange(len(expression.genes)), genes)
    if expression.counts.gene_mask is not None:
        gene_mask &= expression.counts.gene_mask
    return estimate_confounders(
        replace(expression.counts, gene_mask=gene_mask),
        inputs.counts[-1],
        size_factors,
        np.column_stack([standardize_covariates(inputs.covariates).values, known]),
        pd.util.hash_array(expression.adata.obs_names.to_numpy(dtype=object)),
        size_factors_are_totals=expression.user_size_factors is None,
    )
