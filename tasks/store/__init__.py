"""Object storage in a local directory or under an S3 prefix, behind one interface."""

from nightrec.tasks.store.base import Store, open_store
