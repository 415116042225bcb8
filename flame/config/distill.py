"""The `[distill]` section."""

from dataclasses import dataclass

from flame.config.option import option

TEACHER = "distill.teacher"


@dataclass(frozen=True, kw_only=True)
class DistillConfig:
    teacher: str | None = option(
        None,
        "Distill from this model: a hub id or folder, with the same tokenizer.",
        local_path="model",
        needs="language_model",
    )
    weight: float = option(
        0.5,
        "The share of the loss that is the divergence from the teacher. The rest is cross-entropy.",
        at_least=0,
        at_most=1,
        needs="language_model",
    )
    temperature: float = option(
        1.0,
        "Divides both models' logits in that divergence.",
        at_least=0.01,
        at_most=100,
        needs="language_model",
    )
