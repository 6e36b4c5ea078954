"""The metadata of a constant string input that has quotes or backslashes in it.

torch uses the example value twice. ``module()`` pastes ``meta["val"]`` between quotes, so that
must be `InertText`. The older check, which ``unflatten`` uses, wants the argument to have the
very type of ``meta.get("val")``, so that must be a ``str``.
"""

from __future__ import annotations

from typing import Any

from pt2kit.syntax.names import InertText

#: Text without these could call nothing, even if some release of torch pasted the plain form.
_BRACKETS = frozenset("()[]{}")


class TextMeta(dict[str, Any]):
    def get(self, key: str, default: Any = None, /) -> Any:
        value = super().get(key, default)
        return str(value) if type(value) is InertText and _BRACKETS.isdisjoint(value) else value

    def copy(self) -> TextMeta:
        return TextMeta(self)
