import json
import re
import runpy
import subprocess
import sys

import pytest

import fl_lightning
from fl_lightning.sweeps.file import read_sweep
from fl_lightning.sweeps.plan import plan
from tests.jobs import REPOSITORY, outcome, simulate, small_run
from tests.tasks.jobs import save_checkpoint

EXAMPLES = REPOSITORY / "examples"


@pytest.mark.slow
def test_own_model_and_data_give_one_result_as_a_scripts_objects_on_ray_and_as_paths(tmp_path):
    script = [sys.executable, EXAMPLES / "own_model_and_data.py"]
    subprocess.run(script, check=True, capture_output=True, timeout=240)
    result = fl_lightning.run(
        EXAMPLES / "own_model_and_data.toml", {"engine.name": "local"}, out="a"
    )
    assert outcome("a") == outcome(next(tmp_path.glob("runs/*")))
    assert result.accuracy > 0.93


def test_the_new_codec_is_short_and_sends_two_bits_a_value():
    assert len((EXAMPLES / "new_codec.py").read_text().splitlines()) < 30
    job = {"method.name": f"{EXAMPLES}/new_codec.py:Ternary", "method.threshold": 0.5}
    result = small_run(job | {"data.train_size": 400, "train.rounds": 5})
    # 36, 4, 4, 288, 8, 8, 320 and 10 values, each tensor with a scale.
    codes = sum(4 + -(-count // 4) for count in (36, 4, 4, 288, 8, 8, 320, 10))
    assert result.summary["bytes_by_kind"]["uplink"]["codes"] == 5 * 3 * codes
    assert result.accuracy > 0.5


def test_the_stateful_codec_sends_its_share_both_ways_and_learns():
    codec = f"{EXAMPLES}/stateful_codec.py:TakeTurns"
    job = {"uplink.codec": codec, "uplink.feedback": "ef", "downlink.codec": codec}
    job |= {"method.name": "fedavg", "uplink.turns": 2, "downlink.turns": 2}
    result = small_run(job | {"data.train_size": 400, "train.rounds": 6})
    weights, biases = 36 + 4 + 288 + 8 + 320, 4 + 8 + 10
    assert result.summary["bytes_by_kind"]["uplink"]["codes"] == 6 * 3 * (weights + 2 * biases)
    assert result.accuracy > 0.5


def test_the_new_method_is_fedavg_without_momentum_and_resumes_with_it():
    job = {"method.name": f"{EXAMPLES}/new_method.py:fedavgm"}
    plain = outcome(small_run({"method.name": "fedavg"}).folder)
    assert outcome(small_run(job | {"method.momentum": 0}).folder) == plain
    stopped = small_run(job | {"train.rounds": 2}).folder
    fl_lightning.resume(stopped, {"train.rounds": 3})
    assert outcome(stopped) == outcome(small_run(job).folder) != plain
    with pytest.raises(fl_lightning.InputError, match=r"method.momentum = 1: .*below 1"):
        small_run(job | {"method.momentum": 1})


@pytest.mark.slow
def test_the_compressed_app_learns_on_a_twentieth_of_the_bytes():
    result = simulate("--app", EXAMPLES / "compressed-app", "--num-supernodes", 4)
    assert result.returncode == 0, result.stderr
    assert float(re.findall(r"'accuracy': (0\.\d+)", result.stderr)[-1]) > 0.92
    assert float(re.search(r"([\d.]+)× less", result.stderr)[1]) > 20


def printed_by(example, capsys):
    runpy.run_path(str(EXAMPLES / example), run_name="__main__")
    return capsys.readouterr().out


def test_the_table_by_site_is_fitted_about_as_well_as_by_least_squares(capsys):
    # Least squares reaches an R² of 0.48 on this table, by cross-validation.
    assert float(re.search(r"R² (\S+),", printed_by("table_by_site.py", capsys))[1]) > 0.35


def test_the_segmentation_is_scored_by_its_modules_own_dice(capsys):
    assert float(re.search(r"dice=(\S+),", printed_by("segmentation.py", capsys))[1]) > 0.85


def test_lora_lowers_a_language_models_perplexity(tmp_path):
    job = {"model.checkpoint": save_checkpoint(tmp_path / "tiny", "gpt2"), "engine.name": "local"}
    rows = fl_lightning.run(EXAMPLES / "lora_language_model.toml", job).metrics
    assert rows[3]["perplexity"] < rows[1]["perplexity"]
    assert rows[3]["worst_perplexity"] >= rows[3]["perplexity"]


def test_instructions_are_read_as_alpaca_publishes_them(tmp_path):
    rows = [
        {"instruction": "the cat", "input": "now" * (n % 2), "output": "sits"} for n in range(20)
    ]
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=2))
    job = {"model.checkpoint": save_checkpoint(tmp_path / "tiny", "gpt2"), "engine.name": "local"}
    job |= {"data.root": tmp_path / "a.json", "data.test_size": 4, "data.max_tokens": 8}
    rows = fl_lightning.run(EXAMPLES / "instructions.toml", job).metrics
    assert rows[9]["perplexity"] < rows[4]["perplexity"]
    # Four clients take two steps on four responses, each a word and the end token.
    assert rows[0]["train_tokens"] == 4 * 2 * 4 * 2


def test_the_comparison_sets_a_users_codec_beside_ours_in_both_directions():
    runs = {
        run.labels["method"]: run.config for run in plan(read_sweep(EXAMPLES / "compare.toml"), {})
    }
    assert (
        runs["Mine"].uplink.codec
        == runs["Mine"].downlink.codec
        == f"{EXAMPLES}/new_codec.py:Ternary"
    )
