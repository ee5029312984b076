"""The settings that every finetuning task has. A finetuned model keeps them."""

import json
from dataclasses import asdict, dataclass, replace
from typing import Annotated, Any, ClassVar, Self

from annotated_types import Ge, Gt, Interval

from pretrain.data.framing import Style
from pretrain.data.labelled import Columns
from pretrain.errors import UserError
from pretrain.training.loop import LoopSettings
from pretrain.training.optimizer import OptimizerSettings, ScheduleSettings
from pretrain.training.plan import ComputeSettings, Count, MeshSettings
from pretrain.transfer.attachments import AdapterSettings, LoRASettings
from pretrain.transfer.freezing import FreezeSettings, Freezing
from pretrain.transfer.settings import Transfer

Rate = Annotated[float, Interval(ge=0, lt=1)]


@dataclass(frozen=True, kw_only=True)
class Tuning(Columns, LoopSettings, Transfer):
    family: ClassVar[str]
    """The task's name."""
    of_the_head: ClassVar[tuple[str, ...]] = ()
    """The settings that a trained head's outputs depend on for their meaning."""
    on_use: ClassVar[tuple[str, ...]] = ()
    """The task's own settings that `evaluate` and `predict` may change."""

    steps: Count | None = None
    """Length of the run, in place of --epochs."""
    epochs: Annotated[float, Gt(0)] | None = None
    """Passes over the examples. By default 3."""
    batch_size: Count = 32
    """Examples in each step, over all devices. Each window of a long one counts."""
    seq_len: Count | None = None
    """Most tokens in a sequence. By default the model's positions, up to 512 (qa: 384)."""
    learning_rate: Annotated[float, Gt(0)] | None = None
    """The schedule's peak. By default it suits the model's width and what is trained."""
    seed: Annotated[int, Interval(ge=0, lt=2**32)] = 0
    """Decides new weights, the order of the examples, and dropout."""
    eval_every: Count | None = None  # type: ignore[assignment]
    """Steps between validation scores. By default an epoch, but from 20 to 2,000."""
    keep: Count = 2
    """How many of the newest checkpoints stay, besides the best."""
    held_out: Annotated[float, Interval(gt=0, lt=1)] = 0.1
    """Share of the examples, up to 2,000, to set aside when there is no --valid."""
    repeats: tuple[Count, ...] | None = None
    """For each --train source, how often an epoch has its examples."""
    dropout: Rate = 0.1
    """On embeddings, residual branches and the head."""
    attention_dropout: Rate = 0.0
    """On attention weights. Fused kernels are not used with it."""
    best_by: str | None = None
    """The validation score that picks the best checkpoint. By default the task's main one."""
    patience: Count | None = None
    """Stop once this many evaluations in a row have not improved on the best."""
    layer_decay: Annotated[float, Interval(gt=0, le=1)] = 1.0
    """Each layer learns this many times as fast as the one above it."""
    prompt_tokens: Annotated[int, Ge(0)] = 0
    """Above 0, learn this many tokens ahead of every text, and freeze the backbone."""
    random_weights: bool = False
    """Take only the model's architecture and tokenizer, to see what pretraining is worth."""
    frame: Style | None = None
    """The special tokens around a text. By default the family's."""
    new_tokens: Annotated[int, Ge(0)] = 0  # Rows added to the table of tokens. It has no flag.
    lora: LoRASettings = LoRASettings()
    adapters: AdapterSettings = AdapterSettings()
    freeze: FreezeSettings = FreezeSettings()
    optimizer: OptimizerSettings = OptimizerSettings(beta2=0.999, weight_decay=0.0)
    schedule: ScheduleSettings = ScheduleSettings(warmup=0.1, decay=1.0)
    mesh: MeshSettings = MeshSettings()
    compute: ComputeSettings = ComputeSettings()

    def __post_init__(self) -> None:
        if self.steps and self.epochs:
            raise UserError("Give --steps or --epochs, not both.")

    @property
    def freezes_backbone(self) -> bool:
        return bool(self.freeze.all or self.lora.rank or self.adapters.size or self.prompt_tokens)

    def freezing(self, vocab_size: int) -> Freezing:
        first_new = vocab_size - self.new_tokens if self.new_tokens else None
        return Freezing(self.freeze, self.freezes_backbone, first_new)

    def finished(self) -> Self:
        """Of the model that results: LoRA is merged into it, and it may be opened anywhere."""
        forgotten = ("lora", "freeze", "mesh", "compute", "header", "encoding", "weight_column")
        return replace(self, **{name: getattr(Tuning, name) for name in forgotten})

    def to_json(self) -> dict[str, Any]:
        return {"family": self.family, **json.loads(json.dumps(asdict(self)))}
