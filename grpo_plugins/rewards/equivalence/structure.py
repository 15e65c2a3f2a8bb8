"""Takes a tidied answer apart into lists, tuples, intervals, matrices and relations, down to single values."""

import re
from dataclasses import replace
from decimal import Decimal
from itertools import product

import sympy

from grpo_plugins.rewards.equivalence.forms import Answer, Matrix, Named, Ordered, Relation, Restated, Several
from grpo_plugins.rewards.equivalence.spelling import IN_PARENTHESES, WORD, unmarked
from grpo_plugins.rewards.equivalence.units import changes_the_claim
from grpo_plugins.rewards.equivalence.values import THOUSANDS, VARIABLE, Value, read_value

_OR = r"(?i:«or»)|\\cup|\\lor|\\vee"
_SEPARATOR = rf"(?:[,;⏎] ?)?(?:{_OR}|(?i:«and»))|[,;⏎]"
RELATION = r"[=<>]|\\(?:le|ge|ne|in|approx)(?![a-zA-Z])"
_FLIPPED = {">": "<", r"\ge": r"\le"}
# Such as x_1, Area, AB, |z|, f(2) and E[X].
_QUANTITY = (
    rf"{VARIABLE}|(?:{WORD} ?)+|\\(?:max|min)"
    r"|(?:m? ?\\angle|\\triangle|\\det|\\Delta)? ?[A-Z]{1,4}|\\Delta ?\w|\[[A-Z]+\]|\|[A-Za-z]+\|"
    rf"|(?:[fghA-Z](?:\^\{{-1\}})?'*|{WORD}|\\set[EP] ?)(?:\({IN_PARENTHESES}\)|\[[^\[\]]*\])"
)
# What may stand before an equals sign and only name the answer. Anything else makes an equation, as x + y does.
_NAME = re.compile(
    rf"{_QUANTITY}|(?:{_QUANTITY}) ?: ?(?:{_QUANTITY})|\\frac\{{(?:{_QUANTITY})\}}\{{(?:{_QUANTITY})\}}"
    rf"|\((?: ?(?:{VARIABLE}) ?,)+ ?(?:{VARIABLE}) ?\)|[a-w](?: ?\+ ?[a-w])+|\\(?:lim|sum|prod|int|gcd).*"
)
# Such as "The answer is".
_INTRODUCTION = re.compile(rf"(?:(?:{WORD} ?)+(?::|«is»|«are») ?:?)? ?(?:(?i:«about»|«approximately»)|\\approx|=)? ?")
# Such as "for all x", after the answer.
_QUANTIFIER = re.compile(
    r",? ?\(?(?:(?:«for» «(?:all|every|any|some)»|\\forall)(?:(?!«or»)[^\d=<>])*"
    r"|(?:«for» |«where» )?(?<=[, (])[a-z] ?\\in ?\\set[ZR] ?\)?)$"
)
# Such as "where C is a constant", or the "for x > 0" after a function.
_ABOUT_A_CONSTANT = re.compile(
    r",? ?\(?(?:«(?:where|for|with)» )?(?:«?[a-zA-Z]»?(?:_\{\d\})?(?:,| «and»)? )+«(?:is|are)» (?:«?\w+»? ){0,3}"
    r"«(?:constants?|integers?|numbers?)» ?\)?$"
)
_BOUND = r"(?:[<>]|\\[lgn]e) ?"
_DOMAIN = re.compile(
    r"(?:,? ?\(?(?:«(?:for|where)»|\\forall)(?: «(?:all|every|any|each|real|positive|integers?)»)*|,| \() ?"
    rf"(?P<condition>(?:-?[\d.]+ ?{_BOUND})?(?P<variable>[a-z]) ?(?:{_BOUND}-?[\d.]+|\\in ?[(\[][^()\[\]]*[)\]]))"
    r" ?\)?$"
)
_LABEL = re.compile(rf"((?:{WORD} ?)+?)(?::|«is»:?) ?(?=.)")
_STATEMENTS = re.compile(r"(?:\([1-9]\) ?){2,}")
# Such as "(or 2.5)" and "(about 7.07)".
_ASIDE = re.compile(r" \( ?(?:(«or»)|=|\\approx|«(?:approximately|about)») ?([^()]+)\)$")
_NO_SOLUTION = re.compile(r"(?i)\\emptyset|\\\{ ?\\\}|«no» (?:«real» )?«solutions?»|(?:«the» )?«empty» «set»")
_ALL_REALS = re.compile(r"(?i)\\setR|«all» «real» «numbers»|«all» «reals»")


def read_answer(text: str) -> Answer:
    introduction = _INTRODUCTION.match(text)
    if introduction and not changes_the_claim(introduction[0]) and not _has_labelled_parts(text):
        text = text[introduction.end() :] or text
    text = _ASIDE.sub(lambda aside: " ".join(["", aside[1] or r"\approx", aside[2]]), text)
    return _read(_QUANTIFIER.sub("", _ABOUT_A_CONSTANT.sub("", text)) or text)


def split_domain(text: str) -> tuple[str, str]:
    """A formula such as f(x) = 2x, and the condition on its variable that follows it, if there is one."""
    if not (domain := _DOMAIN.search(text)):
        return text, ""
    formula, variable = text[: domain.start()], domain["variable"]
    name, *values = split_outside_brackets(formula, RELATION)[::2]
    uses_variable = variable in re.sub(rf"\\[a-zA-Z]+|{WORD}", "", formula) and name != variable
    is_function = formula.count("=") == len(values) and (values or "«" in domain[0])
    return (formula, domain["condition"]) if uses_variable and is_function else (text, "")


def _has_labelled_parts(text: str) -> bool:
    return any(map(_LABEL.match, split_outside_brackets(text, _SEPARATOR)[2::2])) if "«" in text else False


def _read(text: str) -> Answer:
    text = text.strip()
    pieces = [variant for piece in split_outside_brackets(text, _SEPARATOR)[::2] for variant in _both_signs(piece)]
    if len(pieces) == 1:
        return _read_one(text)
    parts = [_read_one(piece) for piece in pieces]
    if not re.search(_OR, text) and (overlap := _overlap(parts)):
        return overlap
    return _several(parts, is_set=r"\cup" in text)


def _several(parts: list[Answer], is_set: bool) -> Several:
    """Gather parts into one answer. A union holds the members of its sets, but a list of sets stays one."""
    if is_set:
        parts = [member for part in parts for member in (part.parts if isinstance(part, Several) else [part])]
    return Several(parts, is_set)


def _read_one(text: str) -> Answer:
    if _NO_SOLUTION.fullmatch(text):
        return Several([], is_set=True)
    if _STATEMENTS.fullmatch(text):  # (1)(3) lists the true statements.
        return Several([read_value(digit) for digit in re.findall(r"\d", text)], is_set=True)
    if (label := _LABEL.match(text)) and not changes_the_claim(re.sub("(?i)«the» «(?:least|most)»", "", label[1])):
        return Named(_name(label[1]), _read_one(text[label.end() :]))
    if _ALL_REALS.fullmatch(text):
        return _range("(", r"-\infty", r"\infty", ")")
    if hole := re.fullmatch(r"\\setR ?(?:\\setminus|-) ?\\\{([^,]*)\\\}", text):
        return _all_but(hole[1])
    if len(sides := split_outside_brackets(text, RELATION)) > 1:
        return _read_relation(sides[::2], sides[1::2]) or read_value(text)
    if len(terms := split_outside_brackets(text, ":")[::2]) > 1:
        return Ordered(":", [read_value(term) for term in terms])
    if matrix := re.fullmatch(r"([^⟦]*)⟦([^⟦]*)⟧", text):
        return _read_matrix(matrix[1].strip().removesuffix(r"\cdot"), matrix[2])
    text = re.sub(r"^[A-Z]'?(?=\([^()]*,[^()]*\)$)", "", text)  # the point P(1, 2)
    brackets = re.fullmatch(r"(\\\{|[{(\[])(.*?)(\\\}|[})\]])", text)
    if brackets and _is_balanced(brackets[2]):
        return _read_brackets(*brackets.groups()) or read_value(text)
    return read_value(text)


def _read_brackets(opening: str, inside: str, closing: str) -> Answer | None:
    if opening == "{":
        return _read(inside)
    if opening == r"\{" and (condition := re.fullmatch(r" ?[a-z] ?(?:\\in ?\\setR ?)?[|:](.*)", inside)):
        return _read(condition[1])
    # (1,200) is a pair, but (1,200, 5) and (1,000,5) have thousands in them.
    pieces = split_outside_brackets(inside, "[,;]", thousands=", " in inside or ",00" in inside)[::2]
    if opening == r"\{":
        return Several([_read_one(variant) for piece in pieces for variant in _both_signs(piece)], is_set=True)
    if len(pieces) == 1:
        return None
    return Ordered("()" if len(pieces) > 2 else opening + closing, [_read_one(piece) for piece in pieces])


def _read_matrix(factor: str, body: str) -> Answer:
    rows = [row.split("&") for row in body.split("⏎") if row.strip()]
    cells = [_times(factor, cell.strip()) if factor else read_value(cell.strip()) for row in rows for cell in row]
    return Matrix(max(map(len, rows), default=0), list(cells))


def _times(factor: str, cell: str) -> Value:
    """Multiply a matrix's cell by the factor before the matrix.

    A common denominator may stand before a finished matrix, so it is no part of how a cell is written.
    """
    product = read_value(f"{factor}({cell})")
    if factor.lstrip("-").startswith(r"\frac{1}") and product.formula is not None:
        return replace(read_value(cell), text=product.text, formula=product.formula)
    return product


def _read_relation(sides: list[str], signs: list[str]) -> Answer | None:
    if all(sign in _FLIPPED for sign in signs):
        sides, signs = sides[::-1], [_FLIPPED[sign] for sign in reversed(signs)]
    if set(signs) <= {"<", r"\le"} and (interval := _read_range(sides, signs)):
        return interval
    if signs == ["="] and _is_name(sides[1]) and _is_number(sides[0]) and not _is_number(sides[1]):
        sides = sides[::-1]
    named = _is_name(sides[0])
    if named and signs == [r"\in"]:
        return Named(_name(sides[0]), _read(sides[1]))
    if named and signs == [r"\ne"] and _is_number(sides[1]):
        return Named(_name(sides[0]), _all_but(sides[1]))
    relation = Relation(signs[0], read_value(sides[0]), read_value(sides[1])) if len(signs) == 1 else None
    if not set(signs) <= {"=", r"\approx"}:
        return relation
    if not named:
        return _restated(sides, signs) or relation
    # In A = pi r^2 = 25 pi, the formula in the middle is working.
    numbers = [side for side in sides[1:] if _is_number(side)] if _is_number(sides[-1]) else sides[1:]
    value = _read(sides[1]) if relation else _restated(numbers, signs)
    if value is None or _mentions(value, sides[0]):
        return relation
    return Named(_name(sides[0]), value, relation)


def _read_range(sides: list[str], signs: list[str]) -> Named | None:
    """Read x < 2, 1 < x or 1 < x < 2 as an interval."""
    if len(sides) == 2 and _is_number(sides[1]):
        sides, signs = [r"-\infty", *sides], ["<", *signs]
    elif len(sides) == 2 and _is_number(sides[0]):
        sides, signs = [*sides, r"\infty"], [*signs, "<"]
    if len(sides) != 3 or not _is_name(sides[1]):
        return None
    opening, closing = "(" if signs[0] == "<" else "[", ")" if signs[1] == "<" else "]"
    return Named(_name(sides[1]), _range(opening, sides[0], sides[2], closing))


def _range(opening: str, low: str, high: str, closing: str) -> Ordered:
    return Ordered(opening + closing, [read_value(low), read_value(high)], is_range=True)


def _all_but(point: str) -> Several:
    return Several([_range("(", r"-\infty", point, ")"), _range("(", point, r"\infty", ")")], is_set=True)


def _overlap(parts: list[Answer]) -> Named | None:
    """Read x > 1 and x < 3 as one interval."""
    for first, second in (parts, parts[::-1]) if len(parts) == 2 else ():
        match first, second:
            case (
                Named(name, Ordered(opening, [Value(formula=low) as start, Value(text=r"\infty")], True) as ray),
                Named(other, Ordered(closing, [Value(text=r"-\infty"), Value(formula=high) as end], True)),
            ) if name == other and low is not None and high is not None and (high - low).is_positive:
                return Named(name, replace(ray, kind=opening[0] + closing[1], parts=[start, end]))
    return None


def _restated(sides: list[str], signs: list[str]) -> Restated | None:
    """Read a chain of equal forms, if each is the first one, exactly or rounded. Otherwise 5 = 6 would be a hedge."""
    if len(sides) > len(set(sides)) == 1:
        return None  # 0 = 0 says nothing.
    first, *others = map(read_value, sides)
    forms = [first]
    for form in others:
        if first.formula is None or form.formula is None:
            return None
        scale = sympy.Rational(1, 100) if "%" in form.unit.measures - first.unit.measures else 1
        gap, size = sympy.Abs(first.formula - form.formula * scale).expand(), sympy.Abs(first.formula)
        rounding = size / 10**30
        if re.fullmatch(r"-?\d*\.?\d+", form.text) and ("." in form.text or r"\approx" in signs or scale != 1):
            rounding = scale * sympy.Integer(10) ** Decimal(form.text).as_tuple().exponent / 2
        if gap != 0 and not (gap.is_number and gap.evalf(50) <= rounding):
            return None
        if gap == 0 or gap < size / 20:  # 3/7 may round to 0, but must not earn the reward for it.
            forms.append(form)
    return Restated(forms)


def _is_name(text: str) -> bool:
    return bool(_NAME.fullmatch(text)) and text != r"\pi" and not re.search("(?i)«(?:not|or|wrong|incorrect)»", text)


def _name(text: str) -> str:
    return re.sub("[ {}]", "", unmarked(text))


def _is_number(text: str) -> bool:
    formula = read_value(text).formula
    return formula is not None and bool(formula.is_number)


def _mentions(value: Answer, name: str) -> bool:
    variable = read_value(name).formula
    return isinstance(value, Value) and value.formula is not None and variable in value.formula.free_symbols


def _both_signs(text: str) -> list[str]:
    r"""Expand a text's plus-or-minus signs.

    Each \pm takes both signs on its own, unless a \mp ties them together. A set expands its own members.
    """
    count = text.count(r"\pm")
    if not 0 < count <= 3 or r"\{" in text:
        return [text]
    if r"\mp" in text:
        return [text.replace(r"\pm", plus).replace(r"\mp", minus) for plus, minus in ("+-", "-+")]
    template = text.replace("%", "%%").replace(r"\pm", "%s")
    return [template % signs for signs in product("+-", repeat=count)]


def split_outside_brackets(text: str, separator: str, thousands: bool = True) -> list[str]:
    """Split as `re.split` does with a group, but only outside brackets: piece, separator, piece, and so on."""
    pieces, depth, start = [], 0, 0
    skipped = f"{THOUSANDS}|" if thousands else ""
    for token in re.finditer(rf"{skipped}(?P<open>[({{\[⟦])|(?P<close>[)}}\]⟧])|(?P<separator>{separator})", text):
        depth += {"open": 1, "close": -1}.get(token.lastgroup or "", 0)
        if token.lastgroup == "separator" and depth == 0:
            pieces += [text[start : token.start()].strip(), token[0]]
            start = token.end()
    return [*pieces, text[start:].strip()]


def _is_balanced(text: str) -> bool:
    depth = 0
    for character in text:
        depth += (character in "({[") - (character in ")}]")
        if depth < 0:
            return False
    return depth == 0
