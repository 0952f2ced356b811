"""FedAvg in pfl-research, on tensors that are ready in memory. It runs in pfl's own venv."""

import os

import torch
import torch.nn.functional as F
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.callback.central_evaluation import CentralEvaluationCallback
from pfl.data import FederatedDataset
from pfl.data.dataset import Dataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from plain import CLIENTS, DEVICE, TRAIN, examples, network
from torch import Tensor, nn


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.network = network()

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.network.train()(images), labels.long())

    @torch.no_grad()
    def metrics(self, images: Tensor, labels: Tensor) -> dict[str, Weighted]:
        loss = F.cross_entropy(self.network.eval()(images), labels.long(), reduction="sum")
        return {"loss": Weighted(loss.item(), len(labels))}


class Announce(TrainingProcessCallback):
    def after_central_iteration(
        self, aggregate_metrics: Metrics, model: object, *, central_iteration: int
    ) -> tuple[bool, Metrics]:
        if os.environ.get("RANK", "0") == "0":
            print("round", central_iteration + 1, flush=True)
        return False, Metrics()


def dataset(client: int | None) -> Dataset:
    pixels, labels = map(torch.tensor, examples(client))
    images = pixels.permute(0, 3, 1, 2).contiguous() / 127.5 - 1
    return Dataset((images.to(DEVICE), labels.to(DEVICE)))


if __name__ == "__main__":
    shares, classifier = [dataset(client) for client in range(CLIENTS)], Classifier()
    sampler = get_user_sampler("minimize_reuse", list(range(CLIENTS)))
    users, testing = (
        FederatedDataset(shares.__getitem__, sampler),
        NNEvalHyperParams(local_batch_size=128),
    )
    FederatedAveraging().run(
        NNAlgorithmParams(TRAIN["rounds"], TRAIN["rounds"], CLIENTS, val_cohort_size=0),
        SimulatedBackend(users, None, [WeightByDatapoints()]),
        PyTorchModel(classifier, torch.optim.SGD, torch.optim.SGD(classifier.parameters(), 1.0)),
        NNTrainHyperParams(
            local_num_epochs=1,
            local_learning_rate=TRAIN["lr"],
            local_batch_size=TRAIN["batch_size"],
        ),
        testing,
        [CentralEvaluationCallback(dataset(None), testing, frequency=1), Announce()],
        send_metrics_to_platform=False,
    )
