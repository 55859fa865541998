"""Real weights through real Triton, on the graph that TensorRT compiles."""

import pytest

from draftgate.base.dialogues import Dialogue
from draftgate.model.stored import open_checkpoint
from draftgate.text.prompts import PromptEncoder
from tests.engine.test_smollm2 import QUESTIONS
from tests.support import engines, tiny
from tests.support.script import ask
from tests.support.triton import as_list, serving


@pytest.mark.hub
@pytest.mark.long
def test_onnx_through_triton_gives_the_torch_runners_greedy_output(smol, tmp_path):
    engines.build(tmp_path, *smol, max_model_len=128)
    with serving(runtime="onnx", engines=tmp_path) as triton:
        served = [
            triton.generate(
                Dialogue.asking(each).inputs | {"max_tokens": 16, "num_draft_tokens": 5}
            )
            for each in QUESTIONS
        ]
    engine = tiny.engine(*smol, kv_cache_tokens=256)
    encoder = PromptEncoder(open_checkpoint(smol[1]).tokenizer, 1000)
    expected = [ask(engine, encoder.encode_question(each), max_tokens=16) for each in QUESTIONS]
    assert [as_list(each["output_ids"]) for each in served] == [each.ids for each in expected]
    assert [each["total_accepted_draft_tokens"] for each in served] == [
        each.summary.accepted for each in expected
    ]
