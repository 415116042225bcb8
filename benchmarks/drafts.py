"""How many of the drafts of an export with one layer of [mtp] transformers accepts.

python benchmarks/drafts.py EXPORT TEXT_FILE [--prompts N] [--tokens N]
"""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.modeling_layers import MtpModel

PROMPT_TOKENS = 48


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export")
    parser.add_argument("text", type=Path)
    parser.add_argument("--prompts", type=int, default=20)
    parser.add_argument("--tokens", type=int, default=64)
    args = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(args.export, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(args.export)
    ids = tokenizer(args.text.read_text("utf-8"), return_tensors="pt").input_ids[0]
    length = PROMPT_TOKENS + args.tokens
    starts = torch.linspace(0, len(ids) - length, args.prompts).long()
    rows = torch.stack([ids[start : start + length] for start in starts])

    # Along the text itself, where a small model cannot fall into a loop that is easy to draft.
    output = model(rows, output_hidden_states=True)
    drafter, places = MtpModel.from_pretrained(model), torch.arange(1, length).expand(len(rows), -1)
    hidden = drafter.forward_layer(0, output.hidden_states[-1][:, :-1], places, None, rows[:, 1:])
    agree = drafter.shared_head(hidden).argmax(-1) == output.logits[:, 1:].argmax(-1)

    greedy = {"do_sample": False, "min_new_tokens": args.tokens, "max_new_tokens": args.tokens}
    prompts, passes = rows[:, None, :PROMPT_TOKENS], []
    plain = [model.generate(prompt, **greedy) for prompt in prompts]
    model.register_forward_hook(lambda *_: passes.append(1))
    drafted = [model.generate(prompt, use_mtp=True, **greedy) for prompt in prompts]
    # Each pass gives one token, and one more if it accepts its draft. A prompt's first has none.
    drafts, accepted = len(passes) - len(prompts), len(prompts) * args.tokens - len(passes)
    results = {
        "same_as_greedy": sum(map(torch.equal, plain, drafted)),
        "drafts": drafts,
        "accepted": round(accepted / drafts, 3),
        "agree_on_text": round(agree.float().mean().item(), 3),
    }
    print(json.dumps(results))


if __name__ == "__main__":
    main()
