from launch.tpu import preflight


def test_the_files_of_a_finetuning_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.en", "a,b.de", "sport"):
        (tmp_path / name).touch()
    words = "finetune classify --model gs://m/bert --train a.en,a,b.de gs://d/x,y.csv tfds:sst"
    words += " --labels news sport --valid gs://d/v.en,gs://d/v.de gs://d/w.en,a.en a,b.de"
    words = words.split()
    assert preflight.local_files(words) == ["a.en", "a,b.de", "a.en", "a,b.de"]
    remote = [text for text in preflight.texts(words) if text.startswith("gs://d/")]
    assert remote == ["gs://d/x,y.csv", "gs://d/v.en", "gs://d/v.de", "gs://d/w.en"]


def test_a_teacher_earlier_text_and_a_dictionary_are_inputs_too():
    words = "train bert-base --data gs://d/a --teacher ./runs/big --replay old.txt gs://d/b"
    words = f"{words} --watch gs://d/c --masking.dictionary words.txt".split()
    assert preflight.local_files(words) == ["old.txt", "words.txt", "./runs/big"]
    assert preflight.texts(words) == ["gs://d/a", "old.txt", "gs://d/b", "gs://d/c"]
