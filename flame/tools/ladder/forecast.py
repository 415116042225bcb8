"""A forecast from runs: the law's loss, its interval, and the reasons to doubt it."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from scipy.stats import t as student

from flame.errors import UserError
from flame.metrics.progress import short_count
from flame.tools.ladder.law import LARGEST_EXPONENT, Fitter, Law, Runs, fit_law, ranks_of

FORMAT_VERSION = 1
LEVEL, DRAWS = 0.95, 200
# The bootstrap refits by least squares. A Huber fit is nearly a median, which scatters more.
_HUBER_SPREAD = math.sqrt(math.pi / 2)
FEWEST_RUNS, FEWEST_SIZES = 6, 3
# A run is left out if the law misses it by this share and by this many times the median miss.
WILD_ERROR, WILD_MEDIANS, MOST_WILD = 0.05, 10, 0.1
# The least factor between two rungs. Sizes that are nearer to the largest are held out with it.
SIZE_STEP = 1.3
POOR_FIT, POOR_HELD_OUT = 0.01, 0.02
# A size or a length that is this many times beyond the runs' is far outside what was measured.
FAR = 10


@dataclass(frozen=True)
class Forecast:
    """The loss that a law gives for one size and length, with all that says how far to trust it."""

    law: Law
    parameters: float
    tokens: float
    low: float
    high: float
    # The runs that were fitted, and those that lay too far from the law.
    runs: Runs
    left_out: Runs
    # The law of a first fit without the largest size, if enough runs were left for one.
    first_law: Law | None

    @property
    def loss(self) -> float:
        return float(self.law.loss(self.parameters, self.tokens))

    @property
    def fit_error(self) -> float:
        return _scatter(self.law, self.runs)

    @property
    def held_out_error(self) -> float | None:
        """The first fit's miss on the largest size's longest run. Above 0: it was too high."""
        if self.first_law is None:
            return None
        return math.expm1(self.first_law.errors(_longest_of_largest(self.runs))[0])

    @property
    def best(self) -> tuple[float, float]:
        """The parameters and tokens with the lowest loss for the same FLOPs."""
        return self.law.best_split(self.parameters, self.tokens)

    def lines(self) -> list[str]:
        """The forecast in words."""
        law, held_out = self.law, self.held_out_error
        lines = [
            f"Forecast: a held-out loss of {self.loss:.4f} (95% interval: {self.low:.4f} to "
            f"{self.high:.4f}) for {describe(self.parameters, self.tokens)}.",
            f"The law is L = {law.E:.3f} + {law.A:.4g} / N^{law.alpha:.3f} + {law.B:.4g} / "
            f"D^{law.beta:.3f}. It misses its {len(self.runs)} runs by {self.fit_error:.2%}.",
        ]
        if held_out is not None:
            miss = f"{abs(held_out):.2%} too {'high' if held_out > 0 else 'low'}"
            lines.append(f"With the largest size held out, a first fit put its loss {miss}.")
        best = f"{describe(*self.best)}, with a loss of {law.loss(*self.best):.4f}"
        return [*lines, f"The best use of the same FLOPs is {best}."]

    def doubts(self) -> list[str]:
        """A sentence for each reason not to take the forecast at its word."""
        law, runs, held_out, doubts = self.law, self.runs, self.held_out_error, []
        if number := len(self.left_out):
            wild = zip(self.left_out.parameters[:5], self.left_out.tokens, strict=False)
            doubts.append(
                f"{number} run(s) lay far from the law, and were left out of the fit: "
                f"{'; '.join(describe(*run) for run in wild)}{'; and more' * (number > 5)}."
            )
        faults = [f"the law misses its own runs by {self.fit_error:.1%}"]
        faults *= self.fit_error > POOR_FIT
        if held_out is not None and abs(held_out) > POOR_HELD_OUT:
            faults.append(f"the smaller sizes missed the largest by {abs(held_out):.1%}")
        if not all(0.02 < each < 0.95 * LARGEST_EXPONENT for each in (law.alpha, law.beta)):
            faults.append("the loss follows no power of the size, or none of the length")
        if faults:
            doubts.append(f"The fit is poor: {', and '.join(faults)}. Larger runs would help.")
        if held_out is None:
            doubts.append("The runs are too few to hold the largest size out, and so test the law.")
        if (beyond := _beyond(runs, self.parameters, self.tokens).max()) > math.log(FAR):
            doubts.append(
                f"The forecast's size or length is {math.exp(beyond):,.0f} times beyond the runs'."
            )
        ratios, best = runs.tokens / runs.parameters, self.best[1] / self.best[0]
        if not ratios.min() / 2 <= best <= ratios.max() * 2:
            doubts.append(
                f"The best size has {count(best)} tokens a parameter, far outside the "
                f"{count(ratios.min())} to {count(ratios.max())} that were measured. Take it as a "
                "direction only."
            )
        return doubts

    def fields(self) -> dict[str, Any]:
        """The content of forecast.json."""
        return {
            "format_version": FORMAT_VERSION,
            **asdict(self.law),
            "parameters": round(self.parameters),
            "tokens": round(self.tokens),
            "val_loss": self.loss,
            "low": self.low,
            "high": self.high,
            "best_parameters": round(self.best[0]),
            "best_tokens": round(self.best[1]),
            "best_val_loss": float(self.law.loss(*self.best)),
            "runs": len(self.runs),
            "left_out": len(self.left_out),
            "fit_error": self.fit_error,
            "held_out_error": self.held_out_error,
        }


def describe(parameters: float, tokens: float) -> str:
    return f"{count(parameters)} parameters on {count(tokens)} tokens"


def count(number: float) -> str:
    """A number in three digits, such as 1.5B."""
    return short_count(number).replace("G", "B")


def make_forecast(runs: Runs, parameters: float, tokens: float) -> Forecast:
    """Fit the runs, and forecast the loss at these parameters and tokens."""
    if lack := _lack(runs):
        raise UserError(
            f"The runs are too few to fit: there {lack}. The law's five numbers need at least "
            f"{FEWEST_RUNS} runs, of {FEWEST_SIZES} sizes and of 3 lengths, with some sizes "
            "trained for more than one length."
        )
    is_kept = _without_wild_runs(runs)
    kept, left_out = runs.only(is_kept), runs.only(~is_kept)
    fitter = Fitter(kept)
    unknowns = fitter.fit()
    law = fitter.law(unknowns)
    smaller = kept.only(~is_largest(kept))
    can_fit = len(smaller) >= FEWEST_RUNS and smaller.sizes.any()
    first_law = fit_law(smaller) if can_fit else None

    # In logarithms. The bootstrap knows only noise, and not that the law may bend beyond the runs.
    drift = _drift(kept, law, first_law, parameters, tokens) if first_law else 0
    below, above = _bootstrap(kept, fitter, unknowns, parameters, tokens)
    loss = law.loss(parameters, tokens)
    low, high = (
        loss * math.exp(min(max(x, drift), 10) * sign) for x, sign in ((below, -1), (above, 1))
    )
    return Forecast(law, parameters, tokens, low, high, kept, left_out, first_law)


def weight_of(parameters: float, tokens: float) -> int:
    """How much a ladder's run counts in the fit: the root of its cost.

    The law holds only roughly, so the runs that are nearest to the job should decide it. A higher
    power would leave too few runs to average their noise.
    """
    return round(math.sqrt(parameters * tokens))


def is_largest(runs: Runs) -> np.ndarray:
    """Which runs are held out of the first fit."""
    return runs.parameters * SIZE_STEP > runs.parameters.max()


def _lack(runs: Runs) -> str:
    """What the runs lack for a fit, as the end of a sentence, or nothing."""
    if len(runs) < FEWEST_RUNS:
        return f"are {len(runs)}"
    sizes, lengths = runs.sizes, ranks_of(runs.tokens)
    for name, ranks in (("size", sizes), ("length", lengths)):
        if ranks.max() + 1 < FEWEST_SIZES:
            return f"are only 2 {name}s" if ranks.max() else f"is only one {name}"
    if len(set(zip(sizes, lengths, strict=True))) < FEWEST_RUNS:
        return f"are fewer than {FEWEST_RUNS} that differ in size or length"
    return ""


def _without_wild_runs(runs: Runs) -> np.ndarray:
    """Which runs to fit. One that diverged, or had too few steps to settle, follows no law."""
    is_kept = np.ones(len(runs), bool)
    while room := int(MOST_WILD * len(runs)) - np.count_nonzero(~is_kept):
        errors = abs(fit_law(runs.only(is_kept)).errors(runs)) * is_kept
        worst = np.argsort(-errors)[:room]
        wild = worst[errors[worst] > max(WILD_ERROR, WILD_MEDIANS * np.median(errors[is_kept]))]
        fewer = is_kept & ~np.isin(np.arange(len(runs)), wild)
        if not len(wild) or _lack(runs.only(fewer)):
            break
        is_kept = fewer
    return is_kept


def _bootstrap(
    runs: Runs, fitter: Fitter, unknowns: np.ndarray, parameters: float, tokens: float
) -> tuple[float, float]:
    """How far noise could put a new run's log loss below and above the law's.

    The runs of one size may share their first steps, and so their luck. So the noise has a part
    that they share, and each part is as uncertain as the few runs leave it.
    """
    law, sizes, random = fitter.law(unknowns), runs.sizes, np.random.default_rng(0)
    errors, counts = law.errors(runs), np.bincount(sizes)
    means = np.bincount(sizes, errors) / counts
    # The fit has used up three of the sizes' means, and two of the differences within a size.
    between, within = max(len(counts) - 3, 1), max(len(runs) - len(counts) - 2, 1)
    own_noise = math.sqrt(((errors - means[sizes]) ** 2).sum() / within)
    # A size's mean has its runs' own noise in it too. Only half of that is taken off, since a law
    # that bends also passes for such noise.
    from_own = np.mean(own_noise**2 / counts) / 2
    shared_noise = math.sqrt(max((means**2).sum() / between - from_own, 0))
    misses = []
    for _ in range(DRAWS):
        shared = shared_noise * random.standard_normal(len(counts) + 1)
        own = own_noise * random.standard_normal(len(runs) + 1)
        other = fitter.law(fitter.refit(unknowns, shared[sizes] + own[1:]))
        ratio = law.loss(parameters, tokens) / other.loss(parameters, tokens)
        misses.append(_HUBER_SPREAD * math.log(ratio) + shared[-1] + own[0])
    tail = (1 - LEVEL) / 2
    doubt = student.ppf(tail, len(counts)) / student.ppf(tail, math.inf)
    below, above = abs(np.quantile(misses, [tail, 1 - tail])) * doubt
    return below, above


def _drift(runs: Runs, law: Law, first_law: Law, parameters: float, tokens: float) -> float:
    """How far the log loss may stray from the law, judged by the first fit's miss.

    That miss, less twice the runs' own scatter, is taken for one standard deviation, and to grow in
    step with the distance from the runs.
    """
    last, smaller = _longest_of_largest(runs), runs.only(~is_largest(runs))
    miss = math.sqrt(max(first_law.errors(last)[0] ** 2 - 4 * _scatter(law, runs) ** 2, 0))
    step = max(_beyond(smaller, last.parameters, last.tokens).sum(), math.log(2))
    further = _beyond(runs, parameters, tokens).sum() / step
    return student.ppf((1 + LEVEL) / 2, math.inf) * miss * further


def _scatter(law: Law, runs: Runs) -> float:
    """The root mean square of the law's misses, with the runs' weights."""
    return math.sqrt(np.mean(runs.relative_weights * law.errors(runs) ** 2))


def _longest_of_largest(runs: Runs) -> Runs:
    return runs.only(np.argmax(runs.tokens * is_largest(runs), keepdims=True))


def _beyond(runs: Runs, parameters: Any, tokens: Any) -> np.ndarray:
    """How far these sizes, and these lengths, lie outside the runs', as logarithms of factors."""
    pairs = ((parameters, runs.parameters), (tokens, runs.tokens))
    return np.array([abs(np.log(at / np.clip(at, min(had), max(had)))) for at, had in pairs])
