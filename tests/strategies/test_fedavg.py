import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg as FlowersFedAvg

from fl_lightning.codecs.payload import decode_count, read_plain, write_plain
from tests.jobs import finish, record_payloads, small_training
from tests.strategies.by_hand import aggregate, reply_of, strategy_over

JOB = {"method.name": "fedavg", "data.partition": "dirichlet"}


def test_models_are_weighted_by_their_clients_examples():
    strategy = strategy_over([0.0, 0.0], [1, 3], {"method.name": "fedavg"})
    models = [write_plain({"weight": torch.tensor([w])}) for w in ([4.0, 0.0], [0.0, 8.0])]
    aggregate(strategy, 1, [reply_of(0, 1, models[0]), reply_of(1, 3, models[1])])
    assert strategy.weights["weight"].tolist() == [[1.0, 6.0]]


def test_it_matches_flowers_own_fedavg_and_keeps_counters_whole():
    training = small_training(JOB)
    seen = record_payloads(training.engine)
    training.run_round()
    ours = training.strategy.weights

    replies = []
    for payload in (payload for way, _, payload in seen if way == "uplink"):
        examples = MetricRecord({"num-examples": decode_count(payload["examples"])})
        content = RecordDict({"arrays": ArrayRecord(read_plain(payload, ours)), "n": examples})
        replies.append(Message(content, reply_to=Message(RecordDict(), 2, "train")))
    flowers = FlowersFedAvg().aggregate_train(1, replies)[0].to_torch_state_dict()

    assert len(set(training.roster.sizes)) > 1
    for name, tensor in ours.items():
        if name.endswith("num_batches_tracked"):
            assert tensor.dtype == torch.int64
        else:
            torch.testing.assert_close(tensor, flowers[name], rtol=1e-6, atol=1e-7)


def test_flowers_own_loop_gives_the_same_model_whatever_the_order_of_replies():
    ours, theirs = small_training(JOB), small_training(JOB)
    finish(ours)
    grid, in_order = theirs.engine, theirs.engine.send_and_receive
    grid.send_and_receive = lambda messages, timeout: in_order(messages)[::-1]
    result = theirs.strategy.start(grid, ArrayRecord(theirs.strategy.weights), num_rounds=3)
    final = dict(result.arrays.to_torch_state_dict())
    torch.testing.assert_close(final, dict(ours.strategy.weights), rtol=0, atol=0)
