"""Turns a cell that holds an answer or a worked solution into a reference that a right response matches."""

import math
import re
from typing import Any

from grpo_plugins.data.cells import as_text, is_empty, structured
from grpo_plugins.data.fields import Ambiguous
from grpo_plugins.data.text import plain_text
from grpo_plugins.errors import DataError
from grpo_plugins.rewards.math_answer import last_boxed
from grpo_plugins.rewards.reasoning import final_answer
from grpo_plugins.rewards.references import stored_reference

_MOST_WORDS_IN_AN_ANSWER = 7
_ROUNDING = 0.05
_ASSIGNMENT = re.compile(r"^([A-Za-z](?:_\w|_\{\w+\})?) ?= ?")
_PLAIN_NUMBER = re.compile(r"(-?\d+(?:\.\d+)?)(?:/([1-9]\d*))?")
_NUMPY_LIST = re.compile(r"\[ *-?\d[\d.e+-]*(?:\s+-?\d[\d.e+-]*)+ *\]")
_PROSE_WORD = re.compile(r"(?<!\S)[^\W\d_]{2,}[.,]?(?!\S)")
_NO_RESULT = re.compile(
    r"(?:proof|proved|not[ _]?found|not available|no answer|omitted"
    r"|(?:see|as in) (?:the )?(?:solution|proof|above|below)|略|证明见解析|见解析)\.?",
    re.IGNORECASE,
)
_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
_SPREADSHEET_DATE = re.compile(rf"\d\d?-{_MONTH}|{_MONTH}-\d\d|\d{{4}}-\d\d-\d\d[ T]00:00:00")
_WHOLE_FORMULA = re.compile(r"(\$.*(?<!\\)\$)\.?|\\\((.*)\\\)\.?|\\\[(.*)\\\]\.?", re.DOTALL)
_TYPED_NUMBER = re.compile(r"(?:about |approximately |~ ?)?([-\u2212\u2013\uff0d]?\d[\d.,\uff0e\uff0c\xa0\u202f]*)")
_ACCOUNTING_NEGATIVE = re.compile(r"\(\d[\d.]*\)|\d[\d.,]*-")
_NUMBER_AND_NOUN = re.compile(
    r"(?P<number>-?\$?\d[\d,./]*) +"
    r"(?:\((?P<bracketed>[^\W\d_][^\d()+=^\\]*)\)|(?P<bare>[^\W\d_]{3,}(?: [^\W\d_]+)*))\.?"
)
_CHANGES_THE_NUMBER = re.compile(
    r"\b(?:hundred|thousand|[mb]illion|trillion|dozen|percent|half|halve|third|quarter|\w+th|pi|or|and|not|more|less"
    r"|fewer|least|most|[ap]\.?m|b\.?c|squared|cubed|factorial|sqrt|sin|cos|tan|log|exp|abc|xyz)s?\b(?<!month)(?<!months)",
    re.IGNORECASE,
)
_WITH_DECIMAL_COMMA = re.compile(r"[-+\u2212]?(?:\d+|\d{1,3}(?:[. \xa0\u202f]\d{3})+)(?:,\d+)?(?:[eE][-+]?\d+| ?%)?")
_THOUSANDS_OR_DECIMALS = re.compile(r"[-+\u2212]?[1-9]\d{0,2}(?:\.\d{3}|,(?!000)\d{3})")


def reference_answer(value: Any, in_parts: bool = False) -> str:
    """Return the ground truth to store for an answer's cell.

    A list of texts holds the accepted forms of one answer, unless `in_parts` says that all of them are needed.
    """
    value = structured(value)
    if isinstance(value, dict) and list(value) == ["any_of"] and isinstance(value["any_of"], list):
        return stored_reference(list(map(_one_answer, value["any_of"])))
    if not isinstance(value, list):
        return _one_answer(value)
    if len(value) == 1 and not isinstance(value[0], list):
        return _one_answer(value[0])
    if not any(isinstance(item, str) for item in value):
        return stored_reference(value)
    answers = list(dict.fromkeys(_one_answer(item) for item in value if not is_empty(item))) or [_one_answer(None)]
    if in_parts or all(re.fullmatch("[A-J]", answer) for answer in answers):
        return ", ".join(answers)
    if _differ(answers):
        raise DataError(
            f"the answers {answers!r:.60} differ. Write them as one text if all are needed, "
            'or as {"any_of": [...]} if one is enough.'
        )
    return stored_reference(answers)


def _differ(answers: list[str]) -> bool:
    """Whether the answers plainly are not forms of one answer: values of different variables, or numbers far apart."""
    variables = {found[1] for found in map(_ASSIGNMENT.match, answers) if found}
    plain = [_PLAIN_NUMBER.fullmatch(_ASSIGNMENT.sub("", answer)) for answer in answers]
    numbers = [float(found[1]) / float(found[2] or 1) for found in plain if found]
    return len(variables) > 1 or any(not math.isclose(number, numbers[0], rel_tol=_ROUNDING) for number in numbers)


def _one_answer(value: Any) -> str:
    if isinstance(value, bool | str) and str(value).strip().lower() in ("true", "false"):
        return str(value).strip().title()
    text = as_text(value, "answer")
    if _NO_RESULT.fullmatch(text):
        raise DataError(f"the answer is {text!r}, which is no result to compare with.")
    if _SPREADSHEET_DATE.fullmatch(text):
        raise DataError(f"the answer {text!r} looks like a fraction that a spreadsheet took for a date.")
    if _NUMPY_LIST.fullmatch(text):
        return f"[{', '.join(number.rstrip('.') for number in text[1:-1].split())}]"
    text = final_answer(text)
    return _boxed_answer(text) if "\\boxed" in text or "\\fbox" in text else _unboxed_answer(text)


def _boxed_answer(solution: str) -> str:
    boxes = [last_boxed(part) for part in re.split(r"(?=\\(?:boxed|fbox))", solution)[1:]]
    if boxes[-1] is None:
        raise DataError(rf"the answer's \boxed has no closed braces: {solution[-60:]!r}.")
    if not boxes[-1]:
        raise DataError(f"the final answer is empty in {solution[-60:]!r}.")
    results = {"".join(box.split()): box for box in boxes if box}
    if len(results) > 1:
        raise DataError(f"the solution boxes several results, {list(results.values())!r:.80}. Put them in one box.")
    return boxes[-1]


def _unboxed_answer(text: str) -> str:
    answer = text.rpartition("####")[2].strip()
    if formula := _WHOLE_FORMULA.fullmatch(answer):
        # The space keeps $1$,$200$ two numbers.
        answer = re.sub(r"(?<!\\)\$", "", formula[formula.lastindex or 0].replace("$,$", ", ")).strip()
    if not answer.strip("#"):
        raise DataError(f"the final answer is empty in {text[-60:]!r}.")
    if len(_PROSE_WORD.findall(answer)) > _MOST_WORDS_IN_AN_ANSWER:
        raise DataError(
            rf"the answer is prose, with no #### or \boxed{{}} to mark the result: {answer!r:.60}. "
            "Mark it, or name another --answer-column."
        )
    if number := _TYPED_NUMBER.fullmatch(answer):
        return plain_text(number[1]).replace("\u2013", "-")
    counted = _NUMBER_AND_NOUN.fullmatch(answer)
    if counted and not _CHANGES_THE_NUMBER.search(counted["bracketed"] or counted["bare"]):
        return counted["number"]
    return answer


def with_decimal_point(answer: str, decimal_mark: str | None, separator: str | None) -> str:
    """Rewrite a decimal comma as a point.

    Spreadsheets separate cells with semicolons where they write 2,5 for 2.5. With tabs, there is no telling.
    """
    if separator and _ACCOUNTING_NEGATIVE.fullmatch(answer):
        raise DataError(f"the answer {answer} may be how a spreadsheet shows a negative number. Write it plainly.")
    if decimal_mark == "." or (decimal_mark is None and separator not in (";", "\t")):
        return answer
    if not _WITH_DECIMAL_COMMA.fullmatch(answer) or answer.isdecimal():
        return answer
    if decimal_mark is None:
        if separator == ";":
            unclear = bool(_THOUSANDS_OR_DECIMALS.fullmatch(answer))
        else:
            unclear = "," in answer and not re.search(r",\d{3}$", answer)
        if unclear:
            raise Ambiguous(f"the answer {answer} can be read in two ways. Pass --decimal-mark . or --decimal-mark ,")
        if separator == "\t" or (re.fullmatch(r"[^.,]{1,4},000", answer) and not answer.startswith("0")):
            return answer
    return re.sub(r"[. \xa0\u202f]", "", answer).replace(",", ".")


def refuse_cut_row(question: str, answer: str, following: Any, separator: str) -> None:
    """Refuse a row that an unquoted separator seems to have cut.

    A row that is one cell short has room for an unquoted separator, which shifts the rest into the wrong columns.
    """
    unfinished = not question.endswith(("?", ".", "!"))
    cut_number = question[-1].isdigit() and re.match(r"\d{3}(?:\W*\s\S.*[.?]$|\?)|000", answer)
    cut_sentence = answer.endswith("?") or (answer.endswith(".") and " " in answer and _PROSE_WORD.search(answer))
    cut_answer = separator == "," and following == "000" and re.fullmatch(r"-?[1-9]\d{0,2}", answer)
    if (unfinished and (cut_number or cut_sentence)) or cut_answer:
        raise DataError(
            f"the row seems cut at a {separator!r}: the question ends in {question[-30:]!r} and the answer is "
            f"{answer!r:.40}. Put double quotes around a value that contains {separator!r}."
        )
