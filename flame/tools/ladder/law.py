"""Fitting the scaling law L = E + A / N^alpha + B / D^beta to runs. This needs no torch."""

import math
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from scipy.optimize import least_squares
from scipy.special import expit, logit

HUBER_DELTA = 1e-3
LARGEST_EXPONENT = 2.0
# Sizes or lengths that are nearer than this factor count as one.
_SAME = 1.02


@dataclass(frozen=True)
class Runs:
    """The parameters, tokens and final held-out loss of some runs, as arrays."""

    parameters: np.ndarray
    tokens: np.ndarray
    losses: np.ndarray
    # How much each run counts in a fit. Unset, all count alike.
    weights: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.losses)

    def only(self, chosen: np.ndarray) -> "Runs":
        weights = None if self.weights is None else self.weights[chosen]
        return Runs(self.parameters[chosen], self.tokens[chosen], self.losses[chosen], weights)

    @property
    def relative_weights(self) -> np.ndarray:
        """The weights, scaled to a mean of 1."""
        return np.ones(len(self)) if self.weights is None else self.weights / self.weights.mean()

    @property
    def sizes(self) -> np.ndarray:
        """For each run, the rank of its size, from 0 for the smallest."""
        return ranks_of(self.parameters)


def ranks_of(values: np.ndarray) -> np.ndarray:
    """Number the distinct values from 0 for the smallest. Those that are nearly equal share one."""
    firsts: list[float] = []
    for value in np.sort(values):
        if not firsts or value > firsts[-1] * _SAME:
            firsts.append(value)
    return np.searchsorted(firsts, values, side="right") - 1


@dataclass(frozen=True)
class Law:
    """The held-out loss of a model of N parameters after D tokens."""

    E: float
    A: float
    B: float
    alpha: float
    beta: float

    def loss(self, parameters: Any, tokens: Any) -> Any:
        return self.E + self.A / parameters**self.alpha + self.B / tokens**self.beta

    def errors(self, runs: Runs) -> np.ndarray:
        """How far the law lies above each run, as the logarithm of their ratio."""
        return np.log(self.loss(runs.parameters, runs.tokens) / runs.losses)

    def best_split(self, parameters: float, tokens: float) -> tuple[float, float]:
        """The parameters and tokens with the lowest loss, of all whose product is that of these."""
        work = parameters * tokens
        balance = math.log(self.alpha * self.A / (self.beta * self.B)) + self.beta * math.log(work)
        best = math.exp(np.clip(balance / (self.alpha + self.beta), 0, math.log(work)))
        return best, work / best


class Fitter:
    """Fits the law to log losses at some runs' sizes and lengths.

    The unknowns are the logarithms of the three terms at the runs' centre, and the logits of the
    exponents. So none needs a bound, and they are nearly independent.
    """

    def __init__(self, runs: Runs) -> None:
        logs = np.log([runs.parameters, runs.tokens])
        self._centre = logs.mean(1)
        self._offsets, self._losses = logs - self._centre[:, None], np.log(runs.losses)
        self._weights = runs.relative_weights
        # Two sizes cannot tell an exponent, so one then serves both terms.
        is_tied = min(runs.sizes.max(), ranks_of(runs.tokens).max()) < 2
        self._spread = np.eye(5)[[0, 1, 2, 3, 3], :4] if is_tied else np.eye(5)

    def fit(self) -> np.ndarray:
        """The unknowns with the least Huber loss, from several starts."""
        guesses = (
            np.append(self._losses.mean() + np.log([floor, *[(1 - floor) / 2] * 2]), exponents)
            for floor, *exponents in product((0.2, 0.8), *[logit([0.08, 0.4])] * 2)
        )
        starts = [guess[: self._spread.shape[1]] for guess in guesses]
        # Least squares get near quickly, but a wild run can lead them astray.
        solve = partial(self._solve, losses=self._losses, scales=self._weights)
        near = min(map(solve, starts), key=lambda fit: fit.cost)
        robust: Any = {"loss": "huber", "f_scale": HUBER_DELTA, "method": "trf", "gtol": 1e-12}
        fits = (solve(at, **robust) for at in (near.x, *starts[::3]))
        return min(fits, key=lambda fit: fit.cost).x

    def refit(self, start: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """The unknowns that fit the law `start` plus `noise`, by least squares, which are quick."""
        # The Huber loss is nearly linear in a residual, so squares need the weights' roots.
        losses, scales = self._log_losses(start) + noise, np.sqrt(self._weights)
        return self._solve(start, losses, scales, ftol=1e-4, max_nfev=25).x

    def law(self, unknowns: np.ndarray) -> Law:
        logs, exponents = self._split(unknowns)
        terms = np.exp(logs + np.append(0, exponents * self._centre))
        return Law(*map(float, (*terms, *exponents)))

    def _solve(
        self, start: np.ndarray, losses: np.ndarray, scales: np.ndarray, **options: Any
    ) -> Any:
        options = {"method": "lm", "x_scale": 1.0, "max_nfev": 200} | options
        return least_squares(
            lambda unknowns: (self._log_losses(unknowns) - losses) * scales,
            start,
            lambda unknowns: self._slopes(unknowns) * scales[:, None],
            **options,
        )

    def _split(self, unknowns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # Flat data would otherwise drive a term or an exponent to exactly 0.
        full = (self._spread @ unknowns).clip(-30, 30)
        return full[:3], LARGEST_EXPONENT * expit(full[3:])

    def _terms(self, unknowns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        logs, exponents = self._split(unknowns)
        terms = np.zeros((3, len(self._losses)))
        terms[1:] = -exponents[:, None] * self._offsets
        return np.exp(terms + logs[:, None]), exponents

    def _log_losses(self, unknowns: np.ndarray) -> np.ndarray:
        return np.log(self._terms(unknowns)[0].sum(0))

    def _slopes(self, unknowns: np.ndarray) -> np.ndarray:
        terms, exponents = self._terms(unknowns)
        shares = terms / terms.sum(0)
        steepness = exponents * (1 - exponents / LARGEST_EXPONENT)
        by_exponent = -shares[1:] * self._offsets * steepness[:, None]
        return np.concatenate([shares, by_exponent]).T @ self._spread


def fit_law(runs: Runs) -> Law:
    fitter = Fitter(runs)
    return fitter.law(fitter.fit())
