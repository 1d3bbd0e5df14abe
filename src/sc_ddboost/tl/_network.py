"""`tl.schirm_network`."""

from collections.abc import Iterable, Sequence
from numbers import Real

import numpy as np
import pandas as pd
from anndata import AnnData

from .. import _inputs, _log
from .._core.executor import single_blas_thread
from .._inputs import network as inputs
from .._network.pipeline import Network, NetworkProblem, infer_network
from .._network.regulons import MAX_PRIOR_GENES, MIN_REGULON_TARGETS, PriorNetwork
from .._network.replicates import count_sample_units
from .._results import storage
from .._results.network import NetworkParameters, NetworkResult, RegulonResult, get_activity_key

#: The minimum number of genes for estimating size factors: the fractions of two genes sum to 1.
MIN_GENES = 3


def schirm_network(
    adata: AnnData,
    regulators: str | Iterable[str] | None = None,
    targets: str | Iterable[str] | None = None,
    *,
    prior: pd.DataFrame | None = None,
    covariates: str | Sequence[str] | None = None,
    condition_key: str | None = None,
    reference: object = None,
    sample_key: str | None = None,
    min_correlation: float = 0.1,
    layer: str | None = None,
    use_raw: bool = False,
    gene_symbols: str | None = None,
    size_factor_key: str | None = None,
    key_added: str = "schirm_network",
    rng: int | np.random.Generator | None = 0,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Infer signed edges from regulators to targets, each with a probability and an FDR.

    One call fits co-expression (each pair of genes alone), direct edges (a sparse regression on all regulators) and,
    with `prior`, regulon activities and their edges. All are corrected for Poisson sampling noise, and adjusted for
    sequencing depth, the covariates, and unannotated cell types or batches. An edge is an association among cells: it
    is not proof of regulation, and between two regulators it has no direction.

    Parameters
    ----------
    adata
        Raw counts, in memory, backed, lazy or in a Dask array.
    regulators
        Candidate regulators, such as a list of transcription factors; by default the sources of `prior`. Those that
        are missing from the data or unexpressed get only regulon edges.
    targets
        By default all expressed genes. They may include regulators; no gene is its own target.
    prior
        Known edges, as `decoupler.op.collectri()` returns them: `source`, `target` and optionally `weight`, which is
        negative for repression. Each regulator with at least 5 expressed targets gets an activity. Pass the whole
        table, since all its edges form the null distribution.
    covariates
        Columns of `.obs` to adjust for, such as cell type or batch. Cells with a missing value are excluded.
    condition_key
        A column of `.obs`. Each edge then also gets its change from the reference to each other condition.
    reference
        The reference condition. By default, the one with a usual name for a control, else the first.
    sample_key
        The column of `.obs` that names the independent unit, such as the donor. It is adjusted for, and edges and their
        changes must be consistent across its levels. By default, cells are treated as independent.
    min_correlation
        A co-expression or regulon edge claims that the latent correlation, or its change, exceeds this magnitude.
    layer
        The layer that holds the counts, if not `.X`.
    use_raw
        Take the counts from `.raw`.
    gene_symbols
        The column of `.var` whose names are used, here and in the results.
    size_factor_key
        The column of `.obs` with size factors. By default, totals in which no gene dominates.
    key_added
        The key of the result in `.uns`.
    rng
        Seeds the rewiring of `prior`, and the subsample of at most 10,000 cells to which the null models are fitted.
    n_jobs
        Threads; by default `scanpy.settings.n_jobs`. If a `dask.distributed` client is active, its workers are used.
    copy
        Return a copy, and do not modify `adata`.

    Returns
    -------
    The copy if `copy` is set, else `None`. It writes:

    `.uns[key_added]`
        The result. Read it with :func:`~sc_ddboost.get.network`, :func:`~sc_ddboost.get.regulators` and
        :func:`~sc_ddboost.get.regulons`. Its entries `missing_regulators`, `silent_regulators` and `silent_targets`
        name the excluded genes, and `n_hidden_groups` is the number of latent clusters (1 if none).
    `.obsm[f"{key_added}_activity"]`
        With `prior`: a data frame of cells by regulons. It retains the differences between conditions and cell types,
        and its unit is the sd within them. Excluded cells are NaN.

    Examples
    --------
    >>> sdd.tl.schirm_network(adata, transcription_factors, covariates=["cell_type"])
    >>> sdd.get.network(adata, fdr=0.05)
    """
    storage.check_writable(adata, key_added, copy=copy)
    if not (isinstance(min_correlation, Real) and 0 <= min_correlation < 1):
        raise ValueError(f"`min_correlation` must be in [0, 1); got {min_correlation!r}.")
    expression = _inputs.read_expression(
        adata, layer=layer, use_raw=use_raw, gene_symbols=gene_symbols, size_factor_key=size_factor_key, n_jobs=n_jobs
    )
    genes, prior = expression.genes, inputs.read_prior(prior)
    regulator_names = inputs.read_regulator_names(regulators, prior)
    candidates = inputs.find_regulators(regulator_names, genes, is_required=prior is None)
    requested_targets = np.arange(len(genes)) if targets is None else pd.unique(_inputs.find_names(targets, genes))
    if not len(requested_targets):
        raise ValueError("`targets` is empty. Name some genes, or pass `None` for all that are expressed.")
    _check_genes(candidates, requested_targets, has_prior=prior is not None)
    design = _inputs.encode_covariates(adata, covariates)
    condition, levels = inputs.read_conditions(adata, condition_key, reference)
    sample = None if sample_key is None else _inputs.read_categorical(adata, sample_key).codes.astype(int)
    condition[design.isna().any(axis=1).to_numpy() | (sample is not None and sample < 0)] = -1
    n_sample_columns = 0 if sample is None else sample.max()
    inputs.check_limits(len(candidates), len(levels), design.shape[1] + n_sample_columns)
    inputs.check_cells(condition, levels, design, condition_key, sample, sample_key)
    rng = np.random.default_rng(rng)
    salt = rng.integers(2**63, dtype=np.uint64)

    expression.require_counts()
    condition[expression.size_factors == 0] = -1
    inputs.check_cells(condition, levels, design, condition_key, sample, sample_key)
    is_expressed = expression.totals.gene > 0
    regulator_indices = candidates[is_expressed[candidates]]
    target_indices = requested_targets[is_expressed[requested_targets]]
    _check_genes(regulator_indices, target_indices, has_prior=prior is not None)
    if size_factor_key is None and is_expressed.sum() < MIN_GENES:
        raise ValueError(
            f"Cannot estimate size factors from {is_expressed.sum()} genes; at least {MIN_GENES} are required. "
            "Pass `size_factor_key`."
        )
    regulon_names, prior_network = _build_prior_network(prior, regulator_names, genes, expression.totals.gene)
    if sample is not None:
        inputs.check_sample_columns(len(regulator_indices) + len(regulon_names), count_sample_units(sample, condition))
    missing_regulators = regulator_names.difference(genes, sort=False)
    if n_excluded := int((condition < 0).sum()):
        _log.warning(f"Excluding {n_excluded} cells that have no counts, or a missing condition, sample or covariate.")
    if len(regulator_indices) < len(regulator_names) and prior is None:
        _log.warning(
            f"Using {len(regulator_indices)} regulators: {len(missing_regulators)} are not in the data, "
            f"and {len(candidates) - len(regulator_indices)} have no counts."
        )
    start = _log.info(
        f"Fitting {len(target_indices)} targets to {len(regulator_indices)} regulators"
        + (f" and {len(regulon_names)} regulons" if prior_network else "")
        + (f", comparing {', '.join(levels[1:])} with {levels[0]}" if condition_key else "")
    )

    problem = NetworkProblem(
        regulators=regulator_indices,
        targets=target_indices,
        prior=prior_network,
        size_factors=expression.user_size_factors,
        covariates=design.to_numpy(),
        condition=condition,
        sample=sample,
        # Hashes of the cells' names, so that the order of the cells does not matter.
        sampling_keys=pd.util.hash_array(pd.util.hash_array(adata.obs_names.to_numpy(dtype=object)) ^ salt),
        min_correlation=min_correlation,
    )
    with single_blas_thread():
        network = infer_network(expression.counts, expression.totals, problem, rng)
    result = NetworkResult(
        parameters=NetworkParameters(
            covariates=np.array(design.columns.unique("key"), dtype=object),
            condition_key=condition_key,
            reference=levels[0] if condition_key else None,
            layer=layer,
            use_raw=use_raw,
            gene_symbols=gene_symbols,
            size_factor_key=size_factor_key,
            sample_key=sample_key,
            min_correlation=float(min_correlation),
        ),
        regulators=genes[regulator_indices],
        targets=genes[target_indices],
        missing_regulators=missing_regulators,
        unexpressed_regulators=genes[candidates[~is_expressed[candidates]]],
        unexpressed_targets=genes[requested_targets[~is_expressed[requested_targets]]],
        groups=pd.Index(levels[1:]),
        n_cells=len(condition) - n_excluded,
        n_latent_clusters=network.n_latent_clusters,
        n_factors=network.n_factors,
        edges=network.edges,
        target_reliability=network.target_reliability,
        regulons=_summarize_regulons(network, prior, regulon_names, genes[target_indices], prior_network),
    )
    counts = ", ".join(f"{len(result.tabulate_edges(kind, 0.05))} {kind}" for kind in result.edges)
    _log.info(f"    edges at an FDR of 5%: {counts}, in `.uns[{key_added!r}]`", time=start)
    activity_key, obsm = get_activity_key(key_added), {}
    if network.regulons is not None:
        columns = regulon_names.str.replace("/", "_")  # a column name is a key in the file
        obsm[activity_key] = pd.DataFrame(network.regulons.activities, adata.obs_names, columns, copy=False)
    return storage.write_results(adata, copy=copy, uns={key_added: result.to_uns()}, obsm=obsm, stale=[activity_key])


def _check_genes(regulators: np.ndarray, targets: np.ndarray, *, has_prior: bool) -> None:
    for name, is_empty in (("regulators", not (has_prior or len(regulators))), ("targets", not len(targets))):
        if is_empty:
            raise ValueError(f"None of the {name} has any counts. Choose genes that these cells express.")
    if len(np.union1d(regulators, targets)) < 2 and not has_prior:
        raise ValueError(
            "A network needs at least 2 genes, since no gene is its own target. Add regulators or targets."
        )


def _build_prior_network(
    prior: pd.DataFrame | None, regulators: pd.Index, genes: pd.Index, gene_totals: np.ndarray
) -> tuple[pd.Index, PriorNetwork | None]:
    """Return the names of the regulons that can be tested, and the prior in terms of gene indices."""
    if prior is None:
        return pd.Index([]), None
    expressed = pd.Series(np.arange(len(genes)), genes).iloc[np.lexsort((genes, -gene_totals))][
        : (gene_totals > 0).sum()
    ]
    expressed = expressed[~expressed.index.duplicated()]
    names, target_genes, weights = inputs.match_prior(
        prior, regulators, expressed, max_genes=MAX_PRIOR_GENES, min_targets=MIN_REGULON_TARGETS
    )
    return names, PriorNetwork(target_genes, weights, expressed.reindex(names, fill_value=-1).to_numpy())


def _summarize_regulons(
    network: Network, prior: pd.DataFrame | None, names: pd.Index, targets: pd.Index, prior_network: PriorNetwork | None
) -> RegulonResult | None:
    if network.regulons is None or prior is None or prior_network is None:
        return None
    edges = network.edges["regulon"]
    pairs = pd.MultiIndex.from_arrays([names[edges.regulator], targets[edges.target]])
    prior_weight = prior.set_index(["source", "target"])["weight"].reindex(pairs, fill_value=0)
    return RegulonResult(
        names=names.to_numpy(dtype=object),
        n_targets=np.diff(prior_network.weights.indptr)[: len(names)],
        coherence=network.regulons.coherence,
        prob=network.regulons.prob,
        prior_weight=prior_weight.to_numpy(dtype=np.float32),
    )
