"""The dual GCN: separate LightGCN towers for preference and for exposure."""
