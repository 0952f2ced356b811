"""What a report is asked for: by flags, or by a sweep's [report] table."""

import string
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    FiniteFloat,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from fl_lightning.errors import InputError
from fl_lightning.settings.fields import as_text, match_name, one_of
from fl_lightning.settings.tasks import METRICS

MEASURES = (
    *("score", *METRICS, "loss", "worst", "best", "peak", "difference", "at-budget"),
    *("uplink", "downlink", "bytes", "saving", "time", "bytes-to-target", "time-to-target"),
    *("sparsity", "lipschitz"),
)
_NEEDS = {
    "difference": "baseline",
    "at-budget": "budget",
    "bytes-to-target": "target",
    "time-to-target": "target",
}


def _names(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name.strip() for name in text.split(",") if name.strip()))


class ReportOptions(BaseModel):
    """Each is given as text. A field's description says what that text must be."""

    model_config = ConfigDict(frozen=True)

    rows: Annotated[tuple[str, ...], BeforeValidator(_names)] = ()
    columns: Annotated[tuple[str, ...], BeforeValidator(_names)] = ()
    measure: Annotated[tuple[Annotated[str, one_of(*MEASURES)], ...], BeforeValidator(_names)] = (
        Field((), description=f"among {', '.join(MEASURES)}")
    )
    last: int = Field(1, ge=1, description="a number of rounds, 1 or more")
    target: FiniteFloat | None = Field(
        None, description="a score, such as 55% or 0.55 for an accuracy"
    )
    budget: Annotated[ByteSize, Field(gt=0, lt=1e30)] | None = Field(
        None, description="a number of bytes, such as 500kB, 20MB or 1GiB"
    )
    baseline: str | None = None

    @field_validator("target", mode="before")
    @classmethod
    def _as_a_score(cls, text: str, info: ValidationInfo) -> float:
        number, is_share = float(text.removesuffix("%")), bool(info.context)
        number /= 100 if text.endswith("%") or (is_share and number > 1) else 1
        if is_share and not 0 < number <= 1:
            raise ValueError
        return number

    @field_validator("budget", mode="before")
    @classmethod
    def _as_a_whole(cls, text: str) -> str:
        """`ByteSize` reads only the start of a text, so that 2e6 or 1,5MB would be other sizes."""
        number = text.rstrip(string.ascii_letters)
        return f"{float(number):f}{text.removeprefix(number)}"


def read_options(
    given: Mapping[str, Any], spelled: str = "--{}", *, is_share: bool = True
) -> ReportOptions:
    """`spelled` says how an error is to name an option. The score `is_share`, or any number."""
    fields, texts = ReportOptions.model_fields, {}
    for key, value in given.items():
        if (name := match_name(key, fields)) is None:
            raise InputError(f"{spelled.format(key)}: a report takes {', '.join(fields)}")
        texts[name] = as_text(value).strip()
    try:
        options = ReportOptions.model_validate(texts, context=is_share)
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        problem = f"must be {fields[name].description}"
        raise InputError(f"{spelled.format(name)} {texts[name]}: {problem}") from None
    for measure in options.measure:
        if measure in _NEEDS and _NEEDS[measure] not in texts:
            raise InputError(f"{spelled.format('measure')} {measure} needs a {_NEEDS[measure]}")
    return options
