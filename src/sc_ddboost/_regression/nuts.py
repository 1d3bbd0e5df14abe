"""NUTS on a collapsed posterior. nutpie calls the cached Numba kernels directly, so nothing is compiled for a fit."""

from typing import Any

import numpy as np
import nutpie
from arviz_stats.base import array_stats
from nutpie.compiled_pyfunc import from_pyfunc

from .._core.executor import Executor
from .laplace import ConvergenceError, Gaussian
from .model import Posterior

#: The usual standard (Vehtari et al. 2021) for the coefficients, and a looser one for the many other parameters.
MAX_R_HAT, MIN_ESS = 1.01, 400
MAX_OTHER_R_HAT, MIN_OTHER_ESS = 1.05, 100
#: A fraction of divergent draws this small cannot move a 95% interval.
MAX_DIVERGENT = 0.0025
#: Warm-up draws and target acceptance of each attempt. Whitening leaves the first warm-up little to learn.
_ATTEMPTS = ((150, 0.8), (600, 0.9), (600, 0.95))
_MIN_RETRY_DRAWS = 1000
_GUESS_DRAWS = 5  # per parameter: the weight of the old Gaussian when it is refitted to draws
_MAX_DEPTH = 7  # 127 steps; a whitened posterior needs 7 to 31, and a failing run must end quickly
#: With up to `_MAX_SHORT_PARAMETERS`, the step size exceeds 0.6, so 3 steps cross a Gaussian posterior. A first run
#: with that depth usually converges, at 40% of the cost of waiting for each U-turn.
_SHORT_DEPTH, _MAX_SHORT_PARAMETERS = 2, 25


def run_chains(
    posterior: Posterior, guess: Gaussian, *, seed: int, threads: int, **settings: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Run NUTS in the coordinates that `guess` whitens. Return `theta` and the divergences, by chain and draw."""
    n_parameters = len(guess.mean)

    def compute_whitened_density(z: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = posterior.compute_sampling_density(guess.transform(z))
        return value, gradient @ guess.root

    model = from_pyfunc(
        n_parameters,
        make_logp_fn=lambda: compute_whitened_density,
        make_expand_fn=lambda *_: lambda z: {"z": z},
        expanded_dtypes=[np.dtype(np.float64)],
        expanded_shapes=[(n_parameters,)],
        expanded_names=["z"],
        make_initial_point_fn=lambda chain_seed: np.random.default_rng(chain_seed).uniform(-1, 1, n_parameters),
    )
    # A blocking call would swallow an interrupt, and return the draws so far.
    sampler = nutpie.sample(model, seed=seed, cores=threads, save_warmup=False, blocking=False, **settings)
    try:
        trace = sampler.wait()
    except KeyboardInterrupt:
        sampler.cancel()
        raise
    return guess.transform(trace.posterior["z"].to_numpy()), trace.sample_stats["diverging"].to_numpy()


def compute_diagnostics(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rank-normalised R-hat and the bulk effective sample size of chain-by-draw-by-parameter `draws`."""
    axes = {"chain_axis": 0, "draw_axis": 1}
    return array_stats.rhat(draws, **axes), array_stats.ess(draws, **axes)


def _list_convergence_failures(theta: np.ndarray, diverging: np.ndarray, beta: slice) -> list[str]:
    r_hat, ess = compute_diagnostics(theta)
    checks = {
        f"R-hat reaches {r_hat.max():.3f}": r_hat[beta].max() <= MAX_R_HAT and r_hat.max() <= MAX_OTHER_R_HAT,
        f"the effective sample size falls to {ess.min():.0f}": ess[beta].min() >= MIN_ESS
        and ess.min() >= MIN_OTHER_ESS,
        f"{diverging.sum()} of {diverging.size} draws diverged": diverging.mean() <= MAX_DIVERGENT,
    }
    return [message for message, passed in checks.items() if not passed]


def _refit_gaussian(guess: Gaussian, theta: np.ndarray) -> Gaussian:
    """Refit the Gaussian to draws, which may have found a long ridge that the curvature at the mode did not show."""
    pooled = theta.reshape(-1, theta.shape[-1])
    z = np.linalg.solve(guess.root, (pooled - pooled.mean(0)).T)
    weight = _GUESS_DRAWS * len(z)
    variances, directions = np.linalg.eigh((z @ z.T + weight * np.eye(len(z))) / (len(pooled) + weight))
    return Gaussian(pooled.mean(0), guess.root @ (directions * np.sqrt(variances)) @ directions.T)


def sample(
    posterior: Posterior, guess: Gaussian, draws: int, chains: int, rng: np.random.Generator, executor: Executor
) -> tuple[np.ndarray, np.ndarray]:
    """Retry with longer paths, more draws and smaller steps until the chains converge. Returns as `run_chains`."""
    attempts = [(*_ATTEMPTS[0], _SHORT_DEPTH)] * (len(guess.mean) <= _MAX_SHORT_PARAMETERS)
    for tune, target_accept, max_depth in attempts + [(*attempt, _MAX_DEPTH) for attempt in _ATTEMPTS]:
        settings = {"draws": draws, "tune": tune, "chains": chains, "target_accept": target_accept}
        settings |= {"maxdepth": max_depth, "progress_bar": executor.progress and tune > _ATTEMPTS[0][0]}
        seed = int(rng.integers(2**63))
        theta, diverging = run_chains(posterior, guess, seed=seed, threads=executor.n_jobs, **settings)
        if not (failures := _list_convergence_failures(theta, diverging, posterior.beta)):
            return theta, diverging
        if max_depth == _MAX_DEPTH:
            guess, draws = _refit_gaussian(guess, theta), max(2 * draws, _MIN_RETRY_DRAWS)
    raise ConvergenceError(
        f"The sampler has not converged after {chains} chains of {theta.shape[1]} draws: {', and '.join(failures)}. "
        "Remove nearly collinear regulators, and those with very few counts, from `regulators`, "
        "or raise `draws`. `method='laplace'` gives an approximation without sampling."
    )
