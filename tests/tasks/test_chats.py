"""Chats, and prompts with responses: the loss is on the assistant's words and end token."""

import json

import numpy as np
import pandas as pd
import pytest
import transformers

import fl_lightning
from fl_lightning.data.chats import ChatTokenizer
from fl_lightning.reports.comparison import Comparison
from fl_lightning.reports.measures import read_options
from fl_lightning.reports.plots import _figures
from fl_lightning.reports.runs import find_runs
from tests.tasks import checkpoints as tiny
from tests.tasks.jobs import run

LANGUAGE_MODEL = "AutoModelForCausalLM"
PROMPT = "{% if add_generation_prompt %}assistant {% endif %}"
# What the assistant says is between « and ».
TEMPLATES = {
    "chatml": "{% for m in messages %}[TURN]{{ m.role }} {% if m.role == 'assistant' %}"
    "«{{ m.content }}[STOP]»{% else %}{{ m.content }}[STOP]{% endif %} {% endfor %}"
    "{% if add_generation_prompt %}[TURN]assistant {% endif %}",
    "default-system-turn-and-trimming": "[BOS]{% if messages[0].role != 'system' %}system a[END]"
    "{% endif %}{% for m in messages %}{{ m.role }} {% if m.role == 'assistant' %}"
    "«{{ m.content | trim }} [END]»{% else %}{{ m.content | trim }} [END]{% endif %}{% endfor %}"
    + PROMPT,
    "system-text-moves-to-the-last-question": "{% for m in messages %}{% if m.role == 'user' %}"
    "[TURN]{% if loop.revindex <= 2 %}the owl {% endif %}{{ m.content }}[TURN]"
    "{% elif m.role == 'assistant' %}« {{ m.content }}[END]»{% endif %}{% endfor %}",
    "one-more-end-after-all": "{% for m in messages %}{{ m.role }} {% if m.role == 'assistant' %}"
    "«{{ m.content }}[STOP]»{% else %}{{ m.content }}[STOP]{% endif %}{% endfor %}[END]" + PROMPT,
    "tools": "{% for m in messages %}{{ m.role }} {% if m.role == 'assistant' %}«{{ m.content }}"
    "{% for call in m.tool_calls %} runs {{ call.name }}{% endfor %}[STOP]»"
    "{% else %}{{ m.content }}[STOP]{% endif %}{% endfor %}" + PROMPT,
    "thinks-before-its-last-answer": "{% for m in messages %}{{ m.role }} "
    "{% if m.role == 'assistant' %}«{% if loop.last %}now {% endif %}{{ m.content }}[STOP]»"
    "{% else %}{{ m.content }}[STOP]{% endif %}{% endfor %}" + PROMPT,
}


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[at % 2], "content": t} for at, t in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns] if system else turns


CHATS = [
    chat("the red cat", "sits now"),
    chat("a dog", "a dog", "a dog", " a dog runs ", system="the blue owl"),
    chat("user assistant", "assistant user", "now"),
    chat("the cat", "", "the cat now", "eats"),
]


def tokenizer_with(name, *, marks=False):
    opening, closing = ("{% generation %}", "{% endgeneration %}") if marks else ("", "")
    template = TEMPLATES[name].replace("«", opening).replace("»", closing)
    return tiny.tokenizer_of("llama", chat_template=template)


def transformers_row(name, messages):
    coded = tokenizer_with(name, marks=True).apply_chat_template(
        messages, return_assistant_tokens_mask=True
    )
    ids = coded["input_ids"]
    return ids, np.where(coded["assistant_masks"], ids, -100).tolist()


def rows_of(batch):
    lengths = batch["attention_mask"].sum(1)
    rows = zip(batch["input_ids"].tolist(), batch["labels"].tolist(), lengths, strict=True)
    return [(ids[:length], labels[:length]) for ids, labels, length in rows]


@pytest.mark.parametrize("marks", [False, True])
@pytest.mark.parametrize("name", TEMPLATES)
def test_tokens_and_masks_are_those_of_transformers_whether_or_not_turns_are_marked(name, marks):
    call = {"role": "assistant", "content": "", "tool_calls": [{"name": "owl"}]}
    tokenizer = ChatTokenizer(tokenizer_with(name, marks=marks))
    for messages in [*CHATS, [*chat("the cat"), call, *chat("blue", "green")]]:
        ids, mask = tokenizer(messages)
        assert (ids, np.where(mask, ids, -100).tolist()) == transformers_row(name, messages)


def test_the_end_token_is_trained_even_if_the_templates_mark_leaves_it_out():
    template = TEMPLATES["chatml"].replace("«", "{% generation %}")
    template = template.replace("[STOP]»", "{% endgeneration %}[STOP]")
    ids, mask = ChatTokenizer(tiny.tokenizer_of("gpt", chat_template=template))(CHATS[0])
    assert np.array(ids)[mask].tolist() == [tiny.VOCABULARY[w] for w in ("sits", "now", "[STOP]")]


@pytest.mark.parametrize("form", ["jsonl", "parquet", "csv"])
def test_chats_are_read_from_files(form, tmp_path):
    chats = [*CHATS, [*chat("the cat"), {"role": "assistant", "tool_calls": [{"name": "owl"}]}]]
    for name in ("train", "test"):
        table, file = pd.DataFrame({"chat": chats}), tmp_path / f"{name}.{form}"
        if form == "jsonl":
            table.to_json(file, orient="records", lines=True)
        else:
            table.to_parquet(file) if form == "parquet" else table.map(json.dumps).to_csv(file)
    job = tiny.save_model(tmp_path / "a", "gpt2", LANGUAGE_MODEL, tokenizer_with("tools"))
    job |= {"data.root": str(tmp_path), "data.messages": "chat"}
    rows = rows_of(tiny.held_out_batch(job, form)[2])
    assert rows == [transformers_row("tools", messages) for messages in chats]


def learnt(messages, folder, template=TEMPLATES["chatml"], **data):
    template = template.replace("«", "").replace("»", "")
    tokenizer = tiny.tokenizer_of("llama", chat_template=template)
    job = tiny.save_model(folder, "gpt2", LANGUAGE_MODEL, tokenizer) | {"data.messages": "chat"}
    job |= {f"data.{key}": value for key, value in data.items()}
    table = pd.DataFrame({"chat": [messages] * 2})
    labels = tiny.held_out_batch(job, (table, table))[2]["labels"][0]
    return tokenizer.decode(labels[labels != -100])


def test_text_parts_are_joined_and_a_turn_of_weight_zero_is_not_learnt(tmp_path):
    parts = [{"type": "text", "text": "sits "}, {"type": "text", "text": "now"}]
    messages = chat("the cat", "eats", "a dog", parts)
    assert learnt(messages, tmp_path) == "eats [STOP] sits now [STOP]"
    messages[1]["weight"] = 0
    assert learnt(messages, tmp_path) == "sits now [STOP]"


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"role": "Assistant", "content": "a"}, "the role 'Assistant', not one of"),
        ({"from": "gpt", "value": "a"}, "each with a role and its content"),
        ({"role": "user", "content": [{"type": "image"}]}, "content that is not text"),
    ],
)
def test_a_message_that_would_be_misread_is_refused(message, cause, tmp_path):
    with pytest.raises(fl_lightning.InputError, match=f"in row 0, chat has .*{cause}"):
        learnt([*CHATS[0], message], tmp_path)


def test_a_template_without_an_end_token_needs_the_users_word(tmp_path):
    template = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}" + PROMPT
    with pytest.raises(fl_lightning.InputError, match="could not learn to stop"):
        learnt(CHATS[0], tmp_path / "a", template)
    assert learnt(CHATS[0], tmp_path / "a", template, end_token=False) == "sits now"
    assert learnt(CHATS[0], tmp_path / "b", end_token=False) == "sits now"


def test_an_instruction_is_joined_to_its_input_if_it_has_one(tmp_path):
    job = tiny.save_model(tmp_path, "gpt2", LANGUAGE_MODEL, tokenizer_with("chatml"))
    job |= {"task.name": "language-model", "data.text": ["a", "b"], "data.target": "c"}
    table = pd.DataFrame({"a": ["the", "a"], "b": ["cat", None], "c": ["sits", "owl"]})
    wanted = [transformers_row("chatml", chat(*row)) for row in (["the cat", "sits"], ["a", "owl"])]
    assert rows_of(tiny.held_out_batch(job, (table, table))[2]) == wanted


def test_plain_text_is_packed_into_full_blocks(tmp_path):
    text = "the red cat\r\n\r\nsits now\r\na dog runs\r\nthe owl\r\n"
    for name in ("train", "test-0-of-2", "test-1-of-2"):
        (tmp_path / f"{name}.txt").write_text(text)
    tokenizer = tiny.tokenizer_of("llama")
    job = tiny.save_model(tmp_path / "a", "gpt2", LANGUAGE_MODEL, tokenizer)
    job |= {"data.root": str(tmp_path), "data.max_tokens": 5}
    tokens = [*tokenizer(text)["input_ids"], tiny.END] * 2
    blocks = [tokens[start : start + 5] for start in range(0, 20, 5)]
    assert tiny.held_out_batch(job, "text")[2]["input_ids"].tolist() == blocks

    result = run(job | {"data.name": "text"})
    loss = tiny.token_loss(tiny.exported(result)[0], zip(blocks, blocks, strict=True))
    assert result.metrics[-1]["loss"] == pytest.approx(loss, rel=1e-5)
    with pytest.raises(fl_lightning.InputError, match="12 tokens, too few"):
        tiny.held_out_batch(job | {"data.max_tokens": 13}, "text")


@pytest.mark.parametrize("lora", [0, 8])
def test_a_model_tuned_on_chats_answers_and_stops_with_transformers_alone(lora, tmp_path):
    job = tiny.save_model(tmp_path / "a", "llama", LANGUAGE_MODEL, tokenizer_with("chatml"))
    job |= {"data.messages": "chat", "model.lora": lora, "data.clients": 1}
    table = pd.DataFrame({"chat": CHATS})
    result = run(job | {"train.local_steps": 60, "train.lr": 0.02}, data=(table, table))
    model, tokenizer, out = tiny.exported(result)
    rows = [transformers_row("chatml", messages) for messages in CHATS]
    assert result.metrics[-1]["loss"] == pytest.approx(tiny.token_loss(model, rows), rel=1e-3)

    prompt = tokenizer.apply_chat_template(
        CHATS[0][:1], add_generation_prompt=True, return_tensors="pt"
    )
    alone = transformers.AutoModelForCausalLM.from_pretrained(out)
    for each, most in ((model, 9), (alone, 3 if lora else 9)):
        answer = each.generate(**prompt, max_new_tokens=most)[0, prompt["input_ids"].shape[1] :]
        assert tokenizer.decode(answer) == "sits now [STOP]"


@pytest.mark.parametrize("method", ["fedavg", "thrift", "sparseloco", "fedbif"])
def test_a_report_shows_the_loss_against_the_tokens_that_were_trained_on(method, tmp_path):
    job = tiny.save_model(tmp_path / "a", "llama", LANGUAGE_MODEL, tokenizer_with("chatml"))
    job |= {"data.messages": "chat", "method.name": method, "train.local_epochs": 3}
    job |= {"train.rounds": 2}
    table = pd.DataFrame({"chat": CHATS})
    result = run(job, data=(table, table))
    labels = [label for messages in CHATS for label in transformers_row("chatml", messages)[1]]
    tokens = 3 * sum(label != -100 for label in labels)
    figures = dict(_figures(Comparison(find_runs([result.folder])[0], read_options({}))))
    losses = [row["loss"] for row in result.metrics]
    spent = np.cumsum([row["uplink_bytes"] + row["downlink_bytes"] for row in result.metrics])
    for name, costs in {"loss-by-tokens": [tokens, 2 * tokens], "loss-by-bytes": spent}.items():
        (line,) = figures[name].axes[0].lines
        assert line.get_xydata().T.tolist() == [list(costs), losses]


@pytest.mark.parametrize("style", ["gpt", "llama", "ended", "chatml"])
def test_only_a_response_and_its_end_token_are_labels(style, tmp_path):
    tokenizer = tokenizer_with(style) if style == "chatml" else tiny.tokenizer_of(style)
    job = tiny.save_model(tmp_path, "gpt2", LANGUAGE_MODEL, tokenizer)
    job |= {"task.name": "language-model", "data.text": "prompt", "data.target": "response"}
    table = pd.DataFrame({"prompt": ["the cat", "a"], "response": ["sits now", "owl"]})
    the, cat, sits, now = (tiny.VOCABULARY[word] for word in ("the", "cat", "sits", "now"))
    prompt, response = [tiny.BOS] * (style != "gpt") + [the, cat], [sits, now, tiny.END]
    wanted = prompt + response, [-100] * len(prompt) + response
    if style == "chatml":
        wanted = transformers_row(style, chat("the cat", "sits now"))
    assert rows_of(tiny.held_out_batch(job, (table, table))[2])[0] == wanted


def test_examples_without_a_label_do_not_count_in_the_training_loss(tmp_path):
    job = tiny.save_model(tmp_path / "a", "llama", LANGUAGE_MODEL, tokenizer_with("chatml"))
    job |= {"data.messages": "chat", "data.clients": 1, "train.batch_size": 1, "train.lr": 1e-12}
    table = pd.DataFrame({"chat": [CHATS[0], chat("the dog")]})
    row = run(job, data=(table, table)).metrics[-1]
    assert row["train_loss"] == pytest.approx(row["loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("cell", "settings", "cause"),
    [
        ([{"from": "human", "value": "a"}], {}, "list of messages, each with a role"),
        ("the cat", {}, "list of messages, each with a role"),
        ([*chat("a"), {"role": "bot", "content": "owl"}], {}, "the role 'bot'"),
        (chat("a"), {}, "turn of the assistant"),
        (CHATS[0], {"data.max_tokens": 4}, "first 4 tokens"),
        (CHATS[0], None, "has a chat template"),
    ],
)
def test_chats_that_cannot_be_trained_on_are_refused(cell, settings, cause, tmp_path):
    tokenizer = tiny.tokenizer_of("gpt") if settings is None else tokenizer_with("chatml")
    job = tiny.save_model(tmp_path, "gpt2", LANGUAGE_MODEL, tokenizer) | {"data.messages": "chat"}
    table = pd.DataFrame({"chat": [cell] * 2})
    with pytest.raises(fl_lightning.InputError, match=cause):
        tiny.held_out_batch(job | (settings or {}), (table, table))
