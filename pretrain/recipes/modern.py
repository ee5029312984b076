"""`gpt-modern-*` and `bert-modern-*`: newer architectures, which learn with Muon."""

from dataclasses import dataclass, replace
from typing import Any

from pretrain.backbones import ModernBERTBackbone, ModernGPTBackbone
from pretrain.data.masking import MaskingSettings
from pretrain.data.tokenizer import Tokenizer
from pretrain.models import modern_bert, modern_gpt
from pretrain.models.compute import Compute
from pretrain.recipes.base import Recipe
from pretrain.recipes.bert import MaskedRecipe
from pretrain.recipes.gpt import CausalRecipe
from pretrain.training.optimizer import OptimizerSettings, ScheduleSettings
from pretrain.training.task import Objective
from pretrain.training.workload import Workload

_GATED = {"inner_arrays": 3, "inner_products": 2}


@dataclass(frozen=True, kw_only=True)
class ModernGPTRecipe(CausalRecipe):
    family = "gpt-modern"
    model: modern_gpt.ModernGPTConfig

    def module(self, compute: Compute = Compute()) -> modern_gpt.ModernGPT:
        return modern_gpt.ModernGPT(self.model, self.vocab_size, self.positions, compute)

    def backbone(self, compute: Compute = Compute()) -> ModernGPTBackbone:
        return ModernGPTBackbone(self.module(compute), "gpt", "last", "none")

    def workload(self) -> Workload:
        causal = self.objective == "usual"
        group_size = self.model.heads // (self.model.key_heads or self.model.heads)
        stack = self._layers(
            self.model,
            self.shapes()["stack"],
            causal=causal,
            group_size=group_size,
            has_head_norms=True,
            **_GATED,
        )
        return _with_tables(self._workload(stack, targets=self.seq_len), self.model.tied)


@dataclass(frozen=True, kw_only=True)
class ModernBERTRecipe(MaskedRecipe):
    family = "bert-modern"
    model: modern_bert.ModernBERTConfig

    def module(self, compute: Compute = Compute()) -> modern_bert.ModernBERT:
        return modern_bert.ModernBERT(self.model, self.vocab_size, self.positions, compute)

    def task(self, tokenizer: Tokenizer, compute: Compute = Compute()) -> Objective:
        return self.masked_task(tokenizer, "none", compute)

    def backbone(self, compute: Compute = Compute()) -> ModernBERTBackbone:
        return ModernBERTBackbone(self.module(compute), "bert", self.model.pooling, "normed")

    def workload(self) -> Workload:
        window = self.model.window // 2 if self.model.global_every > 1 else None
        return _with_tables(self._masked_workload(window=window, **_GATED), self.model.tied)


def _with_tables(work: Workload, tied: bool) -> Workload:
    """A table that is only looked up takes no part in any product."""
    resting = work.resting_parameters + work.vocab_size * work.table_width
    return work if tied else replace(work, tables=2, resting_parameters=resting)


def _run(vocab_size: int, seq_len: int, batch_size: int, rate: float) -> dict[str, Any]:
    is_short = vocab_size <= 8192
    return {
        "vocab_size": vocab_size,
        "seq_len": seq_len,
        "batch_size": batch_size,
        "learning_rate": rate,
        "optimizer": OptimizerSettings(
            "muon",
            weight_decay=0.0 if is_short else 0.1,
            momentum=0.9 if is_short else 0.95,
            table_rate=60.0,
        ),
        "schedule": ScheduleSettings(warmup=0.02, decay=0.6),
    }


def _gpt(size: str, *run: Any) -> ModernGPTRecipe:
    return ModernGPTRecipe(model=modern_gpt.SIZES[size], **_run(*run))


def _bert(size: str, *run: Any) -> ModernBERTRecipe:
    masking = MaskingSettings(rate=0.3)
    return ModernBERTRecipe(model=modern_bert.SIZES[size], masking=masking, **_run(*run))


RECIPES: dict[str, Recipe] = {
    "gpt-modern-tiny": _gpt("tiny", 4096, 128, 16, 5e-3),
    "gpt-modern-mini": _gpt("mini", 8192, 256, 8, 4.5e-3),
    "gpt-modern-small": _gpt("small", 32768, 1024, 512, 2e-3),
    "gpt-modern-base": _gpt("small", 32768, 1024, 512, 2e-3),
    "gpt-modern-medium": _gpt("medium", 32768, 1024, 512, 1.5e-3),
    "gpt-modern-large": _gpt("large", 32768, 1024, 512, 1e-3),
    "gpt-modern-xl": _gpt("xl", 32768, 1024, 512, 8e-4),
    "bert-modern-tiny": _bert("tiny", 4096, 64, 64, 5e-3),
    "bert-modern-mini": _bert("mini", 8192, 128, 32, 4e-3),
    "bert-modern-small": _bert("small", 32768, 512, 256, 2e-3),
    "bert-modern-base": _bert("base", 32768, 512, 512, 1e-3),
    "bert-modern-large": _bert("large", 32768, 512, 512, 8e-4),
}
