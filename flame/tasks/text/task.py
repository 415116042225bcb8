"""The text task: a causal language model with its data."""

import logging
from typing import cast

from flame.checkpoint.matching import some
from flame.checkpoint.start import Start
from flame.config.keys import role_settings
from flame.config.schema import JobConfig
from flame.config.writing import shareable_recipe
from flame.engine.task import Task, TaskModel
from flame.tasks.text.data import TextData
from flame.tasks.text.distilled import WithTeacher
from flame.tasks.text.model import CausalLM
from flame.tasks.text.mtp import MultiTokenLM

logger = logging.getLogger(__name__)


class TextTask(Task):
    """Next-token prediction, which under LoRA also trains the rows of tokens that need it."""

    def __init__(self, job: JobConfig) -> None:
        self._job = job
        sections = (job.model, job.training, job.parallelism, job.moe, role_settings(job))
        model = MultiTokenLM(job.mtp, *sections) if job.mtp.layers else CausalLM(*sections)
        self._model = model
        self._data = TextData(job.training, model.tokenizer, model.learnable_ids)
        taught = cast(TaskModel, WithTeacher(model, job)) if job.distill.teacher else model
        super().__init__(taught, self._data)

    def rows_to_train(self, start: Start | None) -> set[int]:
        now = shareable_recipe(self._job)["training"]
        then = start.state["config"]["training"] if start and start.own and start.state else {}
        was_sampled = all(then.get(key) == now[key] for key in ("dataset", "chat_template"))
        ids = self._model.rows_to_train(start, None if was_sampled else self._data)
        if ids and not was_sampled:
            tokens = [self._data.tokenizer.decode([id_]) for id_ in sorted(ids)[:4]]
            logger.info("LoRA also trains the embeddings of %d tokens: %s", len(ids), some(tokens))
        return ids
