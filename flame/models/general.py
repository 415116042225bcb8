"""Any other causal language model, through its own forward."""

from torch import Tensor, nn
from transformers import PreTrainedModel

from flame.errors import UserError
from flame.kernels.loss import IGNORED_LABEL, plain_loss


class WholeModel(nn.Module):
    """Returns the summed loss."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, *, labels: Tensor, **inputs: Tensor) -> Tensor:
        # With a cache, transformers would let packed documents see each other.
        output = self.model(**inputs, use_cache=False, return_dict=True)
        loss = plain_loss(output.logits, labels)
        router_loss = getattr(output, "aux_loss", None)
        if isinstance(router_loss, Tensor):
            # It shapes the gradient, while the reported loss stays the tokens' own.
            weight = self.model.config.router_aux_loss_coef * (labels != IGNORED_LABEL).sum()
            loss = loss + weight * (router_loss - router_loss.detach())
        return loss


def check_length(model: PreTrainedModel, seq_len: int) -> None:
    """A model that learns one vector for each position cannot take a longer row."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if not isinstance(limit, int) or seq_len <= limit:
        return
    tokens = model.get_input_embeddings()
    tables = [m for m in model.modules() if isinstance(m, nn.Embedding) and m is not tokens]
    if any(limit <= table.num_embeddings < seq_len + 2 for table in tables):
        raise UserError(
            f"training.seq_len is {seq_len}, but the model has only {limit} learned positions. "
            "Lower it, or raise the model's max_position_embeddings."
        )
