"""The Gaussian that matches a posterior's mode and curvature."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from .._core.executor import Executor
from .model import Posterior

_GRADIENT_TOLERANCE = 0.01  # in units of about one posterior sd
_MAX_DISTANCE = 0.3  # from the mode, in posterior sds, that the final Newton step may cover
_MAX_ROUNDS = 5
_MAX_ITERATIONS = 300
_MEMORY = 30  # of L-BFGS; gradients cost far more than its bookkeeping
_MIN_CURVATURE = 1e-3  # relative to the guess; keeps the next round's steps finite along a flat direction


class ConvergenceError(RuntimeError):
    """A fit failed its convergence checks."""


@dataclass(frozen=True)
class Gaussian:
    """The distribution of ``mean + root @ z`` for a standard normal ``z``."""

    mean: np.ndarray
    root: np.ndarray

    def transform(self, z: np.ndarray) -> np.ndarray:
        """Map standard normal vectors along the last axis."""
        return self.mean + z @ self.root.T


def differentiate(
    function: Callable[[np.ndarray], np.ndarray],
    point: np.ndarray,
    indices: Sequence[int],
    step: float,
    executor: Executor,
) -> np.ndarray:
    """Differentiate a function by forward differences in `indices` of its argument, which form the first axis."""
    baseline = function(point)

    def differentiate_entry(index: int) -> np.ndarray:
        return (function(point + step * (np.arange(len(point)) == index)) - baseline) / step

    return np.array(list(executor.map(differentiate_entry, indices, "curvature")))


def _find_mode(posterior: Posterior, guess: Gaussian) -> np.ndarray:
    """Find the mode, in the coordinates in which the guess is a standard normal."""

    def compute_objective(z: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = posterior(guess.transform(z))
        return -value, -gradient @ guess.root

    options = {"gtol": _GRADIENT_TOLERANCE, "ftol": 0, "maxcor": _MEMORY, "maxiter": _MAX_ITERATIONS}
    optimum = scipy.optimize.minimize(
        compute_objective, np.zeros_like(guess.mean), jac=True, method="L-BFGS-B", options=options
    )
    return guess.transform(optimum.x)


def fit_laplace(posterior: Posterior, executor: Executor) -> Gaussian:
    """Find the mode and the curvature there. Each round starts from the last one's Gaussian; one is usually enough."""
    theta, scale = posterior.guess_mode()
    guess = Gaussian(theta, np.diag(scale))
    for _ in range(_MAX_ROUNDS):
        theta = _find_mode(posterior, guess)
        hessian = posterior.compute_hessian(theta, executor) * np.outer(scale, scale)
        if not np.isfinite(hessian).all():
            break
        curvature, directions = np.linalg.eigh(-(hessian + hessian.T) / 2)
        bounded = curvature if curvature[0] > 0 else np.maximum(np.abs(curvature), _MIN_CURVATURE)
        guess = Gaussian(theta, scale[:, None] * (directions / np.sqrt(bounded)) @ directions.T)
        newton_step = posterior(theta)[1] @ guess.root
        if curvature[0] > 0 and np.linalg.norm(newton_step) < _MAX_DISTANCE:
            return Gaussian(guess.transform(newton_step), guess.root)
    raise ConvergenceError(
        f"The Laplace approximation did not converge in {_MAX_ROUNDS} rounds. "
        "Remove nearly collinear regulators, and those with very few counts, from `regulators`."
    )
