"""Several differences in one payload, for a client that is several versions behind."""

from collections.abc import Iterable

from fl_lightning.codecs.payload import Payload


def chain(differences: Iterable[Payload]) -> Payload:
    return {
        f"{name}@{link}": data
        for link, difference in enumerate(differences)
        for name, data in difference.items()
    }


def unchain(payload: Payload) -> list[Payload]:
    """Return the differences in a payload, oldest first. Its other parts are left out."""
    links: dict[int, Payload] = {}
    for linked, data in payload.items():
        name, marker, link = linked.rpartition("@")
        if marker and link.isdecimal():
            links.setdefault(int(link), {})[name] = data
    return [links.get(link, {}) for link in range(len(links))]
