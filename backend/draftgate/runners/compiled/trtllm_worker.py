"""Holds one TensorRT-LLM executor. A script for that library's interpreter, not a module of ours.

It reads JSON lines from a socket: the settings, then one line for each pass. It answers each with
an error message or null, and leaves a pass's logits in shared memory. It ends when the socket does.
"""

import json
import mmap
import os
import socket
import sys
from datetime import timedelta
from pathlib import Path
from typing import Any

# Far longer than any pass. An executor whose MPI workers have died never answers.
_PATIENCE = timedelta(minutes=5)

Row = tuple[list[int], int, int]  # as `trtllm_process.ExecutorRow`: tokens, wanted, salt


class PassError(Exception):
    """This pass failed, and the executor can take another."""


class ExecutorServer:
    def __init__(self, settings: dict[str, Any], memory: mmap.mmap) -> None:
        import tensorrt_llm
        from tensorrt_llm.bindings import executor as api

        self._api, self._memory, self._head_rows = api, memory, settings["head_rows"]
        mode, orchestrator = api.CommunicationMode.LEADER, None
        if len(settings["devices"]) > 1:  # it then spawns a process for each rank, without mpirun
            program = Path(tensorrt_llm.__file__).parent / "bin" / "executorWorker"
            mode = api.CommunicationMode.ORCHESTRATOR
            orchestrator = api.OrchestratorConfig(
                is_orchestrator=True, worker_executable_path=str(program)
            )
        config = api.ExecutorConfig(
            kv_cache_config=api.KvCacheConfig(
                enable_block_reuse=True, max_tokens=settings["cache_tokens"]
            ),
            # With chunking, the scheduler drops draft tokens that overhang a cache block.
            enable_chunked_context=False,
            parallel_config=api.ParallelConfig(
                communication_mode=mode,
                device_ids=settings["devices"],
                orchestrator_config=orchestrator,
            ),
            gather_generation_logits=True,
        )
        # Otherwise a cache that came out too small would quietly shorten the context.
        config.fail_fast_on_attention_window_too_large = True
        self.executor = api.Executor(Path(settings["folder"]), api.ModelType.DECODER_ONLY, config)

    def run(self, rows: list[Row]) -> None:
        answers = self._logits(rows)
        # The executor cuts the logits off at the first draft that is not its own greedy choice.
        # Our verifiers may accept more, so each position left is asked for as the end of a prompt.
        missing = [
            [
                (tokens[: len(tokens) - back], 1, salt)
                for back in reversed(range(wanted - len(answer)))
            ]
            for (tokens, wanted, salt), answer in zip(rows, answers, strict=True)
        ]
        late = iter(self._logits([row for each in missing for row in each]))
        self._memory.seek(0)
        for answer, rest in zip(answers, missing, strict=True):
            for position in (*answer, *(next(late)[0] for _ in rest)):
                self._memory.write(position[: self._head_rows].float().numpy())

    def _logits(self, rows: list[Row]) -> list[Any]:
        """Returns [positions, padded head rows] for each row: at least the first wanted position."""
        ids = self.executor.enqueue_requests([self._request(*row) for row in rows]) if rows else []
        # All are collected even if one failed, so that none turns up in the next pass.
        responses: dict[int, Any] = {}
        while len(responses) < len(ids):
            arrived = self.executor.await_responses(timeout=_PATIENCE)
            if not arrived:
                raise TimeoutError(f"the executor gave no answer in {_PATIENCE}")
            responses |= {each.request_id: each for each in arrived}
        answers = []
        for request_id, (_, wanted, _) in zip(ids, rows, strict=True):
            response = responses[request_id]
            if response.has_error():
                raise PassError(response.error_msg)
            logits = response.result.generation_logits  # [beams, positions, padded head rows]
            answer: Any = [] if logits is None else logits[0]
            if not min(1, wanted) <= len(answer) <= wanted:
                raise PassError(f"it returned {len(answer)} rows of logits for {wanted} positions")
            answers.append(answer)
        return answers

    def _request(self, tokens: list[int], wanted: int, salt: int) -> Any:
        split = len(tokens) - max(0, wanted - 1)
        prompt, drafts = tokens[:split], tokens[split:]
        api = self._api
        return api.Request(
            input_token_ids=prompt,
            max_tokens=len(drafts) + 1,  # the first pass yields all of these
            end_id=None,  # otherwise an EOS among the drafts would cut the logits short
            output_config=api.OutputConfig(
                return_generation_logits=wanted > 0, exclude_input_from_output=True
            ),
            external_draft_tokens_config=api.ExternalDraftTokensConfig(drafts) if drafts else None,
            cache_salt_id=salt,
        )


def main(channel_descriptor: int, memory_descriptor: int) -> None:
    # If MPI's processes inherited the socket, the parent would not notice this one's death.
    os.set_inheritable(channel_descriptor, False)
    with socket.socket(fileno=channel_descriptor) as channel, channel.makefile("rb") as lines:
        worker = ExecutorServer(json.loads(lines.readline()), mmap.mmap(memory_descriptor, 0))
        channel.sendall(b"null\n")
        for line in lines:
            problem = None
            try:
                worker.run(json.loads(line))
            except PassError as error:
                problem = str(error) or "it gave no reason"
            channel.sendall(json.dumps(problem).encode() + b"\n")
        worker.executor.shutdown()


if __name__ == "__main__":
    try:
        main(*map(int, sys.argv[1:]))
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        sys.stderr.flush()
        os._exit(1)  # an orderly exit would wait for the executor's threads, which may be stuck
