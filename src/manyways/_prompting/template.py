"""MultiChainComparison's prompt template."""

import re
from collections.abc import Collection, Mapping

from .._checks import suggestion
from .._errors import ConfigurationError

# Braces around quotes or commas, as in JSON, are text and need no escaping.
_PART = re.compile(r"\{\{|\{\s*+([^{}\"',]*+)\}|\}\}?")


def check_template(template: object, names: Collection[str]) -> str:
    if not isinstance(template, str) or not template.strip():
        raise ConfigurationError("comparison_template must be a string with some text.")
    fill(template, dict.fromkeys(names, ""))
    return template


def fill(template: str, values: Mapping[str, str]) -> str:
    """In one pass, so that braces in the values stay text."""
    doubled = 0  # "}}" is an escape only where it closes a "{{"

    def replace(part: re.Match[str]) -> str:
        nonlocal doubled
        if part[0] == "{{" or (part[0] == "}}" and doubled):
            doubled += 1 if part[0] == "{{" else -1
            return part[0][0]
        if part[1] is None:
            return part[0]
        name = part[1].strip()
        if name not in values:
            raise ConfigurationError(
                f"comparison_template has an unknown placeholder {part[0]}."
                f"{suggestion(name, values)} It may use {', '.join(f'{{{n}}}' for n in values)}; "
                "double the braces to keep them as text."
            )
        return values[name]

    return _PART.sub(replace, template)
