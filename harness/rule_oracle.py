"""Random attribute tables and list rules, and their evaluation by SQLite.

The module imports nothing from nightrec, so that it is an independent check of the rule engine.
"""

import csv
import itertools
import random
import sqlite3
from datetime import date, timedelta
from functools import cached_property
from typing import NamedTuple

COUNTRIES = ("France", "Côte d'Ivoire", "UK")
GENRES = ("Horror", "Music", "Drama", "Horror Comedy")
# Adjacent 64-bit integers, which are equal as floats.
TENANTS = tuple(range(2**62 + 1, 2**62 + 4))
USER_TYPES = {
    "age": "integer",
    "country": "text",
    "tenant": "integer",
    "vip": "boolean",
    "budget": "number",
    "joined": "date",
}
ITEM_TYPES = {
    "min_age": "integer",
    "market": "text",
    "tenant": "integer",
    "price": "number",
    "added": "date",
    "genres": "tags",
    "seller": "text",
    "code": "text",
}
_PRICES = (0.1, 9.99, 19.99, 20.0, 100.5)
_DAYS = tuple(date(2025, 1, 21) + timedelta(days=70 * index) for index in range(5))
_NULL_PROBABILITY = 0.08
_NEW_USER_ID = "(a new id)"


class Condition(NamedTuple):
    """One condition, in the dialects of the config and of SQLite."""

    rule: str
    sqlite: str


def _format_tag_test(tag):
    return f"(instr('|' || item.genres || '|', '|{tag}|') > 0)"


def _draw_comparison(generator):
    order = generator.choice(["<", "<=", ">", ">="])
    equality = generator.choice(["=", "!="])
    negation = generator.choice(["", "NOT "])
    tag, other_tag = generator.sample(GENRES, 2)
    has_tag = _format_tag_test(tag)
    portable_rules = [
        f"user.age {order} item.min_age",
        f"user.age - 2 {order} item.min_age",
        f"user.country {equality} item.market",
        f"item.tenant {equality} user.tenant",
        f"item.price {order} user.budget",
        f"item.added {order} user.joined",
        "item.seller != user.id",
        f"item.price {order} {generator.choice(_PRICES)}",
        f"item.price {negation}BETWEEN 9.99 AND 20",
        f"item.added {order} '{generator.choice(_DAYS)}'",
        f"item.code {equality} '007'",
        f"item.market {negation}IN ('UK', 'Côte d''Ivoire')",
        f"item.min_age IS {negation}NULL",
        "COALESCE(user.age, 0) >= COALESCE(item.min_age, 0)",
        "CASE WHEN user.vip THEN item.price > 5 ELSE item.price < 20 END",
        f"{negation}user.vip",
    ]
    return generator.choice(
        [
            *(Condition(rule, rule) for rule in portable_rules),
            Condition(f"item.genres = '{tag}'", has_tag),
            Condition(f"item.genres != '{tag}'", f"NOT {has_tag}"),
            Condition(
                f"item.genres {negation}IN ('{tag}', '{other_tag}')",
                f"{negation}({has_tag} OR {_format_tag_test(other_tag)})",
            ),
        ]
    )


def draw_condition(generator, depth=2):
    """Draw a condition of at most `2 ** depth` comparisons, joined by AND, OR and NOT."""
    if depth == 0 or generator.random() < 0.3:
        return _draw_comparison(generator)
    left = draw_condition(generator, depth - 1)
    right = draw_condition(generator, depth - 1)
    template = generator.choice(["({}) AND ({})", "({}) OR ({})", "NOT (({}) AND ({}))"])
    return Condition(*map(template.format, left, right, strict=True))


class RuleOracle:
    """Random user and item tables, loaded into SQLite.

    Args:
        seed: Seeds the tables.
        user_ids: The ids of the user table.
        item_ids: The ids of the item table.
    """

    def __init__(self, seed, user_ids, item_ids):
        generator = random.Random(seed)

        def draw_values(**choices):
            return {
                name: None if generator.random() < _NULL_PROBABILITY else generator.choice(values)
                for name, values in choices.items()
            }

        # Few distinct profiles keep the number of segments within the published limit.
        profiles = [
            draw_values(
                age=(9, 17, 18, 100),
                country=COUNTRIES,
                tenant=TENANTS,
                vip=(True, False),
                budget=_PRICES,
                joined=_DAYS,
            )
            for _ in range(10)
        ]
        self.users = [{"id": user_id, **generator.choice(profiles)} for user_id in user_ids]
        genre_sets = [*GENRES, *map("|".join, itertools.combinations(GENRES, 2))]
        self.items = [
            {"id": item_id, "available": generator.random() < 0.9}
            | draw_values(
                min_age=(0, 7, 18),
                market=COUNTRIES,
                tenant=TENANTS,
                price=_PRICES,
                added=_DAYS,
                genres=genre_sets,
                seller=user_ids,
                code=("007", "7", "070"),
            )
            for item_id in item_ids
        ]

    def write_tables(self, directory):
        """Write `users.csv` and `items.csv` as a spreadsheet would, with `unknown` for no age."""
        for name, rows in (("users", self.users), ("items", self.items)):
            with (directory / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
                writer = csv.writer(file)
                writer.writerow(rows[0])
                writer.writerows(itertools.starmap(_format_cell, row.items()) for row in rows)

    def find_allowed_items(self, condition, user):
        """Return the ids of the available items that satisfy `condition` for the row `user`."""
        user_columns = ", ".join(f":{name} AS {name}" for name in user)
        query = (
            f"SELECT item.id FROM item, (SELECT {user_columns}) AS user "
            f"WHERE item.available AND ({condition.sqlite})"
        )
        return {item_id for (item_id,) in self._database.execute(query, _to_sqlite_row(user))}

    def find_visitor_items(self, condition, attributes=()):
        """Return the items that every segment with `attributes` may see, if it may see any."""
        attributes = dict(attributes)
        segments = {tuple((user | {"id": _NEW_USER_ID}).items()) for user in self.users}
        item_sets = [
            self.find_allowed_items(condition, dict(segment))
            for segment in segments
            if attributes.items() <= dict(segment).items()
        ]
        non_empty_sets = [items for items in item_sets if items]
        return set.intersection(*non_empty_sets) if non_empty_sets else set()

    def parse_attributes(self, combination):
        """Convert a published `combination`, such as `{"user.age": "18"}`, to typed attributes."""
        attributes = {}
        for column, text in combination.items():
            name = column.removeprefix("user.")
            values = {str(_format_cell(name, user[name])): user[name] for user in self.users}
            attributes[name] = values[text]
        return attributes

    @cached_property
    def _database(self):
        database = sqlite3.connect(":memory:")
        names = list(self.items[0])
        database.execute(f"CREATE TABLE item ({', '.join(names)})")
        statement = f"INSERT INTO item VALUES ({', '.join(f':{name}' for name in names)})"
        database.executemany(statement, map(_to_sqlite_row, self.items))
        return database


def _to_sqlite_row(row):
    return {name: str(value) if isinstance(value, date) else value for name, value in row.items()}


def _format_cell(name, value):
    if value is None:
        return "unknown" if name == "age" else ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:%d/%m/%Y}" if isinstance(value, date) else value
