"""GPT-2 (`gpt-*`) and GPT-1 (`gpt1-*`)."""

from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Self

from annotated_types import Interval

from pretrain import settings
from pretrain.backbones import GPTBackbone
from pretrain.data.tokenizer import Tokenizer
from pretrain.models.compute import Compute
from pretrain.models.gpt import GPT, SIZES, GPTConfig
from pretrain.objectives.causal import CausalLM
from pretrain.objectives.prefix import PrefixLM
from pretrain.recipes.base import Recipe
from pretrain.training.optimizer import OptimizerSettings, ScheduleSettings
from pretrain.training.workload import Workload


@dataclass(frozen=True, kw_only=True)
class CausalRecipe(Recipe):
    objectives: ClassVar = {"prefix": "prefix_share"}
    prefix_share: Annotated[float, Interval(gt=0, le=1)] = 0.5
    """With --objective prefix, the share of texts that have one. The rest are read one way."""

    def task(self, tokenizer: Tokenizer, compute: Compute = Compute()) -> CausalLM:
        parts = self.module(compute), tokenizer.end_id, self.seq_len
        return (
            PrefixLM(*parts, self.prefix_share) if self.objective == "prefix" else CausalLM(*parts)
        )

    def for_tasks(self) -> Self:
        return replace(self, objective="usual")

    @property
    def lesson(self) -> str:
        return "what follows a prefix" if self.objective == "prefix" else "the next token"

    @property
    def reads_prompts_both_ways(self) -> bool:
        return self.objective == "prefix"

    @property
    def has_bias(self) -> bool:  # Fused kernels take a prefix's mask as they take a bias.
        return self.objective == "prefix"

    def never_written(self, tokenizer: Tokenizer) -> list[int]:
        return tokenizer.without_text(self.vocab_size, tokenizer.end_id)


@dataclass(frozen=True, kw_only=True)
class GPTRecipe(CausalRecipe):
    family = "gpt"
    model: GPTConfig

    def module(self, compute: Compute = Compute()) -> GPT:
        return GPT(self.model, self.vocab_size, self.positions, compute)

    def backbone(self, compute: Compute = Compute()) -> GPTBackbone:
        return GPTBackbone(self.module(compute), "gpt", "last", "none")

    def workload(self) -> Workload:
        causal = self.objective == "usual"
        stack = self._layers(self.model, self.shapes()["stack"], inner_arrays=2, causal=causal)
        return self._workload(stack, targets=self.seq_len)


def _gpt(size: str, vocab_size: int, seq_len: int, batch_size: int, rate: float) -> GPTRecipe:
    """Small models learn much sooner with Muon. The others keep their papers' AdamW."""
    return GPTRecipe(
        model=SIZES[size],
        vocab_size=vocab_size,
        seq_len=seq_len,
        batch_size=batch_size,
        learning_rate=rate,
        optimizer=OptimizerSettings("muon" if vocab_size <= 8192 else "adamw"),
    )


_POST_NORM = {"model.norm": "post"}
RECIPES = {
    "gpt-tiny": _gpt("tiny", 4096, 128, 16, 3e-3),
    "gpt-mini": _gpt("mini", 8192, 256, 16, 3e-3),
    "gpt-small": _gpt("small", 50257, 1024, 512, 6e-4),
    "gpt-base": _gpt("small", 50257, 1024, 512, 6e-4),
    "gpt-medium": _gpt("medium", 50257, 1024, 512, 3e-4),
    "gpt-large": _gpt("large", 50257, 1024, 512, 2.5e-4),
    "gpt-xl": _gpt("xl", 50257, 1024, 512, 2e-4),
    "gpt1-tiny": settings.changed(_gpt("tiny", 4096, 128, 16, 3e-3), _POST_NORM),
    "gpt1-mini": settings.changed(_gpt("mini", 8192, 256, 16, 3e-3), _POST_NORM),
    "gpt1-base": replace(
        _gpt("small", 40478, 512, 64, 2.5e-4),
        model=replace(SIZES["small"], norm="post", dropout=0.1, attention_dropout=0.1),
        optimizer=OptimizerSettings(beta2=0.999, weight_decay=0.01),
        schedule=ScheduleSettings("cosine", decay=1.0),
    ),
}
