"""Reads the tokenizer in a Hugging Face folder, as `AutoTokenizer` would build it.

For the classes listed here, transformers takes only the vocabulary from tokenizer.json, and builds
the other steps from tokenizer_config.json. The two files of a published model do not always agree.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from pretrain.data import side_files
from pretrain.data.description import PLAIN_CLASS, ROLES, Description, Frame, Json, added_token
from pretrain.errors import UserError
from pretrain.files import Location

VOCABULARY_FILES = ("tokenizer.json", "vocab.txt", "vocab.json")
FILES = (
    *VOCABULARY_FILES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
)
KEPT_SETTINGS = (
    "add_prefix_space",
    "chat_template",
    "clean_up_tokenization_spaces",
    "do_lower_case",
    "extra_ids",
    "model_input_names",
    "padding_side",
    "split_special_tokens",
    "strip_accents",
    "tokenize_chinese_chars",
    "trim_offsets",
)


def _word_piece(found: Description) -> Json:
    return {
        "normalizer": _bert_normalizer(found.config),
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": found.config["unk_token"],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": found.model["vocab"],
        },
    }


def _byte_level(found: Description) -> Json:
    step = {
        "type": "ByteLevel",
        "add_prefix_space": bool(found.config.get("add_prefix_space")),
        "trim_offsets": True,
        "use_regex": True,
    }
    return {"normalizer": None, "pre_tokenizer": step, "decoder": step, "model": _bpe(found)}


def _gpt1(found: Description) -> Json:
    return {
        "normalizer": _bert_normalizer({}),
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "BPEDecoder", "suffix": "</w>"},
        "model": _bpe(found, unk_token=found.config["unk_token"], end_of_word_suffix="</w>"),
    }


def _unigram(unk_id: int, found: Description) -> Json:
    scheme = "always" if found.config.get("add_prefix_space", True) else "never"
    step = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": True}
    return {
        "normalizer": next(iter(found.steps("normalizer", "Precompiled")), None),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, step]},
        "decoder": step,
        "model": {"type": "Unigram", "unk_id": unk_id, "vocab": found.model["vocab"]},
    }


def _t5(found: Description) -> Json:
    # Its class has no setting for this.
    found.config.pop("add_prefix_space", None)
    return _unigram(2, found)


def _xlnet(found: Description) -> Json:
    quotes = [{"type": "Replace", "pattern": {"String": s}, "content": '"'} for s in ("``", "''")]
    kinds = ["NFKD", "StripAccents", *(["Lowercase"] if found.config.get("do_lower_case") else [])]
    steps = [
        *quotes,
        *({"type": kind} for kind in kinds),
        *found.steps("normalizer", "Precompiled"),
    ]
    return _unigram(0, found) | {"normalizer": {"type": "Sequence", "normalizers": steps}}


def _bpe(found: Description, **settings: str) -> Json:
    return {"type": "BPE", **settings, **{name: found.model[name] for name in ("vocab", "merges")}}


def _bert_normalizer(config: Json) -> Json:
    return {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": config.get("tokenize_chinese_chars", True),
        "strip_accents": config.get("strip_accents"),
        "lowercase": config.get("do_lower_case", True),
    }


@dataclass(frozen=True)
class _Class:
    model_types: tuple[str, ...]
    build: Callable[[Description], Json]
    tokens: dict[str, str]
    frame: Frame = "none"


_BERT = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep", "mask")}
_GPT2 = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
_ROBERTA = dict(zip(ROLES, ("<s>", "</s>", "<pad>", "<unk>", "<s>", "</s>", "<mask>"), strict=True))
_T5 = {"eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"}
_XLNET = _ROBERTA | {"cls_token": "<cls>", "sep_token": "<sep>"}
CLASSES = {
    "BertTokenizer": _Class(("bert", "distilbert", "electra"), _word_piece, _BERT, "bert"),
    "DistilBertTokenizer": _Class((), _word_piece, _BERT, "bert"),
    "ElectraTokenizer": _Class((), _word_piece, _BERT, "bert"),
    "GPT2Tokenizer": _Class(("gpt2",), _byte_level, _GPT2),
    "OpenAIGPTTokenizer": _Class(("openai-gpt",), _gpt1, {"unk_token": "<unk>"}),
    "RobertaTokenizer": _Class(("roberta",), _byte_level, _ROBERTA, "roberta"),
    "XLMRobertaTokenizer": _Class(("xlm-roberta",), partial(_unigram, 3), _ROBERTA, "roberta"),
    "T5Tokenizer": _Class(("t5",), _t5, _T5, "t5"),
    "XLNetTokenizer": _Class(("xlnet",), _xlnet, _XLNET, "xlnet"),
}


def read(folder: Location) -> Description:
    try:
        return _read(folder)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"The tokenizer's files are damaged or do not agree: {error!r}") from error


def _read(folder: Location) -> Description:
    settings = _read_json(folder / "tokenizer_config.json")
    # transformers reads the two older files only where the settings list no added tokens.
    is_old = "added_tokens_decoder" not in settings
    if is_old:
        settings |= _read_json(folder / "special_tokens_map.json")
    name = _class_name(folder, settings)
    known = CLASSES.get(name)
    if not known and not (folder / "tokenizer.json").is_file():
        raise UserError(
            f"A {name} needs a tokenizer.json, and there is none."
            if name
            else "A vocabulary alone does not say how to cut text. "
            "Put the model's config.json or tokenizer_config.json beside it."
        )

    named = (known.tokens if known else {}) | {r: settings[r] for r in ROLES if r in settings}
    roles = {role: _as_token(token) for role, token in named.items() if token}
    config = {
        "tokenizer_class": name if known else PLAIN_CLASS,
        **{key: settings[key] for key in KEPT_SETTINGS if key in settings},
        **{role: token["content"] for role, token in roles.items()},
    }
    found = Description(_read_pipeline(folder), config, cuts_at_spaces=False)
    if known:
        found.pipeline |= known.build(found)
    if "mask_token" in roles and found.is_byte_level:
        roles["mask_token"].setdefault("lstrip", True)

    older = _read_json(folder / "added_tokens.json") if is_old else {}
    listed = {index: added_token(text, index, normalized=True) for text, index in older.items()}
    listed |= {token["id"]: token for token in found.added_tokens}
    for index, token in settings.get("added_tokens_decoder", {}).items():
        listed[int(index)] = _entry(token, int(index))
    found.pipeline["added_tokens"] = [listed[index] for index in sorted(listed)]
    extra = settings.get("additional_special_tokens") or settings.get("extra_special_tokens") or []
    extra = extra.values() if isinstance(extra, dict) else extra
    _mark_special(found, [*roles.values(), *map(_as_token, extra)])

    if known and known.frame != "none":
        _set_own_frame(found, known.frame)
    found.cuts_at_spaces = bool(known) and not any(
        " " in token["content"] or token["rstrip"]
        for token in found.added_tokens
        if not token["special"]
    )
    return found


def _class_name(folder: Location, settings: Json) -> str:
    model = _read_json(folder / "config.json")
    if named := settings.get("tokenizer_class") or model.get("tokenizer_class"):
        return named.removesuffix("Fast")
    kind = model.get("model_type")
    return next((name for name, known in CLASSES.items() if kind in known.model_types), "")


def _read_pipeline(folder: Location) -> Json:
    """tokenizer.json without what would make ids vary, or else the vocabulary in its form."""
    pipeline: Json = {"version": "1.0", "added_tokens": [], "post_processor": None}
    model: Json
    if (folder / "tokenizer.json").is_file():
        pipeline |= _read_json(folder / "tokenizer.json")
        model = _read_model(pipeline)
    elif (folder / "vocab.txt").is_file():
        lines = _read_lines(folder / "vocab.txt")
        model = {"vocab": {line: index for index, line in enumerate(lines)}}
    else:
        lines = _read_lines(folder / "merges.txt")
        merges = [line for line in lines if line.strip(" \t") and not line.startswith("#version")]
        model = {"vocab": _read_json(folder / "vocab.json"), "merges": merges}
    if "merges" in model:
        model["merges"] = [
            pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]
        ]
    return {**pipeline, "truncation": None, "padding": None, "model": model}


def _read_model(pipeline: Json) -> Json:
    model = pipeline["model"]
    model.pop("dropout", None)
    # Early files do not name the type.
    by_list = "Unigram" if isinstance(model["vocab"], list) else "WordPiece"
    return {"type": "BPE" if "merges" in model else by_list, **model}


def _mark_special(found: Description, tokens: list[Json]) -> None:
    """Lists `tokens` among the added ones, with new ids for any that the vocabulary lacks."""
    ids, listed = found.ids(), {token["content"]: token for token in found.added_tokens}
    for token in tokens:
        if (content := token["content"]) not in listed:
            if content not in ids:
                ids[content] = max(ids.values()) + 1
            listed[content] = _entry(token, ids[content])
        listed[content]["special"] = True
    found.pipeline["added_tokens"] = sorted(listed.values(), key=lambda token: token["id"])


def _set_own_frame(found: Description, frame: Frame) -> None:
    if not found.is_byte_level:
        found.set_frame(frame)
        return
    # This frames as the template does, and also keeps spaces out of a token's offsets.
    ids, config = found.ids(), found.config
    found.pipeline["post_processor"] = {
        "type": "RobertaProcessing",
        **{
            role: [config[f"{role}_token"], ids[config[f"{role}_token"]]] for role in ("sep", "cls")
        },
        "trim_offsets": config.get("trim_offsets", True),
        "add_prefix_space": bool(config.get("add_prefix_space")),
    }


def _as_token(token: str | Json) -> Json:
    return {"content": token} if isinstance(token, str) else token


def _entry(token: Json, index: int) -> Json:
    flags = {name: value for name, value in token.items() if isinstance(value, bool)}
    return added_token(token["content"], index, **flags)


def _read_lines(file: Location) -> list[str]:
    """A token's id is the number of its line, so only blank lines at the end are dropped."""
    # `splitlines` would also split at U+2028, which is a token of bert-base-chinese.
    lines = side_files.read_text(file).split("\n")
    while lines and not lines[-1].strip(" \t"):
        lines.pop()
    return lines


def _read_json(file: Location) -> Json:
    """An absent file counts as an empty one."""
    return side_files.parse_json(side_files.read_bytes(file), file) if file.is_file() else {}
