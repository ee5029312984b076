"""A recipe is every setting of a run. Each family adds its model, and says what it learns."""

import json
import math
import re
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, replace
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, Self

import jax
from annotated_types import Gt, Interval

from pretrain import settings
from pretrain.backbones import Backbone
from pretrain.data.settings import Reading
from pretrain.data.tokenizer import Tokenizer
from pretrain.errors import UserError
from pretrain.models.compute import Compute
from pretrain.models.stack import StackConfig
from pretrain.training.hardware import Hardware
from pretrain.training.kernel_check import select_kernel
from pretrain.training.loop import LoopSettings
from pretrain.training.optimizer import (
    OptimizerSettings,
    ScheduleSettings,
    make_optimizer,
    make_schedule,
)
from pretrain.training.paths import BLOCK_KERNELS, map_with_path
from pretrain.training.plan import ComputeSettings, Count, MeshSettings, Plan, make_plan
from pretrain.training.step import Trainer
from pretrain.training.task import Objective, Params
from pretrain.training.workload import Layers, Workload
from pretrain.transfer.distill import freezing_teacher
from pretrain.transfer.settings import Transfer

ObjectiveName = Literal["usual", "prefix", "infoword", "mass", "bart"]


@dataclass(frozen=True, kw_only=True)
class Recipe(Reading, LoopSettings, Transfer, ABC):
    family: ClassVar[str]
    shortest: ClassVar[int] = 1
    objectives: ClassVar[dict[str, str]] = {}
    """Those that it can learn, each with the setting or the group that is for it alone."""

    objective: ObjectiveName = "usual"
    """The family's own, or prefix for GPT, infoword for BERT, and mass or bart for T5."""
    steps: Count | None = None
    """Length of the run. By default 20 tokens for each parameter, or 4 epochs if that is less."""
    epochs: Annotated[float, Gt(0)] | None = None
    """Length of the run in passes over the corpus, in place of --steps."""
    batch_size: Count
    """Sequences in each step, over all devices."""
    seq_len: Annotated[int, Interval(gt=0, le=2**20)]
    """Tokens in each sequence."""
    max_length: Annotated[int, Interval(gt=0, le=2**24)] | None = None
    """Positions that the model has, if more than --seq-len."""
    learning_rate: Annotated[float, Gt(0)]
    """The schedule's peak."""
    seed: Annotated[int, Interval(ge=0, lt=2**32)] = 0
    """Decides the first weights, the order of the data, masks and dropout."""
    vocab_size: Count
    """Size of the tokenizer to train."""
    split_chinese: bool = False
    """Train a tokenizer in which each Chinese character is a token."""
    words_encoding: str = "utf-8"
    """The encoding of --add-words and --masking.dictionary."""
    held_out: Annotated[float, Interval(gt=0, lt=1)] = 0.01
    """Share of the documents to set aside when there is no --valid."""
    weights: tuple[float, ...] | None = None
    """Share of the sequences to draw from each source. By default, by its size."""
    model: StackConfig
    optimizer: OptimizerSettings = OptimizerSettings()
    schedule: ScheduleSettings = ScheduleSettings()
    mesh: MeshSettings = MeshSettings()
    compute: ComputeSettings = ComputeSettings()

    def __post_init__(self) -> None:
        if self.steps and self.epochs:
            raise UserError("Give --steps or --epochs, not both.")
        if 0 < self.seq_len < self.shortest:
            raise UserError(f"--seq-len must be at least {self.shortest} for {self.family}.")
        if self.objective not in (known := dict.fromkeys(["usual", *self.objectives])):
            raise UserError(
                f"--objective is {' or '.join(known)} for {self.family}, not {self.objective}."
            )

    @abstractmethod
    def module(self, compute: Compute = Compute()) -> Any:
        """The Flax module. It has `initial_params(key)`."""

    @abstractmethod
    def task(self, tokenizer: Tokenizer, compute: Compute = Compute()) -> Objective: ...

    @abstractmethod
    def backbone(self, compute: Compute = Compute()) -> Backbone:
        """The model as finetuning tasks see it."""

    def for_tasks(self) -> "Recipe":
        """The same, less any second network that only pretraining needs."""
        return self

    def digests(self, tokenizer: Tokenizer) -> dict[str, str]:
        """By setting, the content of any file that it names, which a resume must find again."""
        return {}

    def never_written(self, tokenizer: Tokenizer) -> list[int] | None:
        """The ids that generation leaves out, or None for a model that does not generate."""
        return None

    def for_evaluation(self) -> Self:
        """The same, for windows that are scored one by one."""
        return self

    @property
    def lesson(self) -> str | None:
        """What it predicts, in words. A model can teach another that predicts the same."""
        return None

    @property
    def reads_prompts_both_ways(self) -> bool:
        return False

    def check_teacher(self, teacher: "Recipe") -> None:
        """Refuses one with the same `lesson` that still cannot read this one's batches."""

    @property
    def positions(self) -> int:
        return max(self.seq_len, self.max_length or 0)

    @property
    def has_bias(self) -> bool:
        """Whether attention adds a bias to its scores."""
        return False

    def check(self) -> None:
        """Refuses what would stop training, as far as that shows without a tokenizer."""
        for objective, name in self.objectives.items():
            if objective != self.objective and getattr(self, name) != getattr(type(self), name):
                raise UserError(f"{settings.flag(name)} is for --objective {objective}.")

    def shapes(self) -> Params:
        """The shape and type of every parameter."""
        return _shapes(self.module())

    @abstractmethod
    def workload(self) -> Workload: ...

    def _workload(self, *stacks: Layers, **sizes: Any) -> Workload:
        kernels = map_with_path(
            lambda path, leaf: leaf if re.search(BLOCK_KERNELS, path) else None, self.shapes()
        )
        return Workload(
            parameters=size_of(self.shapes()),
            stacks=stacks,
            vocab_size=self.vocab_size,
            length=self.seq_len,
            moments=self.optimizer.moments,
            muon_parameters=size_of(kernels) * (self.optimizer.name == "muon"),
            drops_attention=self.model.attention_dropout > 0,
            **{"table_width": self.model.width, **sizes},
        )

    def _layers(self, config: StackConfig, shapes: Params, **sizes: Any) -> Layers:
        """The stack whose parameters have these shapes. By default it sees one row of tokens."""
        return Layers(
            count=config.layers,
            parameters=size_of(shapes),
            width=config.width,
            heads=config.heads,
            attention_width=config.attention_width,
            inner_width=shapes["layers"]["mlp"]["up"]["kernel"].shape[-1],
            has_bias=self.has_bias,
            **{"queries": self.seq_len, "keys": self.seq_len, **sizes},
        )

    def plan(
        self, hardware: Hardware, *, training: bool = True, documents_per_row: float | None = None
    ) -> Plan:
        """How to run on the devices at hand. It tries the attention kernels on one of them."""
        work = self.workload()
        work = work if training else replace(work, training=False, drops_attention=False)
        work = replace(work, documents_per_row=documents_per_row or work.documents_per_row)
        plan = make_plan(work, self.batch_size, hardware, self.mesh, self.compute)
        required = self.compute.attention is not None
        compute = select_kernel(
            plan.compute, work, required=required, rows=plan.micro_batch if training else 0
        )
        if compute == plan.compute:
            return plan
        # Another kernel needs other memory, so the micro-batch has to be chosen again.
        fallback = replace(self.compute, attention=compute.attention)
        return make_plan(work, self.batch_size, hardware, self.mesh, fallback)

    def trainer(self, task: Objective, plan: Plan, mesh: Any, steps: int) -> Trainer:
        optimizer, clip = make_optimizer(self.optimizer, plan.compute), self.optimizer.clip
        schedule = make_schedule(self.schedule, self.learning_rate, steps)
        return Trainer(
            task,
            optimizer,
            schedule,
            plan,
            mesh,
            clip=clip,
            seed=self.seed,
            freeze=freezing_teacher(),
        )

    def length_in_steps(self, rows_per_epoch: int) -> int:
        if self.steps:
            return self.steps
        rows = self.epochs * rows_per_epoch if self.epochs else 4 * rows_per_epoch
        if not self.epochs:
            rows = min(rows, 20 * self.workload().parameters / self.seq_len)
        return math.ceil(rows / self.batch_size)

    def to_json(self) -> dict[str, Any]:
        return {"family": self.family, **json.loads(json.dumps(asdict(self)))}


def size_of(params: Params) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(params))


def require_tokens(tokenizer: Tokenizer, family: str, *names: str) -> None:
    if missing := [name for name in names if getattr(tokenizer, f"{name}_id") is None]:
        raise UserError(f"The tokenizer has no {missing[0]} token, which {family} needs.")


@cache
def _shapes(module: Any) -> Params:
    # A key made outside the trace would open the accelerator.
    return jax.eval_shape(lambda: module.initial_params(jax.random.key(0)))
