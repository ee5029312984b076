"""A finetuned model in transformers' terms: its class, and its task in config.json."""

from pretrain import settings
from pretrain.errors import UserError
from pretrain.hf.layout import WRITERS, Config, Head, Layout
from pretrain.hf.weights import Stored
from pretrain.tasks import Problem, Tuning, find_tuning

KEY = "pretrain"
"""Of config.json, for the settings that transformers has no word for."""
# A config comes from strangers, so none of these may name a file or code.
_KEPT = {
    *("text_column", "pair_column", "label_column", "choice_columns", "label_separator"),
    *("seq_len", "frame", "paired", "windows", "threshold", "centre", "spread"),
    *("stride", "longest_answer", "abstains", "null_threshold"),
    *("prefix", "template", "max_new_tokens", "beams"),
}
_PROBLEMS = {False: "single_label_classification", True: "multi_label_classification"}


def head_of(layout: Layout, tuning: Tuning | None) -> Head | None:
    return layout.heads.get(tuning.family) if tuning else None


def check_exportable(layout: Layout, task: Problem) -> None:
    """Refuses a model whose outputs no class of transformers gives."""
    tuning, backbone, name = task.settings, task.backbone, task.settings.family
    usual: Config = {"own_head": (), "adapters.size": (), "prompt_tokens": (), "lstm.width": ()}
    usual |= {"pooling": (backbone.pooling,), "pooler": (backbone.pooler,)}
    usual["frame"] = (layout.frame,) if name == layout.writes else (layout.frame, backbone.frame)
    values, faults = settings.values(tuning), []
    for setting, allowed in usual.items():
        if (value := values.get(setting)) and value not in allowed:
            what = "the head" if setting == "own_head" else settings.flag(setting)
            faults.append(f"{what} {value}")
    if name not in (*layout.heads, layout.writes):
        faults.append(f"this {name} head")
    elif values.get("centre") and not layout.heads[name].has_bias:
        faults.append(f"--centre {tuning.centre}")
    if faults:
        raise UserError(
            f"transformers has no {layout.model_type} class with {' and '.join(faults)}."
            " Export it with --format orbax."
        )


def task_config(layout: Layout, task: Problem) -> Config:
    tuning = task.settings
    kept = {name: value for name, value in tuning.to_json().items() if name in _KEPT}
    config: Config = {KEY: {"task": tuning.family} | kept}
    if not (head := head_of(layout, tuning)):
        return config
    config |= {"architectures": [layout.stem + head.suffix], **head.fixed}
    if tuning.family == "classify":
        config["problem_type"] = _PROBLEMS[bool(tuning.multi_label)]
    elif tuning.family == "regress":
        config["problem_type"] = "regression"
    if tuning.family != "qa":
        labels = getattr(tuning, "labels", ["score"])
        config["id2label"] = dict(enumerate(labels))
        config["label2id"] = {label: number for number, label in enumerate(labels)}
    return config


def read_task(
    layout: Layout, architecture: str, config: Config, tensors: dict[str, Stored]
) -> Tuning | None:
    """The task that a file does, or None if it has no head that computes what one of ours does."""
    kept = dict(config.get(KEY, {}))
    said = kept.pop("task", None)
    if unknown := sorted(kept.keys() - _KEPT):
        raise UserError(f'"{KEY}" has the setting {unknown[0]}, which this version does not know.')
    heads = {task: h for task, h in layout.heads.items() if layout.stem + h.suffix == architecture}
    if not heads:
        writes = said and said == layout.writes and architecture.endswith(WRITERS)
        return find_tuning(said, kept) if writes else None

    task, head = next(iter(heads.items()))
    output = tensors.get(f"{head.output}.weight")
    if not output or any(config.get(name, value) != value for name, value in head.fixed.items()):
        return None
    outputs, problem = (output.shape or [0])[0], config.get("problem_type")
    found: Config = {}
    if task in ("classify", "tag"):
        found["labels"] = _labels(config, outputs)
    if task == "classify":
        if problem == "regression" and outputs > 1:
            return None
        found["multi_label"] = problem == _PROBLEMS[True]
        if outputs == 1 and not found["multi_label"]:
            task, found = "choose" if said == "choose" and said in heads else "regress", {}
    if said != task:
        # transformers keeps the key, and our tokenizer, when it gives a model another head.
        kept = {"frame": kept.get("frame") if said else layout.frame}
    return find_tuning(task, kept | found)


def _labels(config: Config, outputs: int) -> list[str]:
    """transformers calls a label that has no name `LABEL_0`. Files call it 0."""
    numbers = list(map(str, range(outputs)))
    named = dict(config.get("id2label") or zip(numbers, numbers, strict=True))
    if len(named) != outputs:
        raise UserError(f"id2label has {len(named)} labels, and the stored head has {outputs}.")
    labels = [str(named.get(number)) for number in numbers]
    if named.keys() != set(numbers) or len(set(labels)) < outputs:
        raise UserError(f"id2label must give each of 0 to {outputs - 1} a name of its own.")
    unnamed = KEY not in config and labels == [f"LABEL_{number}" for number in numbers]
    return numbers if unnamed else labels
