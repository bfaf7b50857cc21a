"""Scores from 0 to 1 for how strongly a name suggests each column role.

A pattern is matched against a name's lower-case words, concatenated. One underscore may occur at a
word boundary, so `.*_adid` matches `searchAdId` but not `threadId`.
"""

import re
from functools import cache

# At or above this score, a name is taken as evidence without support from the values.
STRONG_SCORE = 0.8
# Above this score, a name is the conventional name for its role.
EXACT_SCORE = 0.9
_HEADER_SCORE = 0.7
_NOUN_RANK_PENALTY = 0.004
_NESTING_FACTOR = 0.97
# A shorter noun also occurs inside unrelated words, so it must start at a word boundary.
_MIN_UNBOUNDED_NOUN_LENGTH = 5

_ID_SUFFIX = "(id|code|no|nr|num|number|key|uuid|guid|hash|ref|sku|barcode|handle)s?"
# In order of preference.
_USER_NOUNS = (
    "user customer cust visitor member client account reviewer shopper buyer consumer subscriber "
    "person profile player listener reader viewer student learner patron borrower household guest "
    "investor"
)
_ITEM_NOUNS = (
    "item product prod sku movie stock article track song book video content artist news game "
    "business venue place poi recipe course job listing anime film show episode album hotel "
    "restaurant variant offer post ad asset security instrument fund bib biblio app"
)
_ITEM_NOUN = f"({_ITEM_NOUNS.replace(' ', '|')})"
_TABLE_NAME_PATTERNS = {
    "user": f"({_USER_NOUNS.replace(' ', '|')})s?|people|contacts",
    "item": f"{_ITEM_NOUN}s?|catalog(ue)?|securities|titles|inventory",
    "log": "(event|log|interaction|rating|order|transaction|purchase|click|sale|loan|review)s?",
}


def _build_id_patterns(nouns: str) -> list[tuple[str, float]]:
    patterns = []
    for rank, noun in enumerate(nouns.split()):
        prefix = ".*" if len(noun) >= _MIN_UNBOUNDED_NOUN_LENGTH else "(.*_)?"
        penalty = _NOUN_RANK_PENALTY * rank
        patterns += [
            (f"{noun}s?{_ID_SUFFIX}", 1.0 - penalty),
            (f"{noun}s?", 0.9 - penalty),
            (f"{prefix}{noun}(pseudo|unique|internal|anon|card)?{_ID_SUFFIX}", 0.8 - penalty),
            (f"{prefix}{noun}name", 0.55 - penalty),
        ]
    return patterns


_ROLE_PATTERNS: dict[str, list[tuple[str, float]]] = {
    "user": [
        *_build_id_patterns(_USER_NOUNS),
        ("uid|cid|.*(distinct|anonymous|anon)id", 0.72),
        ("(customer|user|buyer|billing|member|patron)?e?mail(address)?|login", 0.6),
        (".*email(address)?", 0.5),
        ("(library|loyalty)?card(no|number)", 0.45),
        (f"(.*device|cookie|author){_ID_SUFFIX}", 0.4),
        (f".*(session|visit)({_ID_SUFFIX})?", 0.3),
    ],
    "item": [
        *_build_id_patterns(_ITEM_NOUNS),
        ("(parent)?asin|isbn(1[03])?|ean|upc|gtin|barcode|iid|aid|pid|.*sku", 0.85),
        ("isin|cusip|ticker|symbol", 0.85),
        ("(.*(movie|book|product|item))?title|(page)?(url|path|location)", 0.35),
    ],
    "time": [
        (
            "(event|click|order|invoice|purchase|transaction|trade|loan|checkout|issue)?"
            "(timestamp|time|datetime|date|ts|tstamp)(utc)?",
            1.0,
        ),
        ("(created|occurred|ordered|derived)(at|on|tstamp|date)?(utc)?|datecreated", 0.9),
        (".*(time|date|stamp|epoch).*|.*_(at|ts|dt)|.*edat|dt|t|day|hour|when", 0.7),
    ],
    "rating": [
        ("(user|review|book|star)?(rating|stars)", 1.0),
        ("(review|user)?(score|overall|vote|grade|rate)", 0.6),
    ],
    "event": [
        ("(event|action|interaction|behaviou?r|activity)(type|name)?", 1.0),
        ("(se)?action|(event|action)(kind|action)|verb", 0.8),
        ("(transaction|trans|txn|tx|trade|operation)(type|kind|side)|buy(or)?sell", 0.7),
        ("type|kind|(order)?side", 0.5),
    ],
    "event_id": [("eventid|messageid|insertid", 1.0)],
    "weight": [("weight|(play|listen|view|click)(count|s)|count", 1.0), ("eventvalue", 0.9)],
    "order": [
        (f"(order|invoice|basket|receipt|transaction|ticket)({_ID_SUFFIX}|name)?", 1.0),
        (f".*(order|invoice|transaction|increment){_ID_SUFFIX}", 0.8),
        (f".*session({_ID_SUFFIX})?", 0.5),
        ("name", 0.3),  # Shopify's order number.
    ],
    "session": [(f"(.*session|visit){_ID_SUFFIX}", 0.7), (".*session|visit", 0.6)],
    "value": [
        ("(item|line|product)(revenue|value|total|amount)(inusd)?", 0.7),
        (".*revenue(inusd)?", 0.6),
        ("(sales?|purchase)?(value|amount|total)", 0.5),
        ("(item|product|unit)?price(inusd)?", 0.4),
    ],
    "quantity": [("quantity|qty|units", 1.0), (".*(quantity|qty).*", 0.7)],
    "shown": [("impressions?", 1.0)],
    "title": [
        ("title|.*(item|product|movie|book|article|track)(name|title)", 1.0),
        (f"{_ITEM_NOUN}(name|title)", 0.85),
        (".*description", 0.8),
        ("name", 0.6),
        (".*(name|title)", 0.4),
    ],
    "category": [
        (f"{_ITEM_NOUN}?(category|categories|genres?)|categoryl1", 1.0),
        (f"{_ITEM_NOUN}?category(name|code|path)|(main|primary)category", 0.8),
        (f".*category(name)?|{_ITEM_NOUN}(type|class|group)|department", 0.6),
        ("type|.*categoryid", 0.3),
    ],
}
# Words that exclude a role, regardless of the rest of the name.
_EXCLUDED_WORDS = {
    "user": "seller|vendor|merchant|supplier|staff|employee|cashier|agent|admin|manager|rep"
    "|owner|referrer|referring|accepts",
    "quantity": "stock|total|cancel+ed|shipped|invoiced|backordered|refunded|returned|available"
    "|fulfil+ed|remaining",
    "title": "customer|user|buyer|patron|billing|shipping|first|last|option\\d?",
    "category": "device|event|customer|user|patron|borrower|tax",
    "value": "tax|shipping|discount|refund|lifetime|ltv",
    "weight": "kg|g|grams|lbs?|oz",
}
# A time that records an event's processing or follow-up, or a user or item attribute.
_SECONDARY_TIME = re.compile(
    "updat|modif|load|etl|ingest|process|ship|deliver|fulfil|cancel|due|return|expir|birth|sign|"
    "regist|first|previous|release|publish|sent|receiv|upload|collector|server|local|paid|"
    "complet|refund|settle|renew"
)
_TYPE_SUFFIX = re.compile(r":(token|float)(_seq)?$")  # As in RecBole's user_id:token.
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_PARENTHESIZED = re.compile(r"\([^)]*\)|\[[^]]*\]")


def split_words(name: str) -> list[str]:
    """Split `name` at punctuation and case changes. `Item #` yields `item` and `number`."""
    name = _TYPE_SUFFIX.sub("", name).replace("#", " number ")
    return re.findall(r"[^\W_]+", _CAMEL_CASE_BOUNDARY.sub(" ", name).casefold())


def contains_word(name: str, pattern: str) -> bool:
    """Return whether the regex `pattern` fully matches any word of `name`."""
    return any(re.fullmatch(pattern, word) for word in split_words(name))


@cache
def score_name(name: str, role: str) -> float:
    """Return a score from 0 to 1 for how well the column `name` matches `role`.

    A dotted path is scored by its last field, or by its last two as in `user.id`. A qualifier
    in parentheses, as in `Email (Billing)`, is ignored unless the qualifier excludes `role`.
    """
    if is_excluded(name, role):
        return 0.0
    fields = _PARENTHESIZED.sub("", name).strip(". ").split(".")
    name_variants = _list_name_variants(fields[-1]) | _list_name_variants(".".join(fields[-2:]))
    scores = (
        score
        for pattern, score in _ROLE_PATTERNS.get(role, ())
        if any(map(_compile(pattern).fullmatch, name_variants))
    )
    return max(scores, default=0.0) * _NESTING_FACTOR ** (len(fields) - 1)


def is_excluded(name: str, role: str) -> bool:
    """Return whether a word of `name` excludes `role`, as `seller` excludes "user"."""
    return role in _EXCLUDED_WORDS and contains_word(name, _EXCLUDED_WORDS[role])


def is_header_name(text: str) -> bool:
    """Return whether the name score of `text` exceeds `_HEADER_SCORE` for any role."""
    return any(score_name(text, role) > _HEADER_SCORE for role in _ROLE_PATTERNS)


def is_id_name(name: str) -> bool:
    """Return whether `name` ends in a word such as `id` or `code`."""
    return bool(re.search(f"{_ID_SUFFIX}$", "".join(split_words(name))))


def is_secondary_time(name: str) -> bool:
    """Return whether `name` denotes a time other than the event time, such as `shipped_at`."""
    return bool(_SECONDARY_TIME.search("".join(split_words(name))))


def is_table_name(name: str, table_kind: str) -> bool:
    """Return whether the file or sheet `name` suggests `table_kind`: "user", "item" or "log"."""
    return contains_word(name, rf"({_TABLE_NAME_PATTERNS[table_kind]})\d*")


def _list_name_variants(name: str) -> set[str]:
    words = split_words(name)
    name_variants = {"".join(words)}
    for index in range(1, len(words)):
        name_variants.add("".join([*words[:index], "_", *words[index:]]))
    return name_variants


# There are more patterns than the cache of the `re` module can store.
_compile = cache(re.compile)
