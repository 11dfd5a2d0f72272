"""Finds the user's text and bytes where Dynamo has quoted them, and puts a description there."""

import ast
import re
from collections.abc import Callable

from torch_otel_exporters import job_signals

# A literal may have lost its end, in a log or where torch cuts its text.
_LITERAL = r"""b?(?:'(?:[^'\\\n]|\\.)*(?:'|$)|"(?:[^"\\\n]|\\.)*(?:"|$))"""
_KEY = re.compile(rf"(?<=[\w\])])\[({_LITERAL})\]", re.MULTILINE)
# An apostrophe inside a word starts no literal.
_KEY_OR_VALUE = re.compile(rf"{_KEY.pattern}|(?<![\w\]])({_LITERAL})", re.MULTILINE)
_COMPARISON = re.compile(rf"{_LITERAL}|( (?:==|!=|is|in) )")
_BEFORE_A_VALUE = re.compile(r"(?:[=!]= .*|Variable\(.*|Observed.*|Error\(.*|\(\*\(.*)$")
_NAME = re.compile(r"[A-Za-z_][\w.]{0,63}", re.ASCII)
_DEVICE = "device(type="

Text = str | bytes


def describe(text: Text) -> str:
    return f"<{'str' if isinstance(text, str) else 'bytes'} of length {len(text)}>"


def _value(literal: str) -> Text:
    with job_signals.suppress(SyntaxError, ValueError):
        value: Text = ast.literal_eval(literal)
        return value
    return literal[1:]


def hide_compared_values(guard: str) -> tuple[str, list[Text]]:
    """The guard without the texts that it compares with, and those texts. Keys stay."""
    start = next((found.end() for found in _COMPARISON.finditer(guard) if found[1]), len(guard))
    hidden: list[Text] = []

    def hide(found: re.Match[str]) -> str:
        if found[1] or found.string.endswith(_DEVICE, 0, found.start()):
            return found[0]
        hidden.append(_value(found[2]))
        return describe(hidden[-1])

    return guard[:start] + _KEY_OR_VALUE.sub(hide, guard[start:]), hidden


def looks_like_a_name(text: str) -> bool:
    """For where there is no source to look it up in."""
    return text.lower() == text and not re.search(r"\d{4}", text)


def hide_all_but_names(text: str, is_name: Callable[[str], bool] = looks_like_a_name) -> str:
    """Every quoted text is described, unless it is an identifier of which `is_name` holds."""

    def hide(found: re.Match[str]) -> str:
        literal = found[found.lastindex or 0]
        value = _value(literal)
        word = value if isinstance(value, str) else value.decode("latin-1")
        before = found.string[max(0, found.start() - 20) : found.start()]
        names_a_variable = before.endswith(("environ", "environ._data", "kwargs", _DEVICE))
        is_kept = _NAME.fullmatch(word) and (names_a_variable or is_name(word))
        return found[0] if is_kept else found[0].replace(literal, describe(value))

    return _KEY_OR_VALUE.sub(hide, _KEY.sub(hide, text))


def hide_in_message(message: str) -> str:
    """For Dynamo's sentences, where quotes also stand around the names of types, and paths."""

    def hide(found: re.Match[str]) -> str:
        before = found.string[found.string.rfind("\n", 0, found.start()) + 1 : found.start()]
        if before.endswith(
            ("File ", "<class ", "<module ", " from ", "RuntimeError(", "L", "G", _DEVICE)
        ):
            return found[0]
        if found[2] and _BEFORE_A_VALUE.search(before[-2000:]):
            return describe(_value(found[2]))
        return hide_all_but_names(f"_{found[0]}")[1:] if found[1] else hide_all_but_names(found[0])

    # Torch puts quotes around a variable's own name, which may have a key with quotes in it.
    message = re.sub(r"(tensor|type of) '(\w\S*)' ", r"\1 \2 ", message[:20_000])
    return _KEY_OR_VALUE.sub(hide, message)
