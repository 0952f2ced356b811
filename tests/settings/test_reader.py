import re
from pathlib import Path

import pytest

from fl_lightning import InputError
from fl_lightning.settings.files import shipped_configs
from fl_lightning.settings.reader import parse_overrides, read_config


def read(text, *overrides):
    Path("job.toml").write_text(text)
    return read_config("job.toml", parse_overrides(overrides))


@pytest.mark.parametrize("name", shipped_configs())
def test_a_resolved_config_reads_back_the_same(name):
    config = read_config(name)
    assert read(config.to_toml()).to_dict() == config.to_dict()


def test_an_override_is_toml_or_else_a_string():
    words = ["a=1e-2", "b=[1, 2]", "c=true", "d=cosine", "e='1'", "f=x=y", "data.root=2024"]
    assert list(parse_overrides(words).values()) == [
        0.01,
        [1, 2],
        True,
        "cosine",
        "1",
        "x=y",
        "2024",
    ]


def test_changing_the_method_swaps_its_settings_for_the_preset():
    text = "[method]\nname = 'fedbif'\nbits = 3\n[presets.fedbif]\nbits = 5\nactive_bits = 2"
    assert read(text).method.bits == 3
    assert read(text, "method.name=fedavg").method.model_dump() == {"name": "fedavg"}
    other = text.replace("name = 'fedbif'\nbits = 3", "name = 'fedavg'")
    assert read(other, "method.name=fedbif").method.bits == 5
    method = read(other, "method.bits=6", "method.name=fedbif").method
    assert (method.bits, method.active_bits) == (6, 2)


def test_a_path_is_relative_to_whatever_holds_it(tmp_path):
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/a.toml").write_text("[data]\nroot = 'images'")
    assert read_config("jobs/a.toml").data.root == tmp_path / "jobs/images"
    assert read_config("jobs/a.toml", {"data.root": "images"}).data.root == tmp_path / "images"
    assert read_config("jobs/a.toml", {"data.root": "~/é f"}).data.root == Path.home() / "é f"
    assert read_config("cifar10").data.root == tmp_path / "data"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "method = {name = 'fedbif', bits = 0}",
            "method.bits = 0 in job.toml: must be between 2 and 8",
        ),
        ("train.epochs = 1", "train.epochs in job.toml; did you mean train.local_epochs?"),
        ("rounds = 1", "did you mean train.rounds?"),
        ("trian.rounds = 1", "did you mean train.rounds?"),
        ("method = 'fedbif'", "method is a table, so did you mean method.name?"),
        ("method.virtual = 'redraw'", "it belongs to fedbif"),
        ("method.name = 'fedfoo'", 'method.name = "fedfoo" in job.toml: must be one of fedavg, '),
        ("method = {name = 'fedbif', active_bits = 5}", "must be at most method.bits (4)"),
        ("train.rounds = 2.5", "train.rounds = 2.5 in job.toml: must be a whole number"),
        ("train.rounds = true", "must be a whole number"),
        ("train.lr = nan", "train.lr = NaN in job.toml: must be a number above 0"),
        ("data.augment = 'maybe'", "must be true or false"),
        ("data.root = 3", "data.root = 3 in job.toml: must be a path"),
        ("model.widths = [8, 0]", "model.widths = [8, 0] in job.toml: each value must be between"),
        ("model.widths = []", "must list 1 or more values"),
        ("network.shares = [0.5, 0.2]", "must add up to 1, not 0.7"),
        ("network = {shares = [0.5, 0.5], mbps = [1]}", "must list 2 values"),
        ("network.mbps = [16, 1]", "slowest group first"),
        ("presets.fedfoo.bits = 1", "a preset is a table named for one of"),
        ("", "job.toml holds no settings"),
        ("format = 2", "reads config format 1"),
        ("[train", "job.toml is not valid TOML"),
    ],
)
def test_an_error_is_one_line_that_names_the_setting(text, message):
    with pytest.raises(InputError) as error:
        read(text)
    assert message in str(error.value)
    assert "\n" not in str(error.value)


def test_a_misspelt_config_gets_a_suggestion():
    with pytest.raises(InputError, match=r"named digit; did you mean digits\?"):
        read_config("digit")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.cut=5", "model.cut = 5: must be one of 2, 3, 4 for vgg11"),
        ("model.name=resnet20 model.cut=0", "must be one of 3, 4, 5 for resnet20"),
        ("model.name=cnn model.cut=4", "must be one of 1, 2, 3 for cnn"),
        ("model.name=resnet18", "needs one of cnn, vgg11, vgg11-half, resnet20"),
        ("method.channels=1,257", "each must be between 1 and 256"),
        ("method.name=idbl method.channels=1,257", "each must be between 1 and 256"),
        ("train.server_lr=1e39", "train.server_lr"),
        ("method.channels=1,4,16", "one value for each of the 2 groups"),
        ("method.channels=16,1", "narrowest (slowest group) first"),
        ("method.name=split-topk method.reduction=4", "one value for each of the 2 groups"),
        ("data.clients=1", "no client would train width 16"),
        ("train.clients_per_round=11", "at most data.clients (10)"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused_with_the_choices(overrides, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read_config("heterosfl/cifar10", parse_overrides(overrides.split()))


@pytest.mark.parametrize(
    ("shares", "clients", "sizes"),
    [([0.7, 0.3], 10, [7, 3]), ([0.2, 0.8], 50, [10, 40]), ([0.33] * 3, 10, [4, 3, 3])],
)
def test_groups_get_their_shares(shares, clients, sizes):
    assert read("", f"network.shares={shares}").network.group_sizes(clients) == sizes


CLEAN = """# réglages
[method]
name = "fedbif"
[data]
name = "cifar10"
root = "my True é .5"
augment = true
[model]
name = "resnet18"
[train]
batch_size = 8
lr = 0.01
momentum = 0.5
"""


@pytest.mark.parametrize(
    "data",
    [
        *(CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "cp1252")),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("fedbif", "FedBiF")
        .replace("cifar10", "CIFAR-10")
        .replace("resnet18", "ResNet-18")
        .replace("[train]\nbatch_size", "[Train]\nBatch-Size")
        .encode(),
        CLEAN.replace("0.01", "1e-2").replace("true", "True").replace("0.5", ".5").encode(),
        CLEAN.replace("0.01", '"1e-2"').replace(" = 8", "\xa0=\xa08.0").encode(),
    ],
    ids=["BOM", "UTF-16", "big end", "ANSI", "CRLF", "CR", "spelling", "Python", "quoted"],
)
def test_a_config_as_people_save_it_equals_the_clean_one(data):
    clean = read(CLEAN)
    Path("job.toml").write_bytes(data)
    assert read_config("job.toml").to_dict() == clean.to_dict()
    assert clean.data.root.name == "my True é .5"


def test_overrides_and_config_names_may_be_spelt_freely():
    words = ["method.name=HeteroSFL", "method.w2n=False", "train.lr=.5", "data.name=Fashion_MNIST"]
    config = read_config("HeteroSFL/CIFAR-10", parse_overrides(words))
    assert (config.method.w2n, config.train.lr, config.data.name) == (False, 0.5, "fashion-mnist")


@pytest.mark.parametrize(
    ("text", "limit"),
    [("#" * 1_000_001, "1,000,000 bytes"), ("data.clients = 1e9", "between 1 and 10000")],
    ids=["size", "clients"],
)
def test_limits_are_stated(text, limit):
    with pytest.raises(InputError, match=limit):
        read(text)


@pytest.mark.parametrize("word", ["José’s", "数据", "данные", "🚀", "a\xa0b"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_short_config_keeps_its_letters(word, encoding):
    Path("job.toml").write_bytes(f'# coding: cp1252\ndata.root = "{word}"\n'.encode(encoding))
    assert read_config("job.toml").data.root.name == word


EXTREMES = {
    "quotes": ("seed = " + '"\\' * 400_000, "is not valid TOML"),
    "dotted key": ("a" + ".a" * 400_000 + " = 1", "is not valid TOML"),
    "deep table": ("[" + "part." * 2000 + "a]\nb = 1", "more than 16 deep"),
    "deep list": ("seed = " + "[" * 300 + "]" * 300, "more than 16 deep"),
    "deeper list": ("seed = " + "[ " * 5000, "more than 16 deep"),
    "deep inline table": ("seed = " + "{key.key = " * 300 + "1" + "}" * 300, "more than 16 deep"),
    "many keys": ("".join(f"k{n}=1\n" for n in range(100_000)), "more than 30,000 keys"),
    "many presets": ("".join(f"presets.topk.k{n}=1\n" for n in range(1001)), "1,000 settings"),
    "long key": ("key" * 100_000 + " = 1", "in job.toml is too long"),
    "long number": ("seed = 0x" + "f" * 10_000, "a number is too large"),
    "long path": (f"data.root = '{'folder/' * 10_000}'", "must be a path"),
    "long module": (f"model.name = '{'module.' * 10_000}a:b'", "must have the form"),
    "date": ("seed = 2024-01-31", 'seed = "2024-01-31" in job.toml: must be a whole number'),
    "mps": ("engine.device = 'MPS'", "Apple's GPU is not used"),
}


@pytest.mark.parametrize(("text", "message"), EXTREMES.values(), ids=EXTREMES)
def test_an_extreme_config_is_refused_in_a_short_line(text, message):
    with pytest.raises(InputError, match=message) as error:
        read(text)
    assert len(str(error.value)) < 300


def test_punctuation_in_comments_and_strings_counts_towards_no_limit():
    text = f"data.root = '{'part.' * 40}x'\n" + "# see train.lr = [the rate]\n\n" * 30_000
    assert read(text).data.root.name == "part." * 40 + "x"


def test_an_override_from_python_may_not_hold_itself():
    table, values = {}, []
    table["train"] = table
    values += [values, values]
    for overrides in (table, {"model.widths": values}, {"seed": 16**5000}):
        with pytest.raises(InputError, match=r"too long|16 deep|too large"):
            read_config("digits", overrides)


def test_a_name_may_be_typed_in_full_width_letters():
    assert (
        read_config("digits", {"data.partition": "ｄｉｒｉｃｈｌｅｔ"}).data.partition
        == "dirichlet"
    )
