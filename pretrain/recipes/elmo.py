"""ELMo (`elmo-*`)."""

from dataclasses import dataclass, replace
from functools import partial

from pretrain.backbones import ELMoBackbone
from pretrain.data.tokenizer import Tokenizer
from pretrain.models.compute import Compute
from pretrain.models.elmo import LETTER_WIDTH, SIZES, ELMo, ELMoConfig
from pretrain.objectives.bidirectional import BidirectionalLM
from pretrain.recipes.base import Recipe, size_of
from pretrain.training.optimizer import OptimizerSettings
from pretrain.training.workload import Layers, Workload


@dataclass(frozen=True, kw_only=True)
class ELMoRecipe(Recipe):
    family, shortest = "elmo", 8
    model: ELMoConfig

    def module(self, compute: Compute = Compute()) -> ELMo:
        return ELMo(self.model, self.vocab_size, compute)

    def task(self, tokenizer: Tokenizer, compute: Compute = Compute()) -> BidirectionalLM:
        return BidirectionalLM(self.module(compute), tokenizer, self.seq_len)

    def backbone(self, compute: Compute = Compute()) -> ELMoBackbone:
        return ELMoBackbone(self.module(compute), "bert", "mean", "none")

    def workload(self) -> Workload:
        model, shapes = self.model, self.shapes()
        layers = partial(
            Layers, width=model.width, heads=1, attention_width=0, queries=self.seq_len, keys=0
        )
        lstms = layers(
            count=model.layers,
            parameters=size_of(shapes["stack"]),
            inner_width=2 * model.cells,
            inner_arrays=9,
        )
        # A word has a value for each filter at each letter, and meets a path of nodes twice.
        path = (model.classes.bit_length() + 3) * model.width
        words = layers(
            count=1,
            parameters=size_of(shapes["words"]),
            inner_width=model.letters * model.filters + path,
            inner_arrays=0.7,  # With as much again in the backward pass, as XLA compiles it.
        )
        again = sum(
            LETTER_WIDTH * n * size * (model.letters - n) for n, size in model.spans.items()
        )
        resting = size_of(shapes["output"]) - path - again
        work = self._workload(
            lstms, words, targets=0, table_width=model.width // 2, resting_parameters=resting
        )
        return replace(work, vocab_size=model.classes)


def _elmo(size: str, seq_len: int, batch_size: int, rate: float, dropout: float) -> ELMoRecipe:
    return ELMoRecipe(
        model=replace(SIZES[size], dropout=dropout),
        vocab_size=SIZES[size].classes,
        seq_len=seq_len,
        batch_size=batch_size,
        learning_rate=rate,
        optimizer=OptimizerSettings("muon", beta2=0.99, weight_decay=0.01),
    )


RECIPES = {
    "elmo-tiny": _elmo("tiny", 32, 32, 1e-2, 0.0),
    "elmo-mini": _elmo("mini", 32, 64, 5e-3, 0.0),
    "elmo-small": _elmo("small", 64, 256, 2e-3, 0.1),
    "elmo-medium": _elmo("medium", 64, 256, 1.5e-3, 0.1),
    "elmo-base": _elmo("base", 64, 256, 1e-3, 0.1),
}
