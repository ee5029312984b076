"""What a step holds on each device, by arithmetic. Tests compare it with compiled steps."""

import math
from typing import NamedTuple

from pretrain.models.compute import Compute
from pretrain.training.workload import Layers, Workload

ESTIMATE_ERROR = 0.15
"""The estimate is within this fraction of the compiler's figure for a GPU."""


class Memory(NamedTuple):
    """Bytes on one device when the step holds most."""

    parameters: int
    optimizer: int
    carried: int
    """XLNet's memory of earlier text."""
    gradients: int
    activations: int
    logits: int
    scratch: int
    """Gathered weights and their gradients or, if the update holds more, its new values."""

    @property
    def total(self) -> int:
        return sum(self)


def estimate_memory(
    work: Workload,
    rows: int,
    mesh_shape: tuple[int, int, int],
    micro_batch: int,
    compute: Compute,
    gathers_once: bool = False,
) -> Memory:
    """For a device that gets `rows` of each batch."""
    _, fsdp, tensor = mesh_shape
    item_size, layers = compute.activation_dtype.itemsize, sum(s.parameters for s in work.stacks)
    table = work.vocab_size * work.table_width / (1 if work.vocab_size % tensor else tensor)
    others = work.parameters - work.tables * work.vocab_size * work.table_width
    weights = 4 * (others / tensor + work.tables * table) / fsdp

    # The logits and their exponentials, which are float32 in evaluation.
    chunk = min(compute.loss_chunk or work.targets, work.targets)
    logit_size = 2 * item_size if work.training else 8
    logits = logit_size * micro_batch * chunk * work.vocab_size / tensor
    # One layer at a time is worked on, beside what all of them keep for the backward pass.
    working = micro_batch * max(_count_working_bytes(s, tensor, compute) for s in work.stacks)
    gathered = (fsdp > 1) * item_size * max(s.parameters / s.count for s in work.stacks) / tensor
    carried = rows * work.carried_bytes
    if not work.training:
        sizes = (weights, 0, carried, 0, working, logits, gathered + 8 * table)
        return Memory(*map(int, sizes))

    saved_by_stack = [s.count * _count_saved_bytes(s, tensor, compute) for s in work.stacks]
    # One device finishes both passes of ELECTRA's generator first. Several interleave the networks.
    is_sequential = work.networks > 1 and math.prod(mesh_shape) == 1
    saved = max(saved_by_stack) if is_sequential else sum(saved_by_stack)
    main = work.stacks[0]
    saved += (compute.attention == "cudnn") * item_size * main.queries * main.keys  # Its mask.
    # The old memory by layers, and the new one.
    activations = micro_batch * saved + (rows + micro_batch) * work.carried_bytes
    # The loss is finished before the first layer's gradients are found.
    activations, logits = (activations, logits) if logits > working else (activations + working, 0)
    # The table is gathered, padded, and has a gradient from each use.
    table_copies = (3 if fsdp > 1 else 2) + 2 * (work.networks > 1)
    scratch = 2 * gathered + 4 * table_copies * table
    weight_shards = 1 if gathers_once else fsdp * tensor
    if compute.precision == "bfloat16":
        scratch += 2 * layers / weight_shards  # The rounded weights.
    # A scan returns the gradients of all layers at once, which are then added to the sum.
    gradient_copies = 1 + (rows > micro_batch and (compute.scan or compute.platform == "cpu"))
    gradients = gradient_copies * (4 * work.parameters if gathers_once else weights)
    backward = (gradients, activations, logits, scratch)

    new_values = weights  # The moments are updated in place.
    if work.muon_parameters:
        # Muon multiplies each of a layer's kernels by itself.
        devices = math.prod(mesh_shape)
        new_values += 12 * item_size * sum(-(-s.count // devices) * s.width**2 for s in work.stacks)
    update = (weights, 0, 0, new_values)
    peak = max(backward, update, key=sum)
    moments = 2 - work.muon_parameters / work.parameters if work.muon_parameters else work.moments
    return Memory(*map(int, (weights, moments * weights, carried, *peak)))


def _count_saved_bytes(stack: Layers, tensor: int, compute: Compute) -> float:
    """Bytes that one layer saves of one row for the backward pass."""
    if compute.remat == "none":
        return _count_layer_bytes(stack, tensor, compute)
    item_size, stream = compute.activation_dtype.itemsize, stack.queries * stack.width
    if compute.remat == "full":
        return item_size * stream
    attentions = 1 + bool(stack.source)
    heads = (attentions * stack.queries + 2 * (stack.keys + stack.source)) * stack.attention_width
    inner = stack.inner_products * stack.queries * stack.inner_width
    return item_size * ((1 + attentions) * stream + (heads + inner) / tensor)


def _count_working_bytes(stack: Layers, tensor: int, compute: Compute) -> float:
    """Bytes for each row while a layer's gradients are found."""
    scores = stack.heads * stack.queries * (stack.keys + stack.distances) / tensor
    if compute.attention == "cudnn_packed":
        # cuDNN's workspace has a float32 query gradient for every slot, of a whole row's length.
        temporary = 4 * compute.document_slots * stack.queries * stack.attention_width / tensor
    else:
        temporary = 4 * scores * (compute.attention == "xla" or stack.has_bias)
    if compute.attention == "splash":
        # Statistics are repeated over 128 lanes, five times by flash. Splash's fused backward
        # kernel has a query gradient for each block of 512 keys.
        temporary += 4 * 128 * (5 if stack.has_bias else 1) * stack.heads * stack.queries / tensor
        blocks = 0 if stack.has_bias else stack.keys / 512
        temporary += 2 * blocks * stack.queries * stack.attention_width / tensor
    return _count_layer_bytes(stack, tensor, compute) + temporary


def _count_layer_bytes(stack: Layers, tensor: int, compute: Compute) -> float:
    """Bytes of everything that one layer's backward pass reads of one row."""
    item_size, plain = compute.activation_dtype.itemsize, compute.attention == "xla"
    attentions, keys = 1 + bool(stack.source), stack.keys + stack.source
    # Each branch saves its norm's input and output.
    stream = 2 * item_size * (attentions + 1) * stack.queries * stack.width
    inner = item_size * stack.inner_arrays * stack.queries * stack.inner_width
    vectors = 2 * attentions * stack.queries + 2 * keys
    vectors += stack.has_head_norms * (stack.queries + keys)
    # XLNet also saves its queries for positions and for types, and the keys' input with its memory.
    vectors += bool(stack.distances) * (2 * stack.queries + keys)
    if plain:
        # Causal attention goes in four bands, which see five eighths of the keys.
        banded = stack.causal and stack.queries > 256
        vectors += 3 * banded * stack.keys
        scores = (4 + 2 * (item_size == 2)) * (keys - 3 / 8 * banded * stack.keys)
    else:
        # Only a bias that differs between layers is saved by each.
        scores = item_size * stack.keys * bool(stack.distances)
        scores += _count_statistics_bytes(stack, compute)
        if compute.attention == "splash":
            vectors += attentions * stack.queries  # The output is saved in two layouts.
        elif stack.window:
            vectors += 2 * keys  # Blocks of keys and values overlap.
    heads = item_size * vectors * stack.attention_width + scores * stack.heads * stack.queries
    return stream + inner / tensor + heads / math.gcd(tensor, stack.heads)


def _count_statistics_bytes(stack: Layers, compute: Compute) -> int:
    """Bytes of a fused kernel's softmax statistics, for one query of one head."""
    return 4 * (compute.document_slots if compute.attention == "cudnn_packed" else 2)
