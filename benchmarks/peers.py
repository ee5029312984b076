"""Each family's loss in transformers, for a model and a batch with the shapes of one of ours.

Each function takes the recipe's settings by dotted name, and returns a module that computes the
loss of a fixed batch, masks included. The peer spends no time on input. These are the stock
classes, so masked models project onto the vocabulary at every position, unless the case has
`sparse_prediction`.
"""

import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward


def compute_attention(*arguments, position_bias=None, **options):
    """SDPA. T5's bias is a transposed view, which the GPU's fused kernels refuse."""
    bias = None if position_bias is None else position_bias.contiguous()
    return sdpa_attention_forward(*arguments, position_bias=bias, **options)


# Under torch.compile, "sdpa" always builds a dense mask, which rules out the flash kernels.
# transformers builds none for an unknown name, and SDPA then gets `is_causal` from the module.
transformers.AttentionInterface.register("maskless", compute_attention)
MASKLESS = {"attn_implementation": "maskless"}


def describe_recipe(recipe):
    """The `case` that the functions of this module take."""
    from pretrain import settings

    case = settings.values(recipe) | {"family": recipe.family}
    if recipe.family == "t5":
        case["target_length"] = recipe.spans.lengths(recipe.spans.raw_length(recipe.seq_len))[1]
    if recipe.family.endswith("-modern"):
        case |= {"mlp_width": recipe.model.mlp_width, "head_width": recipe.model.head_width}
    return case


def make_step(model, forward, *, bfloat16, fused):
    """An AdamW step with clipping. `forward` is `model`, or its compiled form."""
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, 1e-4, fused=fused or None)

    def take_step(micro_batch_count=1):
        for _ in range(micro_batch_count):
            with torch.autocast(parameters[0].device.type, torch.bfloat16, enabled=bfloat16):
                loss = forward()
            (loss / micro_batch_count).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return take_step


class Loss(torch.nn.Module):
    def __init__(self, model, **batch):
        super().__init__()
        self.model, self.names = model, list(batch)
        for name, tensor in batch.items():
            self.register_buffer(name, tensor)

    def forward(self):
        return self.model(**{name: getattr(self, name) for name in self.names}).loss


def _tokens(case, length=None):
    return torch.randint(case["vocab_size"], (case["batch_size"], length or case["seq_len"]))


def _places(case, rate):
    order = torch.rand(case["batch_size"], case["seq_len"]).argsort(1)
    return order[:, : round(rate * case["seq_len"])]


def _labels(tokens, places):
    return torch.full_like(tokens, -100).scatter(1, places, tokens.gather(1, places))


class GatherPositions(torch.nn.Module):
    def __init__(self, positions):
        super().__init__()
        self.register_buffer("positions", positions)

    def forward(self, hidden):
        return hidden.take_along_dim(self.positions[..., None], 1)


def _select_targets(case, tokens, positions, parent, head_name):
    """Return the labels. With `sparse_prediction`, the head then reads only `positions`."""
    if not case.get("sparse_prediction"):
        return _labels(tokens, positions)
    head = torch.nn.Sequential(GatherPositions(positions), getattr(parent, head_name))
    setattr(parent, head_name, head)
    return tokens.gather(1, positions)


def gpt(case):
    config = transformers.GPT2Config(
        vocab_size=case["vocab_size"],
        n_positions=case["seq_len"],
        n_embd=case["model.width"],
        n_layer=case["model.layers"],
        n_head=case["model.heads"],
        resid_pdrop=0,
        embd_pdrop=0,
        attn_pdrop=0,
        use_cache=False,
        **MASKLESS,
    )
    tokens, model = _tokens(case), transformers.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # Without it, a logged warning breaks the compiled graph.
    return Loss(model, input_ids=tokens, labels=tokens)


def _encoder(case, width, heads):
    return {
        "vocab_size": case["vocab_size"],
        "max_position_embeddings": case["seq_len"],
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": case["model.layers"],
        "num_attention_heads": heads,
        "hidden_dropout_prob": 0,
        "attention_probs_dropout_prob": 0,
        **MASKLESS,
    }


def bert(case):
    config = transformers.BertConfig(**_encoder(case, case["model.width"], case["model.heads"]))
    tokens, model = _tokens(case), transformers.BertForPreTraining(config)
    positions = _places(case, case["masking.rate"])
    return Loss(
        model,
        input_ids=tokens,
        labels=_select_targets(case, tokens, positions, model.cls, "predictions"),
        next_sentence_label=torch.randint(2, (len(tokens),)),
    )


def make_classifier(case):
    """BERT with two labels and the dropout that our finetuning has."""
    options = _encoder(case, case["model.width"], case["model.heads"])
    options |= {"hidden_dropout_prob": 0.1, "problem_type": "single_label_classification"}
    config = transformers.BertConfig(**options)
    model, tokens = transformers.BertForSequenceClassification(config), _tokens(case)
    return Loss(model, input_ids=tokens, labels=torch.randint(2, (len(tokens),)))


class Electra(torch.nn.Module):
    def __init__(self, case):
        super().__init__()
        width, narrow = case["model.width"], case["model.generator_width"]
        table = {"embedding_size": case["model.embedding_width"] or width}
        config = transformers.ElectraConfig(**_encoder(case, width, case["model.heads"]), **table)
        self.discriminator = transformers.ElectraForPreTraining(config)
        config = transformers.ElectraConfig(**_encoder(case, narrow, max(1, narrow // 64)), **table)
        self.generator = transformers.ElectraForMaskedLM(config)
        self.discriminator.electra.embeddings = self.generator.electra.embeddings
        self.register_buffer("tokens", _tokens(case))
        self.register_buffer("places", _places(case, case["masking.rate"]))
        head = self.generator, "generator_predictions"
        self.register_buffer("labels", _select_targets(case, self.tokens, self.places, *head))

    def forward(self):
        tokens, places = self.tokens, self.places
        guess = self.generator(tokens.scatter(1, places, 0), labels=self.labels)
        logits = guess.logits.detach()
        if logits.shape[1] != places.shape[1]:
            logits = logits.take_along_dim(places[..., None], 1)
        sums = logits.float().softmax(-1).cumsum(-1)
        samples = torch.searchsorted(sums, torch.rand_like(sums[..., :1]) * sums[..., -1:])[..., 0]
        filled = tokens.scatter(1, places, samples)
        return guess.loss + 50 * self.discriminator(filled, labels=filled != tokens).loss


def xlnet(case):
    config = transformers.XLNetConfig(
        vocab_size=case["vocab_size"],
        d_model=case["model.width"],
        n_layer=case["model.layers"],
        n_head=case["model.heads"],
        d_inner=4 * case["model.width"],
        dropout=0.0,
        use_mems_train=False,
    )
    tokens, places, length = _tokens(case), _places(case, case["predicted"]), case["seq_len"]
    ranks = torch.zeros_like(tokens).scatter(1, places, places.argsort(1) + 1)
    shape = config.n_layer, case["memory"], len(tokens), config.d_model
    return Loss(
        transformers.XLNetLMHeadModel(config),
        **({"mems": torch.randn(shape)} if case["memory"] else {}),
        input_ids=tokens,
        token_type_ids=(torch.arange(length) > length // 2).long().repeat(len(tokens), 1),
        perm_mask=((ranks[:, None] >= ranks[..., None]) & (ranks[:, None] > 0)).float(),
        target_mapping=torch.nn.functional.one_hot(places, length).float(),
        labels=tokens.gather(1, places),
    )


def t5(case):
    config = transformers.T5Config(
        vocab_size=case["vocab_size"],
        d_model=case["model.width"],
        d_kv=case["model.head_size"],
        d_ff=case["model.inner_width"],
        num_layers=case["model.layers"],
        num_heads=case["model.heads"],
        feed_forward_proj="gated-gelu" if case["model.gated"] else "relu",
        dropout_rate=0.0,
        decoder_start_token_id=0,
        use_cache=False,
        **MASKLESS,
    )
    model = transformers.T5ForConditionalGeneration(config)
    return Loss(model, input_ids=_tokens(case), labels=_tokens(case, case["target_length"]))


def _describe_modern(case):
    return {
        "vocab_size": case["vocab_size"],
        "max_position_embeddings": case["seq_len"],
        "hidden_size": case["model.width"],
        "intermediate_size": case["mlp_width"],
        "num_hidden_layers": case["model.layers"],
        "num_attention_heads": case["model.heads"],
        "tie_word_embeddings": case["model.tied"],
    }


def make_qwen3(case):
    config = transformers.Qwen3Config(
        **_describe_modern(case),
        head_dim=case["head_width"],
        num_key_value_heads=case["model.key_heads"] or case["model.heads"],
        hidden_act=case["model.activation"],
        use_cache=False,
        **MASKLESS,
    )
    tokens = _tokens(case)
    return Loss(transformers.Qwen3ForCausalLM(config), input_ids=tokens, labels=tokens)


def make_modernbert(case):
    config = transformers.ModernBertConfig(
        **_describe_modern(case),
        hidden_activation=case["model.activation"],
        global_attn_every_n_layers=case["model.global_every"],
        local_attention=case["model.window"],
        **{f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")},
        **(MASKLESS if case["model.global_every"] == 1 else {}),  # A window needs its mask.
    )
    tokens, model = _tokens(case), transformers.ModernBertForMaskedLM(config)
    labels = _select_targets(case, tokens, _places(case, case["masking.rate"]), model, "head")
    return Loss(model, input_ids=tokens, labels=labels)


def language_model(case):
    """GPT-2, or BERT with no head for pairs, to train on real batches."""
    if case["family"] == "gpt":
        return gpt(case).model
    return transformers.BertForMaskedLM(bert(case).model.config)


def inputs_of(batch):
    """One of our batches, as such a model takes it."""
    tokens, targets = (torch.tensor(batch[name]).long() for name in ("tokens", "targets"))
    targets = targets.where(torch.tensor(batch["scored"]), -100)
    if "places" not in batch:
        return {"input_ids": tokens, "labels": targets, "shift_labels": targets}
    places = torch.tensor(batch["places"]).long()
    labels = torch.full_like(tokens, -100).scatter_reduce(1, places, targets, "amax")
    return {"input_ids": tokens, "labels": labels}


LOSSES = {"gpt": gpt, "bert": bert, "electra": Electra, "xlnet": xlnet, "t5": t5}
LOSSES |= {"gpt-modern": make_qwen3, "bert-modern": make_modernbert}
