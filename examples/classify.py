"""A task of your own: sequence classification, of records with a text and a label of 0 or 1.

flame train --job.plugins examples/classify.py --job.task classify --training.dataset reviews.csv

See docs/extending.md.
"""

import torch.nn.functional as F
from transformers import AutoModelForSequenceClassification

from flame import api


@api.task("classify")
class Classify:
    def __init__(self, job, tokenizer):
        self.length = job.training.seq_len
        self.tokenizer = tokenizer

    def model(self, config):
        """`config` is that of model.config. flame gives the model its weights."""
        config.num_labels = 2
        # The model reads its answer off the last token that is not padding.
        config.pad_token_id = self.tokenizer.eos_id
        return AutoModelForSequenceClassification.from_config(config)

    def encode(self, record):
        """One record as one row: numbers, in the same shapes for every record."""
        ids = [int(id_) for id_ in self.tokenizer.encode([record["text"]])[0][: self.length]]
        padding = self.length - len(ids)
        return {
            "input_ids": ids + [self.tokenizer.eos_id] * padding,
            "attention_mask": [1] * len(ids) + [0] * padding,
            "label": int(record["label"]),
        }

    def loss(self, model, batch):
        """One loss for each row. flame takes their mean over all ranks and microsteps."""
        logits = model(batch["input_ids"], batch["attention_mask"], use_cache=False).logits
        api.report("accuracy", logits.argmax(-1) == batch["label"])
        return F.cross_entropy(logits.float(), batch["label"], reduction="none")
