"""The learning rate as a function of the step: warm-up, a plateau, then decay."""

import math
from collections.abc import Callable

from flame.config.schema import ScheduleConfig

# The share of the way from lr_min up to lr, by progress through the decay.
DECAYS: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: 1 - progress,
    "sqrt": lambda progress: 1 - math.sqrt(progress),
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "constant": lambda progress: 1.0,
}


def phase_lengths(config: ScheduleConfig, steps: int) -> tuple[int, int]:
    """The steps of the warm-up and of the decay, in a schedule of `steps`."""
    warmup = config.warmup_steps
    if config.warmup_fraction is not None:
        warmup = round(config.warmup_fraction * steps)
    warmup = min(warmup, steps)
    decay = steps - warmup
    if config.decay_steps is not None:
        decay = min(decay, config.decay_steps)
    elif config.decay_ratio is not None:
        decay = min(decay, round(config.decay_ratio * steps))
    return warmup, decay


def lr_factor(config: ScheduleConfig, step: int, steps: int) -> float:
    """The learning rate at a step from 1 to `steps`, as a share of the peak rate.

    The decay would reach lr_min one step after the last.
    """
    warmup, decay = phase_lengths(config, steps)
    if step <= warmup:
        return step / warmup
    decayed = step - 1 - (steps - decay)
    if decayed <= 0:
        return 1.0
    return config.lr_min + (1 - config.lr_min) * DECAYS[config.decay_type](decayed / decay)
