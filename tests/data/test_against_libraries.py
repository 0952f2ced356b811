"""Ordinary files, each read here and by the library that defines its format."""

import gzip
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageOps
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from fl_lightning.data import tables, text
from fl_lightning.data.federation import load_federation
from fl_lightning.data.sources import read_dataset
from fl_lightning.settings.data import DataSettings
from fl_lightning.settings.reader import read_config
from fl_lightning.tasks.spec import TaskSpec
from tests.tasks.jobs import BASE

ROWS = 24
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=ROWS)
MOMENTS = pd.date_range("2024-03-30 22:00", periods=ROWS, freq="7h")


def cycle(*cells):
    return [cells[row % len(cells)] for row in range(ROWS)]


def table(column):
    return pd.DataFrame({"x": X, "c": column, "y": cycle("no", "yes", "yes")})


def load(name, **settings):
    job = {"name": name, "root": ".", "target": "y", "clients": 1} | settings
    overrides = {f"data.{key}": value for key, value in job.items()}
    return load_federation(read_config("digits", BASE | overrides | {"model.name": "mlp"}))


def assert_same(federation, frame):
    """Compare the test set with scikit-learn's encoding of the table that pandas has read."""
    task, expected = federation.task, []
    assert [each["name"] for each in task.columns] == list(frame.columns.drop("y"))
    for encoding in task.columns:
        column = frame[encoding["name"]]
        if pd.api.types.is_datetime64_any_dtype(column):
            column = (column - column.min()).dt.total_seconds()
        if column.dtype.kind in "iuf":
            numbers = column.to_numpy(float, na_value=np.nan)[:, None]
            expected.append(np.nan_to_num(StandardScaler().fit_transform(numbers)))
            expected += [np.isnan(numbers)] if column.isna().any() else []
        else:
            texts = column.astype(object).map(str, na_action="ignore")
            assert set(encoding["categories"]) == set(texts.dropna())
            one_hot = OneHotEncoder(categories=[encoding["categories"]], handle_unknown="ignore")
            expected.append(one_hot.fit_transform(texts.to_numpy(object)[:, None]).toarray())
    test = federation.held_out["test"]
    np.testing.assert_allclose(test.inputs, np.hstack(expected), atol=1e-5)
    assert [task.classes[label] for label in test.labels] == frame["y"].astype(str).tolist()


DATES = {"parse_dates": ["c"]}
CSV_FILES = {  # the column, how pandas writes it, and what pandas must be told to read it
    "tiny numbers": (X * 1e-12, {}, {}),
    "epoch milliseconds": (1_700_000_000_000 + 997_003 * np.arange(ROWS) ** 2, {}, {}),
    "signed zeros and exponents": (cycle("+1", "-0", "1E3", ".5", "2."), {}, {}),
    "booleans": (cycle(True, False), {}, {}),
    "booleans with gaps": (cycle(True, False, None), {}, {}),
    "numbers with R's gaps": (cycle(1.5, None, 7), {"na_rep": "NA"}, {}),
    "numbers with Stata's gaps": (cycle(1.5, None, 7), {"na_rep": "."}, {"na_values": "."}),
    "categories with R's gaps": (cycle("a", None, "b"), {"na_rep": "NA"}, {}),
    "a category called None": (cycle("None", "Mild"), {}, {"keep_default_na": False}),
    "a few numbers among words": (cycle("0", "1", "2", "3+"), {}, {}),
    "categories that differ in case": (cycle("a", "A", "b"), {}, {}),
    "ranges": (cycle("0-9", "10-19", "20-29"), {}, {}),
    "pairs of numbers": (cycle("1 2", "12 3", "1 23"), {}, {}),
    "scripts": (cycle("東京", "Αθήνα", "القاهرة", "🙂"), {}, {}),
    "commas and quotes": (cycle('5" disk', "a, b", '"c"'), {}, {}),
    "lines within cells": (cycle("a,\nb", "c\r\nd"), {}, {}),
    "hashes and backslashes": (cycle("#1", "C:\\", "\\n"), {}, {}),
    "all in quotes": (cycle("a", "b"), {"quoting": 1}, {}),
    "bars": (cycle("a,b", "c;d"), {"sep": "|"}, {"sep": "|"}),
    "tabs with quoting": (cycle('a "b"', "c\td"), {"sep": "\t"}, {"sep": "\t"}),
    "decimal commas": (X * 1000, {"sep": ";", "decimal": ","}, {"sep": ";", "decimal": ","}),
    "thousands": (cycle("1,200", "15", "3,000,000"), {}, {"thousands": ","}),
    "signs": (cycle("−", "Köln", "±é"), {}, {}),
    "UTF-16": (cycle("é", "ñ"), {"encoding": "utf-16"}, {"encoding": "utf-16"}),
    "Windows-1252": (cycle("café", "€"), {"encoding": "cp1252"}, {"encoding": "cp1252"}),
    "timestamps": (MOMENTS, {}, DATES),
    "timestamps with gaps": (MOMENTS.where(np.arange(ROWS) % 5 > 0), {}, DATES),
    "a twelve-hour clock": (MOMENTS, {"date_format": "%m/%d/%Y %I:%M %p"}, DATES),
    "the day first": (MOMENTS, {"date_format": "%d/%m/%Y %H:%M"}, DATES | {"dayfirst": True}),
    "an offset west": (MOMENTS.tz_localize("Etc/GMT+8"), {}, DATES),
}


@pytest.mark.filterwarnings("ignore:Could not infer format")
@pytest.mark.parametrize(("column", "saving", "reading"), CSV_FILES.values(), ids=CSV_FILES)
def test_a_csv_file_is_what_pandas_reads(column, saving, reading):
    for split in ("train", "test"):
        table(column).to_csv(f"{split}.csv", index=False, **saving)
    assert_same(load("csv"), pd.read_csv("test.csv", **reading))


def _to_jsonl(frame, path):
    frame.to_json(path, orient="records", lines=True, date_format="iso", double_precision=15)


FORMATS = {
    "csv.gz": lambda frame, path: frame.to_csv(path, index=False),
    "jsonl": _to_jsonl,
    "jsonl.gz": _to_jsonl,
    "parquet": lambda frame, path: frame.to_parquet(path),
    "xlsx": lambda frame, path: frame.to_excel(path, index=False, startrow=2, startcol=1),
}


@pytest.mark.parametrize("suffix", FORMATS)
def test_each_format_gives_the_table_that_pandas_wrote(suffix):
    frame = table(MOMENTS).assign(
        count=pd.array(cycle(1, None, 30), "Int64"),
        flag=cycle(True, False),
        town=cycle("Köln", "Bath, Spa", None),
    )
    for split in ("train", "test"):
        FORMATS[suffix](frame, f"{split}.{suffix}")
    assert_same(load(suffix.removesuffix(".gz")), frame)


def test_parquets_shards_and_own_types():
    frame = table(pd.Categorical(cycle("10", "20"))).assign(small=np.float32(X), day=MOMENTS.date)
    frame["y"] = frame["y"].astype("category")
    frame["stay"] = MOMENTS - MOMENTS[0]
    frame[:10].to_parquet("train-00000-of-00002.parquet")
    frame[10:].to_parquet("train-00001-of-00002.parquet")
    frame.to_parquet("test-00000-of-00001.parquet")
    assert_same(load("parquet"), frame.assign(day=MOMENTS.floor("D"), stay=range(ROWS)))


def test_one_instant_is_one_value_on_both_sides_of_summer_time():
    moments = MOMENTS.tz_localize("UTC")
    for split in ("train", "test"):
        table(moments.tz_convert("Europe/Berlin")).to_csv(f"{split}.csv", index=False)
    assert_same(load("csv"), table(moments))


TEXTS = ["  indented", "NA", "007", 'say "no", twice ', "e\u0301\u2028x", "1,5", "null"]
CHATS = [[{"role": "user", "content": t}, {"role": "assistant", "content": "1"}] for t in TEXTS]


def read_texts(monkeypatch, name, **settings):
    """Return the columns of the test set as they are handed to the tokenizer."""
    seen = []
    monkeypatch.setattr(
        tables,
        "language_task",
        lambda _: TaskSpec(0, 0, (), (), (), name="language-model", vocabulary=9),
    )
    monkeypatch.setattr(tables, "packed", lambda documents, _: documents * 2)
    monkeypatch.setattr(text, "_tokenized", lambda texts, *_: seen.append(texts))
    job = {f"data.{key}": value for key, value in settings.items()}
    job |= {"data.name": name, "data.root": ".", "task.name": "language-model"}
    load_federation(
        read_config("digits", BASE | job | {"model.name": "huggingface", "model.checkpoint": "x"})
    )
    return seen[-1]


@pytest.mark.parametrize("suffix", FORMATS)
def test_prompts_responses_and_chats_reach_the_tokenizer_unchanged(suffix, monkeypatch):
    chats = CHATS if suffix.startswith(("jsonl", "parquet")) else list(map(json.dumps, CHATS))
    frame = pd.DataFrame({"prompt": [*TEXTS[:-1], "a\nb"], "reply": list("0123456"), "chat": chats})
    for split in ("train", "test"):
        FORMATS[suffix](frame, f"{split}.{suffix}")
    name = suffix.removesuffix(".gz")
    pairs = read_texts(monkeypatch, name, text="prompt", target="reply")
    assert pairs == [frame.prompt.tolist(), frame.reply.tolist()]
    assert read_texts(monkeypatch, name, messages="chat") == [CHATS]


def test_a_text_file_is_packed_whole_with_its_blank_lines(monkeypatch):
    for split in ("train", "test"):
        Path(f"{split}.txt.gz").write_bytes(
            gzip.compress("\r\n\r\n".join(TEXTS).encode("utf-8-sig"))
        )
    assert read_texts(monkeypatch, "text") == [["\n\n".join(TEXTS)] * 2]


PHOTO = Image.fromarray(RANDOM.integers(256, size=(6, 8, 4), dtype=np.uint8))
RGB = PHOTO.convert("RGB")
TURNED = Image.Exif()
TURNED[274] = 6
IMAGE_FILES = {
    "photo.jpg": (RGB, {}),
    "photo.jfif": (RGB, {}),
    "progressive.JPEG": (RGB, {"progressive": True}),
    "upright.jpg": (RGB, {"exif": TURNED}),
    "print.jpg": (RGB.convert("CMYK"), {}),
    "photo.webp": (RGB, {}),
    "sticker.webp": (PHOTO, {"lossless": True}),
    "photo.bmp": (RGB, {}),
    "photo.ppm": (RGB, {}),
    "photo.tga": (RGB, {}),
    "scan.tiff": (RGB.convert("L"), {"compression": "tiff_lzw"}),
    "fax.png": (RGB.convert("1"), {}),
    "palette.png": (RGB.quantize(8), {}),
    "clip-art.gif": (RGB.quantize(8), {"transparency": 0}),
    "grey-with-alpha.png": (PHOTO.convert("LA"), {}),
    "colour-key.png": (RGB, {"transparency": RGB.getpixel((0, 0))}),
}


def read_images(name, image, **saving):
    for folder in ("train/a", "train/b", "test/a"):
        Path(folder).mkdir(parents=True)
        image.save(Path(folder, name), **saving)
    return read_dataset(DataSettings(name="folder", root=Path())).test.inputs[0].numpy()


@pytest.mark.parametrize("name", IMAGE_FILES)
def test_an_image_is_what_pillow_shows_on_white(name):
    image, saving = IMAGE_FILES[name]
    ours = read_images(name, image, **saving)
    with Image.open(Path("test/a", name)) as opened:
        upright = ImageOps.exif_transpose(opened).convert("RGBA")
    page = Image.new("RGB", upright.size, "white")
    page.paste(upright, mask=upright)
    assert np.abs(np.asarray(page).astype(int) - ours).max() <= 1


def test_a_white_drawing_is_put_on_black():
    alpha = np.asarray(PHOTO)[..., 3]
    drawing = Image.fromarray(np.dstack([np.full_like(alpha, 255), alpha]))
    assert np.array_equal(read_images("chalk.png", drawing)[..., 0], alpha)
