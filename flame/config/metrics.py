"""The keys of `[metrics]`."""

import importlib.util
from dataclasses import dataclass

from flame.config.option import option
from flame.errors import UserError


@dataclass(frozen=True, kw_only=True)
class MetricsConfig:
    log_freq: int = option(10, "Steps between logged steps.", at_least=1)
    layer_stats_freq: int = option(
        0,
        "Steps between logs of each layer's weight, gradient and update norms. 0: off.",
        at_least=0,
    )
    enable_tensorboard: bool = option(False, "Log to TensorBoard too.")
    save_tb_folder: str = option(
        "tb", "TensorBoard's folder, within the run's.", local_path="output"
    )
    save_for_all_ranks: bool = option(
        False, "Give each rank a TensorBoard folder, with its own peak memory."
    )
    enable_wandb: bool = option(False, "Log to Weights & Biases too. Needs the wandb extra.")
    disable_color_printing: bool = option(False, "Print without colour.")


def check_metrics(config: MetricsConfig) -> None:
    for package in ("tensorboard", "wandb"):
        if getattr(config, f"enable_{package}") and importlib.util.find_spec(package) is None:
            raise UserError(
                f"metrics.enable_{package} is on, but {package} is not installed. "
                f"Run `pip install {package}` in flame's environment, or switch it off."
            )
