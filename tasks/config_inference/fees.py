"""Detection of items that are fees or adjustments rather than products."""

import polars as pl

from nightrec.schemas.parsing import values

_FEES = (
    "postage|post|carriage|shipping|shipment|delivery|freight|handling|courier|p&p|surcharge|fee|"
    "charge|commission|discount|coupon|voucher|rebate|refund|adjust|adjustment|manual|tax|vat|duty|"
    "tip|gratuity|deposit|insurance|rounding|sample|debt|donation|porto|versand|versandkosten"
)
_QUALIFIERS = (
    "and|of|for|bank|card|credit|service|standard|express|next|day|free|extra|sales|gift|bad|cost|"
    "costs|packing|packaging|processing|international|domestic|code"
)
_FEE = rf"\b({_FEES})s?\b"
_MAX_RARE_FORMAT_FRACTION = 0.02


def find_likely_fees(items: pl.Series, titles: pl.Series | None) -> pl.DataFrame:
    """Return the `item` and `title` of each of `items` that is likely a fee.

    An item matches if the title consists only of fee terms and qualifiers, or if the title contains
    a fee term and the item id has a rare format. If `titles` is None, the ids are used as titles.
    """
    ids = values.to_text(items)
    names = ids if titles is None else values.to_text(titles).fill_null(ids)
    rows = pl.DataFrame({"item": ids, "title": names}).drop_nulls()
    rows = rows.group_by("item").agg(pl.col("title").mode().min()).sort("item")
    words = pl.col("title").str.to_lowercase().str.replace_all("_", " ")
    has_other_words = words.str.replace_all(rf"{_FEE}|\b({_QUALIFIERS})\b", "").str.contains(
        r"\p{L}|\(\d{4}\)"
    )
    id_format = pl.col("item").str.contains(r"^\d").cast(pl.Int8) + 2 * pl.col("item").str.contains(
        r"\d"
    )
    has_rare_format = pl.len().over(id_format) <= _MAX_RARE_FORMAT_FRACTION * pl.len()
    return rows.filter(words.str.contains(_FEE) & (~has_other_words | has_rare_format))
