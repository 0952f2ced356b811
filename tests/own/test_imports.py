from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fl_lightning
from fl_lightning.codecs.quantizers import FixedWidth
from fl_lightning.plugins.fingerprints import code_fingerprints
from fl_lightning.settings.reader import read_config
from tests.jobs import SMALL, small_config, small_run

MODEL = "from torch import nn\ndef net(): return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))\n"


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.mark.parametrize(
    ("files", "name"),
    [
        ({"my job/random.py": MODEL}, "random.py:net"),
        ({"my job/strategies.py": MODEL}, "strategies:net"),
        ({"my job/a.py": "from beside_a import net", "my job/beside_a.py": MODEL}, "a:net"),
        (
            {
                "my job/pack/__init__.py": "",
                "my job/pack/a.py": "from .b import net",
                "my job/pack/b.py": MODEL,
            },
            "pack.a:net",
        ),
        ({"my job/clients/__init__.py": MODEL}, "clients:net"),
    ],
)
def test_code_is_found_beside_its_config_and_again_from_any_folder(files, name, monkeypatch):
    write(files | {"my job/job.toml": f"model.name = '{name}'", "elsewhere/x": ""})
    folder = fl_lightning.run("my job/job.toml", SMALL | {"train.rounds": 1}).folder.absolute()
    monkeypatch.chdir("elsewhere")
    assert fl_lightning.resume(folder, {"train.rounds": 2}).summary["parameters"] == 650


def test_an_installed_module_keeps_its_name():
    config = small_config({"method.name": "fl_lightning.codecs.topk:TopK", "method.fraction": 0.5})
    assert config.method.name == "fl_lightning.codecs.topk:TopK"


@pytest.mark.parametrize(
    ("key", "name", "message"),
    [
        ("model", "absent.py:net", "there is no file .*absent.py"),
        ("model", "absent:net", "No module named 'absent'"),
        ("data", "good.py:nett", "has no nett; it defines net"),
        ("data", "broken.py:net", r"No module named 'not_there'.*broken.py, line 2"),
        ("data", "exits.py:net", "SystemExit"),
        ("model", "typo.py:net", r"SyntaxError.*typo.py, line 1"),
        ("model", "good.py:", "must have the form"),
        ("model", "good.py", "or file.py:object"),
        ("method", "good.py:net", "must be a fl_lightning.Codec or a fl_lightning.Method"),
        ("method", "fl_lightning:Codec", "does not define decode and encode"),
        ("method", fl_lightning.Method(int, int), "not a subclass of fl_lightning.Strategy"),
        ("method", FixedWidth, "method.bits: has no default"),
    ],
)
def test_a_path_that_fails_is_reported_with_its_cause(key, name, message):
    write(
        {
            "good.py": MODEL,
            "broken.py": "\nimport not_there",
            "typo.py": "def (",
            "exits.py": "exit(3)",
        }
    )
    with pytest.raises(fl_lightning.InputError, match=message):
        read_config("digits", {f"{key}.name": name})


def test_an_edit_to_the_code_or_to_what_it_imports_is_noticed(caplog):
    write({"m.py": "from layers_of_m import net", "layers_of_m.py": MODEL, "other.py": ""})

    def fingerprint():
        config = small_config({"model.name": "m.py:net"})
        return code_fingerprints(config.own_names, config.objects)

    first, result = fingerprint(), small_run({"model.name": "m.py:net", "method.name": "fedavg"})
    write({"other.py": "# edited"})
    assert fingerprint() == first
    write({"layers_of_m.py": MODEL + "# edited"})
    assert fingerprint() != first
    assert (
        fl_lightning.resume(result.folder, {"train.rounds": 4}).summary["code_fingerprints"]
        == first
    )
    assert "the code of model.name has changed" in caplog.text


def test_a_file_that_was_edited_is_read_again():
    for size in (1, 22):
        write({"sized.py": f"size = {size}"})
        assert small_config({"data.name": "sized.py:size"}).objects["data"] == size


@dataclass(frozen=True)
class Mine(FixedWidth):
    bits: int = 3


class NoDataclass(fl_lightning.Codec):
    def __init__(self, width):
        self._codec = FixedWidth(width)

    def encode(self, tensor, generator):
        return self._codec.encode(tensor.view(-1), generator)

    def decode(self, data, shape):
        return self._codec.decode(data, [shape.numel()])


@pytest.mark.parametrize(
    "own",
    [
        {"method.name": Mine, "method.bits": 2},
        {"method.name": Mine(2)},
        {"method.name": NoDataclass, "method.width": 2},
        {"method.name": NoDataclass(2)},
    ],
)
def test_a_codec_takes_its_settings_and_error_feedback_as_ours_do(own):
    feedback = {"method.error_feedback": True}
    ours = small_run({"method.name": "fedpaq", "method.bits": 2} | feedback)
    mine = small_run(own | feedback)
    models = (load_file(run.folder / "model.safetensors") for run in (mine, ours))
    torch.testing.assert_close(*models, rtol=0, atol=1e-6)  # NumPy and torch round differently
    assert mine.uplink_bytes == ours.uplink_bytes


def test_a_codecs_settings_are_checked_and_stored():
    with pytest.raises(
        fl_lightning.InputError, match=r"method\.bits = \"x\": must be a whole number"
    ):
        small_config({"method.name": Mine, "method.bits": "x"})
    with pytest.raises(fl_lightning.InputError, match=r"method\.entropy = true: this codec has no"):
        small_config({"method.name": NoDataclass(2), "method.entropy": True})
    folder = small_run({"method.name": Mine(2)}).folder
    with pytest.raises(fl_lightning.InputError, match=r"method\.bits = 5: the run has 2"):
        fl_lightning.resume(folder, {"train.rounds": 4}, method=Mine(5))
