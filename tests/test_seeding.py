from dataclasses import replace

import torch

from fl_lightning.seeding import Draw


def test_each_part_of_a_name_gives_another_stream():
    draw = Draw(0, "order", 1, 1, 1)
    changes = [{}, {"seed": 1}, {"purpose": "x"}, {"round": 2}, {"step": 2}, {"client": 2}]
    assert len({replace(draw, **change).for_numpy().random() for change in changes}) == 6


def test_standing_in_for_the_global_generator_leaves_it_as_it_was():
    before = torch.get_rng_state()
    with Draw(0, "dropout").as_default():
        drawn = torch.rand(3)
    assert torch.equal(drawn, torch.rand(3, generator=Draw(0, "dropout").for_torch()))
    assert torch.equal(torch.get_rng_state(), before)
