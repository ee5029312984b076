"""Examples as JSON records, under the names that are read again without any flag."""

from typing import Any

from pretrain.data.labelled.example import GENERATING, Example


def as_record(task: str, example: Example) -> dict[str, Any]:
    text, label = example.text, example.label
    record: dict[str, Any]
    if task == "tag":
        record = {"tokens": example.words, "tags": label}
    elif task == "qa":
        answers = [{"text": answer.text, "answer_start": answer.start} for answer in label]
        record = {"question": text, "context": example.pair, "answers": answers}
    elif task in GENERATING:
        record = {"input": text, "target": label if len(label) > 1 else label[0]}
    else:
        choices = example.choices or None
        record = {"text": text, "text_pair": example.pair, "choices": choices, "label": label}
    record = {"id": example.id, **record, "weight": example.weight}
    return {name: value for name, value in record.items() if value is not None}
