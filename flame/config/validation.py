"""The keys of `[validation]`."""

from dataclasses import dataclass

from flame.config.data import PerSource
from flame.config.option import option
from flame.errors import UserError

# The keys that say where the text is. They mean what they do under [training].
SOURCE_KEYS = (
    "dataset",
    "dataset_name",
    "dataset_split",
    "data_dir",
    "data_files",
    "data_probs",
    "text_field",
    "streaming",
)
EVERY_ROW = -1


@dataclass(frozen=True, kw_only=True)
class ValidationConfig:
    dataset: tuple[str, ...] = option((), "Held-out sources, as in training.dataset. Empty: off.")
    dataset_name: PerSource = option((), "Each hub source's configuration name.")
    dataset_split: PerSource = option(
        (),
        "Each source's split. Unset: validation for a hub source, builtin, or one also trained on.",
    )
    data_dir: PerSource = option((), "The folder to read within each source.")
    data_files: PerSource = option((), "The files to read within each source.")
    data_probs: tuple[float, ...] = option(
        (), "Each source's share of the rows. Unset: equal shares.", above=0
    )
    text_field: PerSource = option(
        (), "The field that holds the text. Unset: text, else content, else input_ids."
    )
    streaming: bool | None = option(
        None, "Unset: stream, unless the files are already cached. False: download first."
    )
    interval: int = option(
        500, "Steps between validations. The last step has one too. 0: only that.", at_least=0
    )
    steps: int = option(
        20, "The most global batches of rows to validate on. -1: every row.", at_least=EVERY_ROW
    )

    def __post_init__(self) -> None:
        if self.steps == 0:
            raise UserError(
                "validation.steps is 0. Give at least 1, or -1 for every row. "
                "An empty validation.dataset switches validation off."
            )
