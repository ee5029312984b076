"""Any recipe with any settings comes back the same, from a config file and from flags."""

import gzip
import json
from contextlib import suppress
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import settings as trials
from hypothesis import strategies as st

import pretrain
from pretrain import cli, settings
from pretrain.data.side_files import read_config
from pretrain.errors import UserError
from pretrain.recipes import RECIPES, find_recipe, from_json

FAMILIES = sorted({recipe.family for recipe in RECIPES.values()})


def values_of(schema):
    """Mostly within its range. What is not is refused, and left out."""
    low = schema.get("minimum", schema.get("exclusiveMinimum", 0))
    high = schema.get("maximum", schema.get("exclusiveMaximum", 4096))
    if "enum" in schema:
        return st.sampled_from(schema["enum"])
    if schema["type"] == "array":
        return st.lists(values_of(schema["items"]), min_size=1, max_size=3)
    if schema["type"] == "integer":
        return st.integers(low, high)
    if schema["type"] == "number":
        return st.floats(low, high)
    return st.booleans() if schema["type"] == "boolean" else st.text('a1 "文', min_size=1)


def as_flags(changes):
    for name, value in changes.items():
        if isinstance(value, bool):
            yield settings.flag(name if value else f"no-{name}")
        else:
            yield from [settings.flag(name), *map(str, value if type(value) is list else [value])]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_setting_has_its_help_wherever_it_is_inherited_from(family):
    schemas = settings.describe(type(RECIPES[f"{family}-mini"]))
    assert all("description" in schema for schema in schemas.values())


@pytest.mark.parametrize("family", FAMILIES)
@trials(deadline=None, derandomize=True, database=None, max_examples=4)
@given(data=st.data())
def test_settings_come_back_from_a_config_file_and_from_flags(tmp_path_factory, family, data):
    recipes = {name: recipe for name, recipe in RECIPES.items() if recipe.family == family}
    schemas = settings.describe(type(RECIPES[f"{family}-mini"]))
    flagged = [name for name, schema in schemas.items() if "description" in schema]
    names = data.draw(st.lists(st.sampled_from(flagged), min_size=12, max_size=20, unique=True))
    drawn = {name: data.draw(values_of(schemas[name]), label=name) for name in names}
    with patch.object(pretrain, "train") as train:
        assert cli.run(["train", family, "--data=a", "--out=b", *as_flags(drawn)]) == 0

    file = tmp_path_factory.getbasetemp() / "config.json"
    for name, recipe in recipes.items():
        kept = []
        for setting, value in drawn.items():
            with suppress(UserError):
                recipe = find_recipe(recipe, {setting: value})
                assert json.dumps(settings.values(recipe)[setting]) == json.dumps(value)
                kept.append(setting)
        file.write_text(json.dumps(recipe.to_json()))
        assert find_recipe(file, {}) == recipe
        flags = RECIPES[name]
        for setting in kept:
            flags = find_recipe(flags, {setting: train.call_args.kwargs[setting]})
        assert flags == recipe


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("suffix", [".json", ".json.gz"])
def test_a_config_file_may_be_saved_and_spelt_in_other_ways(tmp_path, encoding, suffix):
    written = (
        '\r\n{"Family": "gpt",\r\n\r\n"Learning Rate": 1, "seq-len": 8, "MODEL": {" Width": 8}}'
    )
    content, file = written.encode(encoding), tmp_path / f"config{suffix}"
    file.write_bytes(content if suffix == ".json" else gzip.compress(content))
    changes = {"learning_rate": 1, "seq_len": 8, "model.width": 8}
    assert from_json(read_config(file)) == find_recipe("gpt-mini", changes)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"steps": 1, "Steps": 2}', "steps is set twice"),
        ('{"steps": 1\n"seed": 2}', "line 2 column 1"),
        ("[" * 10**5, "not valid JSON"),
        ("[]", "not one JSON object"),
    ],
    ids=["twice", "comma", "deep", "list"],
)
def test_an_unclear_config_file_is_refused(tmp_path, content, message):
    (file := tmp_path / "config.json").write_text(content)
    with pytest.raises(UserError, match=message):
        read_config(file)
