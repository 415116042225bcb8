#!/usr/bin/env bash
# The tables of docs/optimization.md: sweeps.sh [ingredients | adamw | shorter | others]...
# All four take about an hour on one core. Run it again to go on.
set -euo pipefail
here=$(dirname "$0")
models=$here/models
sizes=model.config=$models/llama_64.json,$models/llama_96.json

sweep() { # The sweep's name, its recipe, and flags.
    flame sweep --job.dump_folder "exp/recipe/$1" --job.config_file "$here/$2.toml" "${@:3}"
}

ingredients() {
    sweep ingredients with_efficient --lr_scheduler.lr_min 0 --job.plugins "$here/trial_muon.py" \
        --seeds 3 --vary "$sizes" --ablate \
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

adamw() {
    sweep adamw with_adamw --vary "$sizes" training.steps=200,500 optimizer.lr=2e-3,4e-3,8e-3,1.6e-2
}

shorter() {
    sweep shorter with_efficient --vary "$sizes" training.steps=120,300
}

others() {
    local llama=$models/llama_64.json tied=$models/qwen3_tied.json recipe kinds
    kinds=$(printf '%s,' "$models"/{gpt2,qwen3_moe,llama_deep,llama_wide}.json)
    for recipe in with_efficient with_adamw; do
        sweep "others-$recipe" "$recipe" --vary "model.config=$kinds$tied,$llama" \
            with training.steps=150,150,100,100,150,2000 with training.global_batch_size=8,8,4,4,8,2
        sweep "bytes-$recipe" "$recipe" --model.tokenizer_path bytes --training.global_batch_size 32 \
            --vary training.steps=50
        sweep "gpt2-$recipe" "$recipe" --model.tokenizer_path openai-community/gpt2 --model.config "$tied" \
            --training.global_batch_size 2 --vary training.steps=100
    done
}

if [[ ! -d exp/recipe/bpe ]]; then
    flame tokenizer --job.config_file "$here/job.toml" --vocab_size 1024 --output exp/recipe/bpe
fi
(($#)) || set -- ingredients adamw shorter others
for part; do "$part"; done
