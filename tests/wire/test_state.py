import weakref

import torch

from fl_lightning.codecs.trees import dump_tree, load_tree
from fl_lightning.wire.state import ClientState


def test_a_tree_round_trips():
    small = torch.tensor([0.5, -2.0]).to(torch.float8_e4m3fn)
    tree = {"a": [1, 0.1, None, "tensor"], 3: {"bytes": b"\0\1", "none": b""}, "small": small}
    loaded = load_tree(dump_tree(tree))
    assert torch.equal(loaded.pop("small").view(torch.uint8), tree.pop("small").view(torch.uint8))
    assert loaded == tree


def test_a_stowed_slot_leaves_memory_and_comes_back(tmp_path):
    state, tensor = ClientState(tmp_path / "client"), torch.arange(5.0)
    alive = weakref.ref(tensor)
    state.spill_to_disk("bit0", {"w": tensor})
    del tensor
    assert alive() is None
    assert state.get("bit0")["w"].tolist() == [0, 1, 2, 3, 4]
    assert ClientState.from_record(state.to_record()).get("bit0")["w"].tolist() == [0, 1, 2, 3, 4]
