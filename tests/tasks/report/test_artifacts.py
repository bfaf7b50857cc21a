"""Tests of the text of Prefect artifacts."""

import re

import markdown

from nightrec.tasks.report.artifacts import escape_markdown


def test_escaped_text_renders_as_one_plain_paragraph():
    html = markdown.markdown(escape_markdown("![x](http://e/x) <b>_a_ **b** | www.e.com\n# c"))

    assert re.findall("<[^>]*>?", html) == ["<p>", "</p>"]
