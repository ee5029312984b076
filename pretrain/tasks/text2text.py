"""`text2text`: T5 reads a text, after a prefix that names the task, and writes another."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jax import Array

from pretrain.data.items import Item
from pretrain.data.labelled import Example
from pretrain.errors import UserError
from pretrain.models.mask import Mask
from pretrain.tasks.base import TRUNCATED
from pretrain.tasks.writing import Writing, WritingSettings
from pretrain.training.task import Batch, Guess, Params, Totals


@dataclass(frozen=True, kw_only=True)
class TextToTextSettings(WritingSettings):
    family, on_use = "text2text", ("prefix", "max_new_tokens", "beams")
    prefix: tuple[str, ...] = ("",)
    """What precedes each input, such as 'summarize: '. One for all sources, or one for each."""


class TextToText(Writing):
    Settings = TextToTextSettings

    def check_backbone(self) -> None:
        super().check_backbone()
        if self.backbone.writes != "answers":
            raise UserError("text2text needs an encoder-decoder, such as T5. GPT has instruct.")

    def read(
        self, sources: Sequence[Any], skipped: Counter[str], *, labelled: bool = True
    ) -> list[Iterator[Example]]:
        def prefixed(prefix: str, examples: Iterator[Example]) -> Iterator[Example]:
            return (replace(example, text=prefix + example.text) for example in examples)

        prefixes = self.settings.prefix
        if len(prefixes) not in (1, len(sources)):
            raise UserError(
                f"There are {len(sources)} source(s) and {len(prefixes)} prefixes. Give --prefix"
                f" one for each source, from {', '.join(map(repr, prefixes))}."
            )
        each = super().read(sources, skipped, labelled=labelled)
        return list(map(prefixed, prefixes * len(sources), each))

    def prompts(self, texts: Sequence[str]) -> list[list[int]]:
        """Of a model with several prefixes, the user writes the one that is meant."""
        prefix = self.settings.prefix[0] if len(self.settings.prefix) == 1 else ""
        encoded = self.tokenizer.encode_many([prefix + text for text in texts])
        return [self.frame(ids).tokens.tolist() for ids in encoded]

    def plain_items(self, examples: Sequence[Example], notes: Counter[str]) -> list[list[Item]]:
        inputs = self.tokenizer.encode_many([example.text for example in examples])
        items = []
        for text, target in zip(inputs, self.targets(examples, notes), strict=True):
            framed, was_cut = self.frame.cut_to_fit(text, None)
            notes[TRUNCATED] += was_cut or len(target) > self.length
            target = target[: self.length]
            decoder = {
                "previous": np.append(np.int32(self.tokenizer.pad_id or 0), target[:-1]),
                "targets": target,
                "scored": np.ones(len(target), bool),
            }
            items.append([Item({"tokens": framed.tokens}, target=decoder, note=framed.tokens)])
        return items

    def guess(self, params: Params, batch: Batch, keys: Array | None) -> tuple[Totals, Guess]:
        model, segments = self.backbone.model.bind({"params": params}), batch["segments"]
        encoded, mask = (
            model(batch["tokens"], segments, keys),
            Mask.causal(batch["target_segments"]),
        )
        states, _ = model.decode(batch["previous"], mask, encoded, segments, dropout_keys=keys)
        return self.loss(model, encoded, states, batch)
