"""What both `train` and `finetune` can take from an earlier model and from earlier data."""

from dataclasses import dataclass
from typing import Annotated, Any

from annotated_types import Ge, Gt, Interval

from pretrain import settings
from pretrain.errors import UserError
from pretrain.training.plan import Count


@dataclass(frozen=True)
class DistillSettings:
    weight: Annotated[float, Interval(ge=0, le=1)] = 0.5
    """Share of the loss that is about the --teacher's predictions. The rest is the usual loss."""
    temperature: Annotated[float, Gt(0)] | None = None
    """Softens both models' predictions. By default 1 over a vocabulary, and otherwise 2."""
    hidden: Annotated[float, Ge(0)] = 0.0
    """Weight of a further loss, on how far the last hidden states are from the teacher's."""

    def __post_init__(self) -> None:
        if not self.weight and not self.hidden:
            raise UserError("With --distill.weight 0, a teacher needs --distill.hidden above 0.")


@dataclass(frozen=True, kw_only=True)
class Transfer:
    distill: DistillSettings = DistillSettings()
    take_layers: tuple[Count, ...] | None = None
    """Start from only these layers of the model, counted from 1, such as a teacher's 2 4 6."""
    replay_rate: Annotated[float, Interval(gt=0, lt=1)] = 0.25
    """Share of each batch that comes from --replay."""

    def check_sources(self, teacher: Any, replay: Any) -> None:
        """Refuses a setting that would do nothing."""
        usual, given = (settings.by_flag(each) for each in (Transfer(), self))
        for start, needed, source in (
            ("--distill.", "--teacher", teacher),
            ("--replay-", "--replay", replay),
        ):
            for flag in usual:
                if flag.startswith(start) and given[flag] != usual[flag] and not source:
                    raise UserError(f"{flag} needs {needed}.")
