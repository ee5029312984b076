"""GPT-2 as `GPT2LMHeadModel`, GPT-1 as `OpenAIGPTLMHeadModel`, and both with heads."""

from pretrain.errors import UserError
from pretrain.hf.layout import (
    ANSWERER,
    SCORERS,
    TAGGER,
    Config,
    Head,
    Layout,
    Names,
    dense,
    norm,
    same,
)
from pretrain.models.gpt import EPSILON, GPT

_RENAMED = {
    "vocab_size": "vocab_size",
    "n_positions": "max_length",
    "n_layer": "model.layers",
    "n_embd": "model.width",
    "n_head": "model.heads",
    "embd_pdrop": "model.dropout",
    "resid_pdrop": "model.dropout",
    "attn_pdrop": "model.attention_dropout",
}
_DENSE = {
    "attn.c_attn": ("attention/query", "attention/key", "attention/value"),
    "attn.c_proj": ("attention/output",),
    "mlp.c_fc": ("mlp/up",),
    "mlp.c_proj": ("mlp/down",),
}


def _layout(
    model_type: str,
    stem: str,
    order: str,
    tables: tuple[str, str],
    fixed: Config,
    heads: dict[str, Head],
) -> Layout:
    tokens, positions = (f"transformer.{table}.weight" for table in tables)

    def names(model: GPT) -> Names:
        names = same(tokens, "token_table") | same(positions, "position_table")
        for theirs, ours in _DENSE.items():
            # Their Conv1D layers are [in, out] already.
            paths = (f"stack/layers/{path}" for path in ours)
            names |= dense(f"transformer.h.{{}}.{theirs}", *paths, transposed=False)
        names |= norm("transformer.h.{}.ln_1", "stack/layers/attention_norm")
        names |= norm("transformer.h.{}.ln_2", "stack/layers/mlp_norm")
        return names | (norm("transformer.ln_f", "final_norm") if order == "pre" else {})

    def settings(config: Config, tensors: set[str]) -> Config:
        if config.get("n_inner") not in (None, 4 * config["n_embd"]):
            raise UserError(f"n_inner {config['n_inner']} is not supported, only 4 times n_embd.")
        return {"model.norm": order, "seq_len": config["n_positions"]}

    return Layout(
        model_type,
        stem,
        family="gpt",
        renamed=_RENAMED,
        defaults={"embd_pdrop": 0.1, "resid_pdrop": 0.1, "attn_pdrop": 0.1},
        fixed={**fixed, "layer_norm_epsilon": EPSILON, "tie_word_embeddings": True},
        names=names,
        more_settings=settings,
        more_config=lambda *_: {"architectures": [f"{stem}LMHeadModel"]},
        frame="none",
        prefix="transformer.",
        heads=heads,
        spare=r"\.attn\.(masked_)?bias$|position_ids$",
        copies={"lm_head.weight": tokens},
        writes="instruct",
    )


_GPT2 = {
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
}
GPT2 = _layout(
    "gpt2", "GPT2", "pre", ("wte", "wpe"), _GPT2, SCORERS | {"tag": TAGGER, "qa": ANSWERER}
)
GPT1 = _layout(
    "openai-gpt",
    "OpenAIGPT",
    "post",
    ("tokens_embed", "positions_embed"),
    {"afn": "gelu"},
    SCORERS,
)
