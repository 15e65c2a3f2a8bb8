"""The words and signs around a value: which of them are only a unit, and whether two units agree."""

import re
from dataclasses import dataclass

from grpo_plugins.rewards.equivalence.spelling import WORD

NUMBER_WORDS = "zero one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
_POWERS_OF_TEN = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12, "万": 4, "亿": 8}
_SCALES = {"dozen": "12"} | {word: f"10^{{{power}}}" for word, power in _POWERS_OF_TEN.items()}
# A hedge, a denial, a bound or more arithmetic: with one of these, the number alone is not the answer.
_NOT_A_UNIT = re.compile(
    r"n?or|and|not?|never|maybe|perhaps|possibl[ye]|probably|either|else|otherwise|if|unless|but|except|versus|vs"
    r"|wrong|incorrect|false|unsure|guess|least|most|than|under|above|below|between|to|up|onward"
    r"|cannot|fail|invalid|impossible|excluded|eliminated|rejected|ruled|mistaken?|unlikely|doubtful"
    r"|plus|minus|negative|factorial|twice|double|half|halve|third"
    r"|lakh|crore|mil|mn|bn|grand|\w+illion"
    rf"|(?:four|fif|six|seven|eigh|nin)(?:th|ty|teen)|twenty|thirty|forty|thirteen|eleventh|twelfth|"
    rf"{'|'.join(NUMBER_WORDS)}"
    rf"|(?:ten|{'|'.join(_SCALES)})(?:th)?"
)
# Each symbol, with the singular of its other names.
_ALIASES = {
    "m": "meter metre", "cm": "centimeter centimetre", "mm": "millimeter millimetre", "km": "kilometer kilometre",
    "nm": "nanometer", "in": "inch inche", "ft": "foot feet", "yd": "yard", "mi": "mile", "mi h": "mph", "km h": "kph",
    "g": "gram", "kg": "kilogram", "mg": "milligram", "lb": "pound", "oz": "ounce", "gal": "gallon", "mol": "mole",
    "L": "l liter litre", "mL": "ml milliliter millilitre", "s": "sec second", "min": "minute", "h": "hr hour",
    "day": "", "week": "", "month": "", "year": "yr", "$": "dollar usd", "¢": "cent", "€": "euro", "£": "",
    "°": "deg degree", "rad": "radian", "%": "percent percentage pct", "C": "celsius", "F": "fahrenheit", "K": "kelvin",
    "N": "newton", "J": "joule", "W": "watt", "V": "volt", "A": "amp ampere", "Hz": "hertz", "Ω": "ohm",
    "2": "square squared sq", "3": "cubic cubed cu",
    "am": "", "pm": "", "north": "", "south": "", "east": "", "west": "",
}  # fmt: skip
_MEASURES = {name: symbol for symbol, names in _ALIASES.items() for name in [symbol, *names.split()]}
_SI_SYMBOL = re.compile(r"[pnμmckMG]?(?:[msgJNWVACKTFHMΩ]|eV|Pa|Hz|pc|cal|mol)")
_MOST_WORDS = 5

# A unit ends the text. Its pieces are words or signs, each with an optional power, as in kg m/s^2.
_POWER = r"\^ ?(?:\d|\{ ?-?\d ?\})"
_PIECE = rf"(?:(?:\\mu ?)?{WORD}|[°%¢€£]|\\\$|\\AA|(?<=° )[CF]|(?<=°)[CF])(?: ?{_POWER})?"
_UNIT = re.compile(rf"(?:/ ?|\( ?|\{{ ?)?{_PIECE}(?:(?:[ ./(){{}}'-]|\\cdot)*{_PIECE})*[ .)}}]*(?:{_POWER})?$")
_UNIT_FRACTION = re.compile(rf"\\frac\{{ ?({_PIECE}[^{{}}]*)\}}\{{ ?({_PIECE}[^{{}}]*)\}}$")
_CURRENCY = re.compile(r"^(-?) ?(?:\\(\$)|([€£¥₹]))")
# 43_5, (43)_{five} or 43 base 5.
_BASE = re.compile(r"\(?(\d+(?:\.\d+)?)\)? ?(?:_ ?\{? ?|\(?(?:«in» )?«base» )(\d+|«\w+») ?[})]?")


@dataclass(frozen=True)
class Unit:
    measures: frozenset[str] = frozenset()
    """Symbols and powers, such as cm and 2 for square centimetres."""
    nouns: frozenset[str] = frozenset()
    """What is counted, such as apples."""

    def agrees_with(self, other: "Unit") -> bool:
        """Whether two units agree. The question usually names the unit, so either answer may leave it out."""
        if self == Unit() or other == Unit():
            return True
        if "$" in self.measures & other.measures:  # dollars, or dollars a day
            return True
        return self.measures == other.measures and bool(self.measures or self.nouns & other.nouns)


def split_unit(text: str) -> tuple[str, Unit]:
    """The value and its unit. Words that are no unit stay with the value, which then reads as text."""
    if base := _BASE.fullmatch(text):
        radix = base[2].strip("«»")
        return base[1], Unit(frozenset({f"base {NUMBER_WORDS.index(radix) if radix in NUMBER_WORDS else radix}"}))
    signs = []
    if currency := _CURRENCY.match(text):
        signs, text = [currency[2] or currency[3]], currency[1] + text[currency.end() :]
    for word, factor in _SCALES.items() if "«" in text else ():
        text = re.sub(rf"(?<=[\d}}]) ?«{word}s?»", rf"\\cdot {factor} ", text)
    text = _UNIT_FRACTION.sub(r"\1/\2", text)
    text = re.sub(r"(?<=[\d}]) (?:«([kM])» ?)?\\Omega$", r"«\1Ω»", text)
    value, names = text, []
    if (unit := _UNIT.search(text)) and _is_unit(before := text[: unit.start()], unit[0]):
        value, names = before, re.findall(r"[^\W\d_]+|[2-9°%¢€£$]", unit[0].replace(r"\cdot", " "))
    measures = {symbol for name in signs + names for symbol in _measure(name).split()}
    nouns = {_singular(name) for name in names if not _measure(name)}
    return value.strip(), Unit(frozenset(measures), frozenset(nouns))


def changes_the_claim(text: str) -> bool:
    return any(_NOT_A_UNIT.fullmatch(_singular(word)) or _NOT_A_UNIT.fullmatch(word.lower()) for word in _words(text))


def _is_unit(value: str, unit: str) -> bool:
    words = _words(unit)
    if re.search(r"(?:^|[-+/_^]|\\cdot) ?$", value) or len(words) > _MOST_WORDS or changes_the_claim(unit):
        return False
    if re.match("«[A-Za-z]{1,3}»", unit) and not value.endswith(" "):
        # Scanned problems set variables upright too, as in 10-4\mathrm{m}.
        is_plain_number = not re.search(r"(?<![{^])(?<=.)[-+]|(?<![\\a-zA-Z])[a-zA-Z]", value)
        if not _measure(words[0]) or (len(words[0]) == 1 and not is_plain_number):
            return False
    if unit.count("{") != unit.count("}") or unit.count("(") != unit.count(")"):
        return False
    if unit.startswith("°") and re.search(r"\\(?:sin|cos|tan|cot|sec|csc)", value):
        return False  # the angle's degrees
    if words[:1] in (["squared"], ["cubed"]):
        return False
    # A lone letter is a variable, unless it is a unit's symbol, or the "a" of "miles a day".
    return all(len(word) > 1 or not word.isascii() or _measure(word) or word == "a" != words[0] for word in words)


def _measure(name: str) -> str:
    if name in _MEASURES or len(name) == 1:
        return _MEASURES.get(name) or (name if _SI_SYMBOL.fullmatch(name) or name.isdigit() else "")
    if _SI_SYMBOL.fullmatch(name) and name not in ("AM", "PM"):
        return name
    return _MEASURES.get(_singular(name), "")


def _words(text: str) -> list[str]:
    return [word.strip("«»") for word in re.findall(WORD, text)]


def _singular(word: str) -> str:
    return word.lower().removesuffix("s")
