"""Each is refused with its cause, before anything is written or compiled."""

import json

import flax.linen as nn
import pytest

import pretrain

GOOD = "text,label\nred apple,a\nstone,b\n"
SWAPPED = "text,label\n" + "".join(f"a,{'red apple ' * 6}{n}\n" for n in range(20))
SQUAD = {
    "question": "and",
    "context": "red apple",
    "answers": {"text": ["apple"], "answer_start": [1]},
}


@pytest.fixture(scope="module")
def model(backbone, tmp_path_factory):
    return pretrain.export(backbone("bert"), tmp_path_factory.mktemp("bert") / "model", "orbax")


@pytest.mark.parametrize(
    ("task", "content", "valid", "flags", "causes"),
    [
        ("classify", "text,stars\nred,1\n", GOOD, ["--label-column=grade"], ["train.csv", "grade"]),
        ("classify", GOOD, GOOD + "river,c\n", [], ["valid.csv, line 4", "'c' is in no training"]),
        ("classify", "text,label\nred,a\nstone,a\n", GOOD, [], ["train.csv", "two classes"]),
        ("classify", GOOD, GOOD, ["--labels", "a", "c"], ["train.csv, line 3", "no label 'b'"]),
        ("classify", GOOD, "text,text_pair,label\nx,y,a\n", [], ["valid.csv, line 2 has a pair"]),
        ("classify", GOOD + "river,B\n", GOOD, [], ["train.csv, line 4", "written 'b' earlier"]),
        pytest.param("classify", SWAPPED, GOOD, [], ["line 2", "--label-column"], id="swapped"),
        ("regress", GOOD, GOOD, [], ["train.csv, line 2", "number"]),
        ("qa", json.dumps(SQUAD), GOOD, [], ["train.jsonl, line 1", "apple"]),
        ("classify", GOOD, GOOD, ["--seq-len=49"], ["48 positions"]),
        ("classify", GOOD, GOOD, ["--stride=3"], ["--stride is for qa"]),
        ("classify", GOOD, GOOD, ["--best-by=bleu"], ["loss, accuracy, f1"]),
        ("classify", GOOD, GOOD, ["--freeze.layers=3"], ["the model has 2"]),
        ("classify", GOOD, GOOD, ["--freeze.pattern=embedings"], ["matches no", "embeddings"]),
        ("classify", GOOD, GOOD, ["--freeze.pattern=."], ["nothing to train"]),
        ("classify", GOOD, GOOD, ["--lora.rank=2", "--lora.targets=("], ["regular expression"]),
        ("clasify", GOOD, GOOD, [], ["classify, regress"]),
    ],
)
def test_mistakes(task, content, valid, flags, causes, model, command, tmp_path):
    file = tmp_path / ("train.jsonl" if task == "qa" else "train.csv")
    file.write_text(content)
    (tmp_path / "valid.csv").write_text(valid)
    words = ["--train", file, "--valid", tmp_path / "valid.csv", "--out", tmp_path / "run"]
    result = command("finetune", task, "--model", model, *words, *flags)
    assert result.returncode == 1
    assert all(cause in result.stderr for cause in causes), result.stderr
    assert not (tmp_path / "run").exists()


def test_a_head_that_does_not_fit(finetune, tmp_path):
    class EachToken(nn.Module):
        outputs: int

        @nn.compact
        def __call__(self, encoded):
            return nn.Dense(self.outputs)(encoded.states)

    with pytest.raises(pretrain.UserError, match=r"does not fit.*\[rows, slots, 3\]"):
        finetune("classify", tmp_path, head=EachToken)


class Mean(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, encoded):
        return nn.Dense(self.outputs)(encoded.pooled("mean"))


class Deeper(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, encoded):
        return nn.Dense(self.outputs)(nn.Dense(5)(encoded.pooled("mean")))


@pytest.mark.slow
def test_a_finetuned_model_takes_another_head_but_opens_only_with_its_own(finetune, tmp_path):
    usual, own = tmp_path / "usual", tmp_path / "own"
    finetune("classify", usual, steps=1)
    finetune("classify", own, model=usual, head=Mean, steps=1, freeze={"all": True})
    assert len(list(pretrain.predict(pretrain.load(own, head=Mean), ["red"]))) == 1
    with pytest.raises(pretrain.UserError, match="not finetuned with a `head`"):
        pretrain.load(usual, head=Mean)
    with pytest.raises(pretrain.UserError, match=r"does not fit.*finetuned with Mean"):
        pretrain.load(own, head=Deeper)
    with pytest.raises(pretrain.UserError, match="holds no examples"):
        pretrain.evaluate(usual, [])


def test_mistakes_in_python(finetune, tmp_path):
    with pytest.raises(pretrain.UserError, match="module's class"):
        finetune("classify", tmp_path, head=Mean(3))
    one_hot = [{"text": "red", "label": [0, 1]}, {"text": "stone", "label": [1, 0]}]
    with pytest.raises(pretrain.UserError, match="same labels as example 1"):
        finetune("classify", tmp_path, train=one_hot, valid=None)
