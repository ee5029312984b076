"""`gpt-modern` as transformers' Qwen3, and `bert-modern` as its ModernBERT."""

from dataclasses import replace

from pretrain.data.tokenizer import Tokenizer
from pretrain.errors import UserError
from pretrain.hf.layout import (
    ANSWERER,
    SCORERS,
    USUAL_NAMES,
    Config,
    Head,
    Layout,
    Names,
    dense,
    norm,
    same,
    usual_length,
)
from pretrain.models.heads import EPSILON
from pretrain.models.modern_bert import ModernBERT
from pretrain.models.modern_gpt import ModernGPT

_RENAMED = USUAL_NAMES | {
    "attention_dropout": "model.attention_dropout",
    "tie_word_embeddings": "model.tied",
}
_LAYER = "model.layers.{}."
_GLOBAL, _LOCAL = "full_attention", "sliding_attention"


def _blocks(stack: str, kernels: dict[str, list[str]], norms: dict[str, str]) -> Names:
    names: Names = {}
    for theirs, ours in kernels.items():
        names |= dense(_LAYER + theirs, *(f"{stack}/layers/{path}" for path in ours), bias=False)
    for theirs, path in norms.items():
        names |= norm(_LAYER + theirs, f"{stack}/layers/{path}", bias=False)
    return names


def _base(config: Config, rotation: Config | None, older_name: str, default: float) -> float:
    """Before transformers 5, a config had the base under a name of its own."""
    for given in (rotation or {}, config.get("rope_scaling") or {}):
        if (kind := dict(given).get("rope_type", given.get("type", "default"))) != "default":
            raise UserError(f"rotary positions of the type {kind} are not supported.")
    return (rotation or {}).get("rope_theta") or config.get(older_name) or default


def _rotation(base: float) -> Config:
    return {"rope_type": "default", "rope_theta": base}


def _qwen_names(model: ModernGPT) -> Names:
    kernels = {
        f"self_attn.{n[0]}_proj": [f"attention/{n}"] for n in ("query", "key", "value", "output")
    }
    kernels |= {"mlp.gate_proj": ["mlp/up"], "mlp.up_proj": ["mlp/linear"]}
    norms = {"input_layernorm": "attention_norm", "post_attention_layernorm": "mlp_norm"}
    norms |= {f"self_attn.{n[0]}_norm": f"attention/{n}_norm" for n in ("query", "key")}
    names = _blocks("stack", kernels | {"mlp.down_proj": ["mlp/down"]}, norms)
    names |= same("model.embed_tokens.weight", "token_table")
    names |= norm("model.norm", "final_norm", bias=False)
    return names | ({} if model.config.tied else same("lm_head.weight", "output_table"))


def _qwen_settings(config: Config, tensors: set[str]) -> Config:
    return {
        "model.rotary_base": _base(config, config.get("rope_parameters"), "rope_theta", 10_000.0),
        "seq_len": usual_length(config["max_position_embeddings"]),
    }


def _qwen_config(model: ModernGPT, tokenizer: Tokenizer) -> Config:
    config = model.config
    return {
        "architectures": ["Qwen3ForCausalLM"],
        "intermediate_size": config.mlp_width,
        "head_dim": config.head_width,
        "num_key_value_heads": config.key_heads or config.heads,
        "rope_parameters": _rotation(config.rotary_base),
        "rope_theta": config.rotary_base,
    }


QWEN3 = Layout(
    "qwen3",
    "Qwen3",
    family="gpt-modern",
    renamed=_RENAMED
    | {"head_dim": "model.head_size", "num_key_value_heads": "model.key_heads"}
    | {"hidden_act": "model.activation", "rms_norm_eps": "model.epsilon"},
    defaults={"attention_dropout": 0.0, "tie_word_embeddings": False, "head_dim": 128}
    | {"hidden_act": "silu", "rms_norm_eps": 1e-6},
    fixed={"attention_bias": False, "use_sliding_window": False},
    names=_qwen_names,
    more_settings=_qwen_settings,
    more_config=_qwen_config,
    frame="none",
    prefix="model.",
    heads=SCORERS
    | {"qa": replace(ANSWERER, prefix="transformer.")}
    | {"tag": Head("ForTokenClassification", "score", fixed={"token_classification_bias": True})},
    copies={"lm_head.weight": "model.embed_tokens.weight"},
    writes="instruct",
)


def _pooler(ours: str) -> Names:
    names = dense("head.dense", f"{ours}/dense", bias=False)
    return names | norm("head.norm", f"{ours}/norm", bias=False)


def _bert_names(model: ModernBERT) -> Names:
    kernels = {
        "attn.Wqkv": ["attention/query", "attention/key", "attention/value"],
        "attn.Wo": ["attention/output"],
        "mlp.Wi": ["mlp/up", "mlp/linear"],
        "mlp.Wo": ["mlp/down"],
    }
    norms = {"attn_norm": "attention_norm", "mlp_norm": "mlp_norm"}
    names, first = _blocks("encoder/stack", kernels, norms), f"{_LAYER}attn_norm.weight"
    names[first] = names[first]._replace(first_layer=1)
    names |= same("model.embeddings.tok_embeddings.weight", "embeddings/token_table")
    names |= norm("model.embeddings.norm", "embeddings/norm", bias=False)
    names |= norm("model.final_norm", "encoder/final_norm", bias=False)
    names |= _pooler("pooler") | same("decoder.bias", "token_head/token_bias")
    return names | ({} if model.config.tied else same("decoder.weight", "token_head/output_table"))


def _layer_types(layers: int, global_every: int) -> list[str]:
    return [_LOCAL if layer % global_every else _GLOBAL for layer in range(layers)]


def _bert_settings(config: Config, tensors: set[str]) -> Config:
    every, rotations = config["global_attn_every_n_layers"], config.get("rope_parameters") or {}
    if kinds := config.get("layer_types"):
        every = [*kinds, _GLOBAL].index(_GLOBAL, 1)
        if kinds != _layer_types(len(kinds), every):
            raise UserError(f"layer_types must have {_GLOBAL} first, and then at even intervals.")
    base = _base(config, rotations.get(_GLOBAL), "global_rope_theta", 160_000.0)
    return {
        "model.global_every": every,
        "model.rotary_base": base,
        "model.local_base": _base(config, rotations.get(_LOCAL), "local_rope_theta", 10_000.0),
        "model.pooling": {"cls": "first"}.get(pooling := config["classifier_pooling"], pooling),
        "seq_len": usual_length(config["max_position_embeddings"]),
    }


def _bert_config(model: ModernBERT, tokenizer: Tokenizer) -> Config:
    config = model.config
    bases = {_GLOBAL: config.rotary_base, _LOCAL: config.local_base}
    return {
        "architectures": ["ModernBertForMaskedLM"],
        "intermediate_size": config.mlp_width,
        "layer_types": _layer_types(config.layers, config.global_every),
        "global_attn_every_n_layers": config.global_every,
        "rope_parameters": {kind: _rotation(base) for kind, base in bases.items()},
        "global_rope_theta": config.rotary_base,
        "local_rope_theta": config.local_base,
        "classifier_pooling": {"first": "cls"}.get(config.pooling, config.pooling),
        "bos_token_id": tokenizer.cls_id,
        "cls_token_id": tokenizer.cls_id,
        "sep_token_id": tokenizer.sep_id,
    }


_SUFFIXES = dict.fromkeys(("classify", "regress"), "ForSequenceClassification")
_SUFFIXES |= {"choose": "ForMultipleChoice", "tag": "ForTokenClassification"}
MODERNBERT = Layout(
    "modernbert",
    "ModernBert",
    family="bert-modern",
    renamed=_RENAMED
    | {"hidden_activation": "model.activation", "local_attention": "model.window"}
    | {"embedding_dropout": "model.dropout"},
    defaults={"attention_dropout": 0.0, "embedding_dropout": 0.0, "tie_word_embeddings": True}
    | {"hidden_activation": "gelu", "local_attention": 128, "global_attn_every_n_layers": 3}
    | {"classifier_pooling": "cls"},
    fixed=dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), False)
    | {"decoder_bias": True, "classifier_activation": "gelu", "norm_eps": EPSILON},
    names=_bert_names,
    more_settings=_bert_settings,
    more_config=_bert_config,
    frame="bert",
    prefix="model.",
    heads={
        task: Head(suffix, "classifier", more=_pooler("head/pooler"))
        for task, suffix in (_SUFFIXES | {"qa": ANSWERER.suffix}).items()
    },
    copies={"decoder.weight": "model.embeddings.tok_embeddings.weight"},
    has_types=False,
)
