import io
import re
import subprocess
import sys

import numpy as np
import pytest

import sitegraph as sg
from sitegraph.data.options import DataOptions
from sitegraph.data.readers import read_data


@pytest.fixture
def read(tmp_path):
    def read_json(text, names=("x",), encoding="utf-8"):
        (path := tmp_path / "data.json").write_text(text, encoding=encoding)
        return DataOptions([read_data(path)]).collect_values(names, names)[0]

    return read_json


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"x": [1, 2], "spare": ["a", 1]}', [1, 2]),
        ('{"x": [1, 2.5]}', [1, 2.5]),
        ('{"x": [1, null]}', [1, np.nan]),
        ('{"x": [[1, 2], [3, 4]]}', [[1, 2], [3, 4]]),
        ('{"x": [true, false]}', [True, False]),
        ('{"x": [1, 100000000000000000000000]}', [1, 1e23]),
        ('{"x": []}', []),
        ('{"x": 3}', 3),
        ('{"x": NaN}', np.nan),
        ('{" X ": [1, 2]}', [1, 2]),
        ('[{"x": 1}, {"y": 5}, {"x": 3}]', [1, np.nan, 3]),
    ],
)
def test_json_reader_preserves_values_and_dtypes(read, text, expected):
    inputs = read(text)
    assert list(inputs) == ["x"]
    assert isinstance(inputs["x"], np.ndarray) == isinstance(expected, list)
    np.testing.assert_array_equal(inputs["x"], np.array(expected), strict=True)


def test_json_reader_returns_ragged_lists_as_lists_of_arrays(read):
    assert [row.tolist() for row in read('{"x": [[1], [2, 3]]}')["x"]] == [[1], [2, 3]]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_reader_accepts_windows_encodings(read, encoding):
    assert read('{"x": 3}\r\n', encoding=encoding) == {"x": 3}


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("", "not JSON"),
        ('{\n"x": [1,,]}', "data.json:2:"),
        ("[1, 2]", "must be an object"),
        ('{"x": 1, "x": 2}', "appears twice"),
        ('{"x": [1, "n/a"]}', "'n/a'"),
        ('{"xs": 1}', "did you mean `xs`"),
        ('{"X": 1, "x ": 2}', "could be the input `x`"),
        pytest.param("[" * 100_000, "not JSON", id="deep"),
    ],
)
def test_json_error_names_file_and_cause(read, text, phrase):
    with pytest.raises(sg.Error, match=re.escape(phrase)) as caught:
        read(text)
    assert "data.json" in str(caught.value)


def read_inputs(tmp_path, content, names=("x", "y"), file="data.csv", decimal=None):
    (path := tmp_path / file).write_bytes(content.encode() if isinstance(content, str) else content)
    return DataOptions([read_data(path, decimal)]).collect_values(names, names)[0]


def assert_inputs_equal(inputs, **expected):
    assert inputs.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_array_equal(inputs[name], np.array(values), strict=True)


REFERENCE_CSV = "x,y,town\n1,-0.5,Zürich\n20,1234.25,Genève\n3,,Köln\n"
CSV_VARIANTS = {
    "clean": REFERENCE_CSV,
    **{encoding: REFERENCE_CSV.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")},
    "windows": REFERENCE_CSV.replace("\n", "\r\n"),
    "old mac": REFERENCE_CSV.replace("\n", "\r"),
    "tabs": REFERENCE_CSV.replace(",", "\t"),
    "semicolons": REFERENCE_CSV.replace(",", ";"),
    "decimal commas": REFERENCE_CSV.replace(",", ";").replace(".", ","),
    "thousands": REFERENCE_CSV.replace(",", ";").replace(".", ",").replace("1234", "1.234"),
    "quoted thousands": REFERENCE_CSV.replace("1234.25", '"1,234.25"'),
    "header": REFERENCE_CSV.replace("x,y", " X ,Y "),
    "empty rows": REFERENCE_CSV.replace("\n20", "\n\n,,\n  \n20") + ",,\n\n",
    "title": "Survey of 2020, second wave\n\n" + REFERENCE_CSV,
    "padded title": "y,,\n,,\n" + REFERENCE_CSV,
    "trailing separator": REFERENCE_CSV.replace("\n", ",\n"),
    "row names": '"","x","y"\n"1",1,-0.5\n"2",20,1234.25\n"3",3,NA\n',
    **{marker: REFERENCE_CSV.replace(",,", f",{marker},") for marker in ("NA", "n/a", "#N/A", "NULL", ".", "-")},
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_reader_is_invariant_to_dialect(tmp_path, variant):
    assert_inputs_equal(read_inputs(tmp_path, CSV_VARIANTS[variant]), x=[1, 20, 3], y=[-0.5, 1234.25, np.nan])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x\n1,5\n2\n", [1.5, 2]),
        ('x\n1\n""\n  \n2\n""\n\n', [1, np.nan, 2, np.nan]),
        ("x,y\n1.234,1\n2.500,2\n", [1.234, 2.5]),
        ("x;y\n1,234;1\n2,500;2\n", [1.234, 2.5]),
        ("x;y\n1.234;1,5\n17;2\n", [1234, 17]),
        ("x,y\nTRUE,1\nfalse,2\n", [True, False]),
        ("x,y\n9007199254740993,1\n", [2**53 + 1]),
        ("x,y\nnone,1\nlow,2\nNA,3\n", ["none", "low", None]),
    ],
)
def test_csv_reader_parses_cells(tmp_path, text, expected):
    assert_inputs_equal(read_inputs(tmp_path, text, ["x"]), x=expected)


def test_decimal_option_resolves_ambiguous_mark(tmp_path):
    assert_inputs_equal(read_inputs(tmp_path, "x;y\n1.200;1\n", ["x"], decimal=","), x=[1200])
    assert_inputs_equal(read_inputs(tmp_path, "x;y\n1.200;1\n", ["x"], decimal="."), x=[1.2])


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        ("", "is empty"),
        (bytes(range(256)), "not plain text"),
        ("x,y\n", "no rows"),
        ("x;y\n1.200;1\n3;2\n", ":2: `x` has '1.200', which may be 1.2 or 1200"),
        ('x,y\n"1,200",1\n3,2\n', "--decimal"),
        ("x;y\n1,5;1\n2.5;2\n", ":3: `x` has '2.5', whose decimal mark disagrees"),
        ("x,y\nkg,m\n1,2\n3,4\n", ":2: `x` has 'kg'"),
        ("x,y\n1,2\n3,4,5\n6,7\n", ":3: the header on line 1 has 2 columns"),
        ("x,y\n1,2\n3,4\n5\n", ":4: the header"),
        ('x,y\n1,2\n3,"4\n5,6\n', ":3: this row is not CSV"),
        ("id,x,y\na,1,2\nb,3,4\nTotal,4,6\n", ":4: the last row"),
        ("x,y,x\n1,2,3\n", "appears twice"),
        ("x,y\n1,2\n\nx,y,z\n3,4,5\n", "lines 1 and 4 each start a table"),
        ("Title\nx,Y obs,z\n1,2,3\n", "input `y`; did you mean `Y obs`?"),
    ],
)
def test_csv_reader_rejects_ambiguous_table(tmp_path, content, phrase):
    with pytest.raises(sg.Error, match=re.escape(phrase)):
        read_inputs(tmp_path, content)


class Unpicklable:
    def __reduce__(self):
        return pytest.fail, ("the archive was unpickled",)


def test_npz_reader_widens_integers_and_never_unpickles(tmp_path):
    np.savez(stored := io.BytesIO(), x=np.array([255], np.uint8), y=2.5, z=np.array([Unpicklable()]))
    assert_inputs_equal(read_inputs(tmp_path, stored.getvalue(), file="a.npz"), x=[255], y=2.5)
    with pytest.raises(sg.Error, match="`z` holds Python objects"):
        read_inputs(tmp_path, stored.getvalue(), ["z"], "a.npz")
    with pytest.raises(sg.Error, match=r"not a complete \.npz"):
        read_inputs(tmp_path, stored.getvalue()[:200], file="a.npz")


def test_json_reader_does_not_import_csv_libraries(tmp_path):
    (tmp_path / "a.json").write_text("{}")
    code = "import sys, pathlib, sitegraph.data.readers as d; d.read_data(pathlib.Path('a.json')); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).split()
    assert "sitegraph.data.csv_reader" in modules and not {"chardet", "clevercsv"} & set(modules)


def encode_inputs(body, levels=None, **values):
    source = f"def m(g, h):\n a = sample('a', dist.Normal(np.zeros(3), 1))\n {body}"
    settings = {"g": ["b", "c", "b"], "h": ["c", "a", "c"], **values}
    return DataOptions([], settings, levels or {}).build_inputs(["g", "h"], ["g"], lambda: sg.analyze(source).model_ir)


def format_observation(expression):
    return f"observe('y', dist.Normal({expression}, 1), 0.0)"


@pytest.mark.parametrize(
    ("body", "options", "g", "labels"),
    [
        (format_observation("a[g]"), {}, [0, 1, 0], {"g": "bc"}),
        (f"for i in range(len(g)): {format_observation('a[int(g[i])]')}", {}, [0, 1, 0], {"g": "bc"}),
        (format_observation("a[g] - (2 * a)[h]"), {}, [1, 2, 1], {"g": "abc", "h": "abc"}),
        (
            format_observation("a[g] + sample('b', dist.Normal(np.zeros(2), 1))[h]"),
            {},
            [0, 1, 0],
            {"g": "bc", "h": "ac"},
        ),
        (format_observation("a[g] - a[h]"), {"h": "c"}, [0, 1, 0], {"g": "bc"}),
        (format_observation("a[g]"), {"levels": {"g": ["c", "x", "b"]}}, [2, 0, 2], {"g": "cxb"}),
        (format_observation("a[g]"), {"g": [2.0, 0.0]}, [2, 0], {}),
        (format_observation("a * g"), {"levels": {"g": ["c", "b"]}}, [1, 0, 1], {}),
        (format_observation("a * (g == 'b')"), {}, ["b", "c", "b"], {}),
        (format_observation("{'b': a[0], 'c': a[1]}[g[0]]"), {}, ["b", "c", "b"], {}),
        (f"for j in range(9): {format_observation('np.sum(a[g == j])')}", {}, [0, 1, 0], {"g": "bc"}),
        (
            format_observation("[sample(('b', j), dist.Normal(0, 1)) for j in range(2)][g[0]]"),
            {},
            [0, 1, 0],
            {"g": "bc"},
        ),
        (
            format_observation("{k: sample(('d', k), dist.Normal(0, 1)) for k in h}[g[0]]"),
            {"h": [*"cab"]},
            [*"bcb"],
            {},
        ),
        ("observe('g', dist.Bernoulli(0.5), g)", {"g": ["Yes", None, "Yes"]}, [1, np.nan, 1], {}),
        ("observe('g', dist.Categorical(sample('p', dist.Dirichlet(np.ones(2)))), g)", {}, [0, 1, 0], {}),
    ],
)
def test_encoding_follows_input_usage(body, options, g, labels):
    inputs = encode_inputs(body, **options)
    np.testing.assert_array_equal(inputs.values["g"], np.array(g), strict=True)
    assert {name: "".join(order) for name, order in inputs.labels.items()} == labels


@pytest.mark.parametrize(
    ("body", "options", "phrase"),
    [
        (format_observation("a * g"), {}, "uses it as a number"),
        (format_observation("g"), {}, "uses it as a number"),
        (format_observation("a[g] + g"), {}, "uses it as a number"),
        (format_observation("a[g - 1]"), {}, "uses it as a number"),
        (format_observation("a * (g == 1)"), {}, "uses it as a number"),
        (format_observation("np.where(g, a, 0)"), {}, "uses it as a number"),
        (format_observation("a[g] + np.mean(g)"), {}, "gives it to `mean`"),
        (format_observation("a[g]"), {"g": ["b", None]}, "entry 1, is missing"),
        (format_observation("a[g]"), {"levels": {"g": ["b", "cc"]}}, "did you mean `cc`"),
        ("observe('g', dist.Poisson(1), g)", {}, "uses it as a number"),
        ("observe('g', dist.Bernoulli(0.2), g)", {}, "--levels g=b,c"),
        ("observe('g', dist.Categorical([0.2, 0.8]), g)", {}, "the order matters"),
    ],
)
def test_encoding_rejects_numeric_use_of_text(body, options, phrase):
    with pytest.raises(sg.Error, match=re.escape(phrase)):
        encode_inputs(body, **options)


def test_encoding_warns_about_ambiguous_levels(capsys):
    encode_inputs(format_observation("(a[:2] + h)[g]"), g=["Ab", "ab", "ab"], h=[0.5, 1.5])
    err = capsys.readouterr().err
    assert "both 'Ab' and 'ab'" in err and "`h` has as many entries as `g` has groups" in err
