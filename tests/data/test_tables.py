"""A table has one reading, or the command stops and names the flag that decides."""

import io
import unicodedata
import warnings
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from polu_export import PoluError
from polu_export.data.class_names import read_classes
from polu_export.data.open import DataSource
from polu_export.data.options import DataOptions

PETS = ["cat", "dog"] * 4


def png(i):
    Image.new("L", (1, 1), i).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def lay_out(root, picture, files):
    """Eight pictures, whose grey is their number. A table's last line is repeated for each."""
    fields = [
        {"i": i, "back": 7 - i, "pet": pet, "split": "train" if i < 6 else "test", "half": i // 4}
        | {"cat": int(pet == "cat"), "dog": int(pet == "dog"), "held": i >= 6}
        for i, pet in enumerate(PETS)
    ]
    contents = {picture.format(**own): png(own["i"]) for own in fields}
    for name, text in files.items():
        *head, row = text.split("\n")
        rows = [row.format(**own) for own in fields] if "{" in row else [row]
        contents[name] = "\r\n".join([*head, *rows]).encode()
    for name, content in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def read(source, purpose="train", **options):
    """Each picture's label by its number, and what was said."""
    with warnings.catch_warnings(record=True, action="always") as said:
        data = DataSource(source, DataOptions(**options))
        dataset = data.open(purpose)
        data.report_copies(dataset.split)
    greys = [
        Image.open(io.BytesIO(p) if isinstance(p, bytes) else p).getpixel((0, 0))
        for p, _ in dataset.items()
    ]
    labels = [dataset.classes[label] for label in dataset.labels]
    return dict(zip(greys, labels, strict=True)), " ".join(str(w.message) for w in said)


FLAT, BY_CLASS = "images/{i}.png", "{pet}/{i}.png"
ONE_READING = {
    "row numbers": (FLAT, "index,image_id,label\n{back},{i},{pet}"),
    "pandas' index": (FLAT, ",code,kind\n{back},{i},{pet}"),
    "a hash": ("#{i}.png", "# file,label\n#{i}.png,{pet}"),
    "titles": (FLAT, "Made on;2027\n\nid;Class Name\n{i};{pet}"),
    "one-hot": (FLAT, "id,cat,dog\n{i},{cat},{dog}"),
    "a list": (FLAT, "file\tlabels\n{i}.png\t['{pet}']"),
    "a path from above": (FLAT, "file,label\nC:\\Ann\\data\\images\\{i}.png,{pet}"),
    "accents": (unicodedata.normalize("NFD", "é{i}.png"), "file,label\né{i}.png,{pet}"),
    "two folders": ("part{half}/{i}.png", "file,label\n{i}.png,{pet}"),
    "a list of classes": (BY_CLASS, "id,label\n0,cat\n1,dog"),
    "names that repeat": ("{pet}/{half}/x{i}.png", "file,kind\nx{i}.png,{pet}"),
}


@pytest.mark.parametrize("name", ONE_READING)
def test_a_table_with_one_reading(name, tmp_path):
    picture, table = ONE_READING[name]
    assert read(lay_out(tmp_path, picture, {"labels.csv": table}))[0] == dict(enumerate(PETS))


@pytest.mark.parametrize(
    "stray",
    [
        {"metadata.csv": "file_name,license\n{pet}/{i}.png,CC{half}"},
        {"sizes.csv": "file,width,height\n{i}.png,{half},8"},
        {"cat/0.csv": "x,y\n1,2", "test": "a note", "cat/0.CR2": "", "broken.csv": '"\0'},
    ],
)
def test_stray_files_leave_class_folders_alone(stray, tmp_path):
    assert read(lay_out(tmp_path, BY_CLASS, stray))[0] == dict(enumerate(PETS))


@pytest.mark.parametrize(
    ("picture", "name", "table"),
    [
        (FLAT, "a.csv", "file,label,data set\n{i}.png,{pet},{split}"),
        (FLAT, "a.csv", "file,kind,is_valid\n{i}.png,{pet},{held}"),
        ("all/{split}/{i}.png", "all/a.csv", "file,label\n{split}/{i}.png,{pet}"),
        (BY_CLASS, "metadata.csv", "file_name,usage\n{pet}/{i}.png,{split}"),
    ],
)
def test_held_out_pictures_are_never_trained_on(picture, name, table, tmp_path):
    lay_out(tmp_path, picture, {name: table})
    assert read(tmp_path)[0] == dict(enumerate(PETS[:6]))
    assert read(tmp_path, "test")[0] == {6: "cat", 7: "dog"}


def test_a_column_divides_parquet_too(tmp_path):
    cells = {"image": [*map(png, range(8))], "label": PETS, "part": ["train"] * 6 + ["test"] * 2}
    pq.write_table(pa.table(cells), tmp_path / "all.parquet")
    assert read(tmp_path / "all.parquet", "test")[0] == {6: "cat", 7: "dog"}
    assert len(read(tmp_path, split_column="none")[0]) == 8


@pytest.mark.parametrize(
    ("picture", "table", "both", "choice"),
    [
        (FLAT, "a,b,label\n{back},{i},{pet}", "'a' or --image-column 'b'", {"image_column": "b"}),
        (
            FLAT,
            "file,kind,farm\n{i},{pet},x{half}",
            "'kind' or .* 'farm'",
            {"label_column": "kind"},
        ),
        (BY_CLASS, "file,owner\n{i}.png,x{half}", "'owner' .* none", {"label_column": "none"}),
        (BY_CLASS, "file,class\n{i}.png,{half}", "'class' .* none", {"label_column": "none"}),
        (FLAT, "file,label,set\n{i},{pet},{half}", "--split-column", {"split_column": "none"}),
        (FLAT, "id,label,a,b\n{i},{pet},{split},train", "'a' or .* 'b'", {"split_column": "b"}),
    ],
)
def test_two_readings_stop_and_the_flag_decides(picture, table, both, choice, tmp_path):
    lay_out(tmp_path, picture, {"data.csv": table})
    with pytest.raises(PoluError, match=both):
        read(tmp_path)
    assert read(tmp_path, **choice)[0] == dict(enumerate(PETS))


def test_folders_that_may_be_splits_or_classes(tmp_path):
    lay_out(tmp_path / "train", BY_CLASS, {})
    lay_out(tmp_path / "ship", "sail/{i}.png", {})
    with pytest.raises(PoluError, match="--splits or --no-splits"):
        read(tmp_path)
    labels, said = read(tmp_path, splits=True)
    assert (labels, "Left out 8 pictures of ship" in said) == (dict(enumerate(PETS)), True)
    assert DataSource(tmp_path, DataOptions(splits=False)).open("train").classes == (
        "ship",
        "train",
    )


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", b"file,label\n0.png,Cat\n1.png,cat", "'Cat' and 'cat'"),
        ("a.csv", "file,label\n0.png,é".encode("utf-16"), "save it as UTF-8"),
        ("a.csv", b"file,label\n0.png,cat\nlost.png,dog", "'lost.png'.*--skip-unreadable"),
        ("a.csv", b"file,label\n0.png,cat\n1.png,", "1.png has no label"),
    ],
)
def test_what_is_wrong_with_a_table_is_named(name, content, cause, tmp_path):
    (lay_out(tmp_path, FLAT, {}) / name).write_bytes(content)
    with pytest.raises(PoluError, match=cause):
        read(tmp_path)


def test_what_is_left_out_is_counted(tmp_path):
    table = "A title\nfile,label\n0.png,cat\n1.png,dog\n2.png,cat\nlost.png,dog"
    lay_out(tmp_path, FLAT, {"a.csv": table, "images/2.png": "broken", "images/0.dng": ""})
    labels, said = read(tmp_path, skip_unreadable=True)
    assert labels == {0: "cat", 1: "dog"}
    for part in ("5 pictures that a.csv omits", "1 rows above", "lost.png", "2.png", "0.dng"):
        assert part in said


def test_copies_of_training_pictures_are_reported(tmp_path):
    lay_out(tmp_path, "{split}/{pet}/{i}.png", {})
    assert read(tmp_path, "test")[1] == ""
    (tmp_path / "test/cat/9.png").write_bytes(png(0))
    assert "1 of the 3 test pictures are identical" in read(tmp_path, "test")[1]


@pytest.mark.parametrize("encoding", ["utf-8", "cp932"])
def test_names_in_a_zip_are_utf_8_or_refused(encoding, tmp_path):
    name = unicodedata.normalize("NFD", "パン").encode("utf-8") if encoding == "utf-8" else b"\x83p"
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        archive.writestr(f"{'x' * len(name)}/0.png", png(0))
    path.write_bytes(path.read_bytes().replace(b"x" * len(name) + b"/", name + b"/"))
    if encoding == "utf-8":
        assert read(path)[0] == {0: "パン"}
    else:
        with pytest.raises(PoluError, match="unpack it"):
            read(path)


@pytest.mark.parametrize(
    ("folders", "count", "places"),
    [
        (["1", "2"], 2, [0, 1]),
        (["0", "10", "2"], 11, [0, 10, 2]),
        (["ant", "bee"], 2, [0, 1]),
        ([*map(str, range(11))], 11, None),
        (["Bee", "ant"], 2, None),
        (["c10", "c2"], 2, None),
    ],
)
def test_a_model_without_names_is_matched_only_where_all_orders_agree(
    folders, count, places, tmp_path
):
    for name in folders:
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.png").touch()
    dataset = DataSource(tmp_path).open("test")
    if places:
        assert dataset.labels_for(count).tolist() == places
    else:
        with pytest.raises(PoluError, match=r"torchvision.*timm.*--classes"):
            dataset.labels_for(count)
        assert sorted(dataset.labels_for(count, folders)) == list(range(count))


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("dog,1\ncat,0\n", ("cat", "dog")),
        ("{0: 'cat',\n 1: 'dog'}", ("cat", "dog")),
        ("grade 1\ngrade 2", ("grade 1", "grade 2")),
        ("tench, Tinca\ngoldfish, Carassius", ("tench, Tinca", "goldfish, Carassius")),
        ("1 cat\n2 dog", None),
        ("cat 0\ndog 1", None),
        ("id,name\n0,cat\n1,dog", None),
        ('"cat",\n"dog"', None),
    ],
)
def test_a_file_of_class_names_is_understood_or_refused(text, names, tmp_path):
    (path := tmp_path / "names.txt").write_text(text)
    if names:
        assert read_classes(path).names == names
    else:
        with pytest.raises(PoluError, match=r"names\.txt"):
            read_classes(path)
