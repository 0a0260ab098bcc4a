"""pgjax timed beside the code that people write today. Run `python -m benchmarks --help`."""
