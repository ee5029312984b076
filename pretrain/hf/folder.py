"""A Hugging Face folder: which layout and head it has, and its config."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from pretrain.data.tokenizer import Tokenizer
from pretrain.errors import UserError
from pretrain.hf import bert, gpt, heads, modern, t5, weights, xlnet
from pretrain.hf.card import model_card
from pretrain.hf.layout import Config, Layout, Names, group, root, within
from pretrain.hf.tokenizer import write_tokenizer
from pretrain.tasks import Problem, Tuning
from pretrain.training.task import Params

CONFIG_FILE = "config.json"
_ONE_OF_A_KIND = (xlnet.LAYOUT, t5.LAYOUT, modern.QWEN3, modern.MODERNBERT)
_LAYOUTS = {
    layout.model_type: layout
    for layout in (gpt.GPT2, gpt.GPT1, *bert.MASKED.values(), *_ONE_OF_A_KIND)
}


class Contents(NamedTuple):
    """What a folder's config and the headers of its weights say."""

    layout: Layout
    architecture: str
    settings: Config
    """The recipe's, by dotted name."""
    tuning: Tuning | None
    tensors: dict[str, weights.Stored]

    def groups(self, names: Names) -> set[str]:
        """Those of our groups of parameters of which it has some tensor."""
        bare = self.layout.bare
        return {group(names[name]) for name in names if bare(name.format(0)) in self.tensors}

    def other_head(self, names: Names) -> set[str]:
        """The modules that a class which is not among ours has added to the family's."""
        layout = self.layout
        if self.tuning or not self.architecture or layout.is_pretraining(self.architecture):
            return set()
        known = {root(layout.bare(name)) for name in (*names, *layout.copies)}
        return {root(name) for name in self.tensors if not layout.is_spare(name)} - known


def read(folder: Path) -> Contents:
    file = folder / CONFIG_FILE
    try:
        config = dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise UserError(f"{file} is not a model's config: {error}.") from error
    if (model_type := config.get("model_type")) not in list(_LAYOUTS):
        raise UserError(f"{file} has model_type {model_type}. Supported: {', '.join(_LAYOUTS)}.")
    layout = _LAYOUTS[model_type]
    tensors = {layout.bare(name): stored for name, stored in weights.open_tensors(folder).items()}
    if "discriminator_predictions.dense.weight" in tensors:
        layout = bert.DISCRIMINATOR
    for name, value in layout.fixed.items():
        if config.get(name, value) != value:
            raise UserError(f"{file} has {name} {config[name]}; only {value} is supported.")
    config = layout.defaults | config
    try:
        settings = {ours: config[theirs] for theirs, ours in layout.renamed.items()}
        settings |= layout.more_settings(config, set(tensors))
        architecture = str((config.get("architectures") or [""])[0])
        tuning = heads.read_task(layout, architecture, config, tensors)
    except KeyError as error:
        raise UserError(f"{file} lacks the setting {error}.") from error
    except (TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{file} has a setting of the wrong type: {error}.") from error
    except UserError as error:
        raise UserError(f"{file}: {error}") from error
    return Contents(layout, architecture, {"family": layout.family, **settings}, tuning, tensors)


def layout_for(settings: Config) -> Layout:
    match settings["family"]:
        case "gpt":
            return gpt.GPT2 if settings["model.norm"] == "pre" else gpt.GPT1
        case "bert":
            return bert.MASKED[settings["model.variant"]]
        case "electra":
            return bert.DISCRIMINATOR
        case family:
            for layout in _ONE_OF_A_KIND:
                if layout.family == family:
                    return layout
            raise UserError(f"transformers has no {family} class. Export it with --format orbax.")


def write(
    folder: Path,
    settings: Config,
    module: Any,
    params: Params,
    tokenizer: Tokenizer,
    never: list[int] | None,
    task: Problem | None,
) -> None:
    """`settings` are the recipe's, by dotted name. A model that writes does not write `never`."""
    layout, tuning = layout_for(settings), task.settings if task else None
    # Batches need padding, and GPT's classifier tells it by its id.
    borrows = task and layout.writes == "instruct" and tokenizer.pad_id is None
    pad_id = tokenizer.end_id if borrows else tokenizer.pad_id
    ids = {
        "bos_token_id": tokenizer.end_id,
        "eos_token_id": tokenizer.end_id if task else tokenizer.stop_id,
        "pad_token_id": pad_id,
    }
    params = layout.unused(module) | (task.exported(params) if task else params)
    names, architecture = _class_for(layout, layout.names(module), params, tuning)
    config = {
        "model_type": layout.model_type,
        **layout.fixed,
        **{theirs: settings[ours] for theirs, ours in layout.renamed.items()},
        **ids,
        **layout.more_config(module, tokenizer),
        **({"architectures": [architecture]} if architecture else {}),
        **(heads.task_config(layout, task) if task else {}),
        "dtype": "float32",
    }
    files = {CONFIG_FILE: config}
    if never is not None and not architecture:
        more = {name: config[name] for name in config.keys() & {"decoder_start_token_id"}}
        if tuning:
            more |= {"max_new_tokens": tuning.max_new_tokens, "num_beams": tuning.beams}
        files["generation_config.json"] = {**ids, **more, "suppress_tokens": never or None}
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")
    weights.write(folder, names, params)
    write_tokenizer(
        tokenizer,
        folder,
        task.length if task else settings["max_length"],
        task.frame.style if task else layout.frame,
        pad_id=pad_id,
        has_types=layout.has_types and settings.get("model.token_types", 2) > 1,
    )
    card = model_card(config, sum(map(np.size, jax.tree.leaves(params))), tuning)
    (folder / "README.md").write_text(card, encoding="utf-8")


def _class_for(
    layout: Layout, names: Names, groups: Collection[str], tuning: Tuning | None
) -> tuple[Names, str | None]:
    """Its names for these groups of parameters, and its own unless it is the pretraining class."""
    kept = {layout.bare(name): tensor for name, tensor in within(names, groups).items()}
    if head := heads.head_of(layout, tuning):
        body = {(head.prefix or layout.prefix) + name: tensor for name, tensor in kept.items()}
        return body | head.names, layout.stem + head.suffix
    if len(kept) == len(names):
        return names, None
    for part, architecture in layout.partial.items():
        if part in groups:
            return within(names, groups), architecture
    return kept, layout.stem + layout.bare_suffix
