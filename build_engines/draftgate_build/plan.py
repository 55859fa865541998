"""Compiles the ONNX graph to a TensorRT plan."""

from typing import Any, NamedTuple

from draftgate.base.errors import SetupError
from draftgate.base.options import DEFAULT_DRAFT_TOKENS
from draftgate.runners.compiled.interface import OptimizationProfile, cache_cells
from draftgate.runners.compiled.manifest import ShapeLimits
from draftgate.runners.compiled.tensorrt_library import TensorRT


class ShapeRange(NamedTuple):
    least: int
    usual: int
    most: int


def profile_sizes(ranges: ShapeLimits) -> dict[OptimizationProfile, dict[str, ShapeRange]]:
    """Return, for each optimisation profile, the range of each of the graph's named dimensions."""

    def up_to(most: int, usual: int) -> ShapeRange:
        return ShapeRange(1, min(usual, most), most)

    one, rows = ShapeRange(1, 1, 1), up_to(ranges.max_batch_size, 8)
    length = up_to(cache_cells(ranges), 512)
    block = up_to(ranges.verify_tokens, DEFAULT_DRAFT_TOKENS + 1)
    chunk = up_to(ranges.prefill_tokens, 256)
    return {
        OptimizationProfile.PREFILL: {"rows": one, "width": chunk, "picked": one, "length": length},
        OptimizationProfile.STEP: {
            "rows": rows,
            "width": up_to(2, 1),
            "picked": one,
            "length": length,
        },
        OptimizationProfile.VERIFY: {
            "rows": rows,
            "width": block,
            "picked": block,
            "length": length,
        },
    }


def compile_plan(tensorrt: TensorRT, graph: bytes, ranges: ShapeLimits) -> bytes:
    api = tensorrt.api
    builder = api.Builder(tensorrt.logger)
    network = builder.create_network(1 << int(api.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = api.OnnxParser(network, tensorrt.logger)
    if not parser.parse(graph):
        raise SetupError(f"{tensorrt.library} cannot read the graph: {parser.get_error(0)}")

    config = builder.create_builder_config()
    if tensorrt.is_rtx:
        config.set_flag(api.BuilderFlag.REQUIRE_USER_ALLOCATION)  # CUDA graph capture needs this
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    for sizes in profile_sizes(ranges).values():
        profile = builder.create_optimization_profile()
        for tensor in inputs:
            if -1 in tuple(tensor.shape):
                profile.set_shape(tensor.name, *_shapes(tensor, sizes))
        config.add_optimization_profile(profile)
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise SetupError(
            f"{tensorrt.library} could not build the plan; its log above gives the reason"
        )
    return bytes(plan)


def _shapes(tensor: Any, sizes: dict[str, ShapeRange]) -> list[tuple[int, ...]]:
    """Return the input's minimum, optimum and maximum shapes."""
    dimensions = [
        sizes[tensor.get_dimension_name(axis)] if size == -1 else ShapeRange(size, size, size)
        for axis, size in enumerate(tensor.shape)
    ]
    return list(zip(*dimensions, strict=True))
