"""The tasks that turn the selected model into a live release: gate, write and publish."""
