"""The kernel that `folded.py` launches."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["tokens"])
def product(
    inputs: tl.tensor,
    gain: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: int,
    eps: float,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    NORM: tl.constexpr,
    BIAS: tl.constexpr,
    GATE: tl.constexpr,
    ADD: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
) -> None:
    """A matrix product for a few tokens. One program per block of outputs, over all the tokens.

    NORM takes the inputs' RMS norm first. With GATE the weight has twice OUTPUTS rows, and the
    result is SiLU of the first half times the second. ADD adds the result to `out`.
    """
    dtype: tl.constexpr = out.dtype.element_ty
    token = tl.arange(0, BLOCK_TOKENS)[:, None]
    output = tl.program_id(0).to(tl.int64) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    real, wanted = token < tokens, output < OUTPUTS

    if NORM:
        # Every program recomputes the norm. That reads a few rows, which is little beside the weights.
        squares = tl.zeros([BLOCK_TOKENS], tl.float32)
        for begin in range(0, INPUTS, BLOCK_INPUTS):
            column = begin + tl.arange(0, BLOCK_INPUTS)[None, :]
            wide = tl.load(inputs + token * INPUTS + column, real & (column < INPUTS), 0.0)
            squares += tl.sum(wide.to(tl.float32) * wide.to(tl.float32), 1)
        scale = tl.rsqrt(squares / INPUTS + eps)[:, None]

    result = tl.zeros([BLOCK_TOKENS, BLOCK_OUTPUTS], tl.float32)
    up = tl.zeros([BLOCK_TOKENS, BLOCK_OUTPUTS], tl.float32)
    for begin in range(0, INPUTS, BLOCK_INPUTS):
        column = begin + tl.arange(0, BLOCK_INPUTS)[None, :]
        inside = column < INPUTS
        values = tl.load(inputs + token * INPUTS + column, real & inside, 0.0)
        if NORM:
            gains = tl.load(gain + column, inside, 0.0).to(tl.float32)
            values = (values.to(tl.float32) * scale * gains).to(dtype)
        rows, held = weight + output[:, None] * INPUTS + column, wanted[:, None] & inside
        result += tl.dot(values, tl.trans(tl.load(rows, held, 0.0)), input_precision="ieee")
        if GATE:
            up_rows = tl.load(rows + OUTPUTS * INPUTS, held, 0.0)
            up += tl.dot(values, tl.trans(up_rows), input_precision="ieee")

    if BIAS:
        result += tl.load(bias + output, wanted, 0.0).to(tl.float32)[None, :]
        if GATE:
            up += tl.load(bias + OUTPUTS + output, wanted, 0.0).to(tl.float32)[None, :]
    if GATE:
        result = result * tl.sigmoid(result) * up
    destination, kept = out + token * OUTPUTS + output[None, :], real & wanted[None, :]
    if ADD:
        result += tl.load(destination, kept, 0.0).to(tl.float32)
    tl.store(destination, result.to(dtype), kept)
