import math

import pytest

import fl_lightning
from fl_lightning.settings.files import shipped_configs
from fl_lightning.settings.reader import read_config


@pytest.mark.parametrize("name", [name for name in shipped_configs() if "/" in name])
@pytest.mark.slow
def test_a_papers_config_trains_its_real_model(name):
    clients = len(read_config(name).network.shares)
    small = {"data.name": "digits", "data.clients": clients, "data.train_size": 4 * clients}
    small |= {"data.test_size": 4, "train.rounds": 1, "train.local_epochs": 1}
    small |= {"train.clients_per_round": "all"}
    result = fl_lightning.run(name, small | {"engine.name": "local", "engine.device": "cpu"})
    assert math.isfinite(result.metrics[-1]["loss"])
    if name.startswith("fedbif"):
        assert result.summary["saving"] > 10
    else:  # on so few examples the fronts outweigh the activations, so look at those alone
        assert result.summary["activation_reductions"][0] == (32 if "cifar100" in name else 256)


@pytest.mark.parametrize(
    ("name", "sign_step", "dq_step", "phi"),
    [("svhn", 0.0001, 0.005, 10), ("cifar10", 0.0001, 0.01, 20), ("cifar100", 0.0005, 0.01, 20)],
)
def test_changing_only_the_method_gives_table_2(name, sign_step, dq_step, phi):
    def method(method):
        return read_config(f"fedbif/{name}", {"method.name": method}).method

    assert (method("signsgd").step, method("feddq").step) == (sign_step, dq_step)
    assert (method("fedpaq").bits, method("dadaquant").psi, method("dadaquant").phi) == (
        4,
        0.9,
        phi,
    )


@pytest.mark.parametrize("name", [name for name in shipped_configs() if "heterosfl" in name])
def test_a_split_baseline_gets_the_same_nominal_reduction(name):
    def reductions(method):
        config = read_config(name, {"method.name": method})
        channels, groups = config.model.cuts()[config.model.cut], len(config.network.shares)
        return [config.method.nominal_reduction(group, channels) for group in range(groups)]

    expected = reductions("heterosfl")
    assert (expected[0], expected[-1]) == ((32, 2) if "cifar100" in name else (256, 16))
    assert (
        reductions("sample-reduce") == reductions("split-topk") == reductions("hetbl") == expected
    )
    assert set(reductions("idbl")) == {expected[0]}
