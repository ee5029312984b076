"""T5 1.0 (`t5-*`) and T5 1.1 (`t5-1.1-*`)."""

from dataclasses import dataclass
from typing import ClassVar

from pretrain.backbones import T5Backbone
from pretrain.data.denoising import BARTSettings, Fragment, Infilling, MASSSettings
from pretrain.data.spans import Corrupter, SpanSettings
from pretrain.data.tokenizer import Tokenizer
from pretrain.errors import UserError
from pretrain.models.compute import Compute
from pretrain.models.t5 import SIZES_1_0, SIZES_1_1, T5, T5Config
from pretrain.objectives.denoising import Denoising
from pretrain.objectives.span_corruption import SpanCorruption
from pretrain.recipes.base import Recipe, require_tokens, size_of
from pretrain.training.optimizer import OptimizerSettings
from pretrain.training.workload import Workload

_SENTINELS = 100


@dataclass(frozen=True, kw_only=True)
class T5Recipe(Recipe):
    family, has_bias, shortest = "t5", True, 8
    objectives: ClassVar = {"usual": "spans", "mass": "mass", "bart": "bart"}
    model: T5Config
    spans: SpanSettings = SpanSettings()
    mass: MASSSettings = MASSSettings()
    bart: BARTSettings = BARTSettings()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.objective == "usual" and self._spans_in_a_row > _SENTINELS:
            raise UserError(
                f"A sequence would have {self._spans_in_a_row} spans, and there are {_SENTINELS}"
                " sentinels. Lower --seq-len or --spans.rate, or raise --spans.mean-length."
            )

    @property
    def _spans_in_a_row(self) -> int:
        return self.spans.sizes(self.spans.raw_length(self.seq_len))[1]

    def module(self, compute: Compute = Compute()) -> T5:
        return T5(self.model, self.vocab_size, compute)

    def task(self, tokenizer: Tokenizer, compute: Compute = Compute()) -> SpanCorruption:
        require_tokens(tokenizer, self.family, "pad")
        if len(tokenizer.sentinel_ids) < (self._spans_in_a_row if self.objective == "usual" else 1):
            raise UserError("The tokenizer lacks the sentinel tokens that t5 needs.")
        if self.objective != "usual":
            noises = {
                "mass": Fragment(tokenizer, self.seq_len, self.mass),
                "bart": Infilling(tokenizer, self.seq_len, self.bart),
            }
            return Denoising(noises[self.objective], self.module(compute))
        return SpanCorruption(Corrupter(tokenizer, self.seq_len, self.spans), self.module(compute))

    @property
    def lesson(self) -> str:
        lessons = {"usual": "spans", "mass": "a fragment", "bart": "a whole text from its noise"}
        return lessons[self.objective]

    def backbone(self, compute: Compute = Compute()) -> T5Backbone:
        return T5Backbone(self.module(compute), "t5", "mean", "tanh")

    def never_written(self, tokenizer: Tokenizer) -> list[int]:
        return tokenizer.without_text(self.vocab_size, tokenizer.end_id, *tokenizer.sentinel_ids)

    def workload(self) -> Workload:
        # The decoder and the output work on the target, which is a fraction of the input.
        model, shapes = self.model, self.shapes()
        target = {
            "usual": self.spans.lengths(self.spans.raw_length(self.seq_len))[1],
            "mass": Fragment.room(self.seq_len, self.mass),
            "bart": self.seq_len,
        }[self.objective]
        mlp = {"inner_arrays": 2 + model.gated, "inner_products": 1 + model.gated}
        across = {"queries": target, "keys": target, "source": self.seq_len, "causal": True}
        encoder = self._layers(model, shapes["encoder"]["stack"], **mlp)
        decoder = self._layers(model, shapes["decoder"]["stack"], **mlp, **across)
        # Cross-attention's keys and values are made from the input.
        on_source = 2 * model.layers * model.width * model.attention_width
        on_target = size_of([shapes["decoder"], shapes["token_table"]]) - on_source
        busy = size_of(shapes["encoder"]) + on_source + on_target * target / self.seq_len
        resting, tables = size_of(shapes) - int(busy), 1 if model.tied else 2
        return self._workload(
            encoder, decoder, targets=target, tables=tables, resting_parameters=resting
        )


def _t5(size: str, model: T5Config) -> T5Recipe:
    """Plain AdamW diverges on T5, so updates are relative to each parameter, as Adafactor's are."""
    small = {"tiny": (4096, 64, 64), "mini": (8192, 128, 32)}
    vocab_size, seq_len, batch_size = small.get(size, (32128, 512, 128))
    name = "muon" if size in small else "adafactor"
    return T5Recipe(
        model=model,
        vocab_size=vocab_size,
        seq_len=seq_len,
        batch_size=batch_size,
        learning_rate=6e-2 if size in small else 1e-2,
        optimizer=OptimizerSettings(name, beta2=0.98, weight_decay=0.0, relative=True),  # type: ignore[arg-type]
    )


RECIPES = {
    **{f"t5-{size}": _t5(size, model) for size, model in SIZES_1_0.items()},
    **{f"t5-1.1-{size}": _t5(size, model) for size, model in SIZES_1_1.items()},
}
