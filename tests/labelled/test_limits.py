"""Files that are beyond a limit are refused soon, in a process that has little memory."""

import gzip
import os
import subprocess
import sys

import pytest

from pretrain.data.labelled import Columns, read_examples
from pretrain.errors import UserError

slow = pytest.mark.slow
READ = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
from pretrain.data.labelled import Columns, read_examples
from pretrain.errors import UserError
try:
    list(read_examples(*sys.argv[1:], Columns()))
except UserError as error:
    print(error)
"""
ROW = "word " * 200 + ",1\n"
NUMBERED = "".join(f"a,{number}\n" for number in range(100_001))


def case(*values, marks=()):
    return pytest.param(*values, id=values[-1], marks=marks)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
@pytest.mark.parametrize(
    ("task", "name", "opening", "repeated", "message"),
    [
        case(
            "classify", "a.csv", 'text,label\n"', ROW, "line 2: a quote here is not closed within"
        ),
        case("classify", "a.jsonl", '{"text": "', "a", "line 1: a record is over"),
        case("classify", "a.csv", "text,label\n" + NUMBERED, ROW, "--label-column", marks=slow),
        case("classify", "a.json", "[", "{},\n", "Save it as JSONL", marks=slow),
        case("classify", "a.csv", "text,label\n", ROW, "half of the memory", marks=slow),
        case("tag", "a.conll", "", "a\tO\n", "line 1: this sentence has over", marks=slow),
    ],
)
def test_four_gigabytes_in_a_small_file(task, name, opening, repeated, message, tmp_path):
    block = gzip.compress((repeated * (2**20 // len(repeated))).encode())
    (file := tmp_path / f"{name}.gz").write_bytes(gzip.compress(opening.encode()) + block * 4096)
    # BLAS reserves memory for each core.
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    words = [sys.executable, "-c", READ, task, file]
    said = subprocess.check_output(words, text=True, env=environment, timeout=60)
    assert said.startswith(str(file)) and message in said


def test_too_many_choices():
    record = {"text": "?", "choices": list(map(str, range(1001))), "label": 0}
    with pytest.raises(UserError, match="example 1: there are 1,001 choices"):
        next(read_examples("choose", [record], Columns()))


def test_records_that_each_have_fields_of_their_own_are_all_compared_with_the_first():
    records = [{"text": "a", "label": 0, f"note{number}": 0} for number in range(1010)]
    with pytest.raises(UserError, match=r"example 1011: .* where the first has"):
        list(read_examples("classify", [*records, {"text": "a", "topic": 0}], Columns()))
