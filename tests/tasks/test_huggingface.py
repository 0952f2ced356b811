import json
import sys
import textwrap

import huggingface_hub
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import fl_lightning
from fl_lightning.cli.main import main
from fl_lightning.data.federation import load_federation
from fl_lightning.data.items import predict
from fl_lightning.models.build import build_model
from fl_lightning.runs.folder import RunFolder
from fl_lightning.settings.reader import read_config
from fl_lightning.tasks.base import build_task
from fl_lightning.training.export import export_model
from tests.jobs import outcome
from tests.tasks import checkpoints as tiny
from tests.tasks.jobs import BASE, run, save_checkpoint, sentences, text_job

DATA = sentences(24)[:16], sentences(24)[16:]
CLASSES = ["cat", "dog", "owl"]
MODELS = pytest.mark.parametrize(
    ("kind", "lora"), [("bert", 0), ("bert", 2), ("gpt2", 0), ("gpt2", 2)]
)


def batch_of(table, checkpoint, kind):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    tokenizer.pad_token = "[END]"
    texts = table.text + ("" if kind == "bert" else " [END]")
    batch = dict(tokenizer(list(texts), padding=True, return_tensors="pt"))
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


def test_the_checkpoint_is_not_sent_and_a_frozen_base_is_neither_stored_nor_widened(tmp_path):
    job = text_job(tmp_path, "gpt2", 2, torch.bfloat16)
    result = run(job)
    adapters = 4 * (2 * 32 + 96 * 2)
    first, second = (row["downlink_bytes"] for row in result.metrics)
    assert first < 100
    assert 2 * adapters <= second < 2 * adapters + 100
    stored = load_file(result.folder / "model.safetensors")
    assert sum(tensor.nbytes for tensor in stored.values()) == adapters
    base = (tmp_path / "gpt2/model.safetensors").stat().st_size
    assert max(file.stat().st_size for file in result.folder.rglob("*")) < base / 2

    config = read_config("digits", BASE | job)
    models = [build_model(config, load_federation(config).task) for _ in range(2)]
    one, other = (model.get_input_embeddings().weight for model in models)
    assert (one.dtype, one.data_ptr()) == (torch.bfloat16, other.data_ptr())


def test_a_classifier_with_adapters_on_a_half_precision_base_learns(tmp_path):
    rows = run(text_job(tmp_path, "bert", 2, torch.bfloat16) | {"train.rounds": 4}).metrics
    assert rows[-1]["loss"] < rows[0]["loss"]


def test_gradients_on_a_float16_checkpoint_are_those_of_float32_at_any_batch_size(tmp_path):
    job = text_job(tmp_path, "gpt2", 2, torch.float16)
    config, spec, batch = tiny.held_out_batch(job, DATA)
    ours, task = build_model(config, spec), build_task(spec)
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "gpt2", dtype=torch.float32)
    theirs = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_alpha=4))
    theirs.load_state_dict(ours.state_dict())
    for model in (ours, theirs):
        (task.loss(*predict(model, batch, task)) / 10_000).backward()  # a share of a large batch
    gradients = ([p.grad for p in m.parameters() if p.requires_grad] for m in (ours, theirs))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=0)


@pytest.mark.parametrize(("family", "tokens"), [("bert", 64), ("roberta", 62), ("t5", 701)])
def test_a_text_is_cut_only_to_what_the_model_takes(family, tokens, tmp_path):
    job = tiny.save_model(tmp_path, family, "AutoModel", tiny.tokenizer_of("t5"))
    config, spec, batch = tiny.held_out_batch(job, (DATA[0], DATA[1][:1].assign(text="now " * 700)))
    assert batch["input_ids"].shape == (1, tokens)
    assert predict(build_model(config, spec), batch, build_task(spec))[0].shape == (1, 3)


def test_a_tuned_checkpoint_keeps_the_order_of_its_labels(tmp_path):
    names = {"id2label": dict(enumerate(["Owl", "Cat", "Dog"]))}
    auto_class, tokenizer = "AutoModelForSequenceClassification", tiny.tokenizer_of("bert")
    job = tiny.save_model(tmp_path, "bert", auto_class, tokenizer, **names)
    for keeps, classes in ((True, ["owl", "cat", "dog"]), (False, CLASSES)):
        settings = {"task.name": "multilabel", "model.keep_labels": keeps}
        _, spec, batch = tiny.held_out_batch(job | settings, DATA)
        assert list(spec.classes) == classes
        assert [classes[number] for number in batch["labels"].argmax(1)] == list(DATA[1].label)


def test_training_goes_on_from_an_exported_adapter_or_from_its_merge(tmp_path):
    job = text_job(tmp_path, "gpt2", 2) | {"train.rounds": 1}
    first = run(job)
    job |= {"model.checkpoint": str(tiny.exported(first)[2]), "train.lr": 1e-12}
    for lora in (2, 0):
        assert run(job | {"model.lora": lora}).score == pytest.approx(first.score, rel=1e-5)
    with pytest.raises(fl_lightning.InputError, match="adapter of rank 2"):
        run(job | {"model.lora": 4})
    with pytest.raises(fl_lightning.InputError, match="adapter for CAUSAL_LM"):
        run(job | {"task.name": "classification"})


def test_a_checkpoint_that_lacks_a_layer_is_refused(tmp_path):
    job = text_job(tmp_path, "bert", 0)
    file = tmp_path / "bert/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"num_hidden_layers": 2}))
    with pytest.raises(fl_lightning.InputError, match=r"no weights that fit bert.encoder.layer.1"):
        run(job)


OWN_CODE = """
import transformers

class OwnConfig(transformers.GPT2Config):
    model_type = "own"

class OwnModel(transformers.GPT2LMHeadModel):
    config_class = OwnConfig
"""


@pytest.mark.parametrize("lora", [0, 2])
def test_a_checkpoints_own_code_runs_only_if_it_is_trusted(lora, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "c"))
    job = text_job(tmp_path, "gpt2", lora) | {"train.rounds": 1}
    (tmp_path / "gpt2/own.py").write_text(OWN_CODE)
    file = tmp_path / "gpt2/config.json"
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    own = {"model_type": "own", "auto_map": classes}
    file.write_text(json.dumps(json.loads(file.read_text()) | own))
    with pytest.raises(fl_lightning.InputError, match="trust_remote_code"):
        run(job)
    assert not (tmp_path / "c").exists()

    result = run(job | {"model.trust_remote_code": True})
    model, _, folder = tiny.exported(result)
    loss = model(**batch_of(sentences()[48:], folder, "gpt2")).loss.item()
    assert loss == pytest.approx(result.metrics[-1]["loss"], rel=1e-5)


def test_a_revision_is_trained_and_is_the_base_of_the_export(tmp_path, monkeypatch):
    """The Hub's cache is laid out by hand, with other weights on the main branch."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    repository, job = tmp_path / "models--team--tiny", {}
    (repository / "refs").mkdir(parents=True)
    for name, commit, spread in (("main", "a" * 40, 0.02), ("v1", "b" * 40, 0.3)):
        (repository / "refs" / name).write_text(commit)
        folder, tokenizer = repository / "snapshots" / commit, tiny.tokenizer_of("gpt")
        job = tiny.save_model(folder, "gpt2", "AutoModel", tokenizer, initializer_range=spread)
    job["model.lora"] = 2
    result = run(job | {"model.checkpoint": "team/tiny", "model.revision": "v1"}, data=DATA)
    model, tokenizer, out = tiny.exported(result)
    loss = pytest.approx(result.metrics[-1]["loss"], rel=1e-5)
    assert run(job, data=DATA).metrics[-1]["loss"] == loss
    assert tiny.class_loss(model, tokenizer, DATA[1]) == loss
    assert peft.PeftConfig.from_pretrained(out).revision == "v1"


def test_a_hugging_face_dataset_of_texts_is_the_same_job_as_its_csv(tmp_path):
    datasets = pytest.importorskip("datasets")
    job, table = text_job(tmp_path, "bert", 0), sentences()
    splits = {"train": table[:48], "test": table[48:]}
    data = datasets.DatasetDict({k: datasets.Dataset.from_pandas(v) for k, v in splits.items()})
    assert outcome(run(job, data=data).folder) == outcome(run(job).folder)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"task.name": "language-model"}, "no causal language model"),
        ({"data.max_tokens": 65}, "the model takes 64"),
        ({"data.text": "words"}, "no column words"),
        ({"model.checkpoint": "./no/such/folder"}, "model.checkpoint"),
        ({"method.name": "sfl"}, "a split method needs"),
    ],
)
def test_a_job_that_cannot_work_is_refused(overrides, cause, tmp_path):
    with pytest.raises(fl_lightning.InputError, match=cause):
        run(text_job(tmp_path, "bert", 0) | overrides)


TOKENS = torch.randint(14, (8, 5), generator=torch.Generator().manual_seed(0))


def adapters_on_a_checkpoint():
    base = transformers.AutoModelForCausalLM.from_pretrained("own")
    return peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))


def adapters_on_no_checkpoint():
    config = transformers.GPT2Config(vocab_size=14, n_embd=8, n_layer=1, n_head=2)
    base = transformers.GPT2LMHeadModel(config)
    return peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))


@pytest.mark.parametrize("make", [adapters_on_a_checkpoint, adapters_on_no_checkpoint])
def test_the_export_of_a_users_own_peft_model_gives_its_score(make, tmp_path):
    save_checkpoint(tmp_path / "own", "gpt2")
    rows = [{"input_ids": ids, "labels": ids} for ids in TOKENS]
    result = run({"train.rounds": 1}, data=(rows, rows), model=make)
    printed = export_model(RunFolder(result.folder), tmp_path / "out", {"model.name": make})
    exec(textwrap.dedent(printed), names := {"transformers": transformers, "peft": peft})
    loss = names["model"](input_ids=TOKENS, labels=TOKENS).loss.item()
    assert loss == pytest.approx(result.metrics[-1]["loss"], rel=1e-5)


def test_any_other_model_is_exported_as_a_state_dict_with_its_encoding(tmp_path, monkeypatch):
    result = run({"model.name": "mlp", "data.text": "text"}, data=sentences())
    folder = tmp_path / export(result, monkeypatch)
    exported, stored = (load_file(each / "model.safetensors") for each in (folder, result.folder))
    torch.testing.assert_close(exported, stored)
    assert json.loads((folder / "task.json").read_text())["classes"] == CLASSES
