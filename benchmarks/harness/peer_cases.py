"""Times transformers + PyTorch on the workloads of our cases."""

import time
from contextlib import nullcontext
from functools import partial

import peers
import torch
import torch._functorch.config
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

from harness.corpus import open_corpus
from harness.timing import measure_rates, time_call
from harness.worker import GIB, Worker
from harness.workloads import FINETUNE_BATCH_SIZE, make_embedding_texts, make_prompts
from pretrain.recipes import find_recipe

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Without bfloat16 instructions, bfloat16 would slow the peer down.
USES_BFLOAT16 = DEVICE == "cuda" or torch.cpu._is_avx512_bf16_supported()
DTYPE = torch.bfloat16 if USES_BFLOAT16 else torch.float32
MICRO_BATCH_TOKENS = 2**15
TRAINING_MEMORY_BYTES = 36 * GIB
MIN_TIMED_SECONDS, MIN_TIMED_STEPS = 2.0, 2
# cuDNN has the fastest attention on Hopper. PyTorch skips a kernel that refuses the inputs.
ATTENTION_PRIORITY = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]

torch.set_float32_matmul_precision("high")
transformers.logging.set_verbosity_error()


def describe_recipe(options: dict) -> dict:
    return peers.describe_recipe(find_recipe(options["recipe"], options.get("overrides", {})))


def choose_micro_batch(case: dict) -> int:
    """The largest divisor of `batch_size` within the token limit."""
    # XLNet has no fused attention, and saves several score arrays per layer.
    max_tokens = MICRO_BATCH_TOKENS // (2 if case["family"] == "xlnet" else 1)
    sizes = range(1, max(max_tokens // case["seq_len"], 1) + 1)
    return max(size for size in sizes if case["batch_size"] % size == 0)


def measure_steps(worker: Worker, take_step, tokens_per_step: int) -> None:
    worker.acquire_machine()
    step_seconds = time_call(lambda: take_step().item())
    step_count = max(MIN_TIMED_STEPS, min(round(MIN_TIMED_SECONDS / step_seconds), 200))
    start_time = time.perf_counter()
    for _ in range(step_count):
        loss = take_step()
    last_loss = loss.item()  # Queued behind the last update, so it waits for that too.
    seconds = time.perf_counter() - start_time
    worker.report(
        tokens_per_second=step_count * tokens_per_step / seconds,
        step_ms=1000 * seconds / step_count,
        timed_steps=step_count,
        last_loss=str(last_loss),  # JSON has no NaN.
        peak_bytes=torch.cuda.max_memory_allocated() if DEVICE == "cuda" else None,
        versions={"torch": torch.__version__, "transformers": transformers.__version__},
    )


def measure_training(worker: Worker) -> None:
    start_time, case = time.perf_counter(), describe_recipe(worker.options)
    micro_batch, graphs = choose_micro_batch(case), []
    worker.report(micro_batch=micro_batch, batch_size=case["batch_size"])
    overrides = {
        "batch_size": micro_batch,
        "vocab_size": case["vocab_size"] + -case["vocab_size"] % 128,
        "sparse_prediction": True,
    }
    model = peers.LOSSES[case["family"]](case | overrides).to(DEVICE).train()

    def compile_graph(graph, example_inputs):
        """Inductor, but the first execution, which allocates activations, waits for the lock."""
        graphs.append(graph)
        compiled = torch._dynamo.lookup_backend("inductor")(graph, example_inputs)
        worker.report(compile_seconds=time.perf_counter() - start_time, graph_count=len(graphs))

        def run_graph(*arguments):
            worker.acquire_device(TRAINING_MEMORY_BYTES)
            return compiled(*arguments)

        return run_graph

    # By default the backward pass is compiled at its first execution, under the lock.
    torch._functorch.config.force_non_lazy_backward_lowering = True
    forward = torch.compile(model, backend=compile_graph, dynamic=False)
    take_step = peers.make_step(model, forward, bfloat16=USES_BFLOAT16, fused=True)
    # T5's bias needs a gradient, which cuDNN's kernel does not compute.
    prefers_cudnn = DEVICE == "cuda" and case["family"] != "t5"
    with sdpa_kernel(ATTENTION_PRIORITY, set_priority=True) if prefers_cudnn else nullcontext():
        take_step(2).item()
        full_step = partial(take_step, case["batch_size"] // micro_batch)
        measure_steps(worker, full_step, case["batch_size"] * case["seq_len"])


def measure_finetuning(worker: Worker) -> None:
    """With CUDA graphs, because kernel launches dominate so small a batch."""
    length, case = worker.options["seq_len"], describe_recipe(worker.options)
    model = peers.make_classifier(case | {"batch_size": FINETUNE_BATCH_SIZE, "seq_len": length})
    model = model.to(DEVICE).train()
    forward = torch.compile(model, mode="reduce-overhead", dynamic=False)
    take_step = peers.make_step(model, forward, bfloat16=USES_BFLOAT16, fused=True)
    worker.report(compile_seconds=sum(time_call(lambda: take_step().item()) for _ in range(4)))
    measure_steps(worker, take_step, FINETUNE_BATCH_SIZE * length)


def measure_generation(worker: Worker) -> None:
    from inference import peer_generate, use_compiled_decoding

    case, token_count = describe_recipe(worker.options), worker.options["new_token_count"]

    def make_generator(ids, is_compiled: bool):
        model = peers.gpt(case).model.to(DEVICE, DTYPE).eval()
        model.set_attn_implementation("sdpa")  # A static cache needs its mask.
        model.generation_config.update(use_cache=True, pad_token_id=0)
        if is_compiled:
            use_compiled_decoding(model)
        return partial(peer_generate, model, ids, token_count)

    workloads = {
        label: (
            len(ids) * token_count,
            {"eager": make_generator(ids, False), "compiled": make_generator(ids, True)},
        )
        for label, ids in make_prompts(open_corpus(worker), token_count).items()
    }
    # cuDNN builds a kernel for each key length, which would slow eager decoding down.
    torch.backends.cuda.enable_cudnn_sdp(False)
    measure_rates(worker, workloads, warmup_calls=2)


def measure_embedding(worker: Worker) -> None:
    import encoders

    from pretrain.hf.tokenizer import write_tokenizer

    corpus, options = open_corpus(worker), worker.options
    write_tokenizer(corpus.tokenizer, worker.directory, options["seq_len"], "bert")
    tokenizer = transformers.AutoTokenizer.from_pretrained(worker.directory)
    model = peers.bert(describe_recipe(options)).model.bert.to(DEVICE, DTYPE).eval()
    model.set_attn_implementation("sdpa")  # Padded batches need their mask.
    texts = make_embedding_texts(corpus, options)
    variants = {
        name: partial(encoders.peer, encoders.mean_state, variant, encoders.BATCH, tokenizer, texts)
        for name, variant in {
            "eager": model,
            "compiled": torch.compile(model, dynamic=True),
        }.items()
    }
    measure_rates(worker, {"texts/s": (len(texts), variants)})
