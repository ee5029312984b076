import pytest

import pretrain
from pretrain.decoding.prompts import continue_ids
from pretrain.decoding.search import Sampling

PROMPTS = [[5, 6, 7], [9], list(range(2, 20)), [11, 3, 3, 8, 21], [14, 15], [20, 4, 9, 9]]
BANNED = [0, *range(24, 450)]  # With few tokens to choose from, some texts end early.
USUAL = [("gpt2", 3), ("gpt-qwen3", 1), ("t5", 3), ("flan-t5", 1)]


@pytest.mark.parametrize(
    ("architecture", "beams"),
    [*USUAL, *(pytest.param(name, 4 - beams, marks=pytest.mark.slow) for name, beams in USUAL)],
)
def test_a_batch_decodes_as_transformers_does_each_prompt(architecture, beams, saved, torch):
    theirs, folder = saved(architecture, scale=0.4)
    model = pretrain.load(folder)

    def decode(prompt, end):
        options = {"num_beams": beams, "max_new_tokens": 12, "suppress_tokens": BANNED}
        (row,) = theirs.generate(torch.tensor([prompt]), eos_token_id=end, **options).tolist()
        new = row[len(prompt) if "gpt" in architecture else 1 :]
        return new[: new.index(end)] if end in new else new

    # The end is a token that these random models write, and that stops some texts and not others.
    written = dict.fromkeys(token for prompt in PROMPTS for token in decode(prompt, 24)[1:])
    tried = ((end, [decode(prompt, end) for prompt in PROMPTS]) for end in written)
    end, right = next(each for each in tried if len(set(map(len, each[1]))) > 1)
    sampling = Sampling(12, temperature=0, beams=beams)
    assert continue_ids(model.module, model.params, PROMPTS, sampling, end, BANNED) == right


@pytest.mark.usefixtures("torch")
def test_the_pipeline_generates_our_greedy_text(trained, tmp_path):
    from transformers import pipeline

    prompt = "red apple and green"
    generator = pipeline("text-generation", str(pretrain.export(trained, tmp_path)), device="cpu")
    (result,) = generator(prompt, do_sample=False, max_new_tokens=20, return_full_text=False)
    ours = pretrain.generate(trained, prompt, temperature=0, max_new_tokens=20)
    assert result["generated_text"] == ours
    assert ours.startswith(" forest")


@pytest.mark.usefixtures("torch")
def test_an_exported_t5_writes_our_text_with_its_sentinels(untrained, tmp_path):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    model = untrained("t5-1.1-tiny")
    prompts = ["red <extra_id_0> and green <extra_id_1>", "北京 <extra_id_0>", "quiet river"]
    # Bytes that make no character are decoded in more than one way.
    table = model.params["output_table"].copy()
    table[106:362] = 0
    model = model.changed(model.recipe, model.params | {"output_table": table})
    tokenizer = AutoTokenizer.from_pretrained(pretrain.export(model, tmp_path))
    batch = tokenizer(prompts, padding=True, return_tensors="pt")
    rows = AutoModelForSeq2SeqLM.from_pretrained(tmp_path).generate(**batch, max_new_tokens=16)
    right = [text.partition("</s>")[0] for text in tokenizer.batch_decode(rows[:, 1:])]
    assert pretrain.generate(model, prompts, temperature=0, max_new_tokens=16) == right
    assert "<extra_id_" in "".join(right)
