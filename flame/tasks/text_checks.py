"""What can be said of a causal_lm job before launch."""

from flame.config.consistency import check_required
from flame.config.schema import JobConfig, ModelConfig
from flame.data.checks import check_data, data_notices
from flame.data.held_out_sources import check_held_out, held_out_notices
from flame.families.checks import check_model, context_method
from flame.families.model_config import model_notices, read_model_fields
from flame.families.shape import Shape, is_described


def check(config: JobConfig) -> None:
    model = config.model
    check_required(config)
    check_data(config.training, model.tokenizer_path or "")
    check_held_out(config.training, config.validation)
    # Last, because a hub model's config is the only thing here that needs the network.
    check_model(read_model_fields(model), config)
    if model.pretrained and model.pretrained != model.config:
        read_model_fields(ModelConfig(pretrained=model.pretrained, library=model.library))


def notices(config: JobConfig) -> list[str]:
    return [
        "Unlike in fla-org/flame, every document ends in one EOS.",
        *model_notices(config.model),
        *_rotation_notices(config),
        *data_notices(config.training),
        *held_out_notices(config.training, config.validation),
    ]


def _rotation_notices(config: JobConfig) -> list[str]:
    parallelism = config.parallelism
    is_split = parallelism.context_parallel_degree > 1
    if not is_split or parallelism.context_parallel_rotate_method != "alltoall":
        return []
    fields, method = read_model_fields(config.model), "decided by the custom model's heads"
    if is_described(fields):
        method = context_method(Shape.from_fields(fields), parallelism)
    return [
        "Unlike in fla-org/flame, the rotate method alltoall means ulysses where the heads "
        f"divide, and allgather otherwise. Here it is {method}."
    ]
