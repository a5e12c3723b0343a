import gzip

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastrnn.errors import InputError
from fastrnn.training import Columns, Pairs, read_pairs
from fastrnn.training.data import table
from fastrnn.training.data.pairs import find_pairs
from fastrnn.training.data.sentences import read_sentences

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
        (b"\x00\x01\xff" * 9, "--encoding"),
        pytest.param("a" * 200_000 + ",b,1", "row 1: column 1 has over 100,000", id="long cell"),
        ("s1,s2,score,reviewed\na,b,4.5,0\nc,d,0.2,1\n", "--label"),
        ("s1,s2,reviewed\na,b,0\nc,d,1\n", "--label"),
        ("a?,b?,4.5,0\nc?,d?,0.2,1\n", "--label"),
        ("s1,s2,label\na,b,same\nc,d,other\n", "row 2: the label 'same'.*--positive"),
        ('{"q1": "a", "q2": "b", "label": 1}\n{"q2": "b", "label": 1}', "row 2: 'q1' is missing"),
        ('{"q1": {"text": "a"}, "q2": "b", "label": 1}', "'q1' holds .*which is not text"),
        ('[{"q1": "a", "q2": "b", "label": 1},\n', "line 2: bad JSON"),
        (b"PK\x03\x04 cut short", "zip"),
        (b"PAR1 damaged PAR1", "Parquet"),
    ],
)
def test_bad_files(read, text, message):
    with pytest.raises(InputError, match=f"pairs.csv.*{message}"):
        read(text)


def test_size_limit(read, monkeypatch):
    monkeypatch.setattr(table, "MAX_BYTES", 20)
    with pytest.raises(InputError, match="over 20 bytes"):
        read(FORMS["header"])


FRAME = pd.DataFrame(vars(EXPECTED))
cells = st.lists(st.sampled_from([*',;|\t\n" a1{[#\\é', "\r\n", "b c", "NA"]), max_size=6)
sentences = cells.map(lambda parts: "".join(parts).strip() or "z")


@settings(max_examples=300)
@given(
    rows=st.lists(st.tuples(sentences, sentences, st.integers(0, 1)), min_size=1, max_size=5),
    separator=st.sampled_from(",\t;|"),
    quoting=st.integers(0, 2),
    index=st.booleans(),
    labelled=st.booleans(),
)
def test_what_pandas_writes_reads_back(tmp_path_factory, rows, separator, quoting, index, labelled):
    frame = pd.DataFrame(rows, columns=FRAME.columns).iloc[:, : 2 + labelled]
    path = tmp_path_factory.getbasetemp() / "written.csv"
    frame.to_csv(path, sep=separator, quoting=quoting, index=index)
    assert read_pairs(path, labelled=labelled) == Pairs(*(frame[name] for name in frame))


ORIENTS = "records", "columns", "index", "split", "table", "values"
WRITERS = {
    **{f"{o}.json": lambda path, o=o: FRAME.to_json(path, orient=o, indent=1) for o in ORIENTS},
    **{f"{e}.csv": lambda path, e=e: FRAME.to_csv(path, encoding=e) for e in ("utf-16", "gbk")},
    "nameless.csv": lambda path: pd.DataFrame(FRAME.to_numpy()).to_csv(path),
    "pairs.parquet": FRAME.to_parquet,
    "pairs.xlsx": lambda path: FRAME.to_excel(path, startrow=2, startcol=1),
}


@pytest.mark.parametrize("name", WRITERS)
def test_formats(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert read_pairs(tmp_path / name) == EXPECTED


def test_frames_and_arrays():
    for source in (FRAME, FRAME.to_numpy(), FRAME.to_dict("list"), FRAME.to_numpy().tolist()):
        assert read_pairs(source) == EXPECTED
    assert Pairs(FRAME.text_a, FRAME.text_b.to_numpy(), FRAME.labels).digest() == EXPECTED.digest()


def test_encodings(read):
    text = "q1;q2;label\n" + "a;b;0\n" * 50_000 + "It’s 5 €;Où ?;1"
    for encoding in ("cp1252", "utf-8"):
        assert read(text.encode(encoding)).text_a[-1] == "It’s 5 €"
    assert read("Πού;b;1".encode("cp1253"), Columns(encoding="cp1253")).text_a == ["Πού"]


def test_sheets(tmp_path):
    with pd.ExcelWriter(tmp_path / "two.xlsx") as book:
        FRAME[::-1].to_excel(book, sheet_name="old")
        FRAME.to_excel(book, sheet_name="new")
    with pytest.raises(InputError, match="'old', 'new' with --sheet"):
        read_pairs(tmp_path / "two.xlsx")
    assert read_pairs(tmp_path / "two.xlsx", Columns(sheet="New")) == EXPECTED


@pytest.mark.parametrize("header", ["", "s1\ts2\tlabel\n"])
def test_labels_that_are_words(read, header):
    text = f"{header}{A}\t{B}\tDuplicate\n{C}\t{D}\tdifferent\n"
    assert read(text, Columns(positive="duplicate")) == EXPECTED
    with pytest.raises(InputError, match="no label is 'same'"):
        read(text, Columns(label="3", positive="same"))
    with pytest.raises(InputError, match="the label 'unsure'"):
        read(text + "a\tb\tunsure\n", Columns(positive="duplicate"))


def test_a_first_row_that_may_be_a_header_is_asked_about(read, caplog):
    text = "old_title,new_title\nIs it open?,Has it opened?\n"
    with pytest.raises(InputError, match="--header or --no-header"):
        read(text, labelled=False)
    with caplog.at_level("INFO", "fastrnn.training"):
        sizes = [len(read(text, Columns(header=h), labelled=False)) for h in (True, False)]
    assert sizes == [1, 2] and "text_a is 'old_title', text_b is 'new_title'" in caplog.text


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.txt", "Hi, team\n\nWell, no\n"),
        ("list.txt", "Question\nHi, team\nWell, no\n"),
        ("list.csv", 'text\n"Hi, team"\n"Well, no"\n'),
        ("list.csv", 'ticket_id,author,question\n7,ann,"Hi, team"\n8,bo,\n9,cy,"Well, no"\n'),
        ("list.json", '["Hi, team", "Well, no"]'),
        ("pairs.txt", "Hi, team\tWell, no\t1\nWell, no\tHi, team\t1\n"),
    ],
)
def test_single_sentences(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert read_sentences(tmp_path / name, Columns(), None).texts == ["Hi, team", "Well, no"]


@pytest.mark.parametrize(
    ("text", "options", "count"),
    [
        ("How do I pay?,Where is it?\nQuestion,Refund\nWhy not?,How so?\n", {}, 3),
        (
            "Why?,How?,other\nReset it,Do it,duplicate\nWho?,What?,other\n",
            {"positive": "duplicate"},
            3,
        ),
        ('s1,s2,label\n"my screen,b,1\nc,d,0\nit is 27",e,1\nf,g,0\n', {}, 4),
        ("Ticket No.,Old subject,New subject\n1,Why?,How?\n2,Who?,What?\n", {}, 2),
        ("Old,New,Duplicate?\nWhy?,How?,1\n", {"label": "Duplicate?"}, 1),
        ("source,target,label\nWhy?,How?,1\n", {"label": None}, 1),
        ('s1,s2,log\na,b,"' + "x," * 99_000 + '"\n', {}, 1),
    ],
    ids=range(7),
)
def test_no_row_is_lost_or_gained(read, text, options, count):
    assert len(read(text, Columns(**options), labelled=bool(options))) == count


@pytest.mark.parametrize(
    "lines",
    [
        ["Hi, I lost it", "First, my card broke", "Question, how do I pay?"],
        ["你好,我的订单在哪里", "请问,怎么退款"],
        ["It cost 1,200", "I paid 3,400"],
        ['{"error": 500} shows up', "[[1]] card lost"],
        ["[[1]] card lost", "Question", "Refund"],
    ],
)
def test_a_plain_list_stays_whole(tmp_path, lines):
    (tmp_path / "list.txt").write_text("\n".join(lines), "utf-8")
    assert read_sentences(tmp_path / "list.txt", Columns(), None).texts == lines


def test_a_table_of_tickets_is_not_taken_for_pairs(tmp_path):
    path = tmp_path / "tickets.csv"
    path.write_text(
        "id,subject,kind,is_duplicate\n1,Why?,Task,0\n2,Refund,Question,1\n3,Why?,Task,1\n"
    )
    with pytest.raises(InputError, match="--text"):
        read_sentences(path, Columns(), None)
    assert read_sentences(path, Columns(), "subject").texts == ["Why?", "Refund", "Why?"]


@pytest.mark.parametrize("orient", ["index", "columns"])
def test_json_with_ids_for_an_index(tmp_path, orient):
    FRAME.set_axis(["T-1", "T-2"]).to_json(tmp_path / "pairs.json", orient=orient)
    pairs, layout, used = find_pairs(tmp_path / "pairs.json", Columns(), True)
    assert pairs == EXPECTED and layout.others(used) == [("index", ["T-1", "T-2"])]
