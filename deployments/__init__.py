"""Entry points: the command line, the scheduler and the demo."""
