"""Tiny Hugging Face checkpoints with random weights, and what transformers makes of them."""

import json
import textwrap

import peft
import tokenizers
import torch
import torch.nn.functional as F
import transformers

from fl_lightning.data.batches import Normalise, as_batch
from fl_lightning.data.federation import load_federation
from fl_lightning.runs.folder import RunFolder
from fl_lightning.seeding import Draw
from fl_lightning.settings.reader import read_config
from fl_lightning.training.export import export_model
from tests.tasks.jobs import BASE, WORDS

SPECIAL = ["[UNK]", "[PAD]", "[BOS]", "[END]", "[TURN]", "[STOP]"]
VOCABULARY = {word: at for at, word in enumerate([*SPECIAL, *WORDS, "user", "assistant", "system"])}
PAD, BOS, END = 1, 2, 3
# Each is what a tokenizer makes of a text, and its further settings.
STYLES = {
    "bert": ("[BOS] $A [END]", {"pad_token": "[PAD]"}),
    "t5": ("$A [END]", {"pad_token": "[PAD]"}),
    "xlnet": ("$A [END] [BOS]:2", {"pad_token": "[PAD]", "padding_side": "left"}),
    "gpt": ("$A", {}),
    "llama": ("[BOS] $A", {"padding_side": "left"}),
    "ended": ("[BOS] $A [END]", {}),
}
_SIZES = {
    16: "hidden_size embedding_size d_model n_embd dim emb_dim word_embed_proj_dim hidden_dim "
    "intermediate_size moe_intermediate_size shared_expert_intermediate_size d_ff d_inner ffn_dim "
    "encoder_ffn_dim decoder_ffn_dim pooler_hidden_size true_hidden_size intra_bottleneck_size",
    8: "head_dim d_kv d_head",
    4: "rotary_dim num_experts num_local_experts",
    2: "num_attention_heads num_key_value_heads num_heads n_head n_heads num_experts_per_tok "
    "encoder_attention_heads decoder_attention_heads",
    1: "num_hidden_layers num_layers n_layer n_layers num_decoder_layers encoder_layers "
    "decoder_layers",
    64: "max_position_embeddings n_positions max_seq_len",
    0.3: "initializer_range init_std",
}


def tokenizer_of(style, **settings):
    template, own = STYLES[style]
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(VOCABULARY, "[UNK]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.add_special_tokens(SPECIAL)
    words.post_processor = tokenizers.processors.TemplateProcessing(
        template, f"{template} $B:1 [END]:1", [("[BOS]", BOS), ("[END]", END)]
    )
    if style in ("bert", "xlnet"):
        own = own | {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, unk_token="[UNK]", eos_token="[END]", **own | settings
    )


def save_model(folder, family, auto_class, tokenizer, dtype=torch.float32, **settings):
    """Save the smallest model of an architecture, with its tokenizer."""
    usual = transformers.AutoConfig.for_model(family).to_dict()
    small = {name: size for size, names in _SIZES.items() for name in names.split()}
    small |= {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    small |= {"bos_token_id": BOS, "eos_token_id": END}
    small = {name: value for name, value in small.items() if name in usual}
    if usual.get("is_encoder_decoder"):
        small["decoder_start_token_id"] = PAD
    config = transformers.AutoConfig.for_model(family, **small | settings)
    torch.manual_seed(0)
    getattr(transformers, auto_class).from_config(config).to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return {
        "model.name": "huggingface",
        "model.checkpoint": str(folder),
        "train.optimizer": "adamw",
        "train.lr": 0.01,
        "train.rounds": 1,
    }


def held_out_batch(job, data):
    """Return a job's config, its task and its whole test set as one batch."""
    config = read_config("digits", BASE | job | {"data.name": data})
    federation = load_federation(config)
    normalise = Normalise(federation.task, torch.device("cpu"))
    batch = as_batch(federation.held_out["test"], normalise, Draw(0, "test"))
    return config, federation.task, batch


def exported(result):
    """Export a run, and load its model by the very code that is printed."""
    out = result.folder.with_name(f"{result.folder.name}-export")
    printed = export_model(RunFolder(result.folder), out, {}).splitlines()
    names = {"transformers": transformers, "peft": peft}
    exec(textwrap.dedent("\n".join(line for line in printed if line.startswith(" "))), names)
    return names["model"].eval(), transformers.AutoTokenizer.from_pretrained(out), out


@torch.no_grad()
def logits_one_by_one(model, tokenizer, *columns):
    batches = (tokenizer(*texts, return_tensors="pt") for texts in zip(*columns, strict=True))
    return torch.cat([model(**batch).logits.float() for batch in batches])


def class_loss(model, tokenizer, table, columns=("text",)):
    logits = logits_one_by_one(model, tokenizer, *(table[name] for name in columns))
    numbers = [model.config.label2id[name] for name in table.label]
    return F.cross_entropy(logits, torch.tensor(numbers)).item()


def price_error(model, tokenizer, table, folder):
    """Return the mean absolute error, in the units that the folder's task.json may describe."""
    file = folder / "task.json"
    task = json.loads(file.read_text()) if file.exists() else {}
    outputs = logits_one_by_one(model, tokenizer, table.text)[:, 0].double().numpy()
    prices = outputs * task.get("target_std", [1])[0] + task.get("target_mean", [0])[0]
    return abs(table.price - prices).mean()


@torch.no_grad()
def token_loss(model, rows):
    """Return the mean of the model's own loss over the tokens of (input_ids, labels) rows."""
    total = count = 0
    for ids, labels in rows:
        scored = labels if model.config.is_encoder_decoder else labels[1:]
        terms = sum(label != -100 for label in scored)
        loss = model(input_ids=torch.tensor([ids]), labels=torch.tensor([labels])).loss
        total, count = total + loss.item() * terms, count + terms
    return total / count
