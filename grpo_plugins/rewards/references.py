"""The reference answer to a math problem: how it is stored, and the forms that it accepts."""

import json
import math
import re
from numbers import Real
from typing import Any

from grpo_plugins.errors import DataError
from grpo_plugins.rewards.boxes import last_boxed, open_braces

_ANY_OF = '{"any_of":'
_LAYOUT = re.compile(
    r"\\(?:noindent|newline|linebreak|newpage|par|[hv]fill|(?:small|med|big)skip|qed|blacksquare)(?![a-zA-Z])"
    r"|\\vspace\*?\{[^{}]*\}"
)
_ONLY_MARKS = re.compile(r"(?:\\(?:text[a-z]*|mathrm|boxed|fbox|q?quad|[,;! \\()\[\]])|[\s${}.,;?])*+")


def accepted_forms(reference: Any) -> list[str]:
    """The answers that count as right, as LaTeX.

    A reference is LaTeX, a number, true or false, a list of numbers in order, or a list of accepted texts.
    """
    if hasattr(reference, "tolist"):  # NumPy's arrays and scalars, as parquet gives them
        reference = reference.tolist()
    if isinstance(reference, str) and reference.startswith(_ANY_OF):
        reference = _stored_forms(reference)
    if isinstance(reference, list | tuple) and reference:
        if any(isinstance(item, str) for item in reference):
            return list(dict.fromkeys(form for item in reference for form in accepted_forms(item)))
        return [_listed(reference, "[]"), _listed(reference, "()")]
    return [_one_form(reference)]


def stored_reference(reference: Any) -> str:
    """One text that `accepted_forms` reads as it would read the reference itself."""
    forms = accepted_forms(reference)
    return forms[0] if len(forms) == 1 else json.dumps({"any_of": forms}, ensure_ascii=False)


def why_unanswerable(reference: Any) -> str | None:
    """The reason why no response could match this reference, or None if one could."""
    try:
        forms = accepted_forms(reference)
    except DataError as error:
        return str(error)
    if all(_ONLY_MARKS.fullmatch(form) for form in forms):
        return f"The reference answer {reference!r:.80} holds only layout or punctuation."
    if all(last_boxed(rf"\boxed{{{form}}}") != form for form in forms):
        return f"The reference answer {reference!r:.80} has unbalanced braces, so it does not fit in a box."
    return None


def _stored_forms(text: str) -> Any:
    try:
        return json.loads(text)["any_of"]
    except ValueError:
        raise DataError(f"The reference answer {text!r:.80} is not valid JSON.") from None


def _listed(item: Any, brackets: str) -> str:
    if not isinstance(item, list | tuple):
        return _one_form(item)
    return brackets[0] + ", ".join(_listed(part, brackets) for part in item) + brackets[1]


def _one_form(reference: Any) -> str:
    if isinstance(reference, bool):
        return str(reference)
    if isinstance(reference, Real) and math.isfinite(reference):
        return str(reference).upper()  # The e of 1e-7 could be Euler's number.
    if isinstance(reference, str) and (text := _LAYOUT.sub(" ", reference).strip()):
        text += "}" * open_braces(text)  # Scraped answers often lose their last brace.
        return last_boxed(text) or text
    raise DataError(f"The reference answer must be LaTeX text or a finite number, not {reference!r:.80}.")
