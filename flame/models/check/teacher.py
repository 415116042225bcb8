"""The job as a teacher runs it, and the checks of a teacher that need no torch."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from flame.config.distill import TEACHER
from flame.config.model import ModelConfig, MoeConfig
from flame.config.schema import JobConfig
from flame.config.task_schema import owner_of
from flame.data.stream.packer import longest_segment
from flame.data.tokenizers.files import is_on_hub
from flame.data.tokenizers.tokenizer import PROBE_TEXT, Tokenizer, load_tokenizer
from flame.errors import FlameError, UserError
from flame.families.model_config import HUB_ID, read_model_fields
from flame.families.splitting import teachers_layout
from flame.models.check.before_launch import EXPERT_COUNTS, check_model
from flame.run_folder import CONFIG

_LENGTH_FIELDS = ("max_position_embeddings", "n_positions", "max_seq_len")


@contextmanager
def naming_teacher(job: JobConfig) -> Iterator[None]:
    """Say of any error in the block that it concerns the teacher, and not the student."""
    try:
        yield
    except FlameError as error:
        text = str(error).removeprefix("model.pretrained: ")
        raise type(error)(f"{TEACHER} {job.distill.teacher}: {text}") from error


def teacher_job(job: JobConfig) -> JobConfig:
    """The job with its teacher as the model, on the same rows, mesh and attention kernel."""
    name, trusted, kernel = job.distill.teacher, job.model.trust_remote_code, job.model.attention
    model = ModelConfig(config=name, pretrained=name, trust_remote_code=trusted, attention=kernel)
    fields = read_model_fields(model)
    has_experts = any(fields.get("text_config", fields).get(field) for field in EXPERT_COUNTS)
    return JobConfig(
        job=job.job,
        experimental=job.experimental,
        model=model,
        training=replace(job.training, z_loss=0.0),
        parallelism=teachers_layout(job.parallelism, has_experts),
        moe=MoeConfig(balance="none"),
    )


def check_teacher(job: JobConfig) -> None:
    """Refuse a teacher whose config does not suit the job's rows or its layout.

    A dry run also compares the two tokenizers, which a launch leaves to its ranks.
    """
    name = job.distill.teacher or ""
    with naming_teacher(job):
        if not (os.path.isdir(name) or (HUB_ID.fullmatch(name) and not os.path.exists(name))):
            raise UserError("That is no folder. Give a Hugging Face model's folder or hub id.")
        if os.path.realpath(name) == os.path.realpath(job.job.dump_folder):
            raise UserError("The export would replace it. Choose another job.dump_folder.")
        if os.path.isdir(name) and not os.path.exists(os.path.join(name, CONFIG)):
            raise UserError(
                f"It has no {CONFIG}. For a run or a checkpoint, give the folder that flame export "
                "writes, with --lora merged if it has adapters."
            )
        own = teacher_job(job)
        fields = read_model_fields(own.model)
        if owner_of(fields["model_type"]):
            raise UserError("It takes more than text. Choose a causal language model.")
        check_model(fields, own)
        text = fields.get("text_config", fields)
        _check_context(text, longest_segment(job.training))
    if job.job.dry_run and (student := _reachable_tokenizer(job.model)):
        with naming_teacher(job):
            check_ids(own.model, student, text.get("vocab_size") or sys.maxsize)


def _reachable_tokenizer(model: ModelConfig) -> Tokenizer | None:
    """A model's tokenizer, or None if the hub withholds it: the ranks may yet reach it."""
    path = model.tokenizer_path or ""
    try:
        return load_tokenizer(path, model.trust_remote_code, model.special_tokens)
    except FlameError:
        if is_on_hub(path):
            return None
        raise


def _check_context(fields: dict[str, Any], length: int) -> None:
    """Refuse documents that are longer than the teacher was made for, where it predicts badly."""
    field = next((name for name in _LENGTH_FIELDS if type(fields.get(name)) is int), None)
    if field is None:
        return
    rope = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
    unscaled = rope.get("original_max_position_embeddings") or fields[field]
    most = max(fields[field], int(unscaled * (rope.get("factor") or 0)))
    if 0 < most < length:
        raise UserError(
            f"It takes {most} tokens of context ({field}), and would get {length}. Lower "
            "training.seq_len, or set training.varlen and a shorter training.context_len. If it "
            f"was trained on longer rows, raise {field} in its config.json."
        )


def check_ids(own: ModelConfig, student: Tokenizer, rows: int) -> None:
    """Refuse a teacher whose ids mean other tokens than the student's. Its head has `rows`.

    It may have added tokens that the student lacks, such as those of a chat template.
    """
    try:
        teacher = load_tokenizer(own.pretrained or "", own.trust_remote_code)
    except UserError as error:
        raise UserError(
            "It has no tokenizer that loads, so its ids cannot be compared with the student's. "
            "Save the tokenizer that it was trained with into its folder."
        ) from error
    theirs, ours, added = teacher.vocabulary(), student.vocabulary(), teacher.added_ids()
    unknown = [token for token in ours if theirs.get(token) != ours[token]]
    unknown += [token for token in student.added if ours[token] >= rows]
    unknown.sort(key=ours.__getitem__)
    if unknown and set(unknown) <= set(student.added):
        raise UserError(
            f"It has not learnt {unknown[0]!r} as id {ours[unknown[0]]}, a token that "
            "model.special_tokens or the chat template adds, and would teach the student never to "
            "write it. Tune the teacher with the same tokens first, or add them in a later stage "
            f'that sets {TEACHER} = "".'
        )
    is_larger = any(id_ not in added for token, id_ in theirs.items() if token not in ours)
    # With the BOS, without which some models predict badly. A base model's EOS may be another.
    probes = (list(each.encode_documents([PROBE_TEXT])[0][:-1]) for each in (teacher, student))
    if unknown or is_larger or next(probes) != next(probes):
        example = ", as only one of them adds a BOS" * (teacher.adds_bos != student.adds_bos)
        example = f", as for {unknown[0]!r}" if unknown else example
        raise UserError(
            f"Its tokenizer gives other ids than the student's{example}. Set model.tokenizer_path "
            "to the teacher, or choose a teacher with the student's tokenizer."
        )
    if any(id_ >= rows and id_ not in added for id_ in ours.values()):
        raise UserError(
            f"It has only {rows} ids (vocab_size), so it was not trained with its tokenizer of "
            f"{teacher.vocab_size}. Choose a teacher with the student's tokenizer."
        )
