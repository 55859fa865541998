"""Programs written against a release. It recorded what they saw, and the tests run them again."""

import dataclasses
import json
import re
import urllib.error
import urllib.request

import draftgate
from draftgate.cli import app
from tests.support.commands import invoke
from tests.support.triton import eventually

TOYS = {"draft": "toy-draft", "target": "toy-target", "device": "cpu"}
TOY_FLAGS = [f"--{name}={value}" for name, value in TOYS.items()]
OWN_TASK = "tests.released.task:utility"

_PROMPT = "The capital of France is"
_CHAT = [{"role": "user", "content": "Why is the sky blue?"}]
_FIXED = {"max_tokens": 10, "num_draft_tokens": 3}
# The toys' logits are nearly flat, and only a low temperature makes the two models differ.
_SEEDED = {"seed": 7, "temperature": 0.1}
_LENIENT = _SEEDED | {"strict_tokens": 0}
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))

REQUESTS = {
    "greedy": {"return_log_probs": True, "return_token_origins": True},
    "target alone": {"num_draft_tokens": 0},
    "chat": {"prompt": _CHAT},
    "ids": {"prompt": [5, 6, 7], "exclude_input_in_output": False},
    "seeded": _SEEDED,
    "filtered": {"seed": 8, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.2},
    "lossy": _SEEDED | {"verifier": "lossy", "epsilon": 0.9, "return_token_origins": True},
    "linear": _SEEDED | {"verifier": "lossy", "schedule": "linear", "strict_tokens": 6},
    "power": _SEEDED | {"verifier": "lossy", "schedule": "power", "gamma": 3},
    "bild": _LENIENT | {"verifier": "bild", "fallback": 0, "rollback": 7},
    "cascade": _LENIENT | {"verifier": "cascade", "deferral": "diff", "threshold": 0.01},
    "fsd": _LENIENT | {"verifier": "fsd"},
    "fly": _LENIENT | {"verifier": "fly"},
    "mars": _LENIENT | {"verifier": "mars"},
    "bounded": _SEEDED | {"verifier": "bounded"},
    "decisions": _SEEDED | {"verifier": "lossy", "strict_count": "decisions"},
    "guided": {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "[a-z]{8}"},
    "unknown name": {"epsilom": 0.5},
    "another verifier's": {"verifier": "mars", "epsilon": 0.5},
}
PAD_REQUESTS = {
    f"sigma {sigma}": {"verifier": "pad", "sigma": sigma, "strict_tokens": 0}
    for sigma in (0.3, 0.5, 0.7)
}
# Between them, these depend on every key of `written.toml`.
POLICY_REQUESTS = {
    "defaults": {"seed": 7},
    "preset": {"seed": 7, "preset": "fast"},
    "unlisted verifier": {"verifier": "mars"},
    "under the floor": {"strict_tokens": 1},
    "too strict": {"strict_tokens": 9},
    "too hot": {"temperature": 1.6},
    "too cold": {"temperature": 0.01},
    "too long": {"max_tokens": 33},
    "too many drafts": {"num_draft_tokens": 5},
    "unlisted schedule": {"schedule": "linear"},
    "too steep": {"schedule": "power", "gamma": 5},
    "too lossy": {"verifier": "lossy", "epsilon": 0.6},
    "unlisted divergence": {"verifier": "fsd", "divergence": "kl"},
}
# And these on every key that `keyed.toml` adds.
PUBLIC = {"api_key": "public-0123456789abcdef"}
TOOL = {"api_key": "second-0123456789abcdef"}
KEYED_REQUESTS = {
    "no key": {},
    "template variables": PUBLIC | {"prompt": _CHAT, "seed": 7},
    "preset": PUBLIC | {"seed": 7, "preset": "fast"},
    "unlisted verifier": PUBLIC | {"verifier": "lossy"},
    "too large a budget": PUBLIC | {"verifier": "bounded", "budget": 3},
    "counting tokens": PUBLIC | {"strict_count": "tokens"},
    "steered": PUBLIC | {"logit_bias": {5: 1}},
    "a key's own part": TOOL | {"seed": 7},
    "under its floor": TOOL | {"strict_tokens": 0},
    "too lossy": TOOL | {"epsilon": 0.6},
    "over its quota": TOOL | {"seed": 7},
}
CALIBRATED_REQUESTS = {
    name: POLICY_REQUESTS[name]
    for name in ("defaults", "unlisted verifier", "too hot", "too many drafts", "too lossy")
}


def counting_tokens(requests):
    """With the default that they were written under."""
    return {name: {"strict_count": "tokens"} | each for name, each in requests.items()}


def outcomes(generator, requests):
    """Each request's answer, or the field that its refusal names."""

    def outcome(request):
        try:
            answer = generator.generate(**{"prompt": _PROMPT} | _FIXED | request)
        except draftgate.DraftgateError as error:
            return {"refused": str(error).partition(":")[0]}
        fields = dataclasses.asdict(answer)
        del fields["outputs"]  # the same again, by Triton's names
        fields["receipt"].pop("mask_seconds", None)
        return _comparable(fields)

    return {name: outcome(request) for name, request in requests.items()}


def local_outcomes(requests, **options):
    with draftgate.LocalEngine(**TOYS, max_model_len=128, **options) as engine:
        return outcomes(engine, requests)


def _comparable(response):
    """With the markers as keys, so that a built-in one can be added."""
    receipt = response["receipt"]
    receipt = json.loads(receipt) if isinstance(receipt, str) else receipt
    return response | {"receipt": receipt | {"rearm_on": dict.fromkeys(receipt["rearm_on"], True)}}


def generate_json():
    flags = ["--json", "--max-tokens=4", "--num-draft-tokens=3", "--max-model-len=128"]
    return _comparable(json.loads(invoke(app, "generate", "hello", *flags, *TOY_FLAGS)))


def label(release, folder):
    flags = [f"--task={OWN_TASK}", f"--data={release / 'questions.jsonl'}", "--max-tokens=4"]
    return invoke(app, "pivot", "label", *flags, *TOY_FLAGS, f"--out={folder}")


def study_flags(release, folder):
    flags = ["--verifier=lossy:epsilon=0.5", "--max-tokens=4", "--num-draft-tokens=3"]
    flags += ["--temperature=0.1", "--max-model-len=512", f"--out={folder}"]
    return [*flags, f"--pivot-head={release / 'head.safetensors'}", *TOY_FLAGS]


def evaluate(release, folder):
    flags = ["--verifier=pad:sigma=0.5", "--strict-tokens=0/2", "--prompts=3"]
    flags += ["--timed-prompts=1", "--probed-prompts=2", "--rollouts=1"]
    task = f"--task={OWN_TASK}={release / 'questions.jsonl'}"
    return invoke(app, "eval", task, *flags, *study_flags(release, folder))


def through_triton(triton):
    request = {"text_input": _PROMPT, **_FIXED}
    lossy = {"parameters": {"verifier": "lossy", "epsilon": 0.9}, **_SEEDED}
    timed = triton.generate(request | {"return_perf_metrics": True, "return_log_probs": True})
    streamed = list(triton.events(request | {"stream": True}))
    with triton.grpc() as stream:
        stream.send(request, parameters={"verifier": "mars"})
        (result,) = stream.until_finished()
    with draftgate.Client(triton.url) as client:
        client.check_health()
        by_client = outcomes(client, {name: REQUESTS[name] for name in ("chat", "ids")})
    return {
        "generate": _comparable(triton.generate(request | lossy)),
        "outputs": dict.fromkeys(timed, True),
        "stream": "".join(event["text_output"] for event in streamed),
        "grpc": result.as_numpy("output_ids").tolist(),
        "client": by_client,
        "refused": triton.generate(request | {"strict_tokens": 1})["error"].partition(": must")[0],
    }


def through_openai(port):
    def call(route, body=None):
        data = body and json.dumps(body).encode()
        try:
            response = _OPENER.open(f"http://127.0.0.1:{port}{route}", data, 60)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return {"status": response.status, "body": json.load(response, object_hook=_steady)}

    chat, text = {"messages": _CHAT, **_FIXED}, {"prompt": _PROMPT, **_FIXED}
    return {
        "/health": call("/health"),
        "/v1/models": call("/v1/models"),
        "/v1/models/NAME": call("/v1/models/toy-target"),
        "/v1/chat/completions": call("/v1/chat/completions", chat | {"model": "toy-target"}),
        "/v1/completions": call("/v1/completions", text | {"verifier": "mars"}),
        "unknown model": call("/v1/completions", text | {"model": "another"}),
        "refusal": call("/v1/completions", text | {"strict_tokens": 1}),
    }


def _steady(content):
    """Only the type, of what differs on every call or is for people to read."""
    content = _comparable(content) if "receipt" in content else content
    varying = {"id", "created"} if "choices" in content else {"created"}
    varying |= {"message"} if "param" in content else set()
    return {key: type(each).__name__ if key in varying else each for key, each in content.items()}


def metrics(triton):
    """The labels of each series. Call it after `through_triton`, which gives them their events."""
    triton.gauges()
    eventually(lambda: triton.metric("refusals_total"))
    return {
        f"draftgate_{name}": dict.fromkeys(sorted(re.findall(r'(\w+)="', labels)), True)
        for name, labels, _ in sorted(triton.metrics())
    }
