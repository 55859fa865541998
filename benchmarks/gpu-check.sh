#!/usr/bin/env bash
# The GPU tests, then the benchmark at the Qwen3 shapes, for each runtime that is installed.
# It needs no network. Every part runs even if an earlier one fails.
set -uo pipefail
cd "$(dirname "$0")/.."

python=${GPU_PYTHON:-python3}
out=${OUT:-build/gpu-check}
export HF_HUB_OFFLINE=1

if ! "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
  echo "gpu-check needs a CUDA device and a CUDA build of torch in $python" >&2
  exit 1
fi
mkdir -p "$out"
failed=0

if ! (cd / && "$python" -c 'import draftgate') 2>/dev/null; then
  echo "draftgate is not installed in $python. Run: pip install --no-deps -e ." >&2
  exit 1
fi

bench() {
  local name=$1
  shift
  "$python" -m draftgate bench --batch-size 1 --batch-size 32 --batches 1 --profile --json \
    "$@" | tee "$out/$name.json" || failed=1
}

"$python" -m pytest tests/gpu tests/model/test_kernels.py -k 'not hopper' || failed=1
bench torch --target qwen3-8b --transformers --agreement={0.5,0.7,0.8,0.9}
bench torch-experimental --target qwen3-8b --experimental-kernels
if "$python" -c 'from draftgate.runners.compiled.tensorrt_library import TensorRT; TensorRT.find()' 2>/dev/null; then
  "$python" -m draftgate_build --target qwen3-8b --max-model-len 1024 --out "$out/engines" || failed=1
  bench tensorrt --runtime tensorrt --engines "$out/engines"
else
  echo "TensorRT is not installed, so its benchmark is left out" >&2
fi
exit $failed
