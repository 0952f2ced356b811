"""Keeping a number of slots busy until every order has ended."""

import os
from collections import deque
from collections.abc import Generator, Sequence
from multiprocessing.connection import wait
from typing import Any

from fl_lightning.sweeps.slot import Order, Slot


def gpus_of_slots(slots: int, gpus: int) -> list[str | None]:
    """Deal the visible GPUs out. None leaves a slot's environment alone."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(gpus)))
    return [visible.split(",")[slot % gpus].strip() if gpus else None for slot in range(slots)]


def work_through(
    orders: Sequence[Order], gpus: Sequence[str | None]
) -> Generator[tuple[Order, str, Any], None, None]:
    """Yield each order's "began" and its slot's news, with one slot for each of `gpus`.

    A run whose process dies is resumed once. Closing the iterator stops every slot.
    """
    waiting, retried = deque(orders), set()
    slots: list[Slot] = []
    busy: dict[Slot, Order] = {}
    try:
        slots.extend(Slot(gpu) for gpu in gpus[: len(orders)])
        while waiting or busy:
            for slot in slots:
                if waiting and slot not in busy:
                    busy[slot] = waiting.popleft()
                    slot.begin(busy[slot])
                    yield busy[slot], "began", None
            ready = wait([slot.pipe for slot in busy])
            for slot in [slot for slot in busy if slot.pipe in ready]:
                kind, content = slot.news()
                order = busy[slot] if kind in ("rounds", "warning") else busy.pop(slot)
                if kind == "retired":
                    slot.wait()  # its GPU's memory is then free for the next
                    slots.remove(slot)
                    if waiting:
                        slots.append(Slot(slot.gpu))
                    kind = "ended"
                elif kind == "died":
                    slots[slots.index(slot)] = Slot(slot.gpu)
                    kind, content = "ended", f"its process died ({content})"
                    if order.path not in retried:
                        retried.add(order.path)
                        waiting.appendleft(order)
                        kind, content = "warning", f"{content}; resuming it"
                yield order, kind, content
    finally:
        for slot in slots:
            slot.stop()
        for slot in slots:
            slot.wait()
