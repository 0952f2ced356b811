import os
import weakref

import numpy as np
import pytest
import torch

from fl_lightning.codecs.trees import dump_tree, load_tree
from fl_lightning.link.store import Scratch, Store, Stored, join_state, split_state


def test_a_tree_round_trips():
    small = torch.tensor([0.5, -2.0]).to(torch.float8_e4m3fn)
    tree = {"a": [1, 0.1, None, "tensor"], 3: {"bytes": b"\0\1", "none": b""}, "small": small}
    loaded = load_tree(dump_tree(tree))
    assert torch.equal(loaded.pop("small").view(torch.uint8), tree.pop("small").view(torch.uint8))
    assert loaded == tree


@pytest.mark.parametrize("make", [np.asarray, torch.tensor, lambda x: torch.tensor(x).bfloat16()])
def test_a_slot_that_is_put_away_leaves_memory_and_comes_back(tmp_path, make):
    store, values = Store(Scratch(tmp_path)), make(np.arange(1024.0).reshape(32, 32) % 99).T
    alive, expected = weakref.ref(values), values.tolist()
    store.put("bit0", {"w": values, "code": [bytes(range(256)) * 8, None]})
    del values
    assert alive() is None
    for held in (store.get("bit0"), Store.loaded(store.dumped()).get("bit0")):
        assert (held["w"].tolist(), held["code"]) == (expected, [bytes(range(256)) * 8, None])


def test_the_scratch_file_has_no_name_and_reuses_what_is_dropped(tmp_path):
    store = Store(scratch := Scratch(tmp_path))
    for turn in range(20):
        store.put(f"slot{turn % 3}", np.full(1000, turn))
    assert [store.get(f"slot{n}")[0] for n in range(3)] == [18, 19, 17]
    assert scratch.file.seek(0, os.SEEK_END) < 4.2 * 8000
    assert not list(tmp_path.iterdir())


def test_a_model_in_two_places_is_saved_once_and_comes_back_as_one():
    model = Stored.of([("w", np.arange(500.0)), ("b", np.ones(2))], Scratch())
    outline, entries = split_state({"first": model, "copies": {3: [model, 7]}})
    state = join_state(load_tree(dump_tree(outline)), entries, None)
    assert len(entries) == 2
    assert state["copies"][3] == [state["first"], 7]
    assert state["first"]["w"].tolist() == list(range(500))


def test_many_arrays_are_put_away_in_slots_of_a_bounded_size():
    store, arrays = Store(Scratch()), {str(i): np.full(2**20, i, "f4") for i in range(10)}
    store.put_in_parts("moments", arrays)
    assert max(map(len, store.dumped().values())) < 2**24 + 1000
    parts = list(Store.loaded(store.dumped()).pop_parts("moments"))
    assert [int(x[0]) for part in parts for x in part.values()] == list(range(10))
    assert len(list(store.pop_parts("moments"))) == 3
    assert not store.slots
