import pytest
import torch
from torch import nn

from fl_lightning.models.build import build_model
from fl_lightning.tasks.spec import TaskSpec
from tests.jobs import small_config


def model_for(overrides, height=32, width=32, channels=3, classes=10):
    task = TaskSpec(
        height, width, tuple(map(str, range(classes))), (0,) * channels, (1,) * channels
    )
    return build_model(small_config({"model.widths": [16, 32, 64]} | overrides), task)


def test_the_cnn_is_the_textbook_one():
    layers = []
    for inputs, outputs in [(3, 16), (16, 32), (32, 64)]:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]
    textbook, ours = nn.Sequential(*layers, nn.Flatten(), nn.Linear(1024, 10)), model_for({})
    textbook.load_state_dict(
        dict(zip(textbook.state_dict(), ours.state_dict().values(), strict=True))
    )
    images = torch.randn(4, 3, 32, 32)
    torch.testing.assert_close(ours(images), textbook(images))
    assert sum(p.numel() for p in ours.parameters()) == 33_946


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 2, 3), (8, 8, 1), (28, 28, 1), (5, 37, 7)])
def test_the_cnn_trains_on_one_image_of_any_shape(shape):
    height, width, channels = shape
    logits = model_for({}, *shape)(torch.randn(1, channels, height, width))
    logits.sum().backward()
    assert logits.shape == (1, 10)
    assert logits.isfinite().all()


@pytest.mark.parametrize(
    ("name", "classes", "count"),
    [
        ("resnet18", 10, 11_173_962),
        ("resnet34", 100, 21_328_292),
        ("resnet20", 10, 269_722),
        ("vgg11", 10, 9_756_426),
        # convolutions, their biases and BatchNorms, and a head of 256, 256 and 10
        ("vgg11-half", 10, 2_304_864 + 3 * 1376 + 2 * (256 * 256 + 256) + 2570),
    ],
)
def test_parameter_counts(name, classes, count):
    with torch.device("meta"):
        model = model_for({"model.name": name}, classes=classes)
        assert model(torch.empty(2, 3, 32, 32)).shape == (2, classes)
    assert sum(p.numel() for p in model.parameters()) == count


def test_resnet18_is_torchvisions_with_a_small_stem():
    from torchvision.models import resnet18

    theirs, ours = resnet18(num_classes=10), model_for({"model.name": "resnet18"})
    theirs.conv1, theirs.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    theirs.load_state_dict(dict(zip(theirs.state_dict(), ours.state_dict().values(), strict=True)))
    images = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(ours(images), theirs(images))


@pytest.mark.parametrize(
    ("init", "deviation"), [("auto", (3 * 288) ** -0.5), ("kaiming", 1 / 12), (0.01, 0.01)]
)
def test_convolutions_start_as_asked_and_other_layers_as_ever(init, deviation):
    model = model_for({"model.init": init})
    assert model.block3.conv.weight.std().item() == pytest.approx(deviation, rel=0.02)
    assert torch.equal(model.classifier.weight, model_for({}).classifier.weight)
