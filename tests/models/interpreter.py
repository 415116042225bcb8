"""Importing this makes fla's real kernels run on a CPU, under Triton's interpreter.

TRITON_INTERPRET must be 1 before triton is first imported, which torch does.
"""

import ast
import builtins
import gc
import inspect
import pkgutil
import sys
import textwrap
import warnings
from dataclasses import replace
from functools import partial
from types import CodeType, SimpleNamespace

import numpy as np
import torch
import transformers.modeling_utils  # noqa: F401 (before flash_attn seems to exist)
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import KernelInterface

from tests.models import stand_ins

# Functions that refuse a CPU or float32, though their kernels can be interpreted in both: each
# with a piece of its source, and what takes its place.
REFUSALS = [
    ("layers.log_linear_mamba2:LogLinearMamba2.forward", '"cuda"', '"cpu"'),
    ("layers.mamba3:Mamba3.forward", '"cuda"', '"cpu"'),
    ("layers.stickbreaking_attn:StickBreakingAttention.forward", " not in (", " in ("),
    (
        "ops.cp.context:_check_cp_device",
        "not IS_NVIDIA or device.type != 'cuda':",
        "True:\n        return\n    else:",
    ),
    # gloo wants the result flat.
    (
        "ops.cp.comm:all_gather_into_tensor",
        "(out, inp, group",
        "(out.view(-1), inp.reshape(-1), group",
    ),
    ("ops.cyfa.utils:validate_cyfa_inputs", "not q.is_cuda", "False"),
    ("ops.delta_rule.chunk:chunk_delta_rule", "!= torch.float32", ""),
    ("ops.gated_delta_product.chunk:chunk_gated_delta_product", "!= torch.float32", ""),
    ("ops.parallax.parallel:parallel_parallax", "torch.float16", "torch.float32"),
]
STAND_INS = {
    "layers.mamba3:mamba3_siso_combined": stand_ins.mamba3_siso_combined,
    "layers.rodimus:autocast_to_fp16": lambda tensor: tensor,
    "models.cat.modeling_cat:create_block_mask_compiled": stand_ins.cat_block_mask,
    "models.cat.modeling_cat:flex_attention_compiled": stand_ins.cat_attention,
}
_running_kernels = []


def _range(*bounds):
    """In a kernel, a loop variable has a tensor's methods."""
    if not _running_kernels:
        return builtins.range(*bounds)
    numbers = (b.handle.data.item() if isinstance(b, tl.tensor) else b for b in bounds)
    return (tl.full((), number, tl.int32) for number in builtins.range(*numbers))


@torch.compiler.disable
def _run_uncompiled(kernel, grid, /, *args, **options):
    _running_kernels.append(kernel)
    try:
        return kernel.run(*args, grid=grid, warmup=False, **options)
    finally:
        _running_kernels.pop()


def _mend_the_interpreter():
    builder = interpreter.interpreter_builder
    splat = builder.create_splat

    def splat_keeping_booleans(block_type, scalar):
        """A comparison's result is labelled with the type of what was compared."""
        is_boolean = scalar.data.dtype == bool
        return splat(block_type, replace(scalar, dtype=tl.int1) if is_boolean else scalar)

    # The compiler would trace the interpreter itself.
    KernelInterface.__getitem__ = lambda kernel, grid: partial(_run_uncompiled, kernel, grid)
    builder.create_splat = splat_keeping_booleans
    for name in ("log1p", "fast_sinf", "fast_cosf"):
        function = getattr(np, name.removeprefix("fast_").removesuffix("f"))
        setattr(
            libdevice, name, lambda x, f=function: tl.tensor(builder.unary_op(x.handle, f), x.type)
        )
    # For speed: no overflow checks, and the language is swapped once in place of at each call.
    builder.options = replace(builder.options, sanitize_overflow=False)
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    interpreter._patch_lang = lambda _: interpreter._LangPatchScope()


def _edit(function, old, new):
    source = textwrap.dedent(inspect.getsource(function))
    assert old in source, function
    tree = ast.increment_lineno(
        ast.parse(source.replace(old, new)), function.__code__.co_firstlineno - 1
    )
    constants = compile(tree, function.__code__.co_filename, "exec").co_consts
    function.__code__ = next(value for value in constants if isinstance(value, CodeType))


def _import_fla():
    # Only while fla is imported: transformers would take them for the real package.
    flash = dict.fromkeys(("flash_attn", "flash_attn.flash_attn_interface"), stand_ins)
    sys.modules.update(flash)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import fla.models  # noqa: F401
    for name in flash:
        del sys.modules[name]
    for name, module in list(sys.modules.items()):
        if name.startswith(("fla.ops", "fla.modules")):
            module.range = _range
    for tuner in [thing for thing in gc.get_objects() if issubclass(type(thing), Autotuner)]:
        tuner.configs = tuner.configs[:1]
    for place, old, new in REFUSALS:
        _edit(inspect.unwrap(pkgutil.resolve_name(f"fla.{place}")), old, new)
    for place, stand_in in STAND_INS.items():
        module, name = f"fla.{place}".split(":")
        setattr(sys.modules[module], name, stand_in)


_import_fla()
_mend_the_interpreter()
