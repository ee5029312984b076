import io
import json

import pytest

from pretrain.data.labelled import Columns, read_examples


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Writes text, bytes or records to a file or to stdin, and reads its examples."""
    monkeypatch.chdir(tmp_path)

    def run(task, name, content, *, labelled=True, skipped=None, **columns):
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        content = content.encode() if isinstance(content, str) else content
        if name == "-":
            monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))
        else:
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(content)
        return list(
            read_examples(task, name, Columns(**columns), labelled=labelled, skipped=skipped)
        )

    return run
