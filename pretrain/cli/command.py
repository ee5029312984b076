"""What a command is. Each imports its settings only when asked, since that can mean JAX."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from pretrain.cli.flags import Flag


class Command(ABC):
    name: ClassVar[str]
    summary: ClassVar[str]
    examples: ClassVar[tuple[str, ...]]
    """The words after the command's name."""
    flags: ClassVar[tuple[Flag, ...]] = ()
    """Those that are not settings."""
    common: ClassVar[tuple[str, ...] | None] = None
    """The settings that --help lists, if not all."""
    hint: ClassVar[str] = ""
    """Ends the help, where that leaves settings out."""
    advice: ClassVar[Mapping[str, str]] = {}
    """For a flag that people expect from elsewhere, where the nearest spelling would mislead."""
    remembered: ClassVar[bool] = False
    """Whether it also takes the settings that a finetuned model remembers."""

    @property
    def example(self) -> str:
        return f"pretrain {self.name} {self.examples[0]}".strip()

    def settings(self) -> Iterable[Any]:
        """Dataclasses with their default values. Each documented field is a flag."""
        return ()

    def subject(self, word: str) -> Any:
        """Where the first argument chooses among the `settings`, those that `word` names."""
        return None

    def introduction(self, word: str | None) -> tuple[tuple[str, ...], str]:
        """The examples and the summary with which its help starts."""
        return self.examples, self.summary

    def lists(self, word: str | None) -> Mapping[str, Mapping[str, str]]:
        """Further tables for its help, by their titles."""
        return {}

    @abstractmethod
    def run(self, **arguments: Any) -> None:
        """Gets only the flags that were given."""
