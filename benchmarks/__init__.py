"""Speed, memory and quality, measured beside peers. `python -m benchmarks --help` lists them."""
