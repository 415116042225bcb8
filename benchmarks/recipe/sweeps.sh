#!/usr/bin/env bash
# The tables of docs/optimization.md: sweeps.sh [ingredients | adamw | shorter]..., by default all.
# They take about 45 minutes on one core. Run it again to go on.
set -euo pipefail
here=$(dirname "$0")
sizes=model.config=$here/llama_64.json,$here/llama_96.json

sweep() { # The sweep's name, its recipe, and flags.
    flame sweep --job.dump_folder "exp/recipe/$1" --job.config_file "$here/$2.toml" "${@:3}"
}

ingredients() {
    sweep ingredients tuned --job.plugins "$here/trial_muon.py" --seeds 3 --vary "$sizes" --ablate \
        optimizer.embedding_lr_scale=1 \
        init.embedding_std=0.02 \
        optimizer.embedding_weight_decay=0.025 \
        optimizer.momentum=0.95 \
        optimizer.beta1=0.9 \
        optimizer.weight_decay=0.1 \
        lr_scheduler.warmup_fraction=0 \
        lr_scheduler.decay_ratio=1 \
        lr_scheduler.lr_min=0.05 \
        init.output_scale=0 \
        init.head_std=0.001 \
        init.hidden_gain=1 \
        optimizer.options.normuon=true \
        optimizer.options.cautious=true \
        optimizer.options.decay_steps=200 \
        optimizer.options.momentum_steps=100 \
        optimizer.name=AdamW with optimizer.lr=4e-3 with optimizer.embedding_lr_scale=50
}

if [[ ! -d exp/recipe/bpe ]]; then
    flame tokenizer --job.config_file "$here/plain.toml" --vocab_size 1024 --output exp/recipe/bpe
fi
(($#)) || set -- ingredients adamw shorter
for part; do "$part"; done
