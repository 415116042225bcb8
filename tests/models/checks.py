"""What must hold for every architecture, against its library's own model."""

import math
from contextlib import closing
from types import SimpleNamespace

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from flame.config.loading import load_config
from flame.dtensors import gather
from flame.engine.build import build_task
from flame.models.build import stored_names
from flame.models.libraries import without_idle_fla
from tests.support.jobs import Trace, make_trainer
from tests.support.reference import documents_of_steps

# In place of a World, to plan a model where there is no process group.
LONE_RANK = SimpleNamespace(together=lambda work: work(), share=lambda value: [value])


def library_model(argv, weights=None):
    """The job's model as its library builds it."""
    config = build_task(load_config(argv)).model.config
    with without_idle_fla():
        model = AutoModelForCausalLM.from_config(config)
    if weights is not None:
        model.load_state_dict({name: weights[first] for name, first in stored_names(model).items()})
    return model.train()


def first_step(argv):
    """On a rank: a trace of step 1, from storage that was NaN. Also its scalars and buffers."""
    to_empty = nn.Module.to_empty

    def to_nan(module, **options):
        to_empty(module, **options)
        for tensor in (*module.parameters(), *module.buffers()):
            tensor.detach().fill_(torch.nan if tensor.is_floating_point() else 1)

    nn.Module.to_empty = to_nan
    trainer = make_trainer(argv)
    nn.Module.to_empty = to_empty
    model, trace = trainer.model, Trace()
    trace.weights = {name: gather(tensor).clone() for name, tensor in model.tensors().items()}
    buffers = [buffer for stage in model.parts for buffer in stage.buffers()]
    assert all(tensor.isfinite().all() for tensor in (*trace.weights.values(), *buffers))
    with closing(trainer.dataloader):
        batch = trainer.dataloader.next(lambda: False)
        loss, norm = model.compute_gradients(batch.microsteps, 1 / batch.weight)
    trace.losses, trace.norms = [loss.item()], [norm.item()]
    trace.gradients = {n: gather(p.grad) for n, p in model.parameters.items() if p.grad is not None}
    return trace, {name: value.item() for name, value in model.step_scalars.items()}


def merged(results):
    """One trace from those of a pipeline's ranks."""
    (trace, scalars), *others = results
    for other, _ in others:
        assert other.losses == trace.losses
        trace.weights |= other.weights
        trace.gradients |= other.gradients
    return trace, scalars


def library_step(model, argv, may_stack=True, **options):
    """The library's own loss, with each document on its own. Also returns its last output."""
    documents = next(documents_of_steps(argv, 1))
    if may_stack and len({len(document) for document in documents}) == 1:
        batches = [torch.stack(documents)]
    else:
        batches = [document[None] for document in documents if len(document) > 1]
    count = sum(ids[:, 1:].numel() for ids in batches)
    outputs = [model(input_ids=ids, labels=ids, use_cache=False, **options) for ids in batches]
    loss = sum(o.loss * ids[:, 1:].numel() for o, ids in zip(outputs, batches, strict=True)) / count
    loss.backward()
    gradients = {n: p.grad for n, p in model.named_parameters() if p.grad is not None}
    return Trace(gradients=gradients, losses=[loss.item()]), outputs[-1]


def assert_initialised_alike(weights, model):
    for name, expected in model.named_parameters():
        if expected.numel() < 16:
            continue
        # Six standard errors of a difference between two samples; nothing for a constant.
        margin = 6 * expected.std().item() * math.sqrt(2 / expected.numel())
        assert abs(weights[name].mean() - expected.mean()) <= margin, name
        assert abs(weights[name].std() - expected.std()) <= margin, name


def trained_weights(argv):
    """On a rank: the weights that the job ends with."""
    trainer = make_trainer(argv)
    with closing(trainer.dataloader):
        list(trainer.steps(trainer.config.training.steps))
    return {name: gather(tensor) for name, tensor in trainer.model.tensors().items()}


def assert_export_equals(run, model, atol=1e-5, **options):
    exported, report = AutoModelForCausalLM.from_pretrained(
        run, output_loading_info=True, **options
    )
    assert not any(report.values()), report
    assert type(exported).__name__ == type(model).__name__
    ids = torch.arange(40, 56)[None]
    with torch.no_grad():
        found, expected = (m.eval()(ids, use_cache=False).logits for m in (exported, model))
    torch.testing.assert_close(found, expected, atol=atol, rtol=0)
