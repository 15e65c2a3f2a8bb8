import bz2
import gzip
import json
import lzma

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from grpo_plugins.data import parquet, sources
from grpo_plugins.data import records as limits
from grpo_plugins.data.prepare import prepare_dataset
from grpo_plugins.data.settings import MATH_INSTRUCTION, PrepareSettings, Task
from grpo_plugins.errors import ConfigError, DataError
from grpo_plugins.rewards import constraint_reward

PAIRS = [("Pad 7, please", "007"), ("Halve\nit", "1/2"), ("Größe?", "1,000")]
RECORDS = [{"question": question, "answer": answer} for question, answer in PAIRS]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
CSV = 'question,answer\n"Pad 7, please",007\n"Halve\nit",1/2\nGröße?,"1,000"\n'
SEMICOLONS = 'question;answer\nPad 7, please;007\n"Halve\nit";1/2\nGröße?;1,000\n'
MATH = PrepareSettings(task=Task.math, val_fraction=0)


def pairs(rows):
    return [(row["extra_info"]["question"], row["reward_model"]["ground_truth"]) for row in rows]


def short(value):
    return ascii(value)[:30]


def sums(count):
    return [{"question": f"What is {n} + 1?", "answer": n + 1} for n in range(count)]


def test_a_row_is_in_verls_format(prepare, tmp_path):
    rows, _ = prepare(sums(2), system_prompt="Be brief.")
    assert rows[1] == {
        "data_source": "math",
        "prompt": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": f"What is 1 + 1?\n\n{MATH_INSTRUCTION}"},
        ],
        "reward_model": {"style": "rule", "ground_truth": "2"},
        "extra_info": {"index": 1, "question": "What is 1 + 1?"},
    }
    assert pq.read_schema(tmp_path / "train.parquet").metadata[parquet.FORMAT_KEY] == b"1"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.csv", CSV),
        ("IN.CSV", "\ufeff" + CSV.replace("question,answer", " Question , ANSWER").replace("\n", "\r\n")),
        ("in.csv", "Question\nWeek 3, set 2,\n\n" + CSV + ",\n\n"),
        ("in.csv", CSV + "question,answer\n"),
        ("in.csv", "sep=;\n" + SEMICOLONS),
        ("in.tsv", SEMICOLONS.replace(";", "\t")),
        ("in.jsonl", "\ufeff\n" + LINES.replace("answer", "Final Answer", 1) + "\n"),
        ("in.jsonl", json.dumps(RECORDS)),
        ("in.json", LINES),
        ("in.json", json.dumps({"version": 2, "data": RECORDS})),
        ("in.json", json.dumps(RECORDS, indent=2)),
        *(("in.csv", CSV.encode(encoding)) for encoding in ("cp1252", "utf-16", "utf-32")),
        ("in.csv", "\ufeff".encode("utf-16-be") + CSV.encode("utf-16-be")),
        ("in.jsonl", LINES.encode("utf-16")),
        ("in [1].jsonl.gz", gzip.compress(LINES.encode())),
        ("IN.CSV.BZ2", bz2.compress(CSV.encode("cp1252"))),
        ("in.json.xz", lzma.compress(json.dumps(RECORDS).encode())),
        *(
            ("in.json", pd.DataFrame(RECORDS).to_json(orient=orient))
            for orient in ("columns", "index", "split", "table")
        ),
        ("in.json", json.dumps(pd.DataFrame(RECORDS).to_dict("list"))),
    ],
    ids=short,
)
def test_files_as_people_save_them(prepare, name, content):
    assert pairs(prepare(content, name)[0]) == PAIRS


def test_a_quotation_in_tab_separated_text_is_text(prepare):
    questions = ['"Two" is how many?', '"Go on', 'He said stop"', '"Never closed', "Last"]
    lines = "".join(f"{question}\t{number}\n" for number, question in enumerate(questions))
    rows, _ = prepare(f"question\tanswer\n{lines}", "in.tsv")
    assert pairs(rows) == [(question, str(number)) for number, question in enumerate(questions)]
    quoted = [{"question": '"Two"\tis\nwhat?', "answer": "Count.\n#### 2"}, {"question": "Q", "answer": "So\n#### 3"}]
    rows, _ = prepare(pd.DataFrame(quoted).to_csv(sep="\t"), "in.tsv")
    assert pairs(rows) == [('"Two"\tis\nwhat?', "2"), ("Q", "3")]


@pytest.mark.parametrize(
    ("separator", "mark", "written", "answer"),
    [
        (";", None, "2,5", "2.5"),
        (";", None, "-1.234,5", "-1234.5"),
        (";", None, "0,125", "0.125"),
        (";", None, "2.5", "2.5"),
        (";", None, "1,000,000", "1,000,000"),
        (";", None, "(2,5)", "(2,5)"),
        (";", ",", "3,142", "3.142"),
        (";", ",", "3.142", "3142"),
        (";", ".", "2,5", "2,5"),
        (",", None, "2,5", "2,5"),
        (",", ",", "2,5", "2.5"),
    ],
)
def test_decimal_commas(prepare, separator, mark, written, answer):
    rows, _ = prepare(f'question{separator}answer\nQ{separator}"{written}"', "in.csv", decimal_mark=mark)
    assert pairs(rows) == [("Q", answer)]


def test_a_float32_keeps_the_digits_it_was_given(prepare, tmp_path):
    answers = pa.array([1234.56, 6.1e24, 0.5, 16777216], pa.float32())
    pq.write_table(pa.table({"question": list("ABCD"), "answer": answers}), tmp_path / "floats.parquet")
    rows, _ = prepare((tmp_path / "floats.parquet").read_bytes(), "in.parquet")
    assert [answer for _, answer in pairs(rows)] == ["1234.56", "6.1E+24", "0.5", "16777216.0"]


def test_a_large_file_is_streamed_and_measured_unpacked(prepare, monkeypatch):
    monkeypatch.setattr(sources, "_MOST_BYTES_IN_ANY_ENCODING", 10)
    monkeypatch.setattr(limits, "MAX_BYTES", 1000)
    assert pairs(prepare(gzip.compress(CSV.encode("utf-8-sig")), "in.csv.gz")[0]) == PAIRS
    assert pairs(prepare(LINES)[0]) == PAIRS
    with pytest.raises(DataError, match="not UTF-8"):
        prepare(CSV.encode("cp1252"), "in.csv")
    with pytest.raises(DataError, match="past the limit"):
        prepare(gzip.compress(b" " * 2000), "in.json.gz")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("in.csv", CSV),
        ("in.jsonl", LINES),
        ("in.json", json.dumps(RECORDS)),
        ("in.json", json.dumps(RECORDS, indent=1)),
    ],
    ids=short,
)
def test_too_many_rows_are_refused_before_any_is_parsed(prepare, tmp_path, monkeypatch, name, text):
    monkeypatch.setattr(limits, "MAX_ROWS", 3)
    assert pairs(prepare(lzma.compress(text.encode()), f"{name}.xz")[0]) == PAIRS
    monkeypatch.setattr(limits, "MAX_ROWS", 1)
    with pytest.raises(DataError, match="past the limit"):
        next(sources.read_file(tmp_path / f"{name}.xz", []))


def test_parquet_input(tmp_path):
    pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "in.parquet")
    prepare_dataset(str(tmp_path / "in.parquet"), tmp_path / "out.parquet", MATH)
    assert pairs(pq.read_table(tmp_path / "out.parquet").to_pylist()) == PAIRS


@pytest.mark.parametrize(
    ("written", "answer"),
    [
        ("2.50", "2.50"),
        ("0", "0"),
        ("1e-7", "1E-7"),
        ('"9 (apples)"', "9"),
        (r'"\u2212\uff11\uff0e\uff15"', "-1.5"),
        ('"2.5 square feet"', "2.5"),
        ('"5 million"', "5 million"),
        ('"2 (x+1)"', "2 (x+1)"),
        ('"[1, 2]"', "[1, 2]"),
        ('["$1$,$200$"]', "1, 200"),
        (r'"\\boxed{2}, so again \\boxed{ 2 }"', "2"),
        (r'"<think>\\boxed{1}</think> \\boxed{2}"', "2"),
        ("123456789012345678901234567890", "123456789012345678901234567890"),
        (r'"\\text{None}"', r"\text{None}"),
        (r'"Add them.\n#### 1,000"', "1,000"),
        (r'"#### Step\nSo $\\boxed{\\frac{1}{2}}$."', r"\frac{1}{2}"),
    ],
)
def test_the_reference_is_the_result_as_written(prepare, written, answer):
    assert pairs(prepare(f'{{"question": "Q", "answer": {written}}}')[0]) == [("Q", answer)]


def test_columns(prepare):
    record = {"problem": "P", "solution": r"\boxed{1}", "answer": "2", "Frage": "F", "Wert": "3"}
    assert pairs(prepare([record])[0]) == [("P", "2")]
    assert pairs(prepare([record], prompt_column="frage", answer_column="Wert")[0]) == [("F", "3")]
    assert pairs(prepare([{"problem": "P", "solution": r"\boxed{1}"}])[0]) == [("P", "1")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("in.csv", "question,answer\nQ,1,000\n", "line 2 has 3 cells"),
        ("in.csv", 'question,answer\n"Q,1\nR,2\n', "line 2 has a misplaced or unclosed double quote"),
        ("in.csv", "question,answer,answer\nQ,1,2\n", "Rename one"),
        ("in.csv", "question,prompt,answer\nQ,P,1\n", "Choose with --prompt-column"),
        ("in.csv", "text,answer\nQ,1\n", "the columns are 'text', 'answer'. Name it with --prompt-column"),
        ("in.csv", "question,answer\nQ,#DIV/0!\n", "line 2: the answer is the spreadsheet error"),
        ("in.csv", "question,answer\nQ\n", "line 2: the answer is missing"),
        ("in.csv", "question,answer\n", "has no rows"),
        ("in.csv", "question,answer\n还剩几个,2\n".encode("gbk"), "Save it as UTF-8"),
        ("in.csv", ("question,answer\n" + "\u0434" * 6 + ",2\n").encode("cp1251"), "Save it as UTF-8"),
        ("in.csv", CSV.encode() + b"Q\xe9,1", "Save it as UTF-8"),
        ("in.jsonl.gz", gzip.compress(LINES.encode())[:-9], "Cannot read"),
        ("in.jsonl.xz", LINES, "Cannot read"),
        ("in.json", '{"question": ["Q", "R"], "answer": [1]}', "differ in length"),
        ("in.jsonl", r'{"question": "Q", "answer": "\frac{4}{2}"}', r"\\frac was meant"),
        ("in.jsonl", r'{"question": "Q", "answer": "\theta"}', r"\\theta was meant"),
        ("in.jsonl", r'{"question": "Q", "answer": "x \ne 2"}', r"\\ne was meant"),
        ("in.jsonl", r'{"question": "Q", "solution": "So \boxed{2}"}', r"\\boxed was meant"),
        ("in.jsonl", r'{"question": "What is the value of $\tan 0$?", "answer": 0}', r"\\tan was meant"),
        ("in.jsonl", r'{"question": "Q", "answer": "\sqrt{2}"}', "write each backslash twice"),
        ("in.csv", "question,answer,level\nQ?,1,1\nWhat is 1,000 + 1?,1001\n", "line 3: the row seems cut"),
        ("in.csv", "question,answer,level\nIf x = 2, what is x + 1?,3\n", "line 2: the row seems cut"),
        ("in.csv", "question,answer,level\nWhat is 999 + 1?,1,000\n", "line 2: the row seems cut"),
        ("in.csv", "", "the file is empty"),
        ("in.csv", "question,answer\nQ,(5)\n", "a negative number"),
        ("in.csv", "question,answer\nQ,2-Jan\n", "took for a date"),
        ("in.csv", "question,answer\nQ,2\nTotal,2\n", "line 3: there is no question"),
        ("in.csv", "question;answer\nQ;3,142\n", "line 2: the answer 3,142 can be read in two ways"),
        ("in.tsv", "question\tanswer\nQ\t2,5\n", "--decimal-mark"),
        ("in.csv", "question,answer\nQ,['1' '2']\n", "differ. Write them as one text"),
        ("in.csv", "prompt,answer\n[{'role': 'user' ...,1\n", "looks like a list of messages"),
        ("in.jsonl", [{"question": "Q", "solution": r"So $\boxed{2}$ or $\boxed{-2}$."}], "boxes several results"),
        ("in.jsonl", [{"question": "<image>Find x.", "answer": 1}], "only text"),
        ("in.jsonl", [{"question": "Q", "options": ["1", "2"], "answer": "C"}], "none of the options"),
        ("in.jsonl", [{"question": "Q", "choices": ["1", "2"], "answer": 1}], "--answer-is"),
        ("in.jsonl", LINES + '{"question": "Q"', "line 4 is not valid JSON"),
        ("in.jsonl", LINES + '{"question": "Q", "answer": 1, "answer": 2}', "'answer' is repeated"),
        ("in.jsonl", [{"question": "Q", "answer": float("nan")}], "the answer is missing"),
        ("in.jsonl", [{"question": "Q", "answer": {"a": "1"}}], "the answer must be text"),
        ("in.jsonl", [{"question": "Q", "answer": "So ####"}], "the final answer is empty"),
        ("in.jsonl", [{"question": "Q", "solution": "We add both of the numbers up and then get 4."}], "is prose"),
        ("in.jsonl", [{"question": "Q\ud83d", "answer": "1"}], "surrogate"),
        ("in.parquet", "text", "as parquet"),
        ("in.xlsx", "text", "must end in one of"),
    ],
    ids=short,
)
def test_bad_input_names_its_cause_and_writes_nothing(prepare, tmp_path, name, content, message):
    with pytest.raises(DataError, match=message):
        prepare(content, name)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_skipped_rows_are_reported(prepare):
    rows, report = prepare([{"question": "Q", "answer": ""}, *RECORDS], skip_bad_rows=True)
    assert pairs(rows) == PAIRS
    assert "left out: 1\n  line 1: the answer is missing" in report


@pytest.mark.parametrize(
    "options",
    [{"split": "test"}, {"val_fraction": 1}, {"task": Task.constraints, "answer_column": "answer"}],
)
def test_an_option_that_cannot_apply_is_refused(prepare, options):
    with pytest.raises(ConfigError, match=list(options)[-1].replace("_", "-")):
        prepare(RECORDS, **options)


def test_the_split_is_seeded_and_keeps_duplicates_together(prepare, tmp_path, monkeypatch):
    monkeypatch.setattr("grpo_plugins.data.prepare.BATCH_ROWS", 7)
    records = sums(40) + [{"question": row["question"].upper().replace(" ", "  "), "answer": 1} for row in sums(40)]

    def held_out(records, seed):
        train, report = prepare(records, val_fraction=0.25, seed=seed)
        val = pq.read_table(tmp_path / "train.val.parquet").to_pylist()
        assert sorted(row["extra_info"]["index"] for row in train + val) == list(range(80))
        train, val = ({question.split()[2] for question, _ in pairs(rows)} for rows in (train, val))
        assert (len(train), len(val)) == (30, 10)
        assert "split): 40\n  line 41 repeats line " in report
        assert "with a different answer: 39" in report
        return val

    assert held_out(records, 0) == held_out(records[::-1], 0) != held_out(records, 1)
    assert "train.val.parquet is from an earlier run" in prepare(records)[1]


@pytest.mark.parametrize("name", ["train.parquet", "train.val.parquet"])
def test_an_existing_file_is_kept(prepare, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(DataError, match="--force"):
        prepare(RECORDS, val_fraction=0.3, force=False)
    assert (tmp_path / name).read_text() == "mine"


def test_the_input_is_never_replaced(prepare):
    with pytest.raises(DataError, match="is the input"):
        prepare("mine", "train.val.parquet", val_fraction=0.3, force=True)


def test_a_failed_write_keeps_both_old_files(prepare, tmp_path, monkeypatch):
    prepare(sums(9), val_fraction=0.3)
    before = {path: path.read_bytes() for path in tmp_path.glob("*train*")}
    write_table = pq.write_table

    def fill_the_disk(table, file, **options):
        if ".val." in file.name:
            raise OSError("No space left on device")
        write_table(table, file, **options)

    monkeypatch.setattr(pq, "write_table", fill_the_disk)
    with pytest.raises(DataError, match="No space left"):
        prepare(sums(20), val_fraction=0.3)
    assert {path: path.read_bytes() for path in tmp_path.glob("*train*")} == before


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "in.jsonl").open("wb") as file:
        file.truncate(limits.MAX_BYTES + 1)
    with pytest.raises(DataError, match="past the limit"):
        prepare_dataset(str(tmp_path / "in.jsonl"), tmp_path / "out.parquet", MATH)


CONSTRAINED = {
    "prompt": "Use no commas.\nDescribe a harbour town.\nMention boats.",
    "instruction_id_list": ["punctuation:no_comma", "keywords:existence"],
    "kwargs": [{"keywords": None}, {"keywords": ["boats"]}],
    "constraints": ["Use no commas. ", "Mention boats."],
}


def test_constraints_are_kept_apart_and_score(prepare):
    (row,), _ = prepare([CONSTRAINED], task=Task.constraints)
    assert row["prompt"] == [{"role": "user", "content": CONSTRAINED["prompt"]}]
    assert row["extra_info"]["question"] == "Describe a harbour town."
    truth = json.loads(row["reward_model"]["ground_truth"])
    assert truth["kwargs"] == [{}, {"keywords": ["boats"]}]
    assert constraint_reward("Gulls, boats.", **truth) == 0.5


def test_constraint_lists_in_a_table(prepare):
    (row,), _ = prepare(
        'prompt,instruction_id_list,kwargs\nHi,"[""punctuation:no_comma""]",[{}]', "in.csv", Task.constraints
    )
    assert json.loads(row["reward_model"]["ground_truth"])["instruction_id_list"] == ["punctuation:no_comma"]


@pytest.mark.parametrize(
    "change",
    [
        {"constraints": None},
        {"constraints": ["Not in the prompt."]},
        {"instruction_id_list": ["combination:repeat_prompt"], "kwargs": [{"prompt_to_repeat": "Describe"}]},
    ],
)
def test_a_prompt_that_rewording_would_break_has_no_question(prepare, change):
    (row,), report = prepare([{**CONSTRAINED, **change}], task=Task.constraints)
    assert row["extra_info"]["question"] == ""
    assert "`rephrase` will skip" in report


def test_an_unknown_constraint_fails_with_its_row(prepare):
    with pytest.raises(DataError, match=r"(?s)line 2: .*punctuation:no_coma"):
        prepare(
            [CONSTRAINED, {**CONSTRAINED, "instruction_id_list": ["punctuation:no_coma"] * 2}], task=Task.constraints
        )


def test_a_constraint_that_passed_does_not_vouch_for_a_lookalike(prepare):
    name = "detectable_format:number_bullet_lists"
    good = {"num_bullets": 2}
    cases = [([name], [good]), ([name], [{"num_bullets": "two"}]), ([name, name], [good]), ([], []), ([name], [good])]
    records = [{"prompt": f"Q{n}", "instruction_id_list": ids, "kwargs": kw} for n, (ids, kw) in enumerate(cases)]
    rows, report = prepare(records, task=Task.constraints, skip_bad_rows=True)
    assert [row["prompt"][0]["content"] for row in rows] == ["Q0", "Q4"]
    assert "Unusable rows, left out: 3" in report
