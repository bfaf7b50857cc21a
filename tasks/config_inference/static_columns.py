"""The `static` columns that `init` proposes for an item or user table."""

from collections.abc import Iterable

from nightrec.tasks.config_inference.column_names import contains_word

# Words in the names of properties that do not depend on what users do.
_STATIC_WORDS = {
    "items": (
        r"brand|manufacturer|vendor|supplier|publisher|author|artist|director|studio|"
        r"(sub)?categor(y|ies)|(sub)?genres?|department|aisle|type|format|colou?r|size|material|"
        r"style|gender|language|country|year|duration|runtime|sector|industry|market"
    ),
    "users": r"gender|sex|age|country|region|state|city|area|language|locale|occupation|type|risk",
}
# Words in the names of aggregates and of states, which may be derived from later events.
_DYNAMIC_WORDS = (
    r"count|num|number|total|sum|avg|average|mean|max|min|rank|score|rating|share|rate|sold|sales|"
    r"views?|clicks?|orders?|purchases?|spend|revenue|stock|popularity|trend.*|top|best.*|most|"
    r"last|latest|recent|current|favou?rite|preferred|predicted|churn|status|account|plan|tier|"
    r"subscription|membership|loyalty|promo.*|discount|badge|cap"
)


def propose_static_columns(table_name: str, column_names: Iterable[str]) -> list[str]:
    """Return those `column_names` of the table `items` or `users` that denote a fixed property.

    A column with an unknown name is omitted, since a wrong entry leaks the future into past
    windows.
    """
    return [
        name
        for name in column_names
        if contains_word(name, _STATIC_WORDS[table_name])
        and not contains_word(name, _DYNAMIC_WORDS)
    ]
