"""Whether an answer says what the reference says, and nothing more, in a finished form."""

import re
from dataclasses import dataclass, replace
from functools import lru_cache
from math import gcd

from grpo_plugins.rewards.equivalence.asked import Question
from grpo_plugins.rewards.equivalence.choices import several_letters, split_choice, with_capital_label
from grpo_plugins.rewards.equivalence.copying import is_copied, is_nearer, signs
from grpo_plugins.rewards.equivalence.equality import same_relation, same_value
from grpo_plugins.rewards.equivalence.forms import Answer, Matrix, Named, Ordered, Relation, Restated, Several
from grpo_plugins.rewards.equivalence.names import is_word, same_name, with_arguments_of
from grpo_plugins.rewards.equivalence.spelling import compact, tidy
from grpo_plugins.rewards.equivalence.structure import read_answer, split_domain
from grpo_plugins.rewards.equivalence.values import THOUSANDS, Value, read_value
from grpo_plugins.rewards.equivalence.work import calls_function, factorisation, has_work, is_finished

_read_question = lru_cache(maxsize=256)(Question)


def equivalent(boxed: str, reference: str, question: str = "") -> bool:
    answer, reference = tidy(boxed), tidy(reference)
    if not answer:
        return False
    if compact(answer) == compact(reference):
        return True
    same = _Comparison(_read_question(question)).same_choice
    if same(reference, answer):
        return True
    # 30,150 may be two numbers, and 2e-1 may hold Euler's number, if the other answer leaves no doubt of it.
    spaced_reference, spaced_answer = _spaced(reference), _spaced(answer)
    return (spaced_reference == reference) != (spaced_answer == answer) and same(spaced_reference, spaced_answer)


def _spaced(text: str) -> str:
    text = re.sub(THOUSANDS, lambda number: number[0] if ",0" in number[0] else number[0].replace(",", ", "), text)
    return re.sub(r"(?<![\d.])(\d+e)([-+][1-9]\d*)", r"\1 \2", text)


@dataclass(frozen=True)
class _Comparison:
    question: Question
    by_value_alone: bool = False
    """Whether to skip the test for a finished form, as for the question's own texts."""

    def same_choice(self, reference: str, answer: str) -> bool:
        """Whether two answers agree. An option's letter and its text stand for each other."""
        if (letters := several_letters(reference)) and letters == several_letters(answer):
            return True
        options = self.question.options
        texts = set(map(compact, options.values()))
        if (options and compact(reference) not in texts) or re.fullmatch(r"\(«?[a-e]»?\)", reference):
            reference = with_capital_label(reference)
        expected_letter, expected = split_choice(reference, options)
        may_be_label = (expected_letter or options) and compact(answer) not in texts
        letter, given = split_choice(with_capital_label(answer) if may_be_label else answer, options)
        written_out = [each for each, text in options.items() if compact(text) == compact(answer)]
        names_an_option = letter in options or written_out
        if names_an_option and (right := [expected_letter] if expected_letter else self._options_that_say(reference)):
            if letter not in options:
                return not set(right).isdisjoint(written_out)
            named = self._options_that_say(given) if given else []
            return letter in right and (letter in named or not named)
        if expected_letter and letter and (letter != expected_letter or not expected or not given):
            return letter == expected_letter
        if expected_letter in options and not expected and self._same_text(options[expected_letter], answer):
            return self._options_that_say(answer) in ([], [expected_letter])
        return self._same_text(expected or reference, given or answer)

    def _options_that_say(self, text: str) -> list[str]:
        """Return the letters of the options with this value.

        Of several, such as 1/2 and 2/4, it takes those that are written like the text.
        """
        options, same = self.question.options.items(), replace(self, by_value_alone=True)._same_text
        if exactly := [letter for letter, option in options if compact(option) == compact(text)]:
            return exactly
        equal = {letter: option for letter, option in options if option and same(text, option)}
        return [letter for letter, option in equal.items() if signs(option) == signs(text)] or list(equal)

    def _same_text(self, reference: str, answer: str) -> bool:
        (reference, expected_domain), (answer, domain) = split_domain(reference), split_domain(answer)
        if expected_domain and not (domain and self._same_domain(expected_domain, domain)):
            return False
        expected, given = read_answer(reference), read_answer(answer)
        return self._same(expected, given) and not self._repeats_a_statement(reference, answer, given)

    def _same_domain(self, reference: str, answer: str) -> bool:
        return self._same(read_answer(reference), read_answer(answer))

    def _repeats_a_statement(self, reference: str, answer: str, given: Answer) -> bool:
        """Whether the answer only repeats a statement of the question.

        That may be a given a + b = 0, or 1 < x < 2 where an interval was asked for.
        """
        if self.by_value_alone or isinstance(given, Value) or signs(answer) == signs(reference):
            return False
        is_equation = isinstance(given, Named) and re.search(r"\+|\\(?:lim|sum|prod|int|gcd)", given.name)
        suspect = is_equation or isinstance(given, Matrix) or self.question.asks_for("a form")
        return suspect and compact(answer) in map(compact, self.question.formulas)

    def _same(self, reference: Answer, answer: Answer) -> bool:
        match reference, answer:
            case Value(), Value():
                return self._same_value(reference, answer)
            case Restated([first, *_]), Restated([other, *_]) if _is_another_instance(first, other):
                return False
            case Restated(forms), _:
                results = [form for form in forms if not has_work(form) and form.text not in self.question.expressions]
                return any(self._same(form, answer) for form in results or forms[-1:])
            case _, Restated(forms):
                return any(self._same(reference, form) for form in forms)
            case Named(name, value), Named(equation=other_equation):
                renamed = with_arguments_of(name, answer)
                if same_name(name, renamed.name):
                    return self._same(value, renamed.value)
                return other_equation is not None and self._same(reference, other_equation)
            case Named(equation=equation), Relation():
                return equation is not None and self._same(equation, answer) and self._is_solved(equation, answer)
            case Relation(), Named(equation=equation):
                return equation is not None and self._same(reference, equation)
            case Relation(), Relation():
                return same_relation(reference, answer, self.question) and self._is_worked_out(reference, answer)
            case Several([only]), _ if not isinstance(answer, Several | Named):
                return self._same(only, answer)
            case Named(value=value), _:
                return self._same(value, answer)
            case _, Named(value=value):
                return self._same(reference, value)
            case Several(), Several():
                if _names_unknowns(reference) != _names_unknowns(answer) and not (reference.is_set or answer.is_set):
                    return self._same_in_order(_coordinates(reference), _coordinates(answer))
                labels, own_labels = _labels(reference), _labels(answer)
                if labels and labels.keys() == own_labels.keys():
                    return all(self._same(labels[label], own_labels[label]) for label in labels)
                return self._same_in_any_order(reference.parts, answer.parts)
            case _, Several([only]):
                return self._same(reference, only)
            case Value(), Several(parts):  # 5/2 or 2.5
                return bool(parts) and all(isinstance(part, Value) and self._same(reference, part) for part in parts)
            case Ordered(), Ordered():
                return reference.kind == answer.kind and self._same_in_order(reference.parts, answer.parts)
            case Matrix(), Matrix():
                return reference.columns == answer.columns and self._same_in_order(reference.parts, answer.parts)
            case Ordered(":"), Value():
                return (fraction := _as_fraction(reference)) is not None and self._same(fraction, answer)
            case Value(), Ordered(":"):
                return (fraction := _as_fraction(answer)) is not None and self._same(reference, fraction)
        return self._same_in_order(_coordinates(reference), _coordinates(answer))

    def _same_in_order(self, expected: list[Answer], given: list[Answer]) -> bool:
        return len(expected) == len(given) > 0 and all(map(self._same, expected, given))

    def _same_in_any_order(self, expected: list[Answer], given: list[Answer]) -> bool:
        if len(expected) != len(given):
            return False
        unmatched = list(given)
        for part in expected:
            match = next((other for other in unmatched if self._same(part, other)), None)
            if match is None:
                return False
            unmatched.remove(match)
        return True

    def _same_value(self, reference: Value, answer: Value) -> bool:
        if not same_value(reference, answer, self.question):
            return False
        if self.by_value_alone or answer.formula is None or reference.formula is None:
            return True
        finished = is_finished(answer, reference) or self._is_own_factorisation(answer)
        return finished and not is_copied(answer, reference, self.question)

    def _is_own_factorisation(self, answer: Value) -> bool:
        """Whether the answer is a product of prime powers that may stand for its number.

        It may not if the question gave the primes or wants digits.
        """
        return not factorisation(answer) <= self.question.numbers and not self.question.asks_for("a value")

    def _is_worked_out(self, reference: Relation, answer: Relation) -> bool:
        if self.by_value_alone or signs(_written(answer)) == signs(_written(reference)):
            return True
        if any(map(has_work, (answer.left, answer.right))) and not any(
            map(has_work, (reference.left, reference.right))
        ):
            return False
        sources = self._sources_of(reference)
        if sources and not _lone_variables(reference) <= _lone_variables(answer):
            return False
        return not any(is_nearer(_written(answer), text, _written(reference)) for text in sources)

    def _is_solved(self, solution: Relation, answer: Relation) -> bool:
        """Whether an equation is solved far enough.

        Any equation may stand for the line y = 2x + 3, unless it was to be solved for y. For y = 12, none may.
        """
        if self.by_value_alone or solution.left.text in (answer.left.text, answer.right.text):
            other_side = answer.right if answer.left.text == solution.left.text else answer.left
            return self.by_value_alone or self._same(solution.right, other_side)
        is_number = solution.right.formula is not None and solution.right.formula.is_number
        return (not is_number or self.question.asks_for("a line")) and not self._sources_of(solution)

    def _sources_of(self, reference: Relation) -> list[str]:
        """The question's equations that say what the reference says, in another form."""
        letters = _letters(_written(reference))
        sources = []
        for text in self.question.formulas:
            if _letters(text) == letters and signs(text) != signs(_written(reference)):
                source = read_answer(text)
                relation = source.equation if isinstance(source, Named) else source
                if isinstance(relation, Relation) and same_relation(reference, relation, self.question):
                    sources.append(text)
        return sources


def _written(relation: Relation) -> str:
    return f"{relation.left.text} {relation.sign} {relation.right.text}"


def _lone_variables(relation: Relation) -> set[str]:
    return {
        side.text for side in (relation.left, relation.right) if side.formula is not None and side.formula.is_Symbol
    }


def _is_another_instance(reference: Value, answer: Value) -> bool:
    """Whether a function is applied to other numbers, as in log_3 729 = 6 for log_2 64 = 6."""
    differences = (signs(reference.text) - signs(answer.text)) + (signs(answer.text) - signs(reference.text))
    only_numbers = bool(differences) and not any(isinstance(sign, str) for sign in differences)
    return only_numbers and calls_function(reference)


def _letters(text: str) -> set[str]:
    return {sign for sign in signs(text) if isinstance(sign, str) and sign.isalpha()}


def _labels(answer: Several) -> dict[str, Answer]:
    """The parts of "min: 3, max: 8", by the start of each label; none unless all have different labels."""
    labels = {
        part.name.lower().removeprefix("the")[:3]: part.value
        for part in answer.parts
        if isinstance(part, Named) and is_word(part.name)
    }
    return labels if len(labels) == len(answer.parts) else {}


def _names_unknowns(answer: Several) -> bool:
    """Whether a list is like x = 1, y = 2, where the order matters, and not like x_1 = 1, x_2 = 2."""
    names = [part.name for part in answer.parts if isinstance(part, Named) and not is_word(part.name)]
    return len({name.partition("_")[0] for name in names}) > 1


def _coordinates(answer: Answer) -> list[Answer]:
    """The parts of whatever can be read as a point or a vector; otherwise none."""
    match answer:
        case Ordered("()", parts, is_range=False):
            return parts
        case Matrix(columns, parts) if columns in (1, len(parts)):
            return parts
        case Several(parts, is_set=False):
            names = [part.name if isinstance(part, Named) else "" for part in parts]
            if set(names) <= set("xyz") or set(names) <= set("abcd"):
                return [part for _, part in sorted(zip(names, parts, strict=True), key=lambda pair: pair[0])]
            return parts
    return []


def _as_fraction(ratio: Ordered) -> Value | None:
    """Return a ratio as a fraction, but only one in lowest terms, since 4:30 may be a time."""
    match ratio.parts:
        case [Value(formula=above) as first, Value(formula=below) as second] if above and below:
            if not (above.is_Integer and below.is_Integer and gcd(int(above), int(below)) > 1):
                return replace(read_value(rf"\frac{{{first.text}}}{{{second.text}}}"), unit=first.unit)
    return None
