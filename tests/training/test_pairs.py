import gzip

import pytest

from fastrnn.errors import InputError
from fastrnn.training import Columns, Pairs, read_pairs
from fastrnn.training.data import table

EXPECTED = Pairs(["Is it red, or blue?", "猫在哪里？"], ["What colour is it?", "NA"], [1, 0])
A, C = EXPECTED.text_a
B, D = EXPECTED.text_b
FORMS = {
    "header": f"text_a\ttext_b\tlabel\n{A}\t{B}\t1\n{C}\t{D}\t0\n",
    "no header": f"{A}\t{B}\t1\n{C}\t{D}\t0",
    "label first": f"1\t{A}\t{B}\t907\n0\t{C}\t{D}\t15\n",
    "index column": f'"","id","question1","question2","is_duplicate"\n"1",0,"{A}","{B}",1\n'
    f'"2",1,"{C}","{D}",0\n',
    "windows": f"\ufeffSentence 1;Sentence 2;LABEL\r\n{A};{B};1,0\r\n;;\r\n\r\n{C};{D};0,0\r\n",
    "title": f'My pairs,,\n\ns1,s2,label\n"{A}",{B},TRUE\n{C},{D},false\n',
    "unknown names": f"left\tright\tverdict\n{A}\t{B}\t1.0\n{C}\t{D}\t0.0\n",
    "repeated header": f"s1\ts2\tlabel\n{A}\t{B}\t1\ns1\ts2\tlabel\n{C}\t{D}\t0\n",
    "json lines": f'{{"sentence1": "{A}", "sentence2": "{B}", "label": true}}\n\n'
    f'{{"label": 0, "sentence2": "{D}", "sentence1": "{C}"}}\n',
}


@pytest.fixture
def read(tmp_path):
    def read(text, *args, **kwargs):
        path = tmp_path / "pairs.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_pairs(path, *args, **kwargs)

    return read


@pytest.mark.parametrize("form", FORMS)
def test_forms(read, form):
    assert read(FORMS[form]) == EXPECTED
    assert read(FORMS[form], labelled=False) == Pairs(EXPECTED.text_a, EXPECTED.text_b)


def test_a_title_without_a_header(read):
    assert read("My pairs\t\t\n" + FORMS["no header"] + ".0E+00") == EXPECTED


def test_half_an_emoji(read):
    assert read('{"q1": "a\\ud83d", "q2": "b", "label": 1}').text_a == ["a?"]


def test_gzip(tmp_path):
    path = tmp_path / "pairs.TSV.GZ"
    packed = gzip.compress(FORMS["header"].encode())
    path.write_bytes(packed)
    assert read_pairs(path) == EXPECTED
    path.write_bytes(packed[:-12])
    with pytest.raises(InputError, match="pairs.TSV.GZ"):
        read_pairs(path)


@pytest.mark.parametrize("separator", ["\t", ","])
def test_a_stray_quote_swallows_nothing(read, separator):
    rows = [['"open', "b?", "1"], ["c", "d", "0"], ['12"', "e", "1"], ['"f', "g", "0"]]
    rows += [['h"', '"i" said j', "1"]]
    pairs = read("".join(separator.join(row) + "\n" for row in rows))
    assert pairs.text_a == [row[0] for row in rows]
    assert pairs.text_b == [row[1] for row in rows]


def test_quoted_line_breaks_and_quotes(read):
    pairs = read('q1,q2,label\n"a\nb",c,1\nd,"say ""e"",\n\nf",0\ng,h,1\n')
    assert pairs == Pairs(["a\nb", "d", "g"], ["c", 'say "e",\n\nf', "h"], [1, 0, 1])


def test_columns_by_name_or_number(read):
    text = "who\task\treply\tspam\tok\nann\ta?\tb!\t0\t1\nbob\tc?\td!\t1\t0\n"
    with pytest.raises(InputError, match="--text-a"):
        read(text)
    with pytest.raises(InputError, match="--label"):
        read(text, Columns("ask", "reply"))
    assert read(text, Columns("Reply", "2", "ok")) == Pairs(["b!", "d!"], ["a?", "c?"], [1, 0])
    with pytest.raises(InputError, match="row 1: no single column 'gold'"):
        read(text, Columns("ask", "reply", "gold"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("q1\tq2\tlabel\na\tb\t1\n\nc\td\tmaybe\n", "row 4: the label 'maybe'"),
        ("Why?\tHow?\t2\nc\td\t1\ne\tf\t0\n", "row 1: the label '2'"),
        ("q1,q2,label\na,b,1\nc,d,\n", "row 3: the label ''"),
        ("q1,q2,label\na,b,1\nc,d,1\ne,f,1,0\n", "row 4: expected 3 columns, found 4"),
        ("id,q1,q2\n0,a,b\n1,c,d\n", "row 1: no single label column.*'id', 'q1', 'q2'"),
        ('{"q1": "a", "q2": "b", "label": 1}\n{"q1": ', "row 2: not one JSON object"),
        ("q1,q2,label\n,a,1\n,b,0\n", "column 1 holds no sentences"),
        ("q1,q2,label\n", "no sentence pairs"),
        ("", "no sentence pairs"),
        ("猫\t狗\t1\n".encode("gbk"), "not UTF-8"),
        pytest.param("a" * 200_000, "row 1: over 100,000 characters", id="long line"),
    ],
)
def test_bad_files(read, text, message):
    with pytest.raises(InputError, match=f"pairs.csv.*{message}"):
        read(text)


def test_size_limit(read, monkeypatch):
    monkeypatch.setattr(table, "MAX_CHARACTERS", 20)
    with pytest.raises(InputError, match="over 20 characters"):
        read(FORMS["header"])
