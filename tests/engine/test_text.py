import random
from dataclasses import replace
from functools import partial

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from draftgate.assembly.pairing import shared_vocabulary
from draftgate.model.stored import open_checkpoint
from draftgate.text.phrases import PhraseMatcher
from draftgate.text.pieces import token_bytes_reader
from draftgate.text.streaming import Detokenizer, Vocabulary


def sentencepiece():
    pieces = ["<s>", "▁one", "▁two", "▁th", "ree", "▁", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = Tokenizer(
        models.BPE({piece: n for n, piece in enumerate(pieces)}, [], byte_fallback=True)
    )
    backend.add_special_tokens(["<s>"])
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    decode = partial(backend.decode, skip_special_tokens=True)
    return Vocabulary(
        len(pieces), frozenset(), {0: "<s>"}, decode, spell=token_bytes_reader(backend)
    )


def byte_level(text, cuts):
    """A tokenizer whose tokens are `text`'s bytes cut at these places, and its ids."""
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    spelt = splitter.pre_tokenize_str(text)[0][0]
    pieces = [spelt[begin:end] for begin, end in zip([0, *cuts], [*cuts, len(spelt)], strict=True)]
    ids = {piece: n for n, piece in enumerate(dict.fromkeys(pieces))}
    backend = Tokenizer(models.BPE(ids, []))
    backend.decoder = decoders.ByteLevel()
    vocabulary = Vocabulary(
        len(ids), frozenset(), {}, backend.decode, spell=token_bytes_reader(backend)
    )
    return vocabulary, [ids[piece] for piece in pieces]


def streamed(vocabulary, ids, prompt=()):
    return list(map(Detokenizer(vocabulary, list(prompt)).push, ids))


def fallback(text):
    return [6 + byte for byte in text.encode()]


@pytest.mark.parametrize("split", range(5))
def test_spaces_survive_wherever_the_prompt_ends(split):
    """Tokens are decoded one at a time, so where the blocks are cut cannot matter."""
    vocabulary, ids = sentencepiece(), [1, 2, 3, 4]
    pieces = streamed(vocabulary, ids[split:], [0, *ids[:split]])
    assert vocabulary.decode(ids[:split]) + "".join(pieces) == "one two three"


def test_byte_fallback_characters_special_tokens_and_runs_of_spaces():
    vocabulary = sentencepiece()
    ids = [*fallback("€😀é"), 0, 2, 5, 5, 1, *fallback("😀")]
    assert "".join(streamed(vocabulary, ids, [1, *fallback("日")])) == "€😀é two   one😀"


def test_an_emoji_cut_every_way_streams_whole():
    text = "a😀é b"
    size = len(text.encode())
    for choice in range(2 ** (size - 1)):
        vocabulary, ids = byte_level(text, [at for at in range(1, size) if choice >> (at - 1) & 1])
        assert "".join(streamed(vocabulary, ids)) == text
        assert text.startswith("".join(streamed(vocabulary, ids[: len(ids) // 2])))


def test_text_flows_when_no_token_ends_a_character():
    text = "日本語" * 100
    pieces = streamed(*byte_level(text, list(range(1, 900, 3))))
    assert pieces == ["", *text]


def test_invalid_bytes_read_as_the_tokenizer_reads_them_wherever_the_blocks_are_cut():
    generator = random.Random(0)
    vocabulary = shared_vocabulary(None, open_checkpoint("toy-target"))
    for _ in range(300):
        ids = [*generator.choices(range(1, 280), k=12), 300]
        detokenizer, cut = Detokenizer(vocabulary, [300]), generator.randrange(13)
        first, detokenizer.unfinished = detokenizer.peek(ids[:cut])
        assert first + "".join(map(detokenizer.push, ids[cut:])) == vocabulary.decode(ids)


def test_a_tokenizer_whose_words_end_with_a_mark_is_found_out():
    pieces = ["a</w>", "T", "h", "e</w>", "?"]
    backend = Tokenizer(models.WordLevel({piece: n for n, piece in enumerate(pieces)}, "?"))
    backend.decoder = decoders.BPEDecoder()
    parts = {"decode": backend.decode, "spell": token_bytes_reader(backend)}
    assert not Vocabulary(
        5, frozenset(), {}, encode=lambda _: [1, 2, 3], **parts
    ).streams_faithfully()
    assert replace(sentencepiece(), encode=lambda _: [1, 3, 4]).streams_faithfully()


def test_phrases_are_found_where_a_search_of_the_whole_text_finds_them():
    generator = random.Random(0)

    def word(longest):
        return "".join(generator.choices("ab", k=generator.randint(1, longest)))

    for _ in range(500):
        phrases = [word(3) + word(3) for _ in range(2)]
        held, whole, released = "", "", ""
        for _ in range(8):
            piece = word(3)
            whole += piece
            text, held, found = PhraseMatcher(phrases).scan(held + piece)
            released += text
            hits = [
                (whole.find(one) + len(one), whole.find(one)) for one in phrases if one in whole
            ]
            assert found == bool(hits)
            if found:
                assert released == whole[: min(hits)[1]]
                break
            assert released + held == whole
