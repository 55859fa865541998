"""OpenAI Triton's interpreter, in which the kernels run where there is no GPU."""

import os
from importlib.util import find_spec


def use_interpreter():
    """Call this before Triton is first imported, which transformers may do."""
    os.environ["TRITON_INTERPRET"] = "1"
    if find_spec("triton") is None:
        return
    from triton.language import int1
    from triton.runtime.interpreter import InterpreterBuilder

    splat = InterpreterBuilder.create_splat

    # It gives a comparison its operands' type. So a scalar one, broadcast, is no longer a mask.
    def splat_as_the_compiler_does(builder, result_type, scalar):
        if scalar.data.dtype == bool:
            scalar.dtype = int1
        return splat(builder, result_type, scalar)

    InterpreterBuilder.create_splat = splat_as_the_compiler_does
