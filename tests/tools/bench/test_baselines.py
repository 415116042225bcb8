from types import SimpleNamespace

import pytest
import torch

from flame.config.loading import load_config
from flame.tools.bench import prepare
from flame.tools.bench.baselines import Baseline
from flame.tools.bench.case import Case, Timing
from tests.support.jobs import tiny_job


def prepared(folder, monkeypatch, model="llama", **settings):
    monkeypatch.setattr(prepare, "matmul_ceiling", lambda device, dtype: 1.0)
    config = load_config(tiny_job(folder, model, model__overrides__num_hidden_layers=1, **settings))
    case, sent = Case(name="plain", config=config, ranks=1, baseline="plain"), []
    prepare.prepare(SimpleNamespace(send=sent.append), case, Timing(1, 1, 1), folder, True)
    return case, sent[0]


@pytest.mark.parametrize(
    "model, is_packed, needs_mask",
    [("llama", False, False), ("llama", True, True), ("mistral-window", False, True)],
)
def test_a_compiled_baseline_pays_for_a_mask_only_if_it_needs_one(
    tmp_path, monkeypatch, model, is_packed, needs_mask
):
    case, workload = prepared(tmp_path, monkeypatch, model, training__varlen=is_packed)
    baseline, masks = Baseline(case, workload, pacer=None), []

    def backend(graph, inputs):
        calls = [node for node in graph.graph.nodes if "scaled_dot_product" in str(node.target)]
        masks.extend(call.kwargs["attn_mask"] is not None for call in calls)
        return graph

    batch = {name: rows.to(baseline.device) for name, rows in baseline.steps[0][0].items()}
    torch.compiler.reset()
    torch.compile(baseline.model, backend=backend)(**batch)
    assert masks == [needs_mask]
    assert baseline.optimizer.defaults["fused"]
