"""BERT, RoBERTa, XLM-R, DistilBERT, and ELECTRA's discriminator and generator."""

from dataclasses import replace
from functools import partial
from typing import Any

from pretrain.data.tokenizer import Tokenizer
from pretrain.hf.layout import (
    ANSWERER,
    TAGGER,
    USUAL_NAMES,
    Config,
    Layout,
    Names,
    chooser,
    dense,
    norm,
    same,
    sequence_heads,
    summary,
)
from pretrain.models.bert import BERT
from pretrain.models.electra import ELECTRA

_RENAMED = USUAL_NAMES | {
    "type_vocab_size": "model.token_types",
    "layer_norm_eps": "model.epsilon",
    "hidden_dropout_prob": "model.dropout",
    "attention_probs_dropout_prob": "model.attention_dropout",
}
_DEFAULTS = {
    "layer_norm_eps": 1e-12,
    "type_vocab_size": 2,
    "hidden_dropout_prob": 0.1,
    "attention_probs_dropout_prob": 0.1,
}
_FIXED = {
    "hidden_act": "gelu",
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "tie_word_embeddings": True,
}
_OUR_BLOCK = ["query", "key", "value", "output", "up", "down", "attention_norm", "mlp_norm"]
_BLOCK = [
    *(f"attention.self.{name}" for name in ("query", "key", "value")),
    *("attention.output.dense", "intermediate.dense", "output.dense"),
    *("attention.output.LayerNorm", "output.LayerNorm"),
]
_DISTILBERT_BLOCK = [
    *(f"attention.{name}_lin" for name in ("q", "k", "v", "out")),
    *("ffn.lin1", "ffn.lin2", "sa_layer_norm", "output_layer_norm"),
]

_TWO_LAYERS = sequence_heads("classifier.out_proj", "classifier.dense")
_ROBERTA_HEADS = _TWO_LAYERS | chooser("classifier", "roberta.pooler.dense")
_POOLED_HEADS = {
    "bert": sequence_heads("classifier", "bert.pooler.dense")
    | chooser("classifier", "bert.pooler.dense"),
    "roberta": _ROBERTA_HEADS,
    "xlm-roberta": _ROBERTA_HEADS,
    "distilbert": sequence_heads("classifier", "pre_classifier")
    | chooser("classifier", "pre_classifier"),
    "electra": _TWO_LAYERS
    | chooser("classifier", "sequence_summary.summary", fixed=summary("first", "gelu")),
}


def _body(prefix: str, model: BERT | ELECTRA) -> Names:
    config, tables = model.config, f"{prefix}embeddings"
    names = norm(f"{tables}.LayerNorm", "embeddings/norm")
    names |= same(f"{tables}.word_embeddings.weight", "embeddings/token_table")
    names |= same(f"{tables}.position_embeddings.weight", "embeddings/position_table")
    distilled = config.variant == "distilbert"
    if not distilled:
        names |= same(f"{tables}.token_type_embeddings.weight", "embeddings/type_table")
    if config.variant == "electra" and config.table_width != config.width:
        names |= dense(f"{prefix}embeddings_project", "encoder/widen")
    layer = prefix + ("transformer" if distilled else "encoder") + ".layer.{}."
    for theirs, ours in zip(_DISTILBERT_BLOCK if distilled else _BLOCK, _OUR_BLOCK, strict=True):
        if ours.endswith("norm"):
            names |= norm(layer + theirs, f"encoder/stack/layers/{ours}")
        else:
            part = "mlp" if ours in ("up", "down") else "attention"
            names |= dense(layer + theirs, f"encoder/stack/layers/{part}/{ours}")
    return names


def _masked_names(prefix: str, head: tuple[str, str, str], model: BERT) -> Names:
    names = _body(prefix, model) | dense(head[0], "token_head/dense")
    names |= norm(head[1], "token_head/norm") | same(head[2], "token_head/token_bias")
    if model.has_pair_head:
        names |= dense("bert.pooler.dense", "pooler") | dense("cls.seq_relationship", "pair_head")
    return names


def _settings(variant: str, config: Config, tensors: set[str]) -> Config:
    # RoBERTa counts positions from one past the id of its padding.
    offset = config.get("pad_token_id", 1) + 1 if "roberta" in variant else 0
    length = config["max_position_embeddings"] - offset
    # Beside the head for tokens alone, nothing has trained a pooler.
    pools = variant == "bert" and config["type_vocab_size"] > 1 and _BERT_HEAD[2] not in tensors
    pools = pools and "pooler.dense.weight" in tensors
    return {
        "model.variant": variant,
        "model.position_offset": offset,
        "seq_len": length,
        "max_length": length,
        "pairs": "next" if pools or "cls.seq_relationship.weight" in tensors else "none",
        **({"model.token_types": 0} if variant == "distilbert" else {}),
    }


def _config(architecture: str, model: Any, tokenizer: Tokenizer) -> Config:
    config = model.config
    pretraining = getattr(model, "has_pair_head", False)
    return {
        "architectures": ["BertForPreTraining" if pretraining else architecture],
        "bos_token_id": tokenizer.cls_id,
        "max_position_embeddings": model.max_length + config.position_offset,
        "hidden_dim" if config.variant == "distilbert" else "intermediate_size": config.mlp_width,
        **({"embedding_size": config.table_width} if config.variant == "electra" else {}),
    }


def _masked(
    variant: str, stem: str, prefix: str, head: tuple[str, str, str], output: str
) -> Layout:
    copies = {f"{output}.weight": f"{prefix}embeddings.word_embeddings.weight"}
    return Layout(
        variant,
        stem,
        family="bert",
        renamed=_RENAMED,
        defaults=_DEFAULTS,
        fixed=_FIXED,
        names=partial(_masked_names, prefix, head),
        more_settings=partial(_settings, variant),
        more_config=partial(_config, f"{stem}ForMaskedLM"),
        frame="roberta" if "roberta" in variant else "bert",
        prefix=prefix,
        heads=_POOLED_HEADS[variant] | {"tag": TAGGER, "qa": ANSWERER},
        partial={"token_head": f"{stem}ForMaskedLM", "pair_head": "BertForNextSentencePrediction"},
        # Without the head for pairs, nothing has trained the pooler. Between equal widths,
        # transformers does not use a projection that a file has.
        spare=r"(position|token_type)_ids$|pooler\.|embeddings_project\.",
        copies=copies | {f"{output}.bias": head[2]},
    )


def _head(stem: str, dense: str, norm: str) -> tuple[str, str, str]:
    return f"{stem}.{dense}", f"{stem}.{norm}", f"{stem}.bias"


_BERT_HEAD = _head("cls.predictions", "transform.dense", "transform.LayerNorm")
_ROBERTA = ("roberta.", _head("lm_head", "dense", "layer_norm"), "lm_head.decoder")
_DISTILBERT_HEAD = ("vocab_transform", "vocab_layer_norm", "vocab_projector.bias")
_GENERATOR_HEAD = (
    *_head("generator_predictions", "dense", "LayerNorm")[:2],
    "generator_lm_head.bias",
)

MASKED = {
    "bert": _masked("bert", "Bert", "bert.", _BERT_HEAD, "cls.predictions.decoder"),
    "roberta": _masked("roberta", "Roberta", *_ROBERTA),
    "xlm-roberta": _masked("xlm-roberta", "XLMRoberta", *_ROBERTA),
    "distilbert": replace(
        _masked(
            "distilbert",
            "DistilBert",
            "distilbert.",
            _DISTILBERT_HEAD,
            "vocab_projector",
        ),
        renamed={
            "vocab_size": "vocab_size",
            "n_layers": "model.layers",
            "dim": "model.width",
            "n_heads": "model.heads",
            "hidden_dim": "model.inner_width",
            "dropout": "model.dropout",
            "attention_dropout": "model.attention_dropout",
        },
        fixed={"activation": "gelu", "tie_word_embeddings": True},
    ),
    "electra": replace(
        _masked("electra", "Electra", "electra.", _GENERATOR_HEAD, "generator_lm_head"),
        renamed={**_RENAMED, "embedding_size": "model.embedding_width"},
    ),
}


def _discriminator_names(model: ELECTRA) -> Names:
    head = dense("discriminator_predictions.dense", "detector")
    head |= dense("discriminator_predictions.dense_prediction", "verdict")
    return _body("electra.", model) | head


DISCRIMINATOR = replace(
    MASKED["electra"],
    family="electra",
    names=_discriminator_names,
    more_settings=lambda config, _: {
        "seq_len": config["max_position_embeddings"],
        "model.generator_width": 0,
    },
    more_config=partial(_config, "ElectraForPreTraining"),
)
