import pytest
import torch

from flame.errors import FlameError, UserError
from flame.kernels import attention
from flame.kernels.attention import Visibility, prepare_attention
from flame.kernels.loss import FusedLoss
from flame.kernels.selection import (
    choose_attention,
    select_attention,
    select_distilled_loss,
    select_loss,
)

CPU = torch.device("cpu")
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


def select(asked, dtype=torch.float32, device=CPU, windows=(None, 8, 64), length=64):
    sizes = {"head_dim": 64, "dtype": dtype, "device": device}
    return select_attention(asked, windows, length, is_masked=False, has_dropout=False, **sizes)


@dtypes
def test_only_a_window_shorter_than_the_row_needs_a_mask(dtype):
    assert select("auto", dtype) == {None: "sdpa", 8: "by-document", 64: "sdpa"}


@pytest.mark.gpu
@dtypes
def test_a_gpu_passes_its_checks(dtype, caplog):
    gpu = torch.device("cuda")
    assert select("auto", dtype, gpu) == {None: "sdpa", 8: "flex", 64: "sdpa"}
    assert select("flash", torch.bfloat16, gpu, [None]) == {None: "flash"}
    plain = select_loss(torch.compile, dtype, gpu, z_loss=1e-4)
    select_distilled_loss(plain, 0.5, 2, 99, dtype, gpu)
    assert not caplog.records


def test_a_wrong_kernel_is_replaced_under_auto_and_refused_by_name(monkeypatch, caplog):
    right = attention.document_attention
    monkeypatch.setattr(attention, "document_attention", lambda *a: right(*a[:6], 0, *a[7:]))
    assert select("auto") == {None: "sdpa", 8: "eager", 64: "sdpa"}
    assert "by-document attention kernel fails its check: it is off by" in caplog.text
    with pytest.raises(UserError, match="sdpa fails its check"):
        select("sdpa")
    with pytest.raises(UserError, match="too long to fall back"):
        select("auto", length=8192)


def test_a_kernel_that_the_device_lacks_is_refused():
    with pytest.raises(UserError, match="cudnn fails its check"):
        select("cudnn", windows=[None])


@pytest.mark.parametrize(
    ("asked", "dropout", "device", "named"),
    [("auto", True, "cpu", "attention_dropout"), ("sdpa", False, "cuda", "length-by-length")],
)
def test_a_kernel_that_cannot_do_the_job_is_refused(asked, dropout, device, named):
    with pytest.raises(UserError, match=named):
        choose_attention(asked, True, dropout, device)


@dtypes
def test_a_wrong_compiler_is_dropped_from_the_loss(dtype, caplog):
    options = {"z_loss": 0.01, "softcap": 30.0, "scale": 0.125}
    select_loss(lambda function: function, dtype, CPU, **options)
    assert not caplog.records
    select_loss(lambda function: lambda *args: function(*args) * 1.2, dtype, CPU, **options)
    assert "compiled loss fails its check" in caplog.text


@dtypes
@pytest.mark.parametrize("temperature", [0.01, 1, 2, 100])
@pytest.mark.parametrize(("weight", "ids"), [(0, 50_000), (0.5, 40), (1, 50_000)])
def test_a_right_divergence_passes_its_check(dtype, temperature, weight, ids, caplog):
    for options in ({}, {"z_loss": 0.01, "softcap": 30.0, "scale": 0.125}):
        plain = FusedLoss(lambda function: function, **options)
        assert select_distilled_loss(plain, weight, temperature, ids, dtype, CPU).compiler
    assert not caplog.records


def test_a_wrong_divergence_loses_its_compiler_or_ends_the_run(monkeypatch, caplog):
    def without_temperature(function):
        def compiled(*args, **kwargs):
            return function(*args, **{n: v._replace(temperature=1.5) for n, v in kwargs.items()})

        return compiled

    loss = select_distilled_loss(FusedLoss(without_temperature), 0.5, 2, 99, torch.float32, CPU)
    assert loss.compiler is None and "compiled divergence fails its check" in caplog.text
    monkeypatch.setattr("flame.kernels.distillation.across_shards", lambda own, shard: own + 0.1)
    with pytest.raises(FlameError, match="divergence computes wrongly"):
        select_distilled_loss(FusedLoss(), 0.5, 2, 99, torch.float32, CPU)


def test_a_wrong_loss_ends_the_run(monkeypatch):
    monkeypatch.setattr("flame.kernels.loss.across_shards", lambda own, shard: own + 0.1)
    with pytest.raises(FlameError, match="computes wrongly"):
        select_loss(None, torch.float32, CPU)


def test_the_gpu_path_keeps_its_shapes_on_meta():
    meta = {"device": "meta", "dtype": torch.bfloat16, "requires_grad": True}
    query, key = torch.empty(8, 32, 4096, 128, **meta), torch.empty(8, 8, 4096, 128, **meta)
    places = torch.arange(4096, device="meta")
    visible = Visibility(places.expand(8, -1), places, 4096, None)
    output = prepare_attention("sdpa", visible)(query, key, key, scale=0.1, dropout=0.0)
    assert prepare_attention("flex", visible).args[0].shape == (8, 1, 4096, 4096)

    head = torch.empty(128256, 4096, **meta)
    loss = select_loss(None, torch.float32, CPU)(
        output.transpose(1, 2).flatten(2), head, places.expand(8, -1)
    )
    loss.backward()
    assert (loss.shape, loss.dtype) == ((), torch.float32)
    assert all(t.grad.shape == t.shape and t.grad.dtype == t.dtype for t in (query, key, head))
