"""Lets the API reference show a docstring's doctest as code, where Markdown would see a quote."""

import re
from typing import Any

import griffe


class FenceExamples(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            text = obj.docstring.value
            obj.docstring.value = re.sub(
                r"^>>> .*(?:\n.+)*", r"```pycon\n\g<0>\n```", text, flags=re.M
            )
