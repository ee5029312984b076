"""Learns a SentencePiece BPE model that loses no text.

SentencePiece's trainer drops tabs and line ends, and writes a space as U+2581, which makes a real
U+2581 come back as a space. So it is shown ready-cut words with stand-ins for all whitespace, and
the real characters are put back into the pieces that it finds.
"""

import heapq
import io
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np
import sentencepiece
import xxhash
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

from pretrain.data.characters import find_ideograph
from pretrain.data.description import LARGEST_VOCABULARY
from pretrain.errors import UserError

PAD, END, UNKNOWN, CLS, SEP, MASK = "<pad>", "</s>", "<unk>", "<cls>", "<sep>", "<mask>"
SENTINELS = tuple(f"<extra_id_{number}>" for number in range(100))
SPECIAL_PIECES = (PAD, END, UNKNOWN, CLS, SEP, MASK, *reversed(SENTINELS))
RESERVED = len(SPECIAL_PIECES) + 256
SMALLEST_VOCABULARY = RESERVED + 2

SAMPLE_BYTES = 12_000_000
SNIPPET_CHARACTERS = 4096
# Characters and merges compete for the vocabulary. Chinese compresses best near this share.
ALPHABET_SHARE = 0.5
# Where Chinese takes no merges, the rest is for the words of other scripts.
SPLIT_ALPHABET_SHARE = 0.8

WHITESPACE = " \t\n\r"
STAND_INS = "\ufdd0\ufdd1\ufdd2\ufdd3"  # Unicode sets these aside for a program's own use.
# The trainer gives these a meaning of its own, so they are always spelt in bytes.
UNLEARNABLE = "\0\u2581\u2585" + STAND_INS


def learn_model(texts: Iterable[str], vocab_size: int, split_chinese: bool = False) -> bytes:
    """A serialised model of exactly `vocab_size` pieces, from a bounded sample of `texts`."""
    if vocab_size < SMALLEST_VOCABULARY:
        raise UserError(
            f"--vocab-size {vocab_size} is too small: special tokens and bytes alone take "
            f"{RESERVED}. Use at least {SMALLEST_VOCABULARY}."
        )
    if vocab_size > LARGEST_VOCABULARY:
        raise UserError(f"--vocab-size is at most {LARGEST_VOCABULARY:,}, not {vocab_size:,}.")
    sample = _sample(texts)
    model = _train(sample, vocab_size, split_chinese)
    if len(model.pieces) == vocab_size:
        return model.SerializeToString()
    # A smaller vocabulary has a smaller alphabet, which may allow fewer merges again.
    fitting = len(model.pieces)
    while (reached := len(_train(sample, fitting, split_chinese).pieces)) < fitting:
        fitting = reached
    raise UserError(
        f"There is too little text for a vocabulary of {vocab_size}. "
        f"Use --vocab-size {fitting}, or more text."
    )


def _sample(texts: Iterable[str]) -> str:
    """The snippets with the lowest hashes: a fair sample, whatever order the texts come in."""
    kept: list[tuple[int, bytes]] = []
    size = 0
    for text in texts:
        for start in range(0, len(text), SNIPPET_CHARACTERS):
            # No word holds a NUL, so none is made up of the ends of two snippets.
            snippet = text[start : start + SNIPPET_CHARACTERS].encode() + b"\0"
            heapq.heappush(kept, (-xxhash.xxh3_64_intdigest(snippet), snippet))
            size += len(snippet)
            while size > SAMPLE_BYTES:
                size -= len(heapq.heappop(kept)[1])
    return b"".join(snippet for _, snippet in sorted(kept)).decode()


def _alphabet(sample: str, size: int) -> list[str]:
    """The most frequent characters. The others are left to byte fallback."""
    counts = np.bincount(np.frombuffer(sample.encode("utf-32-le"), np.uint32), minlength=1)
    # A character seen once in a million is worth less than the merge that it would displace.
    codes = np.flatnonzero(counts > len(sample) // 1_000_000)
    ranked = map(chr, codes[np.argsort(-counts[codes], kind="stable")])
    return [character for character in ranked if character not in UNLEARNABLE][:size]


def _word_pattern(alphabet: list[str], split_chinese: bool) -> re.Pattern[str]:
    """Matches the runs within which pieces may form: letters, digits, signs or whitespace.

    Names such as `<pad>` and `<0x41>` mix these kinds, so no learnt piece can spell one.
    """
    kinds: defaultdict[str, str] = defaultdict(str)
    for character in alphabet:
        category = unicodedata.category(character)[0]
        kind = {"L": "letter", "M": "letter", "N": "digit"}.get(category, "sign")
        if split_chinese and find_ideograph(character):
            kind = "ideograph"
        kinds["blank" if character in WHITESPACE else kind] += re.escape(character)
    letter, digit, sign, blank, ideograph = (
        f"[{kinds[kind]}]" if kinds[kind] else "(?!)"
        for kind in ("letter", "digit", "sign", "blank", "ideograph")
    )
    space = " ?" if " " in alphabet else ""
    breaks = "\n{0,2}" if "\n" in alphabet else ""
    # Runs are bounded because Chinese has no spaces, and the trainer is slow on long words.
    return re.compile(
        f"{space}(?:{letter}{{1,32}}|{digit}{{1,4}}|{sign}{{1,32}}{breaks})|{blank}{{1,32}}"
        f"|{ideograph}"
    )


def _train(sample: str, vocab_size: int, split_chinese: bool) -> ModelProto:
    """A model of at most `vocab_size` pieces."""
    share = SPLIT_ALPHABET_SHARE if split_chinese else ALPHABET_SHARE
    size = max(1, int((vocab_size - RESERVED) * share))
    model = _merge(sample, _alphabet(sample, size), vocab_size, split_chinese)
    if split_chinese and (spare := vocab_size - len(model.pieces)):
        # Text that is all Chinese has little to merge, so more characters take the room.
        return _merge(sample, _alphabet(sample, size + spare), vocab_size, split_chinese)
    return model


def _merge(sample: str, alphabet: list[str], vocab_size: int, split_chinese: bool) -> ModelProto:
    if not alphabet:
        raise UserError("There is no text to train a tokenizer on.")
    words = Counter(map(re.Match.group, _word_pattern(alphabet, split_chinese).finditer(sample)))
    hide, reveal = str.maketrans(WHITESPACE, STAND_INS), str.maketrans(STAND_INS, WHITESPACE)
    written = io.BytesIO()
    sentencepiece.SentencePieceTrainer.Train(
        sentence_iterator=(f"{word.translate(hide)}\t{count}" for word, count in words.items()),
        input_format="tsv",
        model_writer=written,
        model_type="bpe",
        vocab_size=vocab_size,
        hard_vocab_limit=False,
        byte_fallback=True,
        character_coverage=1.0,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        split_by_unicode_script=False,
        split_by_number=False,
        split_by_whitespace=False,
        pad_id=SPECIAL_PIECES.index(PAD),
        eos_id=SPECIAL_PIECES.index(END),
        unk_id=SPECIAL_PIECES.index(UNKNOWN),
        bos_id=-1,
        control_symbols=[piece for piece in SPECIAL_PIECES if piece not in (PAD, END, UNKNOWN)],
        num_threads=1,
        minloglevel=2,
    )
    model = ModelProto.FromString(written.getvalue())
    for piece in model.pieces:
        piece.piece = piece.piece.translate(reveal)
    model.normalizer_spec.escape_whitespaces = False
    return model
