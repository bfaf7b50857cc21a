"""Builders of archives and workbooks for the tests of the readers."""

import io
import zipfile

import xlsxwriter

from tests.tasks.logs import CLEAN_LOG, create_utc_time

EVENTS = [
    ("ann", "007", create_utc_time(2026, 3, 14, 9, 30), 4.5),
    ("bo", "é", create_utc_time(2026, 3, 2, 17, 5), 3),
]

NAMES, FIRST, SECOND = (line.split(",") for line in CLEAN_LOG.splitlines())

TYPED_ROWS = [
    NAMES,
    *([user, item, time.replace(tzinfo=None), rating] for user, item, time, rating in EVENTS),
]


def build_zip(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def build_workbook(stray=None, **sheets):
    """Return an xlsx file of `sheets`. `stray` is the (row, column) of one extra cell."""
    buffer = io.BytesIO()
    with xlsxwriter.Workbook(buffer, {"default_date_format": "m/d/yy h:mm"}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for row_index, row in enumerate(rows):
                sheet.write_row(row_index, 0, row)
        if stray:
            sheet.write(*stray, "x")
    return buffer.getvalue()
