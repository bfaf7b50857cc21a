"""Removing erased users' examples from a stored report, of any release format."""

import re
from collections.abc import Collection

from markupsafe import Markup

_SAMPLE_SECTION = re.compile(r"<h2>Sample users</h2>.*?(?=<h2>)", re.DOTALL)
_USER_EXAMPLE = re.compile(
    r"<h3>(?P<id>[^<]*) · [\d,]+ items in all</h3>.*?(?=<h3>|\Z)"
    r'|<div><h3>(?P<format_1_id>[^<]*) <span class="quiet">.*?\n</div></div>\n',
    re.DOTALL,
)
_GROUP_EXAMPLE = re.compile(r"<div><b>[^<]*</b>, for (?P<id>[^<]*)<ol>.*?</ol></div>", re.DOTALL)


def remove_examples(page: str, user_ids: Collection[str], groups: Collection[str]) -> str:
    """Return the HTML `page` without the examples of `user_ids` and of the shelf `groups`."""

    def remove_matching_example(example: re.Match[str], ids: Collection[str]) -> str:
        escaped_id = next(text for text in example.groups() if text is not None)
        return "" if Markup(escaped_id).unescape() in ids else example[0]

    def filter_sample_section(section: re.Match[str]) -> str:
        return _USER_EXAMPLE.sub(
            lambda example: remove_matching_example(example, user_ids), section[0]
        )

    page = _SAMPLE_SECTION.sub(filter_sample_section, page)
    return _GROUP_EXAMPLE.sub(lambda example: remove_matching_example(example, groups), page)
