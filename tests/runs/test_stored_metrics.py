import csv
import io
import json

import pytest

from fl_lightning import InputError
from fl_lightning.runs.folder import RunFolder
from fl_lightning.runs.spreadsheets import parse_number
from tests.runs.stored import AGES, change, original, stored_run


def saved(edit=list, cell=str, delimiter=",", encoding="utf-8"):
    """Return what a spreadsheet does to a file: `edit` changes its lines, `cell` each number."""

    def save(data):
        headings, *lines = csv.reader(data.decode().splitlines())
        table = edit([headings, *([text and cell(text) for text in line] for line in lines)])
        csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(table)
        return text.getvalue().encode(encoding)

    return save


def column_sorted_alone(name):
    def edit(table):
        index = table[0].index(name)
        values = sorted((line[index] for line in table[1:]), key=float, reverse=True)
        for line, value in zip(table[1:], values, strict=True):
            line[index] = value
        return table

    return edit


def with_comma(text):
    return text.replace(".", ",")


EXACT = {
    "sorted": saved(lambda table: [table[0], *table[:0:-1]]),
    "columns moved": saved(lambda table: [line[::-1] for line in table]),
    "notes added": saved(lambda table: [[*line, "a remark"] for line in table]),
    "blank rows": saved(lambda table: [[], table[0], [""] * 8, *table[1:], [], ["Total", "3"]]),
    "decimal commas": saved(cell=with_comma, delimiter=";", encoding="utf-8-sig"),
    "quoted commas": saved(cell=with_comma),
    "thousands": saved(cell=lambda text: f"{json.loads(text):,}"),
    "utf-16": saved(delimiter="\t", encoding="utf-16"),
}
ROUNDED = {
    "two places": saved(cell=lambda text: f"{float(text):.2f}"),
    "scientific": saved(cell=lambda text: f"{float(text):.2E}"),
    "percents": saved(
        cell=lambda text: with_comma(f"{float(text):.1%}" if "." in text else text), delimiter=";"
    ),
}
LOST = {
    "filtered": saved(lambda table: table[:-1]),
    "column deleted": saved(lambda table: [[line[0], *line[2:]] for line in table]),
    "accuracy sorted alone": saved(column_sorted_alone("accuracy")),
    "round sorted alone": saved(column_sorted_alone("round")),
    "deleted": None,
}


def metrics_after(age, edit):
    change(stored_run(age) / "metrics.csv", edit)
    return RunFolder.existing("a").result().metrics


@pytest.mark.parametrize("age", AGES[:2])
@pytest.mark.parametrize("how", ["sorted", "scientific", "bytes sorted alone", *LOST])
def test_the_record_or_the_checkpoint_gives_the_exact_rows(age, how):
    edits = EXACT | ROUNDED | LOST
    edits["bytes sorted alone"] = saved(column_sorted_alone("uplink_bytes"))
    assert metrics_after(age, edits[how]) == original().metrics


@pytest.mark.parametrize("how", EXACT)
def test_a_file_that_kept_its_digits_gives_the_exact_rows(how):
    assert metrics_after(AGES[2], EXACT[how]) == original().metrics


@pytest.mark.parametrize("how", ROUNDED)
def test_a_rounded_file_says_so_and_ends_on_the_exact_accuracy(how, caplog):
    rows = metrics_after(AGES[2], ROUNDED[how])
    assert rows[-1]["accuracy"] == original().accuracy
    for row, exact in zip(rows, original().metrics, strict=True):
        assert row == pytest.approx(exact, rel=0.005, abs=0.00501)
    assert "rounded numbers" in caplog.text


@pytest.mark.parametrize("how", LOST)
def test_a_file_that_lost_figures_is_refused(how):
    with pytest.raises(InputError, match=r"cannot read a/metrics\.csv: "):
        metrics_after(AGES[2], LOST[how])


@pytest.mark.parametrize("age", AGES)
def test_an_edited_summary_gives_no_figure(age):
    change(stored_run(age) / "summary.json", lambda d: d.replace(b'k_bytes": ', b'k_bytes": 1'))
    with pytest.raises(InputError, match=r"summary\.json"):
        RunFolder.existing("a").result()


def test_an_edited_record_is_not_believed():
    change(stored_run() / "record.json", lambda data: data.replace(b'"loss": ', b'"loss": 1'))
    assert RunFolder.existing("a").result().metrics == original().metrics


@pytest.mark.parametrize(
    ("cell", "mark", "value"),
    [
        ("1,2E+11", ",", 1.2e11),
        ("10.212", ",", 10212),
        ("1 234,5", ",", 1234.5),
        ("7 %", ".", 0.07),
    ],
)
def test_numbers_are_read_as_spreadsheets_write_them(cell, mark, value):
    assert float(parse_number(cell, mark)) == value
