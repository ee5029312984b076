"""The sizes of a model and its rows, on which memory and time depend."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Layers:
    """One stack of equal blocks, and what one row of the batch puts through it."""

    count: int
    parameters: int
    """Of all of them."""
    width: int
    heads: int
    attention_width: int
    inner_width: int
    inner_arrays: float
    """Arrays of `inner_width` that a token saves for the backward pass."""
    inner_products: int = 1
    has_head_norms: bool = False
    queries: int
    keys: int
    source: int = 0
    """Keys of cross-attention."""
    distances: int = 0
    """Relative positions that each query is scored against."""
    causal: bool = False
    has_bias: bool = False
    group_size: int = 1
    """Query heads for each key head."""
    window: int | None = None
    """Largest distance that the local layers see, if there are any."""


@dataclass(frozen=True, kw_only=True)
class Workload:
    parameters: int
    stacks: tuple[Layers, ...]
    """The main one first."""
    vocab_size: int
    table_width: int
    tables: int = 1
    """Of tokens."""
    length: int
    targets: int
    """Positions in a row at which the vocabulary is scored."""
    resting_parameters: int = 0
    """On average, how many take no part in a token's products."""
    training: bool = True
    moments: int = 2
    """Numbers that the optimizer keeps for each parameter."""
    muon_parameters: int = 0
    """Those that Muon updates. AdamW, with a second moment, updates the rest."""
    drops_attention: bool = False
    documents_per_row: float = 2.0
    """Mean number of segments that a row is packed from."""
    carried_bytes: int = 0
    """Of memory, for each row of the batch."""

    @property
    def depth(self) -> int:
        """The main stack's layers, and a decoder's in proportion to its shorter rows."""
        decoder = sum(s.count * s.queries / self.length for s in self.stacks if s.source)
        return round(self.stacks[0].count + decoder)

    @property
    def networks(self) -> int:
        """How many transformers read the tokens: ELECTRA's two, or one with any decoder it has."""
        return sum(stack.attention_width > 0 and not stack.source for stack in self.stacks)

    @property
    def state_bytes(self) -> int:
        """Of the parameters and, in training, their gradients and the optimizer's moments."""
        return 4 * self.parameters * (2 + self.moments if self.training else 1)

    @property
    def flops_per_token(self) -> int:
        """Forward and backward, counted as in the PaLM paper: recomputation earns nothing."""
        attention = sum(
            s.count * s.attention_width * s.queries * (s.keys + s.source + s.distances / 2)
            for s in self.stacks
        )
        return 6 * (self.parameters - self.resting_parameters) + int(12 * attention / self.length)
