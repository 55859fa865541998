"""Speculative decoding of one sequence, written plainly in float64 from the papers' definitions.

It shares no code with the engine but the hashes of seeds and draws. q is the target, p the draft.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch

from draftgate.round.randomness import stream_key
from draftgate.verify.race import waits


def uniforms(key, rounds, slots):
    """[slots, 4], from SplitMix64 in Python's own integers. A round has room for 17 slots."""
    numbers = []
    for counter in range(rounds * 68 + 1, rounds * 68 + 1 + slots * 4):
        bits = (key + counter * 0x9E3779B97F4A7C15) % 2**64
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        numbers.append(((bits ^ bits >> 31) >> 11) / 2**53)
    return np.reshape(numbers, (slots, 4))


def softmax(logits):
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


def entropy(probs):
    return -sum(each * math.log(each) for each in probs if each > 0)


def kl(first, second):
    return sum(a * math.log(a / b) for a, b in zip(first, second, strict=True) if a > 0)


def tv(first, second):
    return np.abs(first - second).sum() / 2


def draw(probs, uniform):
    return int(np.argmax(probs / waits(torch.tensor(uniform), len(probs)).numpy()))


def draw_by_inversion(weights, uniforms):
    """In the place of `race.draw`, where a test needs the token to be a step function of the number."""
    ends = weights.double().cumsum(-1)
    return (ends <= uniforms[..., None] * ends[..., -1:]).sum(-1)


@dataclass
class View:
    """One model at one position."""

    sampling: np.ndarray
    soft: np.ndarray
    raw: np.ndarray
    adjusted: np.ndarray

    @property
    def ranking(self):
        return np.argsort(-self.adjusted, kind="stable")

    @property
    def point(self):
        return np.eye(len(self.raw))[self.ranking[0]]


def view(logits, settings, prompt=(), output=(), eos=()):
    logits = np.asarray(logits, np.float32).astype(float)
    adjusted = logits.copy()
    for token in {*prompt, *output}:
        penalty = settings.get("repetition_penalty", 1)
        adjusted[token] *= 1 / penalty if adjusted[token] > 0 else penalty
    for token in set(output):
        adjusted[token] -= settings.get("presence_penalty", 0)
        adjusted[token] -= settings.get("frequency_penalty", 0) * output.count(token)
    if len(output) < settings.get("min_tokens", 0):
        adjusted[list(eos)] = -math.inf

    temperature = settings.get("temperature", 0)
    result = View(None, softmax(logits / (temperature or 1)), softmax(logits), adjusted)
    if temperature == 0:
        result.sampling = result.point
        return result
    probs = softmax(adjusted / temperature)
    probs[result.ranking[settings.get("top_k") or len(probs) :]] = 0
    probs /= probs.sum()
    mass = 0
    for token in result.ranking:
        mass, probs[token] = mass + probs[token], probs[token] * (mass < settings.get("top_p", 1))
    result.sampling = probs / probs.sum()
    return result


def lossless(q, p, x):
    """The chance of accepting x, and the distribution to draw from otherwise."""
    excess = np.maximum(q.sampling - p.sampling, 0)
    recovery = excess / excess.sum() if excess.sum() > 0 else q.sampling
    return min(1, q.sampling[x] / p.sampling[x]), recovery


def defers(settings, q, p):
    bar = {
        "chow": 1 - settings["threshold"],
        "diff": q.soft.max() - settings["threshold"],
        "opt": q.soft.max() - settings["threshold"] * tv(q.soft, p.soft),
    }
    return p.soft.max() < bar[settings["deferral"]]


def rule(settings, q, p, x, later_matches=(), pivot=0.0, spent=0.0):
    """As `lossless`, for any verifier. `later_matches` is about the rest of the block."""
    alpha, recovery = lossless(q, p, x)
    best, second = q.ranking[:2]
    match settings["verifier"]:
        case "lossless":
            return alpha, recovery
        case "lossy":
            return min(1, alpha + settings["epsilon"]), recovery
        case "bild":
            unsurprised = -math.log(q.raw[x]) <= settings["rollback"] or x == best
            return float(p.raw.max() >= settings["fallback"] and unsurprised), q.point
        case "cascade":
            return alpha if defers(settings, q, p) else 1, recovery
        case "fsd":
            middle = (q.raw + p.raw) / 2
            distance = {
                "kl": kl(q.raw, p.raw),
                "js": (kl(q.raw, middle) + kl(p.raw, middle)) / 2,
                "tv": tv(q.raw, p.raw),
            }
            return float(distance[settings["divergence"]] <= settings["threshold"]), q.sampling
        case "fly":
            window = settings["window"]
            clean = len(later_matches) >= window and all(later_matches[:window])
            unsure = entropy(q.soft) / math.log(len(q.soft)) >= settings["threshold"]
            return float(x == best or (unsure and clean)), q.sampling
        case "mars":
            top, next_best = q.adjusted[best], q.adjusted[second]
            close = x == second and top > 0 and next_best / top > settings["threshold"]
            return float(x == best or close), q.point
        case "pad":
            override = pivot < settings["sigma"] and q.raw[x] >= settings["min_target_prob"]
            return 1 if override else alpha, recovery
        case "bounded":
            return min(1, lift(settings, spent) * q.sampling[x] / p.sampling[x]), recovery


def lift(settings, spent):
    return min(settings["max_lift"], math.exp(max(0, settings["budget"] - spent)))


def charge(settings, q, p, spent, lean, token):
    """The log of the slot's chance of emitting the token, over the target's."""
    kept = np.minimum(p.sampling, lift(settings, spent) * q.sampling)
    emitted = kept + (1 - kept.sum()) * lossless(q, p, p.sampling.argmax())[1]
    return math.log(max(1e-3, 1 - lean + lean * emitted[token] / q.sampling[token]))


def bonus(settings, q, p):
    if settings["verifier"] in ("bild", "mars"):
        return q.point
    if settings["verifier"] == "cascade" and not defers(settings, q, p):
        return p.sampling
    return q.sampling


def eta(settings, j, floor=0):
    length, schedule = settings["strict_tokens"], settings.get("schedule", "step")
    if j <= floor:
        return 0
    if schedule == "step":
        return float(j > length)
    return min(1, j / (length + 1)) ** (settings.get("gamma", 2) if schedule == "power" else 1)


def generate(draft, target, prompt, settings, eos=(), floor=0, pivot=lambda context, q: 0.0):
    """Returns the output's ids and origins. `draft` and `target` map a context to logits."""
    output, origins, rounds, spent, credits, j = [], [], 0, 0.0, 0.0, 0

    def look(model, ahead):
        return view(model(prompt + output + ahead), settings, prompt, output + ahead, eos)

    while len(output) < settings["max_tokens"]:
        k = min(settings["num_draft_tokens"], settings["max_tokens"] - len(output))
        numbers = uniforms(stream_key(settings["seed"]), rounds, k + 1)
        rounds, spent, credits = (
            rounds + 1,
            spent + credits,
            0.0,
        )  # credits wait for the round's end
        drafts = []
        for slot in range(k):
            drafts.append(draw(look(draft, drafts).sampling, numbers[slot, 0]))
        qs = [look(target, drafts[:slot]) for slot in range(k + 1)]
        ps = [look(draft, drafts[:slot]) for slot in range(k + 1)]
        matches = [x == q.ranking[0] for x, q in zip(drafts, qs, strict=False)]

        for slot, (q, p, (_, u, coin, pick)) in enumerate(zip(qs, ps, numbers, strict=True)):
            j += settings.get("strict_count") == "tokens" or q.raw.max() < 0.9
            lean = eta(settings, max(1, j), floor) if k else 0
            token = None
            if slot < k:
                x = drafts[slot]
                strict, strict_rest = lossless(q, p, x)
                score = pivot([*prompt, *output, x], q)
                loose, loose_rest = rule(settings, q, p, x, matches[slot + 1 :], score, spent)
                if u < (1 - lean) * strict + lean * loose:
                    token, origin = x, "accepted" if u < strict else "relaxed"
            else:
                strict_rest, loose_rest = q.sampling, bonus(settings, q, p)
            ends_round = token is None
            if ends_round:
                token = draw(loose_rest if coin < lean else strict_rest, pick)
                origin = "recovered" if slot < k else "bonus"
                origin = origin if token == draw(strict_rest, pick) else "relaxed"
            if settings["verifier"] == "bounded" and slot < k:
                charged = charge(settings, q, p, spent, lean, token)
                spent, credits = spent + max(0, charged), credits + min(0, charged)
            output.append(token)
            origins.append(origin)
            if token in eos or len(output) == settings["max_tokens"]:
                return output, origins
            if ends_round:
                break
    return output, origins


def random_rule(generator, name):
    """Parameters in the range where the rule both accepts and rejects."""
    between, choose = generator.uniform, generator.choice
    parameters = {
        "lossless": {},
        "lossy": {"epsilon": between(0, 0.8)},
        "bild": {"fallback": between(0.2, 0.6), "rollback": between(0.5, 3)},
        "cascade": {"deferral": choose(["chow", "diff", "opt"]), "threshold": between(0, 0.6)},
        "fsd": {"divergence": choose(["js", "kl", "tv"]), "threshold": between(0.02, 0.5)},
        "fly": {"threshold": between(0.3, 0.9), "window": generator.randrange(3)},
        "mars": {"threshold": between(0.2, 1)},
        "pad": {"sigma": between(0.2, 0.8), "min_target_prob": between(0, 0.2)},
        "bounded": {"budget": between(0.2, 2), "max_lift": between(1.1, 3)},
    }
    return {"verifier": name, **parameters[name]}
