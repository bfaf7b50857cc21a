"""The Prefect flows: nightly, tune, backfill, rollback and refilter."""

from nightrec.tasks.runtime.environment import use_environment

# On import, Prefect can send an analytics event and creates its home directory. The variables
# that disable the event and configure the directory are set only during that import.
with use_environment():
    import prefect.context
