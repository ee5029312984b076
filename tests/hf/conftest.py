import json
from functools import partial

import jax
import numpy as np
import pytest

from pretrain.data.tokenizer import train_tokenizer
from pretrain.errors import UserError
from pretrain.hf.hub import find_folder
from pretrain.models import bert, xlnet
from pretrain.models.mask import Mask
from pretrain.recipes import find_recipe
from pretrain.saved import Model

VOCABULARY = 450
_BERT = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 24,
    "max_position_embeddings": 40,
}
_GPT = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 40}
_T5 = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": 3}
_T5 |= {"decoder_start_token_id": 0}
_QWEN = _BERT | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 6}
_MODERN = _BERT | {"num_hidden_layers": 3, "cls_token_id": 1, "sep_token_id": 2}
ARCHITECTURES = {
    "gpt-qwen3": ("Qwen3ForCausalLM", _QWEN),
    "modernbert": (
        "ModernBertForMaskedLM",
        _MODERN | {"global_attn_every_n_layers": 2, "local_attention": 4},
    ),
    "gpt1": ("OpenAIGPTLMHeadModel", _GPT),
    "gpt2": ("GPT2LMHeadModel", _GPT),
    "bert": ("BertForPreTraining", _BERT),
    "roberta": ("RobertaForMaskedLM", _BERT | {"type_vocab_size": 1, "layer_norm_eps": 1e-2}),
    "xlm-roberta": ("XLMRobertaForMaskedLM", _BERT | {"type_vocab_size": 1}),
    "distilbert": (
        "DistilBertForMaskedLM",
        {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 24, "max_position_embeddings": 40},
    ),
    "discriminator": ("ElectraForPreTraining", _BERT | {"embedding_size": 8}),
    "generator": ("ElectraForMaskedLM", _BERT | {"embedding_size": 8}),
    "xlnet": ("XLNetLMHeadModel", {"d_model": 16, "n_layer": 3, "n_head": 2, "d_inner": 24}),
    "t5": ("T5ForConditionalGeneration", _T5),
    "flan-t5": (
        "T5ForConditionalGeneration",
        _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    ),
}


@pytest.fixture(scope="session")
def torch():
    torch = pytest.importorskip("torch", reason="PyTorch comes with the peers extra")
    # Its threads spin while they wait for each other, which is slow on cores that tests share.
    torch.set_num_threads(1)
    return torch


@pytest.fixture(scope="session")
def jit():
    """For a function that runs once on a few numbers, so that compiling is all of its time."""
    return partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


@pytest.fixture(scope="session")
def tokenizer(stories):
    texts = [json.loads(line)["text"] for line in stories.read_text().splitlines()]
    return train_tokenizer(texts, VOCABULARY)


@pytest.fixture(
    params=[
        pytest.param(name, marks=[pytest.mark.slow] * (name == "xlm-roberta"))
        for name in ARCHITECTURES
    ]
)
def architecture(request):
    """XLM-R differs from RoBERTa only in its tokenizer and the names of its classes."""
    return request.param


@pytest.fixture(scope="session")
def saved(torch, tokenizer, tmp_path_factory):
    """A small transformers model with every weight random, and the folder that it saved."""
    import transformers

    def make(architecture, scale=0.3, kind=None, **changes):
        """`kind` is another class of the same family."""
        name, settings = ARCHITECTURES[architecture]
        kind = getattr(transformers, kind or name)
        ids = {"pad_token_id": tokenizer.pad_id, "eos_token_id": tokenizer.end_id}
        ids |= {"bos_token_id": tokenizer.end_id, "vocab_size": VOCABULARY}
        theirs = kind(kind.config_class(**ids | settings | changes)).eval()
        if architecture == "flan-t5" and hasattr(theirs, "lm_head"):
            # A new model is tied whatever its config says; one that was loaded is not.
            theirs.lm_head.weight = torch.nn.Parameter(theirs.lm_head.weight.detach().clone())
        torch.manual_seed(0)
        for name, parameter in theirs.named_parameters():
            is_scale = parameter.ndim == 1 and name.endswith("weight")
            parameter.data.normal_(float(is_scale), scale)
        theirs.save_pretrained(folder := tmp_path_factory.mktemp(architecture))
        tokenizer.save(folder)
        return theirs, folder

    return make


@pytest.fixture(scope="session")
def untrained(tokenizer, randomised):
    """A recipe's model, made narrow, with every weight random."""

    def make(recipe, tokenizer=tokenizer, **changes):
        sizes = {"vocab_size": tokenizer.vocab_size, "seq_len": 128, "model.width": 32}
        return Model(find_recipe(recipe, sizes | changes), tokenizer, randomised)

    return make


@pytest.fixture(scope="session")
def published():
    """Skips unless this model of the hub can be had."""

    def fetch(name):
        try:
            find_folder(name)
        except UserError as error:
            pytest.skip(str(error))
        return name

    return fetch


def _logits(model, tokens, real, types):
    if hasattr(model, "decode"):
        hidden, _ = model.decode(tokens, Mask.causal(real), model(tokens, real), real)
    elif isinstance(model, xlnet.XLNet):
        hidden, _, _ = model(xlnet.Inputs(tokens, types, real, 0 * real, 0 * real[:, :1]))
    elif hasattr(model, "embeddings"):
        hidden = model(bert.Inputs.single(tokens)._replace(types=types, segments=real))
    else:
        hidden, _ = model(tokens, mask=Mask.causal(real))
    return model.logits(hidden)


@pytest.fixture(scope="session")
def logit_error(torch, jit, record_testsuite_property):
    """The largest difference at the real tokens of a batch, as transformers' models take it."""

    def measure(model, theirs, batch):
        batch = {name: np.asarray(array) for name, array in batch.items()}
        tokens, real = batch["input_ids"], batch["attention_mask"]
        if theirs.config.is_encoder_decoder:
            batch |= {"decoder_input_ids": tokens, "decoder_attention_mask": real}
        with torch.no_grad():
            right = theirs(**{name: torch.tensor(array) for name, array in batch.items()})[0]
        apply = jit(lambda params, *rows: model.module.apply(params, *rows, method=_logits))
        got = apply({"params": model.params}, tokens, real, batch.get("token_type_ids", 0 * real))
        error = float(np.abs(np.asarray(got) - right.numpy())[real > 0].max())
        record_testsuite_property(f"logits of {type(theirs).__name__}", error)
        return error

    return measure
