"""Ingest: from the readers' chunks to the event store, with every row accounted for.

`logs.ingest_logs` drives these steps, and `tasks` runs it in a flow:

1. `staging` reads each source that the ledger does not record, through `tasks.readers`.
2. `validation` classifies each row as an event, anonymous, filtered (`row_filter`) or quarantined.
3. `staging` drops erased and expired events, and buffers the others by day (`day_partitions`).
4. `logs` checks the staged events and merges each day into the event store. It then saves the bad
   rows (`quarantine`), and last records the files and their counts (`ingest_stats`) in the ledger.

The item and user tables bypass these steps: `snapshots` reads them and stores each new version.
"""
