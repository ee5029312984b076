import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import pretrain
from pretrain.errors import UserError
from pretrain.saved import open_model

WEIGHTS = "model.safetensors"


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    kept = {name: value for name, value in config.items() if value is not ...}
    (folder / "config.json").write_text(json.dumps(kept))


def edit_weights(folder, change):
    save_file(change(load_file(folder / WEIGHTS)), folder / WEIGHTS)


def test_import_then_export_is_bit_exact(architecture, saved, tmp_path):
    theirs, folder = saved(architecture)
    pretrain.export(folder, tmp_path)
    again, report = type(theirs).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert again.config.architectures == [type(theirs).__name__]
    np.testing.assert_equal(
        *({n: t.numpy() for n, t in m.state_dict().items()} for m in (again, theirs))
    )


def test_sharded_bfloat16_files_load(saved, torch, tokenizer, tmp_path):
    theirs, folder = saved("flan-t5")
    theirs.to(torch.bfloat16).save_pretrained(tmp_path, max_shard_size="20KB")
    tokenizer.save(tmp_path)
    shards = sorted(tmp_path.glob("*.safetensors"))
    assert len(shards) > 1
    rounded = jax.tree.map(lambda x: np.asarray(x).astype("bfloat16"), pretrain.load(folder).params)
    params = pretrain.load(tmp_path).params
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b.astype("f")), params, rounded)

    shards[-1].unlink()
    with pytest.raises(UserError, match=f"{shards[-1].name} is missing"):
        open_model(tmp_path)
    (tmp_path / f"{WEIGHTS}.index.json").write_text("[]")
    with pytest.raises(UserError, match=r"index\.json is damaged"):
        open_model(tmp_path)


@pytest.mark.parametrize(
    ("architecture", "before", "after"),
    [
        ("gpt2", "transformer.", ""),
        ("gpt2", "transformer.wte", "lm_head"),
        ("bert", "LayerNorm.weight", "LayerNorm.gamma"),
        ("t5", "shared", "decoder.embed_tokens"),
    ],
)
def test_older_names_mean_the_same(architecture, before, after, saved):
    _, folder = saved(architecture)
    right = pretrain.load(folder).params
    edit_weights(folder, lambda all: {n.replace(before, after): t for n, t in all.items()})
    jax.tree.map(np.testing.assert_array_equal, pretrain.load(folder).params, right)


@pytest.mark.parametrize(
    ("architecture", "changes", "message"),
    [
        ("gpt2", {"model_type": "llama"}, "model_type llama. Supported: gpt2"),
        ("gpt2", {"activation_function": "relu"}, "activation_function relu"),
        ("gpt2", {"n_inner": 24}, "n_inner 24"),
        ("gpt2", {"n_head": ...}, "lacks the setting 'n_head'"),
        ("gpt2", {"n_head": 3}, "not supported: .* 3 heads"),
        ("gpt2", {"n_positions": 41}, r"wpe.weight .* \(40, 16\), and config.json says \(41, 16\)"),
        ("gpt2", {"n_layer": 1}, r"no place for: transformer\.h\.1\."),
        ("gpt2", {"n_layer": 3}, r"lacks the tensor transformer\.h\.2\."),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("bert", {"tie_word_embeddings": False}, "tie_word_embeddings"),
        ("roberta", {"pad_token_id": None}, "wrong type"),
        ("xlnet", {"attn_type": "uni"}, "attn_type uni"),
        ("t5", {"feed_forward_proj": "gated-silu"}, "feed_forward_proj gated-silu"),
        ("t5", {"dense_act_fn": "gelu"}, "dense_act_fn gelu"),
        ("t5", {"num_decoder_layers": 1}, "num_decoder_layers 1"),
        ("t5", {"scale_decoder_outputs": False}, "lm_head.weight of its own"),
        ("flan-t5", {"scale_decoder_outputs": True}, "lm_head.weight .* not tied to shared.weight"),
    ],
)
def test_an_unsupported_config_is_refused_by_name(architecture, changes, message, saved):
    _, folder = saved(architecture)
    edit_config(folder, **changes)
    with pytest.raises(UserError, match=message):
        pretrain.load(folder)


def test_faulty_weights_are_refused_before_any_is_read(saved):
    _, folder = saved("gpt2")
    edit_weights(folder, lambda all: {n: t.astype(np.int8) for n, t in all.items()})
    with pytest.raises(UserError, match=r"wte\.weight .* is I8"):
        open_model(folder)
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-9])
    with pytest.raises(UserError, match="damaged"):
        open_model(folder)
    (folder / WEIGHTS).rename(folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="can run code"):
        open_model(folder)


def test_a_tokenizer_too_large_for_its_model_is_refused(saved):
    with pytest.raises(UserError, match="450 tokens, and its model only 400"):
        open_model(saved("gpt2", vocab_size=400)[1])
