"""Tests of merging and counting item table rows that have the same id."""

import polars as pl

from harness.projects import Project
from nightrec.schemas import Accounting
from nightrec.tasks.event_store import ledger

HEADER = "Handle,Title,Published,Option\n"


def ingest_products(directory, *file_texts):
    table = {"path": "products", "id": "Handle", "title": "Title", "available": "Published"}
    project = Project(directory, items=table)
    project.write("log.csv", "user,item,time\nu1,mug,2026-01-01\n")
    (directory / "products").mkdir()
    for index, text in enumerate(file_texts):
        (directory / f"products/{index}.csv").write_text(HEADER + text)
    project.ingest()
    (key,) = project.store.list_keys("attributes/items/")
    return pl.read_parquet(project.store.read(key)).select("Handle", "Title", "Published").rows()


def test_blank_cells_of_variant_rows_do_not_overwrite_product_values(tmp_path):
    rows = ingest_products(
        tmp_path, "mug,Mug,true,Red\nmug,,,Blue\ncup,Cup,true,Red\ncup,,false,\n"
    )

    assert rows == [("cup", "Cup", "false"), ("mug", "Mug", "true")]


def test_later_file_can_clear_a_value(tmp_path):
    rows = ingest_products(tmp_path, "mug,Mug,true,Red\n", "mug,Mug,,Red\n")

    assert rows == [("mug", "Mug", None)]


def test_every_line_of_a_table_is_counted(tmp_path):
    ingest_products(tmp_path, "mug,Mug,true,Red\nmug,,,Blue\n\n,Cup,true,Red\nTotal Recall,DVD,,\n")

    counts = ledger.load_ledger(Project(tmp_path).store).table_accounting["items"]

    assert counts == Accounting(files=1, kept=2, duplicate=1, anonymous=1, skipped=2)
