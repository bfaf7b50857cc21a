"""Readers of users' files and databases, which all yield chunks of named columns.

A row passes through these modules, in this order:

1. `source_discovery` resolves a config section to sources: files (`sources`), Delta tables
   (`delta`) or a database (`databases`). The last two spool a query's result to Parquet
   (`queries`), starting at the previous read's end position (`watermarks`).
2. `reader.read_chunks` opens a source. `containers` extracts an archive's members, and has
   `converter` convert workbooks, Avro, ORC and Arrow files in a subprocess.
3. One module parses each format: `delimited`, `json_files` or `parquet_files`. The first two read
   blocks from `text`, and `delimited` drops the totals and comments that `non_data_rows` finds.
4. The result is a `chunks.Chunk`. `tasks.ingest` validates the values.
"""
