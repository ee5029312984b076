"""Word vectors from a file. They are a MODEL, and have no sizes to pretrain."""

from dataclasses import dataclass
from typing import NoReturn

from pretrain.backbones import VectorsBackbone
from pretrain.data.tokenizer import Tokenizer
from pretrain.errors import UserError
from pretrain.models.compute import Compute
from pretrain.models.word_vectors import VectorsConfig, WordVectors
from pretrain.recipes.base import Recipe
from pretrain.training.workload import Layers, Workload


@dataclass(frozen=True, kw_only=True)
class VectorsRecipe(Recipe):
    family = "vectors"
    model: VectorsConfig

    @classmethod
    def of(cls, words: int, width: int) -> "VectorsRecipe":
        model = VectorsConfig(width=width)
        return cls(model=model, vocab_size=words, seq_len=512, batch_size=1, learning_rate=1.0)

    def module(self, compute: Compute = Compute()) -> WordVectors:
        return WordVectors(self.model, self.vocab_size, compute)

    def check(self) -> NoReturn:
        raise UserError("Word vectors are trained with pretrain fasttext skipgram or cbow.")

    def task(self, tokenizer: Tokenizer, compute: Compute = Compute()) -> NoReturn:
        self.check()

    def backbone(self, compute: Compute = Compute()) -> VectorsBackbone:
        return VectorsBackbone(self.module(compute), "none", "mean", "none")

    def workload(self) -> Workload:
        """Looking the words up counts as a layer without weights."""
        lookup = Layers(
            count=1,
            parameters=0,
            width=self.model.width,
            heads=1,
            attention_width=0,
            inner_width=0,
            inner_arrays=0,
            queries=self.seq_len,
            keys=0,
        )
        return self._workload(lookup, targets=0)
