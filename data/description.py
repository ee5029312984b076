"""A tokenizer in Hugging Face's terms, as plain JSON.

It is edited as JSON and never written by the tokenizers library, so that a tokenizer's digest does
not depend on that library's version.
"""

import json
import re
from dataclasses import dataclass
from typing import Any, Literal

from pretrain.errors import UserError

Json = dict[str, Any]
Frame = Literal["none", "bert", "roberta", "t5", "xlnet", "gpt"]

FORMAT_VERSION = 1
LARGEST_VOCABULARY = 2_000_000
# A model's own class, such as GPT2Tokenizer, replaces the pipeline with its own. This one does not.
PLAIN_CLASS = "PreTrainedTokenizerFast"
ROLES = ("bos_token", "eos_token", "pad_token", "unk_token", "cls_token", "sep_token", "mask_token")
# Noncharacters are set aside for a program's own use. This one ends an added Unigram word.
WORD_END = "\ufdd0"
# The roles of the tokens before a text, between the two of a pair, and after.
MARKS: dict[Frame, tuple[str, str, str]] = {
    "bert": ("cls", "sep", "sep"),
    "roberta": ("cls", "sep sep", "sep"),
    "xlnet": ("", "sep", "sep cls"),
    "t5": ("", "end", "end"),
    "gpt": ("end", "sep", "cls"),  # The paper's start, delimiter and extract.
    "none": ("", "", ""),
}
# In these, a second text and what follows it have type 1. XLNet's CLS has type 2.
TYPED = ("bert", "xlnet")

_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]
# Byte-level BPE writes each byte as a visible character.
BYTE_LETTERS = {byte: chr(byte) for byte in _VISIBLE} | {
    byte: chr(256 + place) for place, byte in enumerate(_HIDDEN)
}
_LETTER_BYTES = {letter: byte for byte, letter in BYTE_LETTERS.items()}


@dataclass
class Description:
    pipeline: Json
    """The content of tokenizer.json."""
    config: Json
    """The content of tokenizer_config.json, with special tokens as plain strings."""
    cuts_at_spaces: bool
    """Whether text is known to give the same ids when cut before the space between two words."""

    @classmethod
    def from_bytes(cls, content: bytes) -> "Description":
        try:
            fields = json.loads(content)
            if (version := fields.pop("format_version")) != FORMAT_VERSION:
                raise UserError(f"This tokenizer has format {version}. Upgrade pretrain.")
            return cls(**fields)
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise UserError(
                "This is not a tokenizer that pretrain saved, or is damaged."
            ) from error

    def to_bytes(self) -> bytes:
        fields = {"format_version": FORMAT_VERSION, **vars(self)}
        return json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode()

    @property
    def model(self) -> Json:
        return self.pipeline["model"]

    @property
    def added_tokens(self) -> list[Json]:
        return self.pipeline["added_tokens"]

    @property
    def is_byte_level(self) -> bool:
        return bool(self.steps("pre_tokenizer", "ByteLevel"))

    @property
    def drops_spaces(self) -> bool:
        """Whether pieces mark where words begin or end, and hold no spaces: BERT's and GPT-1's."""
        return self.model["type"] == "WordPiece" or bool(self.model.get("end_of_word_suffix"))

    @property
    def has_space_stand_in(self) -> bool:
        """Whether pieces write a space as U+2581: T5's and XLNet's."""
        return "▁" in json.dumps(self.steps("decoder"), ensure_ascii=False)

    def steps(self, stage: str, kind: str | None = None) -> list[Json]:
        """The steps of `normalizer`, `pre_tokenizer` or `decoder`, or only those of one type."""
        whole = self.pipeline.get(stage)
        steps = whole.get(_list_name(stage), [whole]) if whole else []
        return [step for step in steps if kind in (None, step["type"])]

    def set_steps(self, stage: str, steps: list[Json]) -> None:
        self.pipeline[stage] = {"type": "Sequence", _list_name(stage): steps}
        self.config["tokenizer_class"] = PLAIN_CLASS

    def ids(self) -> dict[str, int]:
        vocab = self.model["vocab"]
        if isinstance(vocab, list):
            vocab = {piece: index for index, (piece, _) in enumerate(vocab)}
        return vocab | {token["content"]: token["id"] for token in self.added_tokens}

    def pieces(self) -> list[str]:
        """The name of each id. An id that the vocabulary passes over has an empty one."""
        names = {index: piece for piece, index in self.ids().items()}
        if not all(type(index) is int and 0 <= index < LARGEST_VOCABULARY for index in names):
            raise UserError(f"A tokenizer's ids must be from 0 to {LARGEST_VOCABULARY - 1:,}.")
        return [names.get(index, "") for index in range(max(names) + 1)]

    def spellings(self) -> list[bytes]:
        """The UTF-8 that each id stands for, with a space where its piece marks a word's edge."""
        model, is_byte_level = self.model, self.is_byte_level
        added = {token["content"] for token in self.added_tokens}
        prefix, suffix = model.get("continuing_subword_prefix"), model.get("end_of_word_suffix")
        has_stand_in = self.has_space_stand_in

        def spell(piece: str) -> bytes:
            if piece in added:
                return (f" {piece} " if self.drops_spaces else piece).encode()
            if is_byte_level:
                return bytes(_LETTER_BYTES.get(letter, 0) for letter in piece)
            if model.get("byte_fallback") and re.fullmatch("<0x[0-9A-F]{2}>", piece):
                return bytes.fromhex(piece[3:5])
            if prefix:
                piece = piece.removeprefix(prefix) if piece.startswith(prefix) else f" {piece}"
            if suffix:
                piece = piece.replace(suffix, " ")
            return (piece.replace("▁", " ") if has_stand_in else piece).rstrip(WORD_END).encode()

        return [spell(piece) for piece in self.pieces()]

    def set_frame(self, frame: Frame, end: str | None = None) -> None:
        """Makes the pipeline put special tokens around texts and pairs as `frame` does.

        `end` is the piece that ends a text, by default the `eos_token`.
        """
        self.pipeline["post_processor"] = None
        if frame == "none":
            return
        ids, used = self.ids(), {}

        def entry(name: str, kind: int) -> Json:
            if name in ("A", "B"):
                return {"Sequence": {"id": name, "type_id": kind}}
            role = "eos_token" if name == "end" else f"{name}_token"
            if (piece := end if end and name == "end" else self.config.get(role)) is None:
                raise UserError(
                    f"This tokenizer cannot frame text as {frame} does: it has no {role}."
                )
            used[piece] = {"id": piece, "ids": [ids[piece]], "tokens": [piece]}
            kind = 2 if (frame, name) == ("xlnet", "cls") else kind
            return {"SpecialToken": {"id": piece, "type_id": kind}}

        before, between, after = (roles.split() for roles in MARKS[frame])
        single = [entry(name, 0) for name in (*before, "A", *after)]
        pair = [entry(name, 0) for name in (*before, "A", *between)]
        pair += [entry(name, int(frame in TYPED)) for name in ("B", *after)]
        self.pipeline["post_processor"] = {
            "type": "TemplateProcessing",
            "single": single,
            "pair": pair,
            "special_tokens": used,
        }


def added_token(content: str, index: int, **flags: bool) -> Json:
    """An entry of a pipeline's `added_tokens`, which are found in text before anything else."""
    names = ("single_word", "lstrip", "rstrip", "normalized", "special")
    return {"id": index, "content": content, **{name: flags.get(name, False) for name in names}}


def _list_name(stage: str) -> str:
    return stage.replace("_", "") + "s"
