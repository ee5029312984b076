"""Times `generate` and `evaluate` beside transformers + PyTorch, on a model that you trained.

    python benchmarks/inference.py MODEL --data SOURCE

The peer loads the model's export, and is timed in several settings, and its fastest counts.
"""

import argparse
import logging
import tempfile
from functools import partial

import numpy as np
import torch
import transformers
from turns import compare, python

import pretrain
from pretrain.data.batches import Windows
from pretrain.data.corpus import load_text
from pretrain.decoding.prompts import continue_ids
from pretrain.decoding.search import Sampling

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PEER_COMMAND = """
import sys, transformers as t
model = t.AutoModelForCausalLM.from_pretrained(sys.argv[1])
tokenizer = t.AutoTokenizer.from_pretrained(sys.argv[1])
ids = model.generate(**tokenizer("The", return_tensors="pt"), max_new_tokens=100)
print(tokenizer.decode(ids[0]))
"""


def use_compiled_decoding(peer) -> None:
    config = transformers.CompileConfig(dynamic=False)
    config._compile_all_devices = True  # It would leave a CPU out.
    peer.generation_config.update(cache_implementation="static", compile_config=config)


@torch.inference_mode()
def peer_generate(peer, prompts: np.ndarray, count: int) -> None:
    prompts = torch.tensor(prompts, device=DEVICE)
    options = {"do_sample": False, "eos_token_id": None, "suppress_tokens": None}
    peer.generate(prompts, max_new_tokens=count, **options).tolist()


@torch.inference_mode()
def peer_evaluate(peer, rows: np.ndarray) -> None:
    sum(peer(part, labels=part).loss for part in torch.tensor(rows, device=DEVICE).split(16)).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--data", required=True)
    arguments = parser.parse_args()
    model = pretrain.load(arguments.model)
    logging.getLogger("pretrain").setLevel(logging.WARNING)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    length, text = model.recipe.seq_len, load_text(arguments.data, model.tokenizer)
    windows = Windows(text, length, model.tokenizer.end_id)
    rows = np.stack([windows[n][1:] for n in range(len(windows) - 1)]).astype(np.int64)

    with tempfile.TemporaryDirectory() as folder:
        pretrain.export(model, folder)
        load = partial(transformers.AutoModelForCausalLM.from_pretrained, folder)
        peers = {name: load(dtype=name).to(DEVICE) for name in ("float32", "bfloat16")}
        peers["bfloat16, compiled, static cache"] = fixed = load(dtype="bfloat16").to(DEVICE)
        use_compiled_decoding(fixed)

        # Neither side stops at the end of a document, so both do the same work.
        count = min(128, length // 2)
        for batch in (1, 32):
            prompts, greedy = rows[:batch, : count // 4], Sampling(count, temperature=0)
            compare(
                f"generate {count} tokens for {batch} prompt(s)",
                partial(continue_ids, model.module, model.params, prompts.tolist(), greedy, -2),
                {name: partial(peer_generate, peers[name], prompts, count) for name in peers},
            )

        words = ["generate", arguments.model, "--prompt", "The", "--temperature", "0"]
        compare(
            "generate from the shell",
            python("-m", "pretrain", *words),
            {"a script": python("-c", PEER_COMMAND, folder)},
        )

        peers["bfloat16"].config.use_cache = False
        compare(
            f"evaluate {len(text):,} tokens",
            partial(pretrain.evaluate, model, arguments.data),
            {"bfloat16, compiled": partial(peer_evaluate, torch.compile(peers["bfloat16"]), rows)},
        )


if __name__ == "__main__":
    main()
