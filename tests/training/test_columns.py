import math

import pytest

from fastrnn.errors import InputError
from fastrnn.training import read_columns


@pytest.mark.parametrize(
    "content",
    [
        'name,other,size\n"a, b",x,1.5\nc,y,\n',
        "Sizes in 2020\n\nSIZE;Name\n1,5;a, b\n\nSIZE;Name\n;c\n",
        '{"name": "a, b", "size": 1.5}\n{"name": "c"}\n',
    ],
)
def test_forms_of_a_table(tmp_path, content):
    (path := tmp_path / "table").write_text(content)
    columns = read_columns(path, ["name"], numbers=["size"])
    assert columns["name"] == ["a, b", "c"]
    assert columns["size"][0] == 1.5 and math.isnan(columns["size"][1])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "found no rows"),
        ("name,size\n", "no rows under"),
        ("name,weight\na,1\n", "expected a header with name, size"),
        ("name,size\na,1\nb,c,2\n", "row 3: expected 2 columns"),
        ("name,size\na,big\n", "row 2, size: 'big'"),
        ("name;size\na;1,234\n", "decimals or thousands"),
        ("name;size\na;950\nb;1.200\n", "'1.200' may mark decimals or thousands"),
        ("name;size\na;0.5\nb;1,5\n", "'1,5' is not a plain number with the decimal mark '.'"),
    ],
)
def test_a_bad_table_names_the_cause(tmp_path, content, message):
    (path := tmp_path / "table").write_text(content)
    with pytest.raises(InputError, match=message):
        read_columns(path, ["name"], numbers=["size"])


def test_a_line_break_after_a_quoted_separator(tmp_path):
    (path := tmp_path / "table").write_text('text,kind\n"a, b\n",x\n"c, d",y\n')
    assert read_columns(path, ["text", "kind"]) == {"text": ["a, b", "c, d"], "kind": ["x", "y"]}


@pytest.mark.parametrize(
    ("content", "decimal", "expected"),
    [
        ("a;b\n12,5;1.200\n", None, 1200),
        ("a;b\n12.5;1.200\n", None, 1.2),
        ("a,b\n12,1.200\n", None, 1.2),
        ("a;b\n12;1.200\n", ",", 1200),
        ('a,b\n12,"1,200.5"\n', None, 1200.5),
    ],
)
def test_the_other_numbers_settle_the_decimal_mark(tmp_path, content, decimal, expected):
    (path := tmp_path / "table").write_text(content)
    assert read_columns(path, [], ["a", "b"], decimal=decimal)["b"] == [expected]
