"""A model of your own: Llama with an ungated, squared-ReLU MLP. See docs/custom-models.md."""

from typing import ClassVar

from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM


class Relu2Config(LlamaConfig):
    model_type = "relu2"


class Relu2MLP(nn.Module):
    def __init__(self, config: Relu2Config) -> None:
        super().__init__()
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.down_proj(self.up_proj(hidden).relu().square())


class Relu2ForCausalLM(LlamaForCausalLM):
    config_class = Relu2Config
    # Optional: what differs from Llama's Family. It gives tensor, context and pipeline parallelism.
    flame_family: ClassVar = {
        "column_split": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.up_proj")
    }

    def __init__(self, config: Relu2Config) -> None:
        super().__init__(config)
        for block in self.model.layers:
            block.mlp = Relu2MLP(config)
        self.post_init()


AutoConfig.register("relu2", Relu2Config)
AutoModelForCausalLM.register(Relu2Config, Relu2ForCausalLM)
