"""What can be said before launch about the data of a task with images."""

from importlib.util import find_spec

from flame.config.data import DataConfig
from flame.config.validation import ValidationConfig
from flame.data.sources.checks import check_source, data_notices
from flame.data.sources.held_out import check_held_out
from flame.data.sources.spec import source_specs
from flame.errors import UserError
from flame.tasks.vision.data_config import ImageDataConfig


def require_pillow() -> None:
    if find_spec("PIL") is None:
        raise UserError("Images need Pillow. Install it with pip install 'flame-pretrain[vision]'.")


def check_images(config: DataConfig, images: ImageDataConfig, validation: ValidationConfig) -> None:
    require_pillow()
    for spec in source_specs(config):
        check_source(spec)
    check_held_out(config, validation)


def image_notices(config: DataConfig, images: ImageDataConfig) -> list[str]:
    notices = data_notices(config, shares_of="rows")
    is_generated = all(spec.kind in ("builtin", "mock") for spec in source_specs(config))
    if is_generated and images.image_field:
        notices.append("vision.image_field has no effect on builtin and mock.")
    if not is_generated and not config.max_bad_records:
        notices.append(
            "training.max_bad_records is 0, so the first broken image stops the run. "
            "Raise it to skip and count such samples."
        )
    if not config.varlen and images.max_images_per_row > 1:
        notices.append(
            "Without training.varlen, a sample also attends to the images and text before it "
            "in its row."
        )
    return notices
