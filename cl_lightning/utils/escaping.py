"""Keeps users' text, such as class names and paths, from being more than text where it is shown."""

import html
import re


def printable(text: str) -> str:
    """Escape control characters, which could steer a terminal."""
    return re.sub(r"[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]", lambda c: ascii(c[0])[1:-1], text)


def for_csv(text: str) -> str:
    """Keep a spreadsheet from taking it for a formula."""
    is_formula = re.match(r"\s*[=+@-]", text) and not re.fullmatch(r"[+-]\d+(\.\d+)?", text)
    return f"'{printable(text)}" if is_formula else printable(text)


def for_markdown(text: str) -> str:
    """Character references mean the same in every dialect, which backslashes do not.

    >>> for_markdown("a_b | *c* <d>")
    'a_b &#124; &#42;c&#42; &lt;d&gt;'
    """
    marks = r"[\\`*\[\]|$~]|(?<![^\W_])_|_(?![^\W_])|:(?=//)"
    return re.sub(marks, lambda mark: f"&#{ord(mark[0])};", html.escape(printable(text), quote=False))
