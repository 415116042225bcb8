"""The forecast that `flame ladder` made for a run, as the run's report shows it."""

from dataclasses import dataclass

import numpy as np
import xxhash

from flame.tools.results.run_log import RunLog


@dataclass(frozen=True)
class RunForecast:
    """The held-out loss that a run should end with, and its 95% interval."""

    loss: float
    low: float
    high: float
    # What the run did end with. None until it has.
    result: float | None

    def __str__(self) -> str:
        text = f"{self.loss:.4f} (95% interval: {self.low:.4f} to {self.high:.4f})"
        if self.result is None:
            return f"{text} at the last step"
        miss = self.result / self.loss - 1
        return (
            f"{text}. The run's {self.result:.4f} is {abs(miss):.2%} "
            f"{'above' if miss > 0 else 'below'} it, "
            f"{'inside' if self.low <= self.result <= self.high else 'outside'} the interval"
        )


def digest_of_data(log: RunLog) -> dict[str, str]:
    """Hashes of the content that a run was trained and scored on, as far as its folder tells."""
    sources = sorted({source for stretch in log.stretches for source in stretch.sources})
    trained = sources and xxhash.xxh3_64_hexdigest(" ".join(sources).encode())
    # The number of tokens tells of the tokenizer.
    scored = log.val_data_hash and f"{log.val_data_hash}/{log.validation['val_tokens'][-1]:.0f}"
    found = {"trained_on": trained, "scored_on": scored}
    return {name: digest for name, digest in found.items() if digest}


def forecast_of(log: RunLog) -> RunForecast | None:
    """The run's job.forecast, unless other data or earlier settings make it another run's."""
    told = log.forecast
    loss, low, high = (told.get(key, 0) for key in ("val_loss", "low", "high"))
    if log.earlier_settings or not all(type(n) is float and n > 0 for n in (loss, low, high)):
        return None
    if any(told.get(name, digest) != digest for name, digest in digest_of_data(log).items()):
        return None
    last = log.validation["val_loss"][log.validation["step"] == log.steps]
    result = float(last[-1]) if len(last) and np.isfinite(last[-1]) else None
    return RunForecast(loss, low, high, result)
