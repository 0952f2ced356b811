import weakref

import torch

from fl_lightning.codecs.trees import dump_tree, load_tree
from fl_lightning.link.store import Store


def test_a_tree_round_trips():
    small = torch.tensor([0.5, -2.0]).to(torch.float8_e4m3fn)
    tree = {"a": [1, 0.1, None, "tensor"], 3: {"bytes": b"\0\1", "none": b""}, "small": small}
    loaded = load_tree(dump_tree(tree))
    assert torch.equal(loaded.pop("small").view(torch.uint8), tree.pop("small").view(torch.uint8))
    assert loaded == tree


def test_a_slot_that_is_put_away_leaves_memory_and_comes_back(tmp_path):
    state, tensor = Store(tmp_path / "client"), torch.arange(5.0)
    alive = weakref.ref(tensor)
    state.put("bit0", {"w": tensor})
    del tensor
    assert alive() is None
    assert state.get("bit0")["w"].tolist() == [0, 1, 2, 3, 4]
    assert Store.loaded(state.dumped()).get("bit0")["w"].tolist() == [0, 1, 2, 3, 4]
