"""Sharing out a ladder's budget: which sizes it trains, for how long, and on what schedule."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from flame.config.scaling import ScalingConfig
from flame.engine.passes import describe_count
from flame.errors import UserError
from flame.optim.schedule import lr_factor, phase_lengths
from flame.tools.ladder.forecast import FEWEST_SIZES, SIZE_STEP
from flame.tools.ladder.job import BY_HAND, Cost, Target
from flame.tools.ladder.shrinking import SmallModel, small_models, width_and_depth

MOST_SIZES = 5
# Each size's lengths, as multiples of its shortest. The rate is tuned at the middle one.
LENGTHS = (1, 2, 4)
FEWEST_STEPS = 20
# The largest size's longest run has the job's tokens a parameter, within these bounds.
RATIOS = (4, 80)
# The tuning runs that the budget provides for.
USUAL_TRIALS = 4
# A batch of more than this times the root of a run's tokens wastes them: 8M of 1T, 80k of 100M.
BATCH_PER_ROOT = 8
# As in Marin's Delphi, the best rate goes with the root of the batch and this power of the tokens.
RATE_BY_TOKENS = -0.3


@dataclass(frozen=True)
class Size(Cost):
    """A small model with its cost."""

    model: SmallModel


@dataclass(frozen=True)
class Rung:
    """One size's runs: a trunk at a constant rate, and the cooldowns that branch off it."""

    size: Size
    warmup: int
    # For each cooldown: the trunk's step that it begins after, and its own last step.
    cooldowns: tuple[tuple[int, int], ...]

    @property
    def middle(self) -> tuple[int, int]:
        return self.cooldowns[len(self.cooldowns) // 2]

    @property
    def steps(self) -> int:
        """The steps of all its runs together."""
        return self.cooldowns[-1][0] + sum(end - start for start, end in self.cooldowns)


@dataclass(frozen=True)
class Ladder:
    """All that a ladder will train, but for the rate."""

    target: Target
    budget: float
    rungs: tuple[Rung, ...]
    # The global batch of every rung.
    rows: int
    scaling: ScalingConfig

    @property
    def step_tokens(self) -> int:
        return self.rows * self.target.config.training.seq_len

    def flops(self, rung: Rung, steps: int) -> float:
        return steps * self.step_tokens * rung.size.flops

    def carried(self, rate: float, steps: int, rows: int) -> float:
        """The tuned `rate` for a run of another length and batch. [scaling] sees to its size."""
        longer = steps * rows / (self.rungs[0].middle[1] * self.rows)
        return float(f"{rate * math.sqrt(rows / self.rows) * longer**RATE_BY_TOKENS:.3g}")

    @cached_property
    def passes(self) -> dict[str, float]:
        return self.target.passes()

    def notices(self) -> list[str]:
        """What makes the rungs unlike the job."""
        target, notices = self.target, []
        share = self.rungs[-1].cooldowns[-1][1] * self.step_tokens / target.tokens
        for name, passes in self.passes.items():
            if max(passes, passes * share) > 1.05:
                notices.append(
                    f"The data repeats: the job makes about {describe_count(passes)} passes over "
                    f"{name}, and the longest rung {describe_count(passes * share)}. Repeats teach "
                    "less than the new text that the law assumes. Add data, or lower its share."
                )
        if self.rows != target.rows:
            notices.append(
                f"The rungs have a batch of {self.rows:,} rows, and the job {target.rows:,}. The "
                "forecast holds if the job's is not too large for its length."
            )
        return notices


def plan_ladder(target: Target, budget: float, ranks: int) -> Ladder:
    """Choose the rungs that take about `budget` FLOPs on this many data-parallel ranks."""
    return _Planner(target, budget, ranks).plan()


class _Planner:
    """Chooses sizes by estimates of their cost, since counting one may take seconds."""

    def __init__(self, target: Target, budget: float, ranks: int) -> None:
        self._target, self._budget, self._ranks = target, budget, ranks
        self._row = target.config.training.seq_len
        schedule, steps = target.config.lr_scheduler, target.steps
        self._warmup, decay = phase_lengths(schedule, steps)
        # The share of a run before its cooldown. Without a decay, any would do.
        self._plateau = (steps - decay) / steps if steps - decay > self._warmup else 0.0
        if lr_factor(schedule, steps, steps) == 1:
            self._plateau = 0.9

    def plan(self) -> Ladder:
        sizes = self._sound_sizes()
        longest = self._budget / self._flops_per_token(sizes)
        shortest = [longest * share for share in _shares(sizes)]
        most = min(BATCH_PER_ROOT * math.sqrt(shortest[0]), shortest[0] / FEWEST_STEPS)
        rows = min(self._target.rows + self._ranks - 1, int(most / self._row))
        rows = max(rows // self._ranks, 1) * self._ranks
        steps = (max(round(tokens / (rows * self._row)), FEWEST_STEPS) for tokens in shortest)
        rungs = tuple(map(self._rung, sizes, steps))
        scaling = self._target.scaling_from(sizes[0].model)
        return Ladder(self._target, self._budget, rungs, rows, scaling)

    def _rung(self, size: Size, shortest: int) -> Rung:
        # The job's share of warm-up, but a long job's would leave a rung next to none.
        share = max(self._warmup / self._target.steps, 0.1)
        warmup = min(self._warmup, round(share * shortest * LENGTHS[1]), shortest // 2)
        # The trunk keeps every `first` step, so each cooldown begins at a multiple of that.
        plateau = self._plateau * shortest
        first = max(round(plateau), warmup, 1)
        starts = (first * max(round(plateau * length / first), 1) for length in LENGTHS)
        ends = (shortest * length for length in LENGTHS)
        return Rung(size, warmup, tuple(zip(starts, ends, strict=True)))

    def _sound_sizes(self) -> list[Size]:
        """The sizes that suit the budget best, of those that can be built, with true costs."""
        target, fault = self._target, ""
        left = list(map(self._estimate, small_models(target.fields)))
        counted: dict[int, Size] = {}
        while ladders := [s for top in left if len(s := _sizes_up_to(top, left)) >= FEWEST_SIZES]:
            affordable = [sizes for sizes in ladders if self._least_budget(sizes) <= self._budget]
            sizes = min(affordable, key=self._misfit, default=min(ladders, key=self._least_budget))
            try:
                for size in (size for size in sizes if size.model.width not in counted):
                    cost = target.cost_at(size.model)
                    counted[size.model.width] = Size(cost.parameters, cost.flops, size.model)
            except UserError as error:
                left.remove(size)
                fault = f" At a width of {size.model.width}: {str(error).rstrip('.')}."
                continue
            if not affordable:
                raise UserError(
                    f"--flops {self._budget:.3g} is too small for {FEWEST_SIZES} sizes of this "
                    f"model. Give at least --flops {1.06 * self._least_budget(sizes):.1e}."
                )
            return [counted[size.model.width] for size in sizes]
        cure = BY_HAND if fault else "A ladder needs a width of at least 64, and several heads."
        raise UserError(
            f"This {target.fields['model_type']} model, {width_and_depth(target.fields)[0]} wide, "
            f"cannot be shrunk to {FEWEST_SIZES} smaller sizes.{fault} {cure}"
        )

    def _estimate(self, model: SmallModel) -> Size:
        fields, cost = self._target.fields, self._target.cost
        width, depth = width_and_depth(fields)
        vocabulary = (fields.get("text_config") or fields).get("vocab_size", 0)
        head = min(vocabulary * width, cost.parameters)
        narrower, blocks = model.width / width, model.width * model.depth / (width * depth)
        parameters = (head + (cost.parameters - head) * blocks) * narrower
        attention = cost.flops - 6 * cost.parameters
        return Size(parameters, 6 * parameters + attention * blocks, model)

    def _flops_per_token(self, sizes: Sequence[Size]) -> float:
        """The whole ladder's FLOPs, for each token of the largest size's longest run."""
        runs = self._plateau * LENGTHS[-1] + (1 - self._plateau) * sum(LENGTHS)
        costs = [s.flops * share for s, share in zip(sizes, _shares(sizes), strict=True)]
        return runs * sum(costs) + USUAL_TRIALS * LENGTHS[1] * costs[0]

    def _least_budget(self, sizes: Sequence[Size]) -> float:
        """The budget that gives enough steps, and the largest size a token for each parameter."""
        for_steps = FEWEST_STEPS * self._ranks * self._row / _shares(sizes)[0]
        return max(for_steps, sizes[-1].parameters) * self._flops_per_token(sizes)

    def _misfit(self, sizes: Sequence[Size]) -> float:
        """How far the largest size's tokens a parameter would be from the job's."""
        wanted = self._target.tokens / self._target.cost.parameters
        ratio = self._budget / self._flops_per_token(sizes) / sizes[-1].parameters
        return abs(math.log(ratio / min(max(wanted, RATIOS[0]), RATIOS[1])))


def _sizes_up_to(top: Size, sizes: Sequence[Size]) -> list[Size]:
    """A ladder from the smallest size to `top`, in which each has about twice the parameters."""
    chosen = [top]
    while len(chosen) < MOST_SIZES:
        above = chosen[0].parameters
        if not (below := [size for size in sizes if size.parameters * SIZE_STEP < above]):
            break
        chosen.insert(0, min(below, key=lambda size: abs(math.log(2 * size.parameters / above))))
    return chosen


def _shares(sizes: Sequence[Size]) -> list[float]:
    """Each size's shortest run, as a share of the largest size's longest.

    Smaller sizes get more tokens a parameter, since they are cheap, and so that the fit can tell
    the effect of the size from that of the length.
    """
    return [math.sqrt(size.parameters / sizes[-1].parameters) / LENGTHS[-1] for size in sizes]
