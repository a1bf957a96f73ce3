"""Numbers as the commonest formats of D3 write them. Plotly and Vega both use these."""

import decimal
import re

from firecell_guest._results.charts.model import Unreadable

_FORMAT = re.compile(r"(?P<sign>\+)?(?P<currency>\$)?(?P<commas>,)?(?:(?:\.(?P<digits>\d\d?))?(?P<type>[f%d]))?")
_SIGNIFICANT_DIGITS = 12


def formatted(number: float, form: str, minus: str = "-") -> str:
    """Write a number in a format such as `,.1f`. Raise Unreadable for one that needs an exponent or a prefix."""
    if not (parts := _FORMAT.fullmatch(form)):
        raise Unreadable("text")
    kind = parts["type"]
    amount = number * (100 if kind == "%" else 1)
    if not (abs(amount) < 1e21 if kind else amount == 0 or 1e-5 <= abs(amount) < 1e11):
        raise Unreadable("text")
    with decimal.localcontext(prec=_SIGNIFICANT_DIGITS, rounding=decimal.ROUND_HALF_UP):
        size, digits = decimal.Decimal(amount).copy_abs(), 0 if kind == "d" else parts["digits"] or 6
        commas = parts["commas"] or ""
        text = format(size, f"{commas}.{int(digits)}f") if kind else format(size.normalize(), f"{commas}f")
    sign = minus if amount < 0 and (parts["sign"] or text.strip("0.")) else parts["sign"] or ""
    return f"{sign}{parts['currency'] or ''}{text}{'%' * (kind == '%')}"
