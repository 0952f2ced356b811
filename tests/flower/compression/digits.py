"""A small network that learns digits under each of Flower's strategies, on NumPy alone."""

import random
from functools import cache, partial

import numpy as np
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import adaptiveclipping_mod, fixedclipping_mod
from flwr.serverapp import strategy as flower
from scipy.special import log_softmax
from sklearn.datasets import load_digits

from fl_lightning import CompressedStrategy, CompressionMod
from tests.flower.compression.apps import InProcess, arrays_of, record_of, reply_with

NODES, LR, STEPS, TRAIN = 8, 0.2, 5, 1280
_SHAPES = {"0.weight": (64, 128), "0.bias": (128,), "2.weight": (128, 10), "2.bias": (10,)}
_OFF = {"fraction_evaluate": 0}


def _private(wrapper, **settings):
    return lambda inner=None: wrapper(
        inner or flower.FedAvg(**_OFF), noise_multiplier=0.05, num_sampled_clients=NODES, **settings
    )


_FIXED, _ADAPTIVE = {"clipping_norm": 0.3}, {"initial_clipping_norm": 0.3}
STRATEGIES = {
    "FedAvg": partial(flower.FedAvg, **_OFF),
    "FedProx": partial(flower.FedProx, proximal_mu=0.1, **_OFF),
    "FedAvgM": partial(flower.FedAvgM, server_momentum=0.5, **_OFF),
    "FedAdam": partial(flower.FedAdam, eta=0.02, **_OFF),
    "FedYogi": partial(flower.FedYogi, eta=0.02, **_OFF),
    "FedAdagrad": partial(flower.FedAdagrad, eta=0.02, **_OFF),
    "QFedAvg": partial(flower.QFedAvg, client_learning_rate=LR, **_OFF),
    "FedMedian": partial(flower.FedMedian, **_OFF),
    "FedTrimmedAvg": partial(flower.FedTrimmedAvg, **_OFF),
    "Krum": partial(flower.Krum, num_malicious_nodes=1, **_OFF),
    "MultiKrum": partial(flower.MultiKrum, num_malicious_nodes=1, num_nodes_to_select=4, **_OFF),
    "Bulyan": partial(flower.Bulyan, num_malicious_nodes=1, **_OFF),
    "client-side fixed clipping": _private(
        flower.DifferentialPrivacyClientSideFixedClipping, **_FIXED
    ),
    "client-side adaptive clipping": _private(
        flower.DifferentialPrivacyClientSideAdaptiveClipping, **_ADAPTIVE
    ),
    "server-side fixed clipping": _private(
        flower.DifferentialPrivacyServerSideFixedClipping, **_FIXED
    ),
    "server-side adaptive clipping": _private(
        flower.DifferentialPrivacyServerSideAdaptiveClipping, **_ADAPTIVE
    ),
    "SCAFFOLD": partial(flower.FedAvg, **_OFF),
}
MODS = {
    "client-side fixed clipping": [fixedclipping_mod],
    "client-side adaptive clipping": [adaptiveclipping_mod],
}


@cache
def _examples():
    x, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(y))
    return (x[order] / 16).astype("f4"), y[order]


def _loss_and_gradient(w, x, y):
    hidden = np.maximum(x @ w["0.weight"] + w["0.bias"], 0)
    scores = log_softmax(hidden @ w["2.weight"] + w["2.bias"], 1)
    top = (np.exp(scores) - np.eye(10, dtype="f4")[y]) / len(y)
    low = top @ w["2.weight"].T * (hidden > 0)
    gradients = x.T @ low, low.sum(0), hidden.T @ top, top.sum(0)
    return -float(scores[range(len(y)), y].mean()), dict(zip(_SHAPES, gradients, strict=True))


def first_model(seed, scaffold=False):
    rng = np.random.default_rng(seed)
    w = {name: rng.uniform(-0.1, 0.1, shape).astype("f4") for name, shape in _SHAPES.items()}
    return w | {f"c/{name}": 0 * values for name, values in w.items() if scaffold}


def client_app(mods):
    """With control variates among its arrays it is SCAFFOLD, and its nodes hold few classes."""
    app = ClientApp(mods=list(mods))

    @app.train()
    def train(message, context):
        arrays, (x, y) = arrays_of(message.content["arrays"]), _examples()
        start = {name: arrays[name] for name in _SHAPES}
        common = {name: arrays[f"c/{name}"] for name in _SHAPES if f"c/{name}" in arrays}
        own = arrays_of(context.state.get("own", {}))
        order = np.argsort(y[:TRAIN], kind="stable") if common else np.arange(TRAIN)
        rows, w = order.reshape(NODES, -1)[context.node_id % NODES], start
        for batch in rows.reshape(-1, STEPS).T:
            loss, g = _loss_and_gradient(w, x[batch], y[batch])
            w = {n: w[n] - LR * (g[n] + common.get(n, 0) - own.get(n, 0)) for n in w}
        own = {n: own.get(n, 0) - c + (start[n] - w[n]) / (LR * STEPS) for n, c in common.items()}
        context.state["own"] = record_of(own)
        return reply_with(w | {f"c/{n}": c for n, c in own.items()}, message, train_loss=loss)

    return app


def loss_after(strategy, mods, first, rounds, seed=0):
    random.seed(seed), np.random.seed(seed)
    end = strategy.start(InProcess(client_app(mods), NODES), record_of(first), rounds).arrays
    x, y = _examples()
    return _loss_and_gradient(arrays_of(end), x[TRAIN:], y[TRAIN:])[0]


def compare(name, seed, rounds):
    """Return the test loss without compression and with it, and the saving."""
    first, mods = first_model(seed, name == "SCAFFOLD"), MODS.get(name, [])
    plain = loss_after(STRATEGIES[name](), mods, first, rounds, seed)
    strategy = CompressedStrategy(STRATEGIES[name]())
    ours = CompressionMod(initial_arrays=lambda: record_of(first))
    return plain, loss_after(strategy, [ours, *mods], first, rounds, seed), strategy.traffic.saving
