"""Skips a test for what is absent. What is installed but broken must fail it."""

import shutil
from importlib.util import find_spec

import pytest


def require_runtime(runtime):
    if runtime == "tensorrt" and not (find_spec("tensorrt") or find_spec("tensorrt_rtx")):
        pytest.skip("TensorRT is not installed")


def require_server():
    if not (shutil.which("tritonserver") or find_spec("pytriton")):
        pytest.skip("Triton Inference Server is not installed")
