"""The arguments that the mod and the wrapper share, checked and turned into codecs."""

import inspect
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, cast

from pydantic import ValidationError

from fl_lightning.codecs.spec import ModelSpec
from fl_lightning.errors import InputError
from fl_lightning.flower.compression.records import Layout
from fl_lightning.link.coder import Format
from fl_lightning.plugins.construction import construct
from fl_lightning.plugins.loading import resolve
from fl_lightning.plugins.references import is_reference
from fl_lightning.settings.custom_methods import require_codec
from fl_lightning.settings.fields import ConflictError, first_problem, match_name
from fl_lightning.settings.pipeline import CODECS, CodecSettings, Coding, table_class

_OURS: tuple[str, ...] = ("feedback", "statistics")


@dataclass(frozen=True)
class Options:
    name: str
    uplink_coding: Coding
    downlink_coding: Coding
    exact: tuple[str, ...]
    guards_feedback: bool
    """Whether errors are fed back only after a plain mean, as they are by default."""
    is_secure: bool = False

    @classmethod
    def parse(
        cls, codec: Any, settings: Mapping[str, Any], exact: Any, secure: Any = False
    ) -> Self:
        name, own, settings = *_named(codec), dict(settings)
        if not isinstance(secure, bool):
            raise InputError(f"secure = {secure!r}: must be True or False")
        if secure and name not in ("thrift", "float32"):
            raise InputError(f"secure=True works with the codec thrift or float32, not {codec!r}")
        taken = inspect.signature(own).parameters if inspect.isclass(own) else {}
        if "exact" in taken and exact != ():
            settings["exact"], exact = exact, ()
        if own is not None:
            ours = {key: settings.pop(key) for key in {*settings} & {*_OURS} - {*taken}}
            if settings and not inspect.isclass(own):
                raise _not_a_codec(codec)
            own, settings = own(**settings) if inspect.isclass(own) else own, ours
        table = _checked(name, {"feedback": "ef", **settings}, own)
        uplink = table.coding("uplink", own)
        lanes = table_class("downlink", name).model_fields.get("lanes") if name else None
        downlink = replace(uplink, direction="downlink", feedback="ef")
        downlink = replace(downlink, lanes=lanes.default) if lanes else downlink
        return cls(name, uplink, downlink, _patterns(exact), "feedback" not in settings, secure)

    def format_of(self, layout: Layout) -> Format:
        spec = ModelSpec.of(layout.blank)
        return Format.of(spec, self.uplink_coding, self.downlink_coding, seed=0, guards=True)

    @property
    def signature(self) -> int:
        """The same on both sides if they were given the same arguments."""
        coding = self.uplink_coding
        codec = construct(coding.codec, coding.settings)
        plain = sorted(
            (name, value if isinstance(value, str) else float(value))
            for name, value in getattr(codec, "__dict__", {}).items()
            if isinstance(value, int | float | str)
        )
        facts = type(codec).__name__, plain, coding.feedback, coding.codes_statistics, self.exact
        return (zlib.crc32(repr(facts).encode()) ^ self.is_secure) & 0xFFFF


def _named(codec: Any) -> tuple[str, Any]:
    """Return the name of one of our codecs, or else an empty one and the user's object."""
    if isinstance(codec, str) and not is_reference(codec):
        if name := match_name(codec, CODECS):
            return name, None
        raise InputError(f"there is no codec {codec!r}; there are {', '.join(CODECS)}")
    try:
        own = resolve(codec, Path())[1]
    except ValueError as error:
        raise InputError(f"codec = {codec}: {error}") from None
    try:
        require_codec(own)
    except ValueError:
        raise _not_a_codec(codec) from None
    return "", own


def _not_a_codec(codec: Any) -> InputError:
    return InputError(
        f"the codec must be one of {', '.join(CODECS)} or a Codec or ModelCodec class, with its "
        f"settings, or else an instance of one; not {codec!r}"
    )


def _checked(name: str, settings: Mapping[str, Any], own: Any) -> CodecSettings:
    cls = cast(type[CodecSettings], table_class("uplink", name)) if own is None else CodecSettings
    known = [key for key in cls.model_fields if key != "codec"]
    if unknown := [key for key in settings if key not in known]:
        raise InputError(f"{name} has no setting {unknown[0]} here; it takes {', '.join(known)}")
    try:
        return cls(codec=name, **settings).resolved("uplink")
    except ValidationError as error:
        key, problem = first_problem(cls, error)
    except ConflictError as conflict:
        key, problem = conflict.key.partition(".")[2], conflict.problem
    raise InputError(f"{key} = {settings[key]!r}: {problem}")


def _patterns(exact: Any) -> tuple[str, ...]:
    is_several = isinstance(exact, Iterable) and not isinstance(exact, str)
    patterns = list(exact) if is_several else [] if exact is None else [exact]
    if not all(isinstance(pattern, str | int) for pattern in patterns):
        raise InputError(
            f"exact = {exact!r}: must list arrays' names, in which * stands for any text"
        )
    return tuple(sorted(map(str, patterns)))
