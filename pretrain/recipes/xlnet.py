"""XLNet."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Self

from annotated_types import Ge, Interval

from pretrain.backbones import XLNetBackbone
from pretrain.data.masking import Masker, MaskingSettings
from pretrain.data.tokenizer import Tokenizer
from pretrain.errors import UserError
from pretrain.models.compute import Compute
from pretrain.models.xlnet import SIZES, XLNet, XLNetConfig
from pretrain.objectives.permutation import PermutationLM
from pretrain.recipes.base import Recipe, require_tokens, size_of
from pretrain.recipes.bert import MINI, TINY, encoder_run
from pretrain.training.workload import Workload

_SPAN_WEIGHTS = tuple(1 / words for words in range(1, 6))


@dataclass(frozen=True, kw_only=True)
class XLNetRecipe(Recipe):
    family, has_bias, shortest = "xlnet", True, 8
    model: XLNetConfig
    memory: Annotated[int, Ge(0)] = 0
    """Earlier tokens that XLNet remembers. With any, a row advances by half its length."""
    predicted: Annotated[float, Interval(gt=0, le=1)] = 1 / 6
    """Share of each sequence's tokens that XLNet predicts."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.memory and self.weights:
            raise UserError(
                "With memory, rows read the corpus in order. --weights needs --memory 0."
            )
        if self.model.width % 2:
            raise UserError("XLNet's --model.width must be even.")

    def module(self, compute: Compute = Compute()) -> XLNet:
        return XLNet(self.model, self.vocab_size, self.seq_len // 2 if self.memory else 0, compute)

    def task(self, tokenizer: Tokenizer, compute: Compute = Compute()) -> PermutationLM:
        require_tokens(tokenizer, self.family, "cls", "sep")
        choice = MaskingSettings(self.predicted, "span", hidden=0.0, random=0.0)
        masker, model = Masker(tokenizer, choice, _SPAN_WEIGHTS), self.module(compute)
        return PermutationLM(masker, model, self.seq_len, self.memory, self.batch_size)

    def backbone(self, compute: Compute = Compute()) -> XLNetBackbone:
        return XLNetBackbone(self.module(compute), "xlnet", "last", "tanh")

    @property
    def lesson(self) -> str:
        return "tokens in a random order"

    def for_tasks(self) -> Self:
        return self.for_evaluation()

    def for_evaluation(self) -> Self:
        return replace(self, memory=0)

    def workload(self) -> Workload:
        # The query stream passes through the layers too, and only it meets the table of tokens.
        model, shapes, length = self.model, self.shapes(), self.seq_len
        targets, keys = math.ceil(self.predicted * length), self.memory + length
        seen = {"queries": length + targets, "keys": keys, "distances": keys + length}
        busy = size_of(shapes["stack"]) + self.predicted * size_of(shapes)
        return self._workload(
            self._layers(model, shapes["stack"], inner_arrays=2, **seen),
            targets=targets,
            resting_parameters=size_of(shapes) - int(busy),
            carried_bytes=4 * model.layers * self.memory * model.width,
        )


RECIPES = {
    "xlnet-tiny": XLNetRecipe(model=SIZES["tiny"], **TINY),
    "xlnet-mini": XLNetRecipe(model=SIZES["mini"], **MINI),
    "xlnet-base": XLNetRecipe(
        model=SIZES["base"], memory=384, **encoder_run(32000, 512, 256, 2e-4)
    ),
    "xlnet-large": XLNetRecipe(
        model=SIZES["large"], memory=384, **encoder_run(32000, 512, 2048, 1e-4)
    ),
}
