"""Formulas as text, so that the one that a page shows is the one that it checks.

Symbols are single letters, and a space between two operands multiplies them.
"""

import re
from collections.abc import Mapping

PRODUCT = re.compile(r"(?<=[\w)]) (?=[\w(])")


def value(formula: str, symbols: Mapping[str, float]) -> float:
    code = PRODUCT.sub("*", formula).replace("\N{MINUS SIGN}", "-")
    return eval(code, {"__builtins__": {"max": max}}, dict(symbols))


def typeset(formula: str) -> str:
    """As Markdown, with the symbols in italics."""
    tight = PRODUCT.sub("", formula).replace(" / ", "/")
    return re.sub(
        r"max|[A-Za-z]+", lambda s: s[0] if s[0] == "max" else f"*{s[0]}*", tight
    )
