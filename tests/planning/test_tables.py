import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from grpo_plugins.data import records as limits
from grpo_plugins.planning import inputs

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
# Every accepted file below holds the rates 0, 1/4, 1/4 and 1.
TIED_AT_2 = (1 + 0.625 + 0.625 + 1) / 4


def name_for(text):
    return "in.json" if text[0] in "[{" else "in.csv"


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("id,solve_rate\na,0\nb,0.25\nc,.25\nd,1", ""),
        ("\ufeffMy survey\n\nID;Pass Rate\na;0\nb;0,25\n;\nc;0,25\nd;1\n", ""),
        ("llama8b_solve_rate\tp\n0\t9\n0.25\t9\n0.25\t9\n1\t9", ""),
        ("accuracy\n0\n25%\n25 %\n100%", ""),
        ("Solve rate (%)\n0\n25\n25\n100", ""),
        ("p\n0\n25\n25%\n100", "--percent"),
        ("0.25\n0.25\n0\n1", ""),
        ("0\n0.25\n0.25\n1", ""),
        ("0\n0.0\n0.25\n0.25\n1.0", ""),
        (",0\n0,0.0\n1,0.25\n2,0.25\n3,1.0", "--rate-column 0"),
        ("id,solve_rate\na,0\nb,0.25\nc,.25\nd,1\nAverage,0.375\nTOTAL:,1.5\nMedian (n=4),0.25", ""),
        ("n°;Thema;p\n1;a;0\n2;b;0,25\n3;c;0,25\n4;d;1\n;Mittelwert;0,375", "--rate-column p"),
        ("topic,p\nmean,0\nmean,0.25\nFind the total,0.25\nsum_1,1", ""),
        ("[0, 0.25, 0.25, 1]", ""),
        ('{"model": "m", "solve_rates": [0, 0.25, 0.25, 1]}', ""),
        ("a_solve_rate,b_solve_rate\n1,0\n1,0.25\n1,0.25\n1,1", "--rate-column b_solve_rate"),
        ("input,score,solve_rate\na,3,0\nb,3,0.25\nc,3,0.25\nd,3,1", ""),
        ("solve_rate,count\n0,1\n0.25,2\n1,1", "--prompts-column count"),
        ("id,p\na,0\nb,0.25\nc,\nd,NaN\ne,N/A\nh,#DIV/0!\nf,\uff10\uff0e25\ng,1", "--skip-missing"),
        ("p,n\n0,1\n0.25,2\n0.25,3\n1,4", "--tries-column="),
    ],
)
def test_rates_as_people_save_them(plan, text, options):
    found = plan(text, *options.split(), name=name_for(text))
    assert (found["prompts"], found["silent_rate"][2], found["tries"]) == (4, pytest.approx(TIED_AT_2), None)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("Correct,N\n0,4\n1,4\n1.0,4\n4,4", ""),
        ("count,n\n0,4\n1,4\n1,4\n4,4", ""),
        ("n_correct\n0\n1\n1\n4", "--tries 4"),
        ("id,right,n\na,0,4\nb,1,4\nA Total,1,8\nc,1,4\nd,4,4\nB Total,5,8\nGrand Total,6,16", ""),
        ("k,problems\n0,1\n1,2\n4,1\nAll,4", "--tries 4"),
        ("1\n0\n1\n4", "--right-column value --tries 4"),
        ("solve_rate\n0\n0.25\n0.25\n1", "--tries 4"),
        ("solve_rate,successes,rollouts\n0,0,4\n0.25,1,4\n0.25,1,4\n1,4,4\n1,1,1\n0,0,0", ""),
        ("k,problems\n0,1\n1,2\n2,0\n3,0\n4,1", "--tries 4"),
        ("k,n\n0,1\n1,2\n2,0\n3,0\n4,1", "--tries 4 --prompts-column n"),
        ('{"rollouts": 4, "total": 4, "counts": [1, 2, 0, 0, 1]}', ""),
        ('{"counts": [1, 2, 0, 0, 1]}', "--tries 4"),
        ('{"rollouts": 4, "counts": [0, 1, 1, 4]}', "--right-column counts"),
    ],
)
def test_counts_as_people_save_them(plan, text, options):
    found = plan(text, *options.split(), name=name_for(text))
    assert (found["prompts"], found["silent_rate"][2]) == (4, pytest.approx(TIED_AT_2))
    assert [found["unbiased_silent_rate"][size] for size in (2, 4, 8)] == pytest.approx([0.75, 0.5, None])


@pytest.mark.parametrize("written", ["2,000", "2 000", "2\u202f000", "2'000", "2000.0", "2.000.000"])
def test_thousands_in_a_count_are_not_decimals(plan, written):
    assert plan(f"solve_rate;prompts\n0.5;{written}")["prompts"] == (2_000_000 if len(written) > 6 else 2000)


def test_a_row_that_was_left_out_is_named(plan):
    assert "others: 1, such as 'Total' (line 3)" in plan("id,p\na,0.5\nTotal,0.5")["notes"][1]


def test_parquet(plan, refusal, tmp_path):
    path = tmp_path / "in.parquet"
    pq.write_table(pa.table({"problem": list("abcde"), "solve_rate": [0, 0.25, None, 0.25, 1]}), path)
    assert "row 3: a value is missing" in refusal(path)
    assert "the columns are 'problem', 'solve_rate'" in refusal(path, "--rate-column", "mine")
    found = plan(path, "--skip-missing")
    assert found["silent_rate"][2] == pytest.approx(TIED_AT_2)
    assert "missing value: 1." in found["notes"][1]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("solve_rate\n0.5\n44", "", "line 3: 'solve_rate' must be from 0 to 1 (or 100%), not '44'. For percentages"),
        ("solve_rate\n-0.1", "", "must be from 0 to 1"),
        ("solve_rate\n101", "--percent", "must be from 0 to 1"),
        ("solve_rate_pct\n0.5\n1", "", "none is above 1"),
        ("p;prompts\n0,5;1.000", "", "line 2: 'prompts' is 1.000, which could be 1000 or 1."),
        ("right;n\n0;8,000", "", "could be 8000 or 8."),
        ("0\n0.25\n0.5", "", "the header that pandas gives a Series"),
        ("0\n1\n4", "--right-column value --tries 4", "the header that pandas gives a Series"),
        ("id,right,tries\na,1,4\nb,2,4\n,3,8", "", "is the sum of the others"),
        ("solve_rate\nhigh", "", "line 2: 'solve_rate' must be a number"),
        ("solve_rate\n0.3\n0.5", "--tries 8", "such as 0.3 from 8"),
        ("solve_rate,accuracy\n0.5,0.1", "", "Choose with --rate-column"),
        ("solve_rate,correct,n\n0.5,1,8", "", "but 1 of 8 are right"),
        ("solve_rate,count\n0.5,8", "", "could count tries or prompts"),
        ("solve_rate,n\n0,900\n0.25,400\n0.5,300\n0.75,200\n1,700", "", "look like a histogram's bins"),
        ("k,n\n0,900\n1,400\n2,300\n3,200", "", "look like a histogram's bins"),
        ("id,level\n1,0.5", "", "the columns are 'id', 'level'"),
        ("correct\n3", "", "out of how many tries"),
        ("correct,n\n9,8", "", "9 right of 8 tries"),
        ("correct,n\n0.5,8", "", "whole number"),
        ("correct,n\n1,8", "--tries 4", "--tries is 4, but 'n' is 8"),
        ("correct,n\n1,1", "", "No prompt has two tries"),
        ("correct,n\n1,8", "--percent", "--percent does not apply"),
        ("correct,n\n1,8", "--right-column n --tries-column n", "same column"),
        ("solve_rate\n0.5", "--threshold 0", "--threshold does not apply"),
        ("solve_rate\n", "", "has no rows"),
        ("id,solve_rate\na,", "--skip-missing", "no prompts"),
        ('[{"p": 0.5}, {"p": [0.5]}]', "", "row 2: one of 'p' holds a list"),
        ('{"correct": [1, 2], "n": [4]}', "", "differ in length"),
        ('{"rollouts": null, "counts": [1, 2, 3]}', "", "Pass --tries"),
        ('{"rollouts": 8, "counts": [1, 2, 3]}', "", "has 9 bins"),
        ('{"rollouts": 2, "counts": [1, -2, 3]}', "", "whole number"),
        ('{"rollouts": 2, "counts": [0, 0, 0]}', "", "no prompts"),
        ('{"rollouts": 2, "counts": [1, 2, 3], "total": 7}', "", "adds up to 6"),
        ('{"rollouts": 2, "counts": [1, 2, 3]}', "--percent", "does not apply to a histogram"),
    ],
)
def test_what_is_wrong_or_ambiguous_gets_a_message(refusal, text, options, message):
    assert message in refusal(text, *options.split(), name=name_for(text))


def test_a_missing_file_is_not_looked_up_on_the_hub(refusal, tmp_path):
    assert "is not a file or a folder" in refusal(tmp_path / "nothing")


def test_the_row_limit(refusal, monkeypatch):
    for module in limits, inputs:
        monkeypatch.setattr(module, "MAX_ROWS", 2)
    assert "past the limit" in refusal("p\n0.1\n0.2\n0.3")
