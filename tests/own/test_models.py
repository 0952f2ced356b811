from collections import OrderedDict

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import fl_lightning
from fl_lightning.data.batches import Batches
from fl_lightning.models.build import build_model
from fl_lightning.settings.methods import METHODS
from fl_lightning.settings.split import SplitSettings
from fl_lightning.tasks.spec import TaskSpec
from tests.jobs import outcome, small_config, small_run, small_training
from tests.own import lightning_modules, things

SPLIT = [name for name, row in METHODS.items() if issubclass(row.settings, SplitSettings)]
WHOLE = [name for name in METHODS if name not in SPLIT]


def saved(result):
    return safetensors.torch.load_file(result.folder / "model.safetensors")


@pytest.mark.parametrize("method", WHOLE)
def test_every_method_keeps_frozen_parameters_frozen_and_tied_ones_tied(own_run, method):
    torch.manual_seed(0)
    model = things.Awkward()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    result = own_run({"method.name": method, "train.rounds": 8}, model=model, data=things.sentences)
    after = saved(result)
    assert result.accuracy > 0.8
    assert after.keys() == before.keys()
    for name in ("frozen.weight", "frozen.bias", "counted", "bias"):
        assert torch.equal(after[name], before[name])
    for name in ("first.weight", "embedding.weight", "adapter"):
        assert not torch.equal(after[name], before[name])
    assert torch.equal(after["first.weight"], after["second.weight"])
    torch.testing.assert_close(dict(model.state_dict()), before, atol=0, rtol=0)


def test_fedbif_uploads_a_bit_for_each_weight_of_an_embedding_and_nothing_frozen(own_run):
    job = {"method.name": "fedbif", "method.quantize": "all", "train.rounds": 1, "data.clients": 1}
    kinds = own_run(job, model=things.Awkward, data=things.sentences).summary["bytes_by_kind"]
    assert kinds["uplink"]["codes"] == (12 * 16 + 16 * 16 + 16 * 16 + 16 * 3) / 8
    assert kinds["uplink"]["plain"] == 4 * (16 * 16 + 3 * 16 + 3)  # the adapter and the biases


@pytest.mark.parametrize(("method", "bits"), [("thrift", 6), ("signsgd", 32)])
def test_pretrained_weights_are_sent_unless_every_client_is_handed_them(own_run, method, bits):
    job, pretrained = {"method.name": method, "train.rounds": 1}, things.mlp(3)
    size = bits / 8 * sum(tensor.numel() for tensor in pretrained.state_dict().values())
    assert own_run(job).downlink_bytes == 3 * 8
    assert own_run(job, model=pretrained).downlink_bytes == 3 * 8
    assert own_run(job, model=lambda: pretrained).downlink_bytes >= 3 * size


@pytest.mark.parametrize("module", [things.Lit, things.OldLit])
def test_a_lightning_module_trains_by_its_own_loss_optimizer_and_scheduler(module):
    job = {"method.name": "fedavg", "data.clients": 1, "train.local_epochs": 2}
    training = small_training(job | {"model.name": module, "data.name": things.clouds})
    model, total = build_model(training.config, training.task), 0.0
    adam = torch.optim.Adam(model.parameters())
    batches = Batches(training.engine._worker._nodes[0].shard, 1)
    for epoch, adam.param_groups[0]["lr"] in enumerate([0.01, 0.005]):
        for inputs, labels in map(batches.__getitem__, batches.steps_of(epoch)):
            loss = F.multi_margin_loss(model(inputs), labels)
            adam.zero_grad(), loss.backward(), adam.step()
            total += loss.item() * len(labels)
    assert training.run_round()["train_loss"] == pytest.approx(total / 200, rel=1e-5)
    torch.testing.assert_close(training.strategy.weights, dict(model.state_dict()))


def test_fedbif_steps_virtual_bits_with_a_modules_own_optimizer_as_it_does_with_its_sgd(own_run):
    class WithSGD(things.Lit):
        def training_step(self, batch):
            return F.cross_entropy(self(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.5)

    class Plain(nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden, self.head = nn.Linear(8, 16), nn.Linear(16, 3)

        forward = things.Lit.forward

    job = {"method.name": "fedbif", "method.quantize": "all", "method.active_bits": 2}
    own = own_run(job | {"train.lr": 9, "train.keep_optimizer": False}, model=WithSGD)
    ours = own_run(job | {"train.lr": 0.05, "train.momentum": 0.5}, model=Plain)
    torch.testing.assert_close(saved(own), saved(ours), atol=1e-5, rtol=0)
    assert own_run(job | {"train.rounds": 8}, model=lightning_modules.Net).accuracy > 0.8


@pytest.mark.parametrize("method", SPLIT)
@pytest.mark.parametrize(
    ("model", "data"), [(things.mlp, things.clouds), (things.token_layers, things.sentences)]
)
def test_split_methods_take_any_sequential(own_run, method, model, data):
    job = {"method.name": method, "train.rounds": 6, "train.batch_size": 8, "data.clients": 4}
    assert own_run(job, model=model, data=data).accuracy > 0.6


def test_one_split_client_trains_a_sequential_as_plain_sgd_would(own_run):
    def ordered():
        return nn.Sequential(
            OrderedDict(encoder=nn.Linear(8, 9), thin=nn.Linear(9, 4), head=nn.Linear(4, 3))
        )

    job = {"data.clients": 1}
    split = own_run(job | {"method.name": "sfl", "method.tau": 0, "model.cut": 2}, model=ordered)
    torch.testing.assert_close(saved(split), saved(own_run(job, model=ordered)))


def test_a_last_batch_of_one_passes_a_users_batchnorm(own_run):
    assert own_run({"data.train_size": 3 * 17}).accuracy > 0.5


def test_a_model_may_view_our_images_and_be_lazy():
    job = {"method.name": "fedavg", "model.name": things.Viewing, "data.train_size": 400}
    assert small_run(job).accuracy > 0.6


@pytest.mark.parametrize(
    ("model", "more", "message"),
    [
        (nn.Linear(8, 2), {}, r"3 classes.*shape \(3, 3\), but it has shape \(3, 2\)"),
        (nn.Linear(7, 3), {}, r"forward fails on inputs that are float32 of shape \(8,\).*7"),
        (nn.LSTM(8, 3), {}, "forward returns a tuple"),
        (nn.Linear(8, 3).requires_grad_(False), {}, "no parameter to train"),
        (nn.Linear, {}, "argument in_features needs a default; it may ask for num_classes"),
        (lambda: 1 / 0, {}, r"ZeroDivisionError.*test_models.py, line"),
        (lambda: "net", {}, "must return an nn.Module, not str"),
        ("cnn", {}, r"cnn needs float images.*shape \(8,\)"),
        ("cnn", {"method.name": "sfl"}, "cnn needs float images"),
        (things.Lit, {"method.name": "sfl"}, "needs an nn.Sequential"),
        (things.mlp, {"method.name": "sfl", "model.cut": 6}, "between 1 and 5"),
        (things.mlp, {"method.name": "hetbl", "method.channels": [1, 33]}, "between 1 and 32"),
    ],
)
def test_a_model_that_does_not_fit_is_refused_before_training(
    own_run, tmp_path, model, more, message
):
    with pytest.raises(fl_lightning.InputError, match=message):
        own_run(more, model=model, out="a")
    assert not (tmp_path / "a").exists()


class Drifting(things.Awkward):
    """It changes a frozen parameter by hand, from its step number `first` on."""

    def __init__(self, first=1):
        super().__init__()
        self.steps, self.first_step = 0, first

    def forward(self, tokens):
        self.steps += self.training
        self.frozen.bias.data += 0.5 * (self.training and self.steps >= self.first_step)
        return super().forward(tokens)


def test_a_frozen_parameter_that_training_changes_travels(own_run):
    model, job = Drifting(), {"train.local_steps": 2, "train.lr": 0.001}
    after = saved(own_run(job, model=model, data=things.sentences))
    torch.testing.assert_close(after["frozen.bias"], model.frozen.bias + 4 * 2 * 0.5)


def test_one_that_changes_only_later_stops_the_run(own_run):
    with pytest.raises(fl_lightning.RunError, match=r"frozen\.bias was frozen"):
        own_run(model=Drifting(first=5), data=things.sentences)


def test_a_run_of_objects_resumes_only_when_given_them_again(own_run):
    own = {"model": things.Awkward(), "data": things.sentences}
    job, more = {"method.name": "fedbif"}, {"train.rounds": 4}
    stopped = own_run(job | {"train.rounds": 2}, **own).folder
    with pytest.raises(fl_lightning.InputError, match=r"data\.name .*pass it again"):
        fl_lightning.resume(stopped, more)
    with pytest.raises(fl_lightning.InputError, match="frozen values have changed"):
        fl_lightning.resume(stopped, more, **own | {"model": things.Awkward()})
    fl_lightning.resume(stopped, more, **own)
    assert outcome(stopped) == outcome(own_run(job, **own).folder)


def test_layers_left_in_evaluation_mode_stay_so(own_run):
    model = things.mlp(3)
    model[1].eval()
    for method in ("fedavg", "sfl"):
        assert saved(own_run({"method.name": method}, model=model))["1.running_mean"].eq(0).all()


def test_torchvisions_builders_are_told_the_classes():
    config = small_config({"model.name": "torchvision.models:squeezenet1_1"})
    task = TaskSpec(32, 32, ("a", "b"), (0,) * 3, (1,) * 3)
    assert build_model(config, task)(task.probe()).shape == (2, 2)
