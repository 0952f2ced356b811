"""A checkpoint scores here what it scores in transformers, and an export what its run reported."""

import pytest
import torch
import transformers

from fl_lightning.data.items import predict
from fl_lightning.models.build import build_model
from fl_lightning.tasks.base import build_task
from tests.tasks import checkpoints as tiny
from tests.tasks.jobs import run, sentences

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
TOLERANCE = {F32: 1e-4, F16: 5e-3, BF16: 3e-2}
TABLE = sentences(24).assign(response=lambda rows: rows.label + " " + rows.site)
DATA = TABLE[:16], TABLE[16:]
CLASSIFIER = "AutoModelForSequenceClassification"


def rows(*table):
    names = [f"{r[0]}-{r[1]}-{str(r[2])[6:]}-{'lora' if r[3] else 'whole'}" for r in table]
    return pytest.mark.parametrize(("family", "style", "dtype", "lora"), table, ids=names)


@torch.no_grad()
def first_loss(job):
    config, spec, batch = tiny.held_out_batch(job, DATA)
    task = build_task(spec)
    return task.loss(*predict(build_model(config, spec).eval(), batch, task)).item()


def loaded(job, auto_class):
    folder = job["model.checkpoint"]
    model = getattr(transformers, auto_class).from_pretrained(folder)
    return model, transformers.AutoTokenizer.from_pretrained(folder)


@rows(
    ("albert", "bert", F32, 2),
    ("bert", "bert", F16, 2),
    ("convbert", "bert", F32, 0),
    ("distilbert", "bert", BF16, 2),
    ("electra", "bert", F16, 0),
    ("fnet", "bert", F32, 2),
    ("modernbert", "bert", BF16, 0),
    ("mpnet", "bert", F32, 2),
    ("xlnet", "xlnet", F32, 2),
    ("gpt2", "gpt", F32, 2),
    ("llama", "llama", BF16, 2),
    ("mistral", "ended", F32, 0),
    ("bart", "bert", F32, 2),
    ("t5", "t5", BF16, 2),
)
def test_a_tuned_classifier(family, style, dtype, lora, tmp_path):
    classes = ["owl", "fox", "cat", "dog"]
    names = {
        "id2label": dict(enumerate(classes)),
        "label2id": {c: classes.index(c) for c in classes},
    }
    job = tiny.save_model(
        tmp_path / "a", family, CLASSIFIER, tiny.tokenizer_of(style), dtype, **names
    )
    columns = ["text", "response"] if family in ("albert", "xlnet") else ["text"]
    job |= {"model.lora": lora, "data.text": columns}
    before = tiny.class_loss(*loaded(job, CLASSIFIER), DATA[1], columns)
    assert first_loss(job) == pytest.approx(before, rel=TOLERANCE[dtype])

    result = run(job, data=DATA)
    after = tiny.class_loss(*tiny.exported(result)[:2], DATA[1], columns)
    assert result.metrics[-1]["loss"] == pytest.approx(after, rel=TOLERANCE[dtype])
    assert after != before


@rows(
    ("deberta-v2", "bert", BF16, 2),
    ("roberta", "bert", F16, 2),
    ("xlm-roberta", "bert", BF16, 0),
    ("stablelm", "gpt", BF16, 2),
    ("mt5", "t5", F32, 2),
)
def test_a_regression_on_a_new_head_and_then_on_its_export(family, style, dtype, lora, tmp_path):
    job = tiny.save_model(tmp_path / "a", family, "AutoModel", tiny.tokenizer_of(style), dtype)
    job |= {"model.lora": lora, "data.target": "price"}
    result = run(job, data=DATA)
    model, tokenizer, out = tiny.exported(result)
    error = pytest.approx(tiny.price_error(model, tokenizer, DATA[1], out), rel=1e-4)
    assert result.metrics[-1]["mae"] == error
    has_bias = family != "stablelm"
    assert ("target_mean" in (out / "task.json").read_text()) != has_bias

    again = run(job | {"model.checkpoint": str(out), "train.lr": 1e-12}, data=DATA)
    assert again.metrics[-1]["mae"] == error


@rows(
    ("bloom", "gpt", F32, 2),
    ("falcon", "gpt", BF16, 2),
    ("gemma2", "llama", BF16, 0),
    ("gpt_neox", "gpt", F16, 2),
    ("mixtral", "llama", F32, 2),
    ("opt", "ended", F16, 2),
    ("phi3", "llama", F32, 0),
    ("qwen3", "gpt", BF16, 2),
)
def test_a_language_model(family, style, dtype, lora, tmp_path):
    auto_class = "AutoModelForCausalLM"
    job = tiny.save_model(tmp_path / "a", family, auto_class, tiny.tokenizer_of(style), dtype)
    job |= {"model.lora": lora, "task.name": "language-model"}
    model, tokenizer = loaded(job, auto_class)
    ending = [] if style == "ended" else [tiny.END]
    texts = [(tokenizer(text)["input_ids"] + ending,) * 2 for text in DATA[1].text]
    assert_same_losses(job, model, texts, TOLERANCE[dtype])


@rows(
    ("bart", "bert", F16, 2),
    ("mbart", "t5", F32, 0),
    ("pegasus", "t5", BF16, 0),
    ("t5", "t5", F32, 2),
)
def test_an_encoder_decoder_that_responds(family, style, dtype, lora, tmp_path):
    auto_class = "AutoModelForSeq2SeqLM"
    job = tiny.save_model(tmp_path / "a", family, auto_class, tiny.tokenizer_of(style), dtype)
    job |= {"model.lora": lora, "task.name": "language-model", "data.target": "response"}
    model, tokenizer = loaded(job, auto_class)
    coded = tokenizer(list(DATA[1].text), text_target=list(DATA[1].response))
    pairs = list(zip(coded["input_ids"], coded["labels"], strict=True))
    assert_same_losses(job, model, pairs, TOLERANCE[dtype])


def assert_same_losses(job, model, examples, tolerance):
    before = tiny.token_loss(model, examples)
    assert first_loss(job) == pytest.approx(before, rel=tolerance)

    result = run(job, data=DATA)
    model, tokenizer, _ = tiny.exported(result)
    after = tiny.token_loss(model, examples)
    assert result.metrics[-1]["loss"] == pytest.approx(after, rel=tolerance)
    assert after != before
    prompt = tokenizer("the red", return_tensors="pt")["input_ids"]
    assert model.generate(input_ids=prompt, min_new_tokens=2, max_new_tokens=2).shape[1] > 2
