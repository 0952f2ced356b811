import json
import sys

import pytest
import torch
from safetensors.torch import load_file

import fl_lightning
from fl_lightning.cli.main import main
from fl_lightning.data.federation import load_federation
from fl_lightning.models.build import build_model
from fl_lightning.settings.reader import read_config
from tests.jobs import outcome
from tests.tasks.jobs import BASE, run, sentences, text_job

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
CLASSES = ["cat", "dog", "owl"]
MODELS = pytest.mark.parametrize(
    ("kind", "lora"), [("bert", 0), ("bert", 2), ("gpt2", 0), ("gpt2", 2)]
)


def batch_of(table, checkpoint, kind):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    tokenizer.pad_token = "[END]"
    batch = dict(tokenizer(list(table.text), padding=True, return_tensors="pt"))
    batch.pop("token_type_ids", None)
    if kind == "bert":
        return batch | {"labels": torch.tensor([CLASSES.index(name) for name in table.label])}
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def loaded(checkpoint, kind):
    if kind == "bert":
        classifier = transformers.AutoModelForSequenceClassification
        return classifier.from_pretrained(checkpoint, num_labels=3)
    return transformers.AutoModelForCausalLM.from_pretrained(checkpoint)


def export(result, monkeypatch):
    arguments = ["fl-lightning", "export", str(result.folder), "--out", "exported"]
    monkeypatch.setattr(sys, "argv", arguments)
    with pytest.raises(SystemExit) as exit_:
        main()
    assert not exit_.value.code
    return "exported"


@MODELS
def test_fedavg_on_one_client_is_a_plain_loop_over_transformers_and_peft(kind, lora, tmp_path):
    job = text_job(tmp_path, kind, lora) | {"data.clients": 1, "train.batch_size": 48}
    job |= {"train.rounds": 1, "train.local_steps": 3, "train.clip_norm": 0.5}
    result = run(job | {"train.weight_decay": 0.1})

    model = loaded(job["model.checkpoint"], kind)
    if lora:
        task = "SEQ_CLS" if kind == "bert" else "CAUSAL_LM"
        model = peft.get_peft_model(model, peft.LoraConfig(task_type=task, r=2, lora_alpha=4))
    config = read_config("digits", BASE | job)  # only for the random start of what is new
    model.load_state_dict(build_model(config, load_federation(config).task).state_dict())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1)
    table = sentences()
    for _ in range(3):
        model(**batch_of(table[:48], job["model.checkpoint"], kind)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    loss = model(**batch_of(table[48:], job["model.checkpoint"], kind)).loss.item()
    assert result.metrics[-1]["loss"] == pytest.approx(loss, rel=1e-4)


@MODELS
def test_a_run_resumes_exactly_and_its_export_gives_its_score(kind, lora, tmp_path, monkeypatch):
    job = text_job(tmp_path, kind, lora) | {"method.name": "thrift", "method.bits": 2}
    result, stopped = run(job), run(job | {"train.rounds": 1})
    fl_lightning.resume(stopped.folder, {"train.rounds": 2})
    assert outcome(stopped.folder) == outcome(result.folder)

    folder = export(result, monkeypatch)
    if lora:
        model = peft.PeftModel.from_pretrained(loaded(job["model.checkpoint"], kind), folder)
    else:
        model = loaded(folder, kind)
    batch = batch_of(sentences()[48:], folder, kind)
    output = model.eval()(**batch)
    assert output.loss.item() == pytest.approx(result.metrics[-1]["loss"], rel=1e-5)
    right = (output.logits.argmax(1) == batch["labels"]).double().mean() if kind == "bert" else None
    score = output.loss.exp() if right is None else right
    assert result.score == pytest.approx(score.item(), rel=1e-5)


def test_an_exported_regression_is_in_the_users_units(tmp_path, monkeypatch):
    result = run(text_job(tmp_path, "bert", 0) | {"data.target": "price"})
    folder, table = export(result, monkeypatch), sentences()[48:]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    prices = model(**batch_of(table, folder, "bert") | {"labels": None}).logits[:, 0].detach()
    assert result.metrics[-1]["mae"] == pytest.approx(
        abs(table.price - prices.numpy()).mean(), 1e-4
    )


def test_the_checkpoint_is_not_sent_and_a_frozen_base_is_neither_stored_nor_widened(tmp_path):
    job = text_job(tmp_path, "gpt2", 2, torch.bfloat16)
    result = run(job)
    adapters = 4 * (2 * 32 + 96 * 2)
    first, second = (row["downlink_bytes"] for row in result.metrics)
    assert first < 100
    assert 2 * adapters <= second < 2 * adapters + 100
    stored = load_file(result.folder / "model.safetensors")
    assert sum(tensor.nbytes for tensor in stored.values()) == adapters
    assert max(file.stat().st_size for file in result.folder.rglob("*")) < 10_000

    config = read_config("digits", BASE | job)
    models = [build_model(config, load_federation(config).task) for _ in range(2)]
    one, other = (model.get_input_embeddings().weight for model in models)
    assert (one.dtype, one.data_ptr()) == (torch.bfloat16, other.data_ptr())


def test_a_classifier_with_adapters_on_a_half_precision_base_learns(tmp_path):
    rows = run(text_job(tmp_path, "bert", 2, torch.bfloat16) | {"train.rounds": 4}).metrics
    assert rows[-1]["loss"] < rows[0]["loss"]


def test_a_hugging_face_dataset_of_texts_is_the_same_job_as_its_csv(tmp_path):
    datasets = pytest.importorskip("datasets")
    job, table = text_job(tmp_path, "bert", 0), sentences()
    splits = {"train": table[:48], "test": table[48:]}
    data = datasets.DatasetDict({k: datasets.Dataset.from_pandas(v) for k, v in splits.items()})
    assert outcome(run(job, data=data).folder) == outcome(run(job).folder)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"task.name": "language-model"}, "no causal language model|lacks most weights"),
        ({"data.max_tokens": 65}, "the model takes 64"),
        ({"data.text": "words"}, "no column words"),
        ({"model.checkpoint": "./no/such/folder"}, "model.checkpoint"),
        ({"method.name": "sfl"}, "a split method needs"),
    ],
)
def test_a_job_that_cannot_work_is_refused(overrides, cause, tmp_path):
    with pytest.raises(fl_lightning.InputError, match=cause):
        run(text_job(tmp_path, "bert", 0) | overrides)


def test_any_other_model_is_exported_as_a_state_dict_with_its_encoding(tmp_path, monkeypatch):
    result = run({"model.name": "mlp", "data.text": "text"}, data=sentences())
    folder = tmp_path / export(result, monkeypatch)
    exported, stored = (load_file(each / "model.safetensors") for each in (folder, result.folder))
    torch.testing.assert_close(exported, stored)
    assert json.loads((folder / "task.json").read_text())["classes"] == CLASSES
