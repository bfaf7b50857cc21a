"""The data checks, which fail a run before training if its input is anomalous."""
