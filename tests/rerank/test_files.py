"""Reading files as people save them, and writing runs."""

import gzip

import pytest

from ramet import InvalidInputError, RametError
from ramet.rerank.files.texts import read_entries
from ramet.rerank.files.trec import read_qrels, read_run, write_run

TEXTS = {"1": 'Café "open", they said', "2": "", "3": '"Stray quote', "4": "last"}


@pytest.fixture(params=["plain", "windows", "gzip"])
def save(request, tmp_path):
    def write(text):
        if request.param == "windows":
            text = "\ufeff" + text.replace("\n", "\r\n") + "\r\n\t\t\r\n"
        path = tmp_path / ("file.gz" if request.param == "gzip" else "file")
        path.write_bytes(gzip.compress(text.encode()) if path.suffix else text.encode())
        return path

    return write


def read_texts(path):
    return {entry.id: entry.text for entry in read_entries(path, {*"12345"})}


@pytest.mark.parametrize(
    "text",
    [
        '{"_id": "1", "title": "Café", "text": "\\"open\\", they said"}\n{"_id": 2, "text": ""}\n'
        '{"id": "3", "contents": "\\"Stray quote"}\n{"_id": "4", "title": null, "text": "last"}',
        '1\tCafé "open", they said\n2\t\n3\t"Stray quote\n4\tlast\nunwanted\t"\n',
        '1\t"Café ""open"", they said"\t\n"2"\t""\t\n3\t"""Stray quote"\t\n"4"\t"last"\t\n',
        'Text\tDoc ID\ttitle\n"open", they said\t1\tCafé\n\t2\n"Stray quote\t3\nlast\t4\n',
        'id;text\n1;"Café ""open"", they said"\n2;\n3;"""Stray quote"\n4;last\n',
    ],
)
def test_texts(save, text):
    assert read_texts(save(text)) == TEXTS


def test_a_header_below_a_title_still_names_the_columns(save):
    assert read_texts(save("Report\t\t\nid\turl\ttext\n1\ta.org\tone\n")) == {"1": "one"}


def test_cells_with_line_breaks_and_tabs(save):
    text = '1\t"one\n""two""\nthree"\n2\t"opens\n3\tcloses"\n4\t"a\tb"\n5\t"'
    expected = {"1": 'one\n"two"\nthree', "2": '"opens', "3": 'closes"', "4": "a\tb", "5": '"'}
    assert read_texts(save(text)) == expected


@pytest.mark.parametrize(
    "text",
    [
        "q Q0 c 3 1e-1 t\nq Q0 b 2 7 t\n q\tQ0  a 1 7.0 t \n",
        "q\tb\t2\nq\tc\t10\nq\ta\t1\n",
        '"qid","docid","rank"\n"q","a","1"\n"q","b","2.0"\n"q","c","3"\n',
        "qid,docno,docid,rank,query,passage\nq,a,7,0,why so,A\nq,b,8,1,why so,B\nq,c,9,2,why so,\n",
        "Query ID\tDoc ID\tScore\t\nq\tc\t1\t\nq\tb\t2\t\nq\ta\t3\t\n",
    ],
)
def test_runs(save, text):
    assert list(read_run(save(text))["q"].best_first()) == ["a", "b", "c"]


@pytest.mark.parametrize(
    "text",
    [
        "q 0 a 2\nq Q0 b -1\n",
        "note,rel,doc_id,qid\nso so,2,a,q\n,-1,b,q\n",
        "query-id\tcorpus-id\tscore\nq\ta\t2\nq\tb\t-1\n",
    ],
)
def test_qrels(save, text):
    assert read_qrels(save(text)) == {"q": {"a": 2, "b": -1}}


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        (read_texts, "x\ta\n\n1\tb\nx\tc\n", "line 4: duplicate id 'x', first on line 1"),
        (read_texts, "1\ta\nno tab\n", "line 2: expected an id"),
        (read_texts, "1\ta\n\tb\n", "line 2: the id is empty"),
        (read_texts, "id\ttext\n1\ta\tb\n", "line 2: 3 columns"),
        (read_texts, '{"_id": "1", "text": "a"}\n{"_id": "2", "te', "line 2: expected one whole"),
        (read_texts, '[{"_id": "1", "text": "a"}]', "line 1: expected one JSON object a line"),
        (read_texts, '{"_id": "1"}', "line 1: there is no text"),
        (read_texts, '{"_id": null, "text": ""}', "line 1: the id must be"),
        (read_texts, '{"_id": "1", "text": 7}', "line 1: the title and text must be strings"),
        (read_texts, '{"_id": "1", "text": "\\ud83d"}', "line 1: the text is not valid Unicode"),
        (read_run, "q a 1\nr a 1\nq a 2\n", "line 3: duplicate document 'a' for query 'q'"),
        (read_run, "q Q0 a 1 2 t\nq a 1\n", "line 2: expected 'query Q0 document rank score tag',"),
        (read_run, "q Q0 a 1 nan t\n", "line 1: the score 'nan' is not a number"),
        (read_run, "q Q0 a 1 1,5 t\n", "line 1: the score '1,5' is not a number"),
        (read_run, "q a 7.5\n", "line 1: the rank '7.5' is not a whole number"),
        (read_run, "qid docid rank\n", "has only a header"),
        (read_run, "\n", "is empty"),
        (read_qrels, "q 0 a 1\nq 0 a 0\n", "line 2: duplicate document"),
        (read_qrels, "qid docid rel\nq a\n", "line 2: the grade '' is empty"),
        (read_qrels, "q 0 a high\n", "line 1: the grade 'high'"),
    ],
)
def test_faults_name_the_file_and_line(save, read, text, message):
    path = save(text)
    with pytest.raises(InvalidInputError) as caught:
        read(path)
    assert str(caught.value).startswith(str(path)) and message in str(caught.value)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", "1\ta\n2\tcafé\n".encode("cp1252"), "line 2: not UTF-8"),
        ("a.tsv", "1\ta\n".encode("utf-16-le"), "line 1: not UTF-8"),
        ("a.gz", gzip.compress(b"1\ta\n", mtime=0)[:-6], "cannot read .* ended before"),
        ("a.gz", b"1\ta\n", "cannot read .* Not a gzipped file"),
    ],
)
def test_unreadable_bytes(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InvalidInputError, match=message):
        read_texts(tmp_path / name)


def test_a_failed_write_leaves_the_old_run(tmp_path):
    class FullDisk(dict):
        def items(self):
            yield "a", 1.0
            raise OSError(28, "No space left on device")

    write_run(path := tmp_path / "out.gz", {"q": {"b": 0.5}}, "old")
    with pytest.raises(RametError, match="No space left"):
        write_run(path, {"q": FullDisk()}, "new")
    assert gzip.decompress(path.read_bytes()) == b"q Q0 b 1 0.5 old\n"
    assert list(tmp_path.iterdir()) == [path]


def test_a_gzipped_run_unpacks_under_its_own_name(tmp_path):
    write_run(path := tmp_path / "new.run.gz", {"q": {"b": 0.5}}, "tag")
    assert path.read_bytes()[10:].startswith(b"new.run\0")  # The name follows a 10-byte header.
