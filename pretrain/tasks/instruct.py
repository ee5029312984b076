"""`instruct`: a decoder learns to respond to a prompt. Only the response is in the loss."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import Array

from pretrain.data.framing import Style
from pretrain.data.items import Item
from pretrain.data.labelled import Example
from pretrain.errors import UserError
from pretrain.tasks.base import TRUNCATED
from pretrain.tasks.writing import Writing, WritingSettings
from pretrain.training.task import Batch, Guess, Params, Totals

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class InstructSettings(WritingSettings):
    family, on_use = "instruct", ("max_new_tokens", "beams")
    template: str = "{}\n"
    """What the model reads ahead of a response, with {} for the prompt."""
    frame: Style | None = "none"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.template.count("{}") != 1:
            raise UserError("--template must have {} once, where the prompt goes.")


class Instruct(Writing):
    Settings = InstructSettings

    def check_backbone(self) -> None:
        super().check_backbone()
        if self.backbone.writes != "continuations":
            raise UserError("instruct needs a decoder, such as GPT. T5 has text2text.")

    def defaults(self, examples: Sequence[Example]) -> dict[str, Any]:
        """A prompt has many good responses, so overlap with one of them is a poor guide."""
        ending = self.settings.template.partition("{}")[2]
        if self.tokenizer.encode(f"a{ending}") == self.tokenizer.encode("a"):
            log.warning(
                "This tokenizer has no token for %r, so nothing marks where a prompt ends. Add a"
                " mark, as in --template '{} Answer:'.",
                ending,
            )
        return super().defaults(examples) | {"best_by": "loss"}

    def prompts(self, texts: Sequence[str]) -> list[list[int]]:
        filled = [self.settings.template.replace("{}", text) for text in texts]
        return [self.frame(ids).tokens.tolist() for ids in self.tokenizer.encode_many(filled)]

    def plain_items(self, examples: Sequence[Example], notes: Counter[str]) -> list[list[Item]]:
        prompts, lead = self.prompts([example.text for example in examples]), self.frame.before
        room, items = self.length + 1 - len(lead), []
        for whole, response in zip(prompts, self.targets(examples, notes), strict=True):
            # A prompt loses its start, and keeps at least half of the room if it needs that.
            prompt = whole[len(lead) :]
            kept = min(len(prompt), max(room - len(response), room // 2))
            notes[TRUNCATED] += len(prompt) + len(response) > room
            tokens = np.array([*lead, *prompt[-kept:], *response[: room - kept]], np.int32)
            scored = np.arange(1, len(tokens)) >= len(lead) + kept
            arrays = {"tokens": tokens[:-1], "targets": tokens[1:], "scored": scored}
            items.append([Item(arrays, note=np.array([*lead, *prompt[1 - room :]], np.int32))])
        return items

    def guess(self, params: Params, batch: Batch, keys: Array | None) -> tuple[Totals, Guess]:
        states = self.backbone.states(params, batch, keys)
        return self.loss(self.backbone.model.bind({"params": params}), states, states, batch)
