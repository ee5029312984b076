"""Finetuned models, to and from transformers' classes."""

import json
from dataclasses import replace
from functools import cache, partial

import flax.linen as nn
import jax
import numpy as np
import pytest

import pretrain
from pretrain import settings
from pretrain.errors import UserError
from pretrain.models.heads import Encoded
from pretrain.saved import open_model
from pretrain.tasks import find_tuning

PAIRS = [("red apple", "and a green forest"), ("北京", "river"), ("golden stone and red", "。")]
LABELS = ["good", "差", "so-so"]
SUFFIXES = {
    "classify": "ForSequenceClassification",
    "regress": "ForSequenceClassification",
    "choose": "ForMultipleChoice",
    "tag": "ForTokenClassification",
    "qa": "ForQuestionAnswering",
}
TABLE = {
    "bert": ("Bert", [*SUFFIXES]),
    "roberta": ("Roberta", [*SUFFIXES]),
    "xlm-roberta": ("XLMRoberta", [*SUFFIXES]),
    "distilbert": ("DistilBert", [*SUFFIXES]),
    "discriminator": ("Electra", [*SUFFIXES]),
    "xlnet": ("XLNet", [*SUFFIXES]),
    "gpt2": ("GPT2", [*SUFFIXES]),
    "gpt-qwen3": ("Qwen3", [*SUFFIXES]),
    "modernbert": ("ModernBert", [*SUFFIXES]),
    "gpt1": ("OpenAIGPT", ["classify", "regress", "choose"]),
    "t5": ("T5", ["tag"]),
    "flan-t5": ("T5", ["tag"]),
}
CELLS = [(name, task) for name, (_, tasks) in TABLE.items() for task in tasks]
KEPT = {
    "classify": {"labels": LABELS, "multi_label": False, "windows": True, "paired": True},
    "regress": {"spread": 3.0, "label_column": "price"},
    "choose": {"choice_columns": ["a", "b"]},
    "tag": {"labels": LABELS, "seq_len": 36},
    "qa": {"abstains": True, "longest_answer": 7},
}


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps(config))


def framed(model):
    """`PAIRS` as the task frames them, padded on the right."""
    frame, encode = model.task().frame, model.tokenizer.encode
    tokens, types, real = np.zeros((3, len(PAIRS), 32), np.int32)
    for row, pair in enumerate(PAIRS):
        ids, kinds, _ = frame(*map(encode, pair))
        tokens[row, : len(ids)], types[row, : len(ids)], real[row, : len(ids)] = ids, kinds, 1
    return {"tokens": tokens, "types": types, "segments": real, "positions": real.cumsum(1) - 1}


@cache
def states_of(backbone):
    options = {"xla_backend_optimization_level": 0}  # Compiling is all of the time.
    return jax.jit(partial(backbone.states, keys=None), compiler_options=options)


def our_logits(model):
    task, batch, body = model.task(), framed(model), dict(model.params)
    head, real = body.pop("head"), batch["segments"] > 0
    encoded = Encoded(states_of(task.backbone)(body, batch), real[:, None], None)
    logits = np.asarray(task.head().apply({"params": head}, encoded))
    if model.tuning.family == "regress":
        return np.array([[task.decode(None, [], row)["label"]] for row in logits])
    return logits[real] if task.per_token else logits[:, 0]


@pytest.fixture
def their_logits(torch):
    def run(theirs, batch):
        chooses = "MultipleChoice" in type(theirs).__name__
        inputs = {name: torch.tensor(np.array(batch[name]), dtype=torch.long) for name in batch}
        with torch.no_grad():
            result = theirs(**{name: x[None] if chooses else x for name, x in inputs.items()})
        logits = result.logits if "logits" in result else torch.stack(result[:2], -1)
        if logits.ndim == 3:
            return logits[inputs["attention_mask"] > 0].numpy()
        return logits.numpy().T if chooses else logits.numpy()

    return run


@pytest.fixture(scope="session")
def tuned(saved, randomised):
    """A finetuned model with every weight random."""
    backbone = cache(lambda architecture: open_model(saved(architecture)[1]))

    def make(architecture, task, **changes):
        model, tuning = backbone(architecture), find_tuning(task, changes)
        return replace(model, recipe=model.recipe.for_tasks(), tuning=tuning, _restore=randomised)

    return make


def class_of(architecture, task):
    is_scorer = task == "choose" and "gpt" in architecture
    suffix = SUFFIXES["classify" if is_scorer else task]
    return TABLE[architecture][0] + suffix + "Simple" * ((architecture, task) == ("xlnet", "qa"))


# Every cell is also imported after its export, below.
@pytest.mark.parametrize(
    ("architecture", "task"),
    [
        pytest.param(name, task, marks=[] if task == TABLE[name][1][0] else pytest.mark.slow)
        for name, task in CELLS
        if "gpt" not in name or task != "choose"
    ],
)
def test_an_imported_head_gives_transformers_logits(architecture, task, saved, their_logits):
    more = {"id2label": dict(enumerate(LABELS))} if task in ("classify", "tag") else {}
    more |= {"num_labels": 1} if task == "regress" else {}
    theirs, folder = saved(architecture, kind=class_of(architecture, task), **more)
    model = open_model(folder)
    assert model.tuning.family == task
    assert list(getattr(model.tuning, "labels", LABELS)) == LABELS

    ours, style = framed(model), model.task().frame.style
    assert (style == "none") == ("gpt" in architecture)
    real, has_types = ours["segments"], style in ("bert", "xlnet") and architecture != "modernbert"
    batch = {"input_ids": np.where(real, ours["tokens"], model.tokenizer.pad_id)}
    batch |= {"attention_mask": real}
    batch |= {"token_type_ids": ours["types"]} if has_types else {}
    if style == "xlnet":
        shifts = (real == 0).sum(1)
        batch = {name: list(map(np.roll, rows, shifts)) for name, rows in batch.items()}
    np.testing.assert_allclose(our_logits(model), their_logits(theirs, batch), atol=1e-4)


@pytest.fixture
def check_export(their_logits, tmp_path):
    import transformers

    def check(model, name):
        folder = pretrain.export(model, tmp_path / "export")
        auto = getattr(transformers, "AutoModelFor" + name.split("For")[1].removesuffix("Simple"))
        theirs, report = auto.from_pretrained(folder, output_loading_info=True)
        assert not any(report.values())
        assert theirs.config.architectures == [type(theirs).__name__] == [name]
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        text, frame = PAIRS[0][0], model.task().frame
        assert tokenizer(text).input_ids == frame(model.tokenizer.encode(text)).tokens.tolist()
        assert tokenizer.model_max_length == frame.length
        right = their_logits(theirs, tokenizer(PAIRS, padding=True))
        np.testing.assert_allclose(our_logits(model), right, atol=1e-4)

        again = open_model(folder)
        assert again.tuning == model.tuning
        np.testing.assert_allclose(our_logits(again), right, atol=1e-4)
        return theirs.config

    return check


@pytest.mark.parametrize(("architecture", "task"), CELLS)
def test_an_export_gives_our_logits_on_raw_text(architecture, task, tuned, check_export):
    centre = {"centre": 20.0} if task == "regress" and "gpt" not in architecture else {}
    model = tuned(architecture, task, **KEPT[task], **centre)
    config = check_export(model, class_of(architecture, task))
    if "labels" in KEPT[task]:
        assert config.id2label == dict(enumerate(LABELS))
    problems = {"classify": "single_label_classification", "regress": "regression"}
    assert config.problem_type == problems.get(task)


def test_several_labels_are_told_by_the_problem_type(tuned, check_export):
    model = tuned("bert", "classify", labels=["LABEL_0"], multi_label=True)
    config = check_export(model, "BertForSequenceClassification")
    assert config.problem_type == "multi_label_classification"


@pytest.mark.parametrize(("architecture", "types"), [("roberta", 2), ("bert", 1)])
def test_both_sides_give_a_second_text_the_same_type(architecture, types, tuned, check_export):
    model = tuned(architecture, "regress")
    recipe = settings.changed(model.recipe, {"model.token_types": types, "pairs": "none"})
    check_export(replace(model, recipe=recipe), class_of(architecture, "regress"))


@pytest.mark.parametrize("frame", ["gpt", "none"])
def test_a_gpt_whose_tokenizer_had_no_marks_or_padding(frame, tuned, check_export):
    model = tuned("gpt2", "regress", frame=frame)
    description = model.tokenizer.describe()
    for role in ("cls", "sep", "pad"):
        del description.config[f"{role}_token"]
    tokenizer = model.tokenizer.from_bytes(description.to_bytes())
    tokenizer = tokenizer.with_roles() if frame == "gpt" else tokenizer
    recipe = replace(model.recipe, vocab_size=tokenizer.vocab_size)
    check_export(replace(model, recipe=recipe, tokenizer=tokenizer), class_of("gpt2", "regress"))


@pytest.mark.parametrize(
    ("architecture", "task", "changes", "auto"),
    [
        ("t5", "text2text", {"prefix": ["译: "]}, "AutoModelForSeq2SeqLM"),
        ("gpt2", "instruct", {"template": "译: {}\n"}, "AutoModelForCausalLM"),
        ("gpt-qwen3", "instruct", {"template": "译: {}\n"}, "AutoModelForCausalLM"),
    ],
)
def test_a_model_that_writes_exports_as_a_language_model(
    architecture, task, changes, auto, tuned, tmp_path
):
    import transformers

    model = tuned(architecture, task, max_new_tokens=4, **changes)
    pretrain.export(model, tmp_path)
    assert open_model(tmp_path).tuning == model.tuning
    assert '"译: ' in (tmp_path / "README.md").read_text(encoding="utf-8")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    batch = tokenizer("译: red" + "\n" * (task == "instruct"), return_tensors="pt")
    assert batch.input_ids.tolist() == model.task().prompts(["red"])
    (ids,) = getattr(transformers, auto).from_pretrained(tmp_path).generate(**batch).tolist()
    (ours,) = pretrain.predict(tmp_path, ["red"], compute={"precision": "float32"})
    assert ours["text"] == model.tokenizer.decode(ids[-4:]).strip()
    if task == "text2text":
        transformers.T5EncoderModel.from_pretrained(tmp_path).save_pretrained(tmp_path)
        assert open_model(tmp_path).parts == {"token_table", "encoder"}


@pytest.mark.parametrize(
    ("architecture", "task", "changes", "named"),
    [
        ("bert", "qa", {"adapters.size": 4}, "--adapters.size 4"),
        ("gpt2", "instruct", {"prompt_tokens": 2}, "--prompt-tokens 2"),
        ("bert", "regress", {"pooling": "mean"}, "--pooling mean"),
        ("bert", "choose", {"pooler": "none"}, "--pooler none"),
        ("bert", "qa", {"frame": "roberta"}, "--frame roberta"),
        ("gpt2", "regress", {"centre": 2}, "--centre 2"),
        ("gpt1", "qa", {}, "no openai-gpt class with this qa head"),
        ("t5", "regress", {}, "no t5 class with this regress head"),
    ],
)
def test_what_no_class_computes_is_refused_and_goes_to_orbax(
    architecture, task, changes, named, tuned, tmp_path
):
    model = tuned(architecture, task, **changes)
    with pytest.raises(UserError, match=f"{named}.* --format orbax"):
        pretrain.export(model, tmp_path / "export")
    again = pretrain.load(pretrain.export(model, tmp_path / "export", "orbax"))
    assert again.tuning == model.tuning
    jax.tree.map(np.testing.assert_array_equal, again.params, model.params)


class Widest(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, encoded):
        return nn.Dense(self.outputs)(encoded.pooled("mean"))


def test_a_users_head_goes_to_orbax_without_its_class(tuned, tmp_path):
    model = replace(tuned("bert", "regress", own_head="Widest"), own_head=Widest)
    first = pretrain.export(model, tmp_path / "first", "orbax")
    with pytest.raises(UserError, match=r"the head Widest.* --format orbax"):
        pretrain.export(first, tmp_path / "second")
    second = pretrain.export(first, tmp_path / "second", "orbax")
    jax.tree.map(np.testing.assert_array_equal, pretrain.load(second, Widest).params, model.params)
    with pytest.raises(UserError, match="head=Widest"):
        list(pretrain.predict(second, ["red"]))


def test_labels_without_names_are_numbers(saved):
    _, folder = saved("bert", kind="BertForSequenceClassification", num_labels=3)
    assert open_model(folder).tuning.labels == ("0", "1", "2")
    edit_config(folder, id2label=None)
    assert open_model(folder).tuning.labels == ("0", "1", "2")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"id2label": {0: "a", 1: "b"}}, "id2label has 2 labels, and the stored head has 3"),
        ({"id2label": {0: "a", 1: "b", 2: "a"}}, "0 to 2 a name of its own"),
        ({"id2label": {1: "a", 2: "b", 3: "c"}}, "0 to 2 a name of its own"),
        ({"architectures": ["BertForMultipleChoice"]}, r"classifier.weight .* is \(3, 16\)"),
        ({"architectures": ["BertForMaskedLM"]}, "no place for: classifier"),
        ({"pretrain": {"task": "classify", "own_head": "Mine"}}, "the setting own_head"),
        ({"pretrain": {"task": "classify", "seq_len": "long"}}, "--seq-len cannot be long"),
        ({"pretrain": "classify"}, "wrong type"),
    ],
)
def test_a_config_that_does_not_fit_its_head_is_refused(changes, message, saved):
    _, folder = saved("bert", kind="BertForSequenceClassification", num_labels=3)
    edit_config(folder, **changes)
    with pytest.raises(UserError, match=message):
        open_model(folder)


def test_an_export_that_transformers_gave_another_head_keeps_only_its_frame(tuned, tmp_path):
    from transformers import AutoModelForTokenClassification

    folder = pretrain.export(tuned("gpt2", "regress", spread=2.0), tmp_path)
    AutoModelForTokenClassification.from_pretrained(folder, num_labels=2).save_pretrained(folder)
    model = open_model(folder)
    assert (model.tuning.family, model.task().frame.style) == ("tag", "gpt")


def test_a_bioes_tagger_is_scored_in_its_own_scheme(tuned):
    model = tuned("bert", "tag", labels=["O", "B-X", "I-X", "E-X", "S-X"])
    task, tags = model.task(), ["B-X", "O", "B-X", "I-X", "I-X"]
    ((example,),) = task.read([[{"tokens": list("abcde"), "tags": tags}]], None)
    scores = task.scores([example], [{"tags": ["S-X", "O", "B-X", "I-X", "E-X"]}])
    assert scores["accuracy"] == scores["f1"] == 1


@pytest.mark.parametrize(
    ("architecture", "kind", "changes"),
    [
        ("xlnet", "XLNetForQuestionAnswering", {}),
        ("xlnet", "XLNetForSequenceClassification", {"summary_type": "mean"}),
        ("gpt2", "GPT2DoubleHeadsModel", {}),
        ("flan-t5", "T5ForSequenceClassification", {}),
        ("t5", "T5ForQuestionAnswering", {}),
        ("bert", "BertForSequenceClassification", {"problem_type": "regression"}),
    ],
)
def test_a_head_that_we_cannot_compute_leaves_a_backbone(architecture, kind, changes, saved):
    theirs, folder = saved(architecture, kind=kind, **changes)
    for command in (pretrain.predict, pretrain.evaluate):
        with pytest.raises(UserError, match=f"cannot compute the head of this {kind}"):
            command(folder, ["red"])
    params = pretrain.load(folder).params
    table = params.get("embeddings", params)["token_table"]
    np.testing.assert_array_equal(table, theirs.get_input_embeddings().weight.detach())


@pytest.mark.parametrize(
    ("architecture", "kind"),
    [
        *((name, f"{TABLE[name][0]}Model") for name in ("bert", "distilbert", "discriminator")),
        ("roberta", "RobertaModel"),
        ("xlnet", "XLNetModel"),
        ("gpt-qwen3", "Qwen3Model"),
        ("modernbert", "ModernBertModel"),
        ("bert", "BertForNextSentencePrediction"),
        ("flan-t5", "T5EncoderModel"),
        ("flan-t5", "T5Model"),
    ],
)
def test_a_model_without_its_head_comes_back_as_it_was(architecture, kind, saved, tmp_path):
    theirs, folder = saved(architecture, kind=kind)
    with pytest.raises(UserError, match="has no head"):
        pretrain.predict(folder, ["red [MASK]"])
    again = type(theirs).from_pretrained(pretrain.export(folder, tmp_path))
    assert again.config.architectures == [kind]
    for name, tensor in theirs.state_dict().items():
        if kind != "RobertaModel" or "pooler" not in name:
            np.testing.assert_array_equal(again.state_dict()[name], tensor, name)
